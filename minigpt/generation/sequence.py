"""The state of one sequence during decoding, and the window of it that the model attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from minigpt.generation.config import GenerationConfig
from minigpt.generation.sampling import Sampler, apply_logits_processor
from minigpt.kernels import Array
from minigpt.validation import validate_int

MAX_UNIT_STRIDE_CONTEXT = 256  # above this, recomputing the window for each token is too slow


class SequenceState:
    """A prompt and its generated tokens, followed by any draft tokens that await verification.

    `index` is the prompt's index in the call. Only ids below `vocab_size` are sampled.
    """

    def __init__(
        self, prompt_ids: list[int], index: int, config: GenerationConfig, vocab_size: int
    ) -> None:
        self.tokens, self.index, self.vocab_size = list(prompt_ids), index, vocab_size
        self.draft_tokens: list[int] = []
        self.prompt_length = len(prompt_ids)
        self.max_length = len(prompt_ids) + config.max_new_tokens
        seed = None if config.seed is None else config.seed + index
        self.sampler = Sampler(config, seed, prompt_ids)

    def __len__(self) -> int:
        return len(self.tokens) + len(self.draft_tokens)

    def get_tokens_from(self, start: int) -> list[int]:
        """Return the tokens and draft tokens at positions >= `start`."""
        return self.tokens[start:] + self.draft_tokens[max(start - len(self.tokens), 0) :]

    def sample_token(self, logits: Array) -> int:
        """Return the token that follows `tokens`, given its logits [V]."""
        logits = self.sampler.penalize_repetition(logits[: self.vocab_size])
        if (processor := self.sampler.config.logits_processor) is not None:
            logits = apply_logits_processor(logits, self.tokens, processor)
        return self.sampler.sample_token(logits, len(self.tokens))

    def sample_draft_token(self, logits: Array) -> int:
        """Return the next draft token. A `logits_processor` may have state, so it is not called."""
        logits = self.sampler.penalize_repetition(logits[: self.vocab_size], self.draft_tokens)
        return self.sampler.sample_token(logits, len(self))

    def append_token(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.sampler.seen_ids.add(token_id)


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """The last tokens of a sequence, at most `size`. On overflow, it advances by `stride`.

    `prefix_ids`, such as a BOS token, then replace its first tokens. A model that always saw them
    in training relies on them as an attention sink (Xiao et al., 2023).
    """

    size: int
    stride: int
    prefix_ids: Sequence[int] = ()

    @classmethod
    def from_context_length(
        cls, context_length: int, window_hop: int | None = None, prefix_ids: Sequence[int] = ()
    ) -> Self:
        if window_hop is None:
            window_hop = 1 if context_length <= MAX_UNIT_STRIDE_CONTEXT else context_length // 4
        stride = validate_int("window_hop", window_hop, 1, context_length)
        prefix_ids = prefix_ids[: context_length // 2]
        stride = min(stride, context_length - len(prefix_ids))  # the newest token must remain
        return cls(context_length, stride, prefix_ids)

    def restore_prefix(self, window_ids: list[int], offset: int = 0) -> list[int]:
        """Write `prefix_ids` over the tokens, from `offset` on, of a window that has advanced."""
        prefix_ids = self.prefix_ids[offset:]
        return [*prefix_ids, *window_ids[len(prefix_ids) :]]

    def truncate(self, ids: list[int]) -> list[int]:
        """Return at most `size` tokens: the prefix and the last ones."""
        return ids if len(ids) <= self.size else self.restore_prefix(ids[-self.size :])

    def get_start(self, length: int) -> int:
        """Return the position at which the window starts in a sequence of `length` tokens."""
        excess = length - self.size
        return excess + -excess % self.stride if excess > 0 else 0

    def get_remaining_capacity(self, length: int) -> int:
        """Return how many tokens can follow `length` tokens before the window advances."""
        return self.get_start(length) + self.size - length


def count_common_prefix(first_ids: Sequence[int], second_ids: Sequence[int]) -> int:
    """Return the number of leading tokens that are equal."""
    mismatches = (i for i, (a, b) in enumerate(zip(first_ids, second_ids, strict=False)) if a != b)
    return next(mismatches, min(len(first_ids), len(second_ids)))
