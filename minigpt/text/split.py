"""Splits a corpus into training text and validation text, and shuffles unordered documents."""

import logging
import math
import re
import unicodedata

import numpy as np

from minigpt.kernels import Array
from minigpt.text.sorted_lists import LINE_PATTERN, MIN_LINE_COUNT, is_sorted_list
from minigpt.text.tokenizer import END_OF_TEXT
from minigpt.validation import format_option, validate_choice

logger = logging.getLogger(__name__)

SPLITS = ("interleaved", "tail")
TRAIN_FRACTION = 0.9
MAX_UNIT_LENGTH = 1 << 17  # characters; bounds the search for a boundary
MAX_BLOCK_COUNT = 4096
JOIN_BATCH_COUNT = 64
_MARKER_PATTERN = re.compile(re.escape(END_OF_TEXT))


def split_corpus(text: str, split: str) -> tuple[str, str]:
    """Return `(train_text, val_text)`, of which the second is about a tenth of `text`.

    `tail` validates on the end of the text. `interleaved` validates on evenly spaced blocks, and
    shuffles the documents of both parts deterministically.
    """
    validate_choice("split", split, SPLITS)
    train_length = int(TRAIN_FRACTION * len(text))
    if split == "tail":
        index = _skip_marker(text, train_length)
        return text[:index], text[index:]
    document_ends = _find_ends(_MARKER_PATTERN, text)
    document_count = len(document_ends)
    cuts = np.array(_choose_cuts(text, len(text) - train_length, document_count), np.int64)
    # A span is a document, or the part of one between two cuts.
    edges = np.sort(np.concatenate([[0, len(text)], cuts, document_ends]))
    spans = np.stack([edges[:-1], edges[1:]], axis=1)
    is_val = cuts.searchsorted(spans[:, 0], "right") % 2 == 1
    # From sorted documents, a model would learn to continue the sequence.
    ranks = np.append(get_permutation(document_count), document_count)
    order = np.argsort(ranks[document_ends.searchsorted(spans[:, 0], "right")], stable=True)
    spans, is_val = spans[order], is_val[order]
    return _join_spans(text, spans[~is_val]), _join_spans(text, spans[is_val])


def get_permutation(count: int) -> Array:
    """Return a fixed permutation. Unlike a Generator's, it is the same in every NumPy version."""
    return np.random.RandomState(0).permutation(count)


def shuffle_documents(text: str) -> str:
    """Shuffle the documents of `text` deterministically. A plain text is unchanged."""
    return _shuffle_units(text, _find_ends(_MARKER_PATTERN, text))


def shuffle_sorted_lists(text: str, name: str) -> str:
    """Shuffle the lines of each document that is a sorted list. `name` is for the log."""
    ends = np.append(_find_ends(_MARKER_PATTERN, text) - len(END_OF_TEXT), len(text))
    spans = np.stack([np.append(0, ends[:-1] + len(END_OF_TEXT)), ends], axis=1)
    parts: list[str] = []
    copied_length = line_count = 0
    for start, end in spans[spans[:, 1] - spans[:, 0] > MIN_LINE_COUNT].tolist():
        if is_sorted_list(document := text[start:end]):
            document = document.removesuffix("\n") + "\n"
            line_ends = _find_ends(LINE_PATTERN, document)
            parts += text[copied_length:start], _shuffle_units(document, line_ends)
            copied_length, line_count = end, line_count + len(line_ends)
    if not parts:
        return text
    logger.info(
        "%s: shuffling %s lines that are in alphabetical order; to keep the order, use %s",
        *(name, f"{line_count:,}", format_option("corpus_format", "text")),
    )
    return "".join([*parts, text[copied_length:]])


def _find_ends(pattern: re.Pattern[str], text: str) -> Array:
    return np.fromiter((match.end() for match in pattern.finditer(text)), np.int64)


def _shuffle_units(text: str, ends: Array) -> str:
    """Shuffle the substrings that end at the indices `ends`. Any remainder stays last."""
    if not len(ends):
        return text
    spans = np.stack([np.append(0, ends[:-1]), ends], axis=1)
    return _join_spans(text, spans[get_permutation(len(spans))]) + text[ends[-1] :]


def _join_spans(text: str, spans: Array) -> str:
    """Concatenate `text[start:end]` for each row of `spans` [N, 2]."""
    result = ""
    for batch in np.array_split(spans, JOIN_BATCH_COUNT):
        # `+=` grows a string in place, whereas one `join` would hold a third copy of the corpus.
        result += "".join([text[start:end] for start, end in batch.tolist()])
    return result


def _choose_cuts(text: str, val_length: int, document_count: int) -> list[int]:
    """Return the start and the end of each validation block, in ascending order."""
    # More blocks represent the corpus better, and longer ones keep more of their context.
    block_count = math.ceil(math.sqrt(val_length) / 4)
    # Documents share no context, so a block can be as short as one of them.
    block_count = max(block_count, min(document_count // 10, MAX_BLOCK_COUNT))
    cuts: list[int] = []
    end = total_length = 0
    for block_index in range(block_count):
        # Each block compensates for the rounding of the blocks before it.
        length = val_length * (block_index + 1) // block_count - total_length
        if length <= 0:
            continue
        center = len(text) * (2 * block_index + 1) // (2 * block_count)
        start = max(_find_boundary(text, max(center - length // 2, 0), val_length), end)
        end = max(_find_boundary(text, min(start + length, len(text)), val_length), start)
        cuts += start, end
        total_length += end - start
    return cuts


def _find_boundary(text: str, index: int, val_length: int) -> int:
    """Return the nearer end of the document, else the line, else the word around `index`.

    A unit is cut only if it is too long for the validation text: a document has to fit four times,
    so that a few long documents are all represented.
    """
    for separators, max_length in (
        ([END_OF_TEXT], val_length // 4),
        ([END_OF_TEXT, "\n"], val_length),
        ([END_OF_TEXT, "\n", " "], max(val_length, 32)),
    ):
        max_length = min(max_length, MAX_UNIT_LENGTH)
        low, high = max(index - max_length - len(END_OF_TEXT), 0), index + max_length + 1
        start, end = low, min(high, len(text))
        for separator in separators:
            # A space belongs to the next word, as in a BPE token.
            offset = 0 if separator == " " else len(separator)
            if (found := text.rfind(separator, start, index)) >= 0:
                start = found + offset
            if (found := text.find(separator, max(index - len(separator) + 1, 0), end)) >= 0:
                end = found + offset
        if end - start <= max_length:
            return _skip_marker(text, start if index - start <= end - index else end)
    limit = min(index + 32, len(text))
    while index < limit and unicodedata.category(text[index]).startswith("M"):
        index += 1  # a combining mark stays with its letter
    return _skip_marker(text, index)


def _skip_marker(text: str, index: int) -> int:
    """Return `index`, or the end of the END_OF_TEXT that starts at it or contains it."""
    length = len(END_OF_TEXT)
    start = text.find(END_OF_TEXT, max(index - length + 1, 0), index + length)
    return index if start < 0 else start + length
