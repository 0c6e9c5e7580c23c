"""Measures how much of a generated sample is copied verbatim from the training text."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from minigpt.kernels import Array
from minigpt.text import END_OF_TEXT

MIN_COPIED_LENGTH = 20  # characters; any two texts in one language share shorter substrings
MIN_MATCH_LENGTH = 8  # characters; the n-gram length of `_hash_ngrams`
CHUNK_SIZE = 1 << 18  # characters of the corpus
HASH_BITS = 20


@dataclass(frozen=True)
class MemorizationStats:
    character_count: int
    copied_count: int  # characters in a common substring of at least MIN_COPIED_LENGTH
    longest_match: str  # the longest common substring; empty if shorter than MIN_MATCH_LENGTH
    word_count: int
    known_word_count: int  # words that occur in the corpus


def measure_memorization(text: str, corpus: str) -> MemorizationStats:
    """Compare the sample `text` with the training text `corpus`, in time linear in `corpus`."""
    source = _find_candidate_substrings(text, corpus)
    documents = text.split(END_OF_TEXT)  # the marker is one token, not 13 copied characters
    copied_count, longest_match = 0, ""
    for document in documents:
        is_copied = np.zeros(len(document), bool)
        for start, length in enumerate(_compute_match_lengths(document, source)):
            is_copied[start : start + length] |= length >= MIN_COPIED_LENGTH
            if length > len(longest_match) and length >= MIN_MATCH_LENGTH:
                longest_match = document[start : start + length]
        copied_count += int(is_copied.sum())
    words = _split_words(text)
    unknown_words = _find_unknown_words(set(words), corpus)
    return MemorizationStats(
        character_count=sum(map(len, documents)),
        copied_count=copied_count,
        longest_match=longest_match,
        word_count=len(words),
        known_word_count=sum(word not in unknown_words for word in words),
    )


def _compute_match_lengths(text: str, source: str) -> list[int]:
    """For each index, return the length of the longest prefix of `text[index:]` in `source`."""
    lengths, end = [], 0
    for start in range(len(text)):
        end = max(end, start)  # a suffix of the previous match is also a match
        while end < len(text) and text[start : end + 1] in source:
            end += 1
        lengths.append(end - start)
    return lengths


def _find_candidate_substrings(text: str, corpus: str) -> str:
    """Return the substrings of `corpus` whose n-gram hashes all occur in `text`, joined."""
    is_in_text = np.zeros(1 << HASH_BITS, bool)
    is_in_text[_hash_ngrams(text)] = True
    substrings: set[str] = set()
    for start in range(0, len(corpus), CHUNK_SIZE):
        chunk = corpus[start : start + CHUNK_SIZE + len(text)]  # overlaps, so no match is cut
        hits = is_in_text.take(_hash_ngrams(chunk))
        runs = np.flatnonzero(np.diff(hits, prepend=False, append=False)).reshape(-1, 2)
        substrings.update(chunk[low : high + MIN_MATCH_LENGTH - 1] for low, high in runs.tolist())
    separator = next(chr(code) for code in range(len(text) + 1) if chr(code) not in text)
    return separator.join(substrings)


def _hash_ngrams(text: str) -> Array:
    """Return a hash of the 8-gram at each index, built by doubling from 1-, 2- and 4-grams."""
    hashes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    for span, multiplier in (1, 0x9E3779B1), (2, 0x85EBCA77), (4, 0xC2B2AE3D):
        hashes = hashes[:-span] * np.uint32(multiplier) + hashes[span:]
    return hashes * np.uint32(0x27D4EB2F) >> 32 - HASH_BITS


def _find_unknown_words(words: set[str], corpus: str) -> set[str]:
    # Each chunk ends at whitespace or after a marker, so that it cuts no word.
    marker = re.escape(END_OF_TEXT)
    for chunk in re.finditer(rf"(?s).{{1,{CHUNK_SIZE}}}\S*?(?:{marker}|\s|\Z)", corpus):
        if not words:
            break
        distinct_words = set(chunk[0].replace(END_OF_TEXT, " ").split())
        words = words.difference(_split_words(" ".join(distinct_words)))
    return words


def _split_words(text: str) -> list[str]:
    """Return the runs of letters, digits and combining marks. `\\w` would split at a mark."""
    text = text.replace(END_OF_TEXT, " ")
    for character in set(text):
        if unicodedata.category(character)[0] not in "LMN":
            text = text.replace(character, " ")
    return text.split()
