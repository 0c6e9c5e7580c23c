"""The decode loop. It serves every batch size and length, with or without a cache or a draft."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from minigpt import nn
from minigpt.generation.model_runner import ModelRunner
from minigpt.generation.sequence import SequenceState, SlidingWindow
from minigpt.generation.speculative import DraftModel, SpeculativeDecoder
from minigpt.models import CausalLM

MAX_CACHE_BYTES = 256 << 20  # per batch, unless that would make it smaller than MIN_BATCH_SIZE
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 8, 64

# Called once after each new token of a sequence. A result of True makes that token its last.
type StoppingCriterion = Callable[[SequenceState], bool]


class GeneratedToken(NamedTuple):
    sequence_index: int
    token_id: int
    is_last: bool


def generate_tokens(
    model: nn.Module,
    sequences: Sequence[SequenceState],
    window: SlidingWindow,
    stopping_criteria: Sequence[StoppingCriterion] = (),
    use_cache: bool = True,
    draft: DraftModel | None = None,
) -> Iterator[GeneratedToken]:
    """Extend each sequence until it reaches its `max_length` or meets a stopping criterion."""
    pending = [sequence for sequence in sequences if len(sequence) < sequence.max_length]
    if not pending:
        return
    # In this order, equal prompts and similar lengths share a batch.
    pending.sort(key=lambda sequence: (sequence.max_length, sequence.tokens))
    batch_size = choose_batch_size(model, min(pending[-1].max_length, window.size))
    for batch in batched(pending, batch_size, strict=False):
        capacity = batch[-1].max_length - 1  # the last token is never an input
        runner = ModelRunner(model, window, len(batch), capacity, use_cache)
        speculator = None
        if draft is not None and runner.supports_cache:
            speculator = SpeculativeDecoder(draft, runner, len(batch), capacity)
        yield from decode_batch(runner, batch, stopping_criteria, speculator)
        del runner, speculator  # free the caches before the next batch allocates its own


def decode_batch(
    runner: ModelRunner,
    batch: Sequence[SequenceState],
    stopping_criteria: Sequence[StoppingCriterion] = (),
    speculator: SpeculativeDecoder | None = None,
) -> Iterator[GeneratedToken]:
    """Decode `batch[i]` in row i. A step yields one token per row, plus accepted draft tokens."""
    unfinished = dict(enumerate(batch))
    while unfinished:
        draft_length = speculator.propose_tokens(unfinished) if speculator else 0
        for row, logits in runner.compute_logits(unfinished, draft_length + 1).items():
            sequence = unfinished[row]
            draft_tokens, sequence.draft_tokens = sequence.draft_tokens, []
            for offset in range(draft_length + 1):
                token_id = sequence.sample_token(logits[offset])
                sequence.append_token(token_id)
                is_last = len(sequence.tokens) == sequence.max_length
                for criterion in stopping_criteria:
                    is_last |= criterion(sequence)
                yield GeneratedToken(sequence.index, token_id, is_last)
                if is_last or offset == draft_length or token_id != draft_tokens[offset]:
                    break  # any further logits are conditioned on a rejected draft token
            if is_last:
                unfinished.pop(row).sampler.free_noise()
            elif speculator and draft_length:
                speculator.record_acceptance(row, sequence, offset, draft_length)


def choose_batch_size(model: nn.Module, max_length: int) -> int:
    """Return the number of rows of a KV cache in which each has up to `max_length` positions."""
    if not isinstance(model, CausalLM):
        return MAX_BATCH_SIZE
    config = model.config
    values_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    bytes_per_row = max_length * values_per_token * model.dtype.itemsize
    return min(max(MAX_CACHE_BYTES // bytes_per_row, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
