"""From generated tokens to streamed text, which ends at an end token or a stop string."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from minigpt.generation.decode import GeneratedToken, StoppingCriterion
from minigpt.generation.detokenizer import Detokenizer, StopStringCriterion, StopStringMatcher
from minigpt.text import Tokenizer

type FinishReason = Literal["stop", "length"]
type DecodeLoop = Callable[[Sequence[StoppingCriterion]], Iterator[GeneratedToken]]


class TextDelta(NamedTuple):
    """The text that one generated token adds to a sequence. It may be empty."""

    sequence_index: int
    text: str
    finish_reason: FinishReason | None  # None unless the token is the sequence's last


class Stream(Iterator[str]):
    """An iterator over the generated text. `tokens` is the number of tokens generated so far.

    After the last token, `finish_reason` is "stop" for an end token or a stop string, and "length"
    for the token limit.
    """

    def __init__(self, deltas: Iterator[TextDelta]) -> None:
        self._deltas = deltas
        self.tokens = 0
        self.finish_reason: FinishReason | None = None

    def __next__(self) -> str:
        for delta in self._deltas:
            self.tokens += 1
            self.finish_reason = delta.finish_reason
            if delta.text:
                return delta.text
        raise StopIteration


def generate_deltas(
    decode_loop: DecodeLoop,
    tokenizer: Tokenizer,
    preceding_ids: Sequence[list[int]],
    eos_ids: Collection[int],
    stop: Sequence[str],
) -> Iterator[TextDelta]:
    """Run `decode_loop` until each sequence has a token in `eos_ids` or a string in `stop`.

    The text of sequence i continues that of `preceding_ids[i]`. Some tokenizers drop a leading
    space if that list is empty.
    """
    # A stop string that consists of out-of-vocabulary marks becomes empty, and cannot occur.
    stop_strings = list(filter(None, map(tokenizer.normalize_text, stop)))
    criteria: list[StoppingCriterion] = []
    if eos_ids:
        criteria.append(lambda sequence: sequence.tokens[-1] in eos_ids)
    if stop_strings:
        criteria.append(StopStringCriterion(stop_strings, tokenizer.decode, preceding_ids))

    detokenizers = [Detokenizer(tokenizer.decode, ids) for ids in preceding_ids]
    matchers = [StopStringMatcher(stop_strings) for _ in preceding_ids]
    for index, token_id, is_last in decode_loop(criteria):
        text = "" if token_id in eos_ids else detokenizers[index].add_token(token_id)
        if is_last:
            text += detokenizers[index].flush()
        if stop_strings:
            text = matchers[index].add_text(text, is_last)
        finish_reason: FinishReason | None = None
        if is_last:
            finish_reason = (
                "stop" if token_id in eos_ids or matchers[index].has_matched else "length"
            )
        yield TextDelta(index, text, finish_reason)


def join_deltas(deltas: Iterator[TextDelta], sequence_count: int) -> list[str]:
    """Return the whole text of each sequence."""
    parts: list[list[str]] = [[] for _ in range(sequence_count)]
    for delta in deltas:
        parts[delta.sequence_index].append(delta.text)
    return ["".join(sequence_parts) for sequence_parts in parts]
