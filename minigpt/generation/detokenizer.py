"""Incremental detokenization: text deltas that hold only complete characters and no stop string."""

from collections.abc import Callable, Sequence

from minigpt.generation.sequence import SequenceState

REPLACEMENT_CHAR = "\N{REPLACEMENT CHARACTER}"  # what an incomplete UTF-8 sequence decodes to
MAX_PENDING_TOKENS = 16  # an untrained model may emit bytes that never complete a character

type DecodeFunction = Callable[[list[int]], str]


class Detokenizer:
    """Decodes only the last few tokens, so the cost per token is independent of the length."""

    def __init__(self, decode: DecodeFunction, prompt_ids: list[int]) -> None:
        self.decode = decode
        self.ids = list(prompt_ids)  # a token's text can depend on the tokens before it
        self.emitted_length = len(decode(self.ids))  # characters of `ids` already returned
        self.pending_count = 0  # tokens at the end of `ids` whose text is not yet returned

    def add_token(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        self.ids.append(token_id)
        self.pending_count += 1
        text = self.decode(self.ids)
        is_incomplete = text.endswith(REPLACEMENT_CHAR)
        if is_incomplete and self.pending_count < MAX_PENDING_TOKENS:
            return ""
        delta = text[self.emitted_length : len(text) - is_incomplete]
        self.ids, self.pending_count = self.ids[-self.pending_count :], 0
        self.emitted_length = len(self.decode(self.ids)) - is_incomplete
        return delta

    def flush(self) -> str:
        """Return the text that is still pending at the end of the sequence."""
        return self.decode(self.ids)[self.emitted_length :]


class StopStringMatcher:
    """Buffers any suffix of the text that is a prefix of a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings = stop_strings
        self.max_length = max(map(len, stop_strings), default=0)
        self.buffered_text = ""
        self.has_matched = False

    def add_text(self, delta: str, is_last: bool = False) -> str:
        """Return the new text that is known to precede every stop string."""
        text = self.buffered_text + delta
        if match_starts := [text.find(stop) for stop in self.stop_strings if stop in text]:
            self.has_matched = True
            return text[: min(match_starts)]
        end = len(text) if is_last else self._find_partial_match(text)
        self.buffered_text = text[end:]
        return text[:end]

    def _find_partial_match(self, text: str) -> int:
        """Return the start of the longest suffix that begins a stop string, or `len(text)`."""
        for start in range(max(len(text) - self.max_length + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop_strings):
                return start
        return len(text)


class StopStringCriterion:
    """A stopping criterion: true once the generated text of a sequence contains a stop string."""

    def __init__(
        self,
        stop_strings: Sequence[str],
        decode: DecodeFunction,
        preceding_ids: Sequence[list[int]],
    ) -> None:
        self._detokenizers = [Detokenizer(decode, ids) for ids in preceding_ids]
        self._matchers = [StopStringMatcher(stop_strings) for _ in preceding_ids]

    def __call__(self, sequence: SequenceState) -> bool:
        matcher = self._matchers[sequence.index]
        matcher.add_text(self._detokenizers[sequence.index].add_token(sequence.tokens[-1]))
        return matcher.has_matched
