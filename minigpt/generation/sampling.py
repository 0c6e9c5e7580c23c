"""From logits [V] to a token: the logits processors, then a Gumbel-max sample.

The processors are those of transformers, in its order. They produce unnormalized probabilities,
called weights, and set the weight of an excluded token to zero.

For exponential noise, argmax(weights / noise) is a sample from the weights: the Gumbel-max trick
(Maddison et al., 2014), exponentiated. The noise depends only on the seed and the position, so
similar logits usually give the same token. The text therefore does not depend on batching or the
KV cache, and a draft model that uses the same noise usually proposes the target model's token.
"""

import math
import os
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from minigpt.errors import MinigptError
from minigpt.generation.config import GenerationConfig, LogitsProcessor
from minigpt.kernels import Array
from minigpt.validation import format_value

GREEDY_TEMPERATURE_THRESHOLD = 1e-10  # a lower one could overflow, and affects only exact ties
MIN_LOG_PROB = -70.0  # too improbable to be sampled; lower values give slow, subnormal floats
BUCKET_COUNT = 1024  # a larger vocabulary is sampled in two stages, which need far less noise
NOISE_BLOCK_SIZE = 32  # positions whose noise is generated together, since seeding is slow


class Sampler:
    """Samples the tokens of one sequence. A `seed` of None selects a random seed."""

    def __init__(
        self, config: GenerationConfig, seed: int | None, prompt_ids: Iterable[int]
    ) -> None:
        self.config = config
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        self.seen_ids = set(prompt_ids)  # for the repetition penalty; the sequence adds to it
        self._noise_blocks: dict[int, Array] = {}

    def penalize_repetition(self, logits: Array, draft_tokens: Sequence[int] = ()) -> Array:
        """Apply the repetition penalty to `seen_ids` and `draft_tokens`."""
        if (penalty := self.config.repetition_penalty) == 1:
            return logits
        return apply_repetition_penalty(logits, [*self.seen_ids, *draft_tokens], penalty)

    def sample_token(self, logits: Array, position: int) -> int:
        """Return the token at `position`, given logits that include the repetition penalty."""
        argmax_id = int(logits.argmax())  # or the index of the first NaN
        if not math.isfinite(max_logit := logits.item(argmax_id)):
            raise MinigptError(
                f"the model returned a logit of {max_logit}; check its weights for NaN or infinity"
            )
        if self.config.temperature < GREEDY_TEMPERATURE_THRESHOLD:
            return argmax_id
        weights = compute_unnormalized_probs(logits, max_logit, self.config)
        return sample_gumbel_max(weights, self._get_noise(position, len(weights)))

    def free_noise(self) -> None:
        self._noise_blocks.clear()

    def _get_noise(self, position: int, vocab_size: int) -> Array:
        block_index, offset = divmod(position, NOISE_BLOCK_SIZE)
        if block_index not in self._noise_blocks:
            self._noise_blocks.pop(block_index - 2, None)  # a draft is at most one block ahead
            shape = NOISE_BLOCK_SIZE, min(vocab_size, BUCKET_COUNT + vocab_size // BUCKET_COUNT + 1)
            generator = np.random.default_rng([block_index, self.seed])
            self._noise_blocks[block_index] = generator.standard_exponential(shape)
        noise: Array = self._noise_blocks[block_index][offset]
        return noise


def apply_repetition_penalty(logits: Array, token_ids: Collection[int], penalty: float) -> Array:
    """Return a copy in which `token_ids` are less probable if penalty > 1 (Keskar et al., 2019)."""
    ids = np.fromiter(token_ids, np.intp, len(token_ids))
    logits, selected = logits.copy(), logits[ids]
    logits[ids] = np.where(selected < 0, selected * penalty, selected / penalty)
    return logits


def apply_logits_processor(
    logits: Array, token_ids: list[int], processor: LogitsProcessor
) -> Array:
    """Call a user's processor on copies, which it may modify, and validate its result."""
    result = processor(list(token_ids), logits.copy())
    processed = np.asarray(result)
    if processed.shape != logits.shape or processed.dtype.kind not in "fiu":
        raise MinigptError(
            f"logits_processor must return an array of shape {logits.shape}, got "
            + (f"shape {processed.shape}" if processed.ndim else format_value(result))
            + f" of dtype {processed.dtype}"
        )
    processed = processed.astype(logits.dtype, copy=False)
    if not math.isfinite(max_logit := processed.max()) and math.isfinite(logits.max()):
        raise MinigptError(
            f"logits_processor returned a maximum logit of {max_logit}; it must leave at least one "
            "finite logit, and exclude the other tokens with -inf"
        )
    return processed


def compute_unnormalized_probs(logits: Array, max_logit: float, config: GenerationConfig) -> Array:
    """Apply temperature, top-k, top-p and min-p. The most probable token always has weight 1."""
    weights: Array = logits - max_logit
    if config.temperature != 1:
        weights *= 1 / config.temperature
        np.maximum(weights, MIN_LOG_PROB, out=weights)
    np.exp(weights, out=weights)
    if 0 < config.top_k < len(logits):
        apply_top_k(weights, logits, config.top_k)
    if config.top_p < 1:
        apply_top_p(weights, config.top_p)
    if config.min_p > 0:  # min-p sampling (Nguyen et al., 2024)
        weights *= weights >= config.min_p
    return weights


def apply_top_k(weights: Array, logits: Array, top_k: int) -> None:
    """Zero the weights whose logit is below the `top_k`-th largest (Fan et al., 2018)."""
    weights *= logits >= np.partition(logits, -top_k)[-top_k]


def apply_top_p(weights: Array, top_p: float) -> None:
    """Keep the fewest tokens whose total probability reaches `top_p` (Holtzman et al., 2020)."""
    total = float(weights.sum())
    # Weights up to this bound have a total probability below 1 - top_p, so they are not sorted.
    lower_bound = min((1 - top_p) * total / len(weights), 0.5)
    descending = np.sort(weights.compress(weights > lower_bound))[::-1]
    last_index = int(descending[:-1].cumsum(dtype=np.float64).searchsorted(top_p * total))
    threshold = descending[last_index]
    weights *= weights >= threshold
    # Of the tokens that tie at the threshold, keep those with the lowest ids.
    if excess_count := np.count_nonzero(descending[last_index + 1 :] == threshold):
        weights[(weights == threshold).nonzero()[0][-excess_count:]] = 0


def sample_gumbel_max(weights: Array, noise: Array) -> int:
    """Return argmax(weights / noise). If `noise` is shorter, sample a bucket, then its token."""
    if len(weights) == len(noise):
        return int((weights / noise).argmax())
    # Token i is in bucket i % BUCKET_COUNT, which spreads frequent tokens (low ids) evenly.
    aligned_length = len(weights) - len(weights) % BUCKET_COUNT
    bucket_totals = weights[:aligned_length].reshape(-1, BUCKET_COUNT).sum(axis=0)
    bucket_totals[: len(weights) - aligned_length] += weights[aligned_length:]
    bucket = sample_gumbel_max(bucket_totals, noise[:BUCKET_COUNT])
    bucket_weights = weights[bucket::BUCKET_COUNT]
    bucket_noise = noise[BUCKET_COUNT : BUCKET_COUNT + len(bucket_weights)]
    return sample_gumbel_max(bucket_weights, bucket_noise) * BUCKET_COUNT + bucket
