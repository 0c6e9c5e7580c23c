"""Speculative decoding (Leviathan et al., 2023).

A cheap draft model proposes tokens, and one forward pass of the target model verifies them all.
Both sample with the same Gumbel noise, and a draft token is accepted if it equals the target
model's own sample. The draft model therefore affects only the speed (Daliri et al., 2024).
"""

import logging
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from minigpt import nn
from minigpt.autograd import Tensor, no_grad
from minigpt.generation.model_runner import ModelRunner
from minigpt.generation.sequence import SequenceState, SlidingWindow
from minigpt.kernels import Array
from minigpt.models import (
    CausalLM,
    build_model,
    get_array,
    get_weight_dtype,
    is_unmodified,
    supports_cache,
)

logger = logging.getLogger(__name__)

# The cost model. A decode step is memory-bound, so its time follows the bytes that it reads.
LAYER_OVERHEAD_BYTES = 2 << 20  # a layer's Python calls take as long as reading this many bytes
VERIFY_COST = 0.05  # of one more position, as a fraction of the target model's step
MAX_DRAFT_COST = 0.8  # above this, even an acceptance rate of 1 saves almost no time
MAX_VERIFY_TOKENS = 8  # a forward pass on this many positions costs about as much as on one

# The acceptance rate is estimated from prior counts plus exponentially decaying observed counts.
PRIOR_ACCEPTED, PRIOR_ACCEPTED_QUANTIZED, PRIOR_REJECTED = 2, 5, 0.2
DECAY_PER_VERIFICATION = 0.9  # so that the estimate follows the recent text
DECAY_PER_STEP = 0.99  # so that drafting resumes some time after a low estimate disabled it


class DraftModel(NamedTuple):
    model: CausalLM
    cost: float  # of one draft token, as a fraction of the target model's step
    is_quantized_copy: bool = False  # of the target model
    logit_bias: Array | float = 0.0  # [V], added to the draft model's logits


_int8_drafts: WeakKeyDictionary[CausalLM, DraftModel] = WeakKeyDictionary()  # by target model


class SpeculativeDecoder:
    """Proposes as many draft tokens as are expected to minimize the time per token."""

    def __init__(
        self, draft: DraftModel, target_runner: ModelRunner, batch_size: int, capacity: int
    ) -> None:
        self.draft, self.target_window = draft, target_runner.window
        has_same_dtype = draft.model.dtype == target_runner.model.dtype
        if draft.is_quantized_copy and has_same_dtype and target_runner.cache is not None:
            # Verification overwrites the keys and values that the draft model stores.
            self.runner = target_runner.with_model(draft.model)
        else:
            context_length = draft.model.config.max_position_embeddings
            window = SlidingWindow.from_context_length(
                context_length, max(context_length // 4, 1), self.target_window.prefix_ids
            )
            self.runner = ModelRunner(draft.model, window, batch_size, capacity)
        self._accepted_count = self._verified_count = 0.0

    def propose_tokens(self, sequences: Mapping[int, SequenceState]) -> int:
        """Append the same number of draft tokens to each sequence, and return that number."""
        self._accepted_count *= DECAY_PER_STEP
        self._verified_count *= DECAY_PER_STEP
        limits = map(self._get_max_draft_length, sequences.values())
        max_length = min(MAX_VERIFY_TOKENS // len(sequences) - 1, *limits)
        length = choose_draft_length(self._estimate_acceptance_rate(), self.draft.cost, max_length)
        for _ in range(length):
            for row, [logits] in self.runner.compute_logits(sequences).items():
                sequence = sequences[row]
                token_id = sequence.sample_draft_token(logits + self.draft.logit_bias)
                sequence.draft_tokens.append(token_id)
        return length

    def record_acceptance(
        self, row: int, sequence: SequenceState, accepted_count: int, draft_length: int
    ) -> None:
        """Discard the rejected draft tokens from the cache, and update the acceptance counts."""
        self.runner.truncate_cache(row, len(sequence.tokens) - 1)
        verified_count = min(accepted_count + 1, draft_length)  # up to the first rejection
        self._accepted_count = DECAY_PER_VERIFICATION * self._accepted_count + accepted_count
        self._verified_count = DECAY_PER_VERIFICATION * self._verified_count + verified_count

    def _estimate_acceptance_rate(self) -> float:
        prior = PRIOR_ACCEPTED_QUANTIZED if self.draft.is_quantized_copy else PRIOR_ACCEPTED
        return (self._accepted_count + prior) / (self._verified_count + prior + PRIOR_REJECTED)

    def _get_max_draft_length(self, sequence: SequenceState) -> int:
        """Draft tokens must fit in a window that the target model has already prefilled."""
        length, window = len(sequence.tokens), self.target_window
        if length == sequence.prompt_length or not window.get_remaining_capacity(length - 1):
            return 0
        return min(window.get_remaining_capacity(length), sequence.max_length - length - 1)


def choose_draft_length(acceptance_rate: float, draft_cost: float, max_length: int) -> int:
    """Return the length, up to `max_length`, that maximizes the expected tokens per unit time."""
    length, expected_tokens = 0, 1.0
    while length < max_length:
        probability = acceptance_rate ** (length + 1)  # that this token and all before it match
        if probability / draft_cost <= expected_tokens / (1 + length * draft_cost):
            break
        length, expected_tokens = length + 1, expected_tokens + probability
    return length


def create_draft(target: CausalLM, model: CausalLM | None = None) -> DraftModel | None:
    """Draft with `model`, by default `target` in int8. Return None if that cannot save time."""
    if not (supports_cache(target) and (model is None or supports_cache(model))):
        reason = "a model with overridden methods or hooks recomputes its window for each token"
    elif model is None and not is_unmodified(target):
        reason = "the model differs from its config, so it has no int8 copy"
    else:
        if model is None:
            draft = get_int8_draft(target)
        else:
            draft = DraftModel(model, estimate_draft_cost(model, target))
        if draft.cost <= MAX_DRAFT_COST:
            return draft
        reason = "its forward pass would take about as long as the model's"
    logger.info("not using the draft model: %s", reason)
    return None


def get_int8_draft(target: CausalLM) -> DraftModel:
    """Quantize `target` on first use. Later weight updates only lower the acceptance rate."""
    if get_weight_dtype(target) == "int8":
        return DraftModel(target, estimate_draft_cost(target, target))
    if target not in _int8_drafts:
        weights = dict(target.named_weights())
        model = build_model(target.config, lambda name: get_array(weights[name]), "int8")
        _int8_drafts[target] = DraftModel(
            model,
            estimate_draft_cost(model, target),
            is_quantized_copy=True,
            logit_bias=_estimate_quantization_bias(model, target),
        )
    return _int8_drafts[target]


def estimate_draft_cost(draft_model: CausalLM, target: CausalLM) -> float:
    """Estimate from sizes, not timings, so that a seed always gives the same forward passes."""
    return _count_step_bytes(draft_model) / _count_step_bytes(target) + VERIFY_COST


def _estimate_quantization_bias(quantized: CausalLM, target: CausalLM) -> Array:
    """Return the target head's logits [V] minus the quantized head's, for a mean hidden state.

    GPT-2's outlier features are nearly constant, and so is the error that they cause in the
    quantized head. Adding it back raises the acceptance rate.
    """
    config = target.config
    ids = np.linspace(0, config.vocab_size - 1, min(8, config.max_position_embeddings), dtype=int)
    with no_grad():
        features = quantized.features([ids]).data[0, -7:]  # position 0 is atypical
        mean_features = features.mean(axis=0)
        exact_logits = target.logits(Tensor(mean_features.astype(target.dtype))).data
        quantized_logits = quantized.logits(Tensor(mean_features)).data
    bias: Array = exact_logits.astype(mean_features.dtype) - quantized_logits
    return bias


def _count_step_bytes(model: CausalLM) -> int:
    linears = [m for _, m in model.named_modules() if isinstance(m, nn.Linear | nn.QuantizedLinear)]
    weights = [module.weight for module in (*linears, model.head)]
    byte_count = sum((w.data if isinstance(w, Tensor) else w).nbytes for w in weights)
    return byte_count + LAYER_OVERHEAD_BYTES * model.config.num_hidden_layers
