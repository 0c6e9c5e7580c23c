"""Detects a text that is a sorted list, such as names in alphabetical order."""

import re
import unicodedata
from itertools import pairwise

MIN_LINE_COUNT = 50  # more than a poem with a verse for each letter of an alphabet
MAX_MEAN_LINE_LENGTH = 120
MAX_UNORDERED_FRACTION = 0.05  # collation rules differ, and a list may be several lists joined
MAX_INITIAL_UNORDERED_COUNT = 8

LINE_PATTERN = re.compile(r"[^\n]+\n*")  # a line, and the empty ones after it
_NOT_A_LETTER_OR_DIGIT = re.compile(r"[\W_]+")
_DIGIT = re.compile(r"\d")


def is_sorted_list(text: str) -> bool:
    """Return whether `text` is many short lines in ascending or descending alphabetical order."""
    if text.count("\n") < max(MIN_LINE_COUNT - 1, len(text) // MAX_MEAN_LINE_LENGTH):
        return False
    return _is_sorted(text, is_descending=False) or _is_sorted(text, is_descending=True)


def _is_sorted(text: str, is_descending: bool) -> bool:
    """Stop as soon as too many adjacent lines are unordered, so that prose costs a few lines."""
    lines = (match[0].strip() for match in LINE_PATTERN.finditer(text))
    pair_count = unordered_count = 0
    run_ends: set[str] = set()
    for previous, line in pairwise(filter(None, lines)):
        if previous == line:
            continue
        pair_count += 1
        first, second = (line, previous) if is_descending else (previous, line)
        if _precedes(first, second) or _precedes(_fold(first), _fold(second)):
            continue
        unordered_count += 1
        if previous in run_ends:  # the text is a cycle, in which the order is the content
            return False
        run_ends.add(previous)
        if unordered_count > MAX_INITIAL_UNORDERED_COUNT + MAX_UNORDERED_FRACTION * pair_count:
            return False
    max_unordered_count = MAX_UNORDERED_FRACTION * pair_count
    return pair_count >= MIN_LINE_COUNT - 1 and unordered_count <= max_unordered_count


def _precedes(first: str, second: str) -> bool:
    """Lines that first differ in a digit are numbered or dated, and not in alphabetical order."""
    if first > second:
        return False
    if not (_DIGIT.search(first) or _DIGIT.search(second)):
        return True
    differences = (a + b for a, b in zip(first, second, strict=False) if a != b)
    return not _DIGIT.search(next(differences, ""))


def _fold(line: str) -> str:
    """Remove case, accents, spaces and punctuation, which a locale's collation ignores."""
    return _NOT_A_LETTER_OR_DIGIT.sub("", unicodedata.normalize("NFKD", line.casefold()))
