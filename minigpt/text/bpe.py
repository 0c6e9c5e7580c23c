"""Byte-level BPE (Sennrich et al., 2016; Radford et al., 2019), and chunked subword encoding."""

import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy import tokenizers

from minigpt.kernels import Array
from minigpt.text.normalization import (
    CHUNK_SIZE,
    create_normalizer,
    iter_chunks,
    iter_word_aligned_chunks,
)

logger = logging.getLogger(__name__)

MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 256, 1_000_000  # every byte is a token
TRAINING_CHUNK_SIZE = 256  # characters; training time is quadratic in the length of a word
BATCH_CHARACTERS = 8 * CHUNK_SIZE  # `tokenizers` needs about 100 bytes of memory per character
BOUNDARY_CONTEXT = 256  # characters on each side of a chunk boundary that are checked
PROGRESS_INTERVAL = 10_000_000  # characters


class Segment(NamedTuple):
    """A text to encode, and the special tokens that go before and after its ids."""

    text: str
    prefix_ids: Sequence[int] = ()
    suffix_ids: Sequence[int] = ()


def set_byte_level(backend: tokenizers.Tokenizer, add_prefix_space: bool) -> None:
    """Give `backend` GPT-2's pre-tokenizer and decoder."""
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()


def train_byte_level_bpe(
    documents: Iterable[str], vocab_size: int, total_length: int
) -> tokenizers.Tokenizer:
    """Learn up to `vocab_size` tokens. `total_length`, in characters, is for the progress log."""

    def iter_training_chunks() -> Iterator[str]:
        progress = _ProgressLogger("counting words for the BPE", total_length)
        for document in documents:
            for chunk in _iter_bounded_chunks(document, TRAINING_CHUNK_SIZE):
                yield chunk
                progress.advance(len(chunk))

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    set_byte_level(backend, add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(iter_training_chunks(), trainer)
    backend.normalizer = create_normalizer()
    return backend


def encode_subwords(
    segments: Iterable[Segment], backend: tokenizers.Tokenizer, dtype: np.dtype, total_length: int
) -> Array:
    """Concatenate the ids of `segments`, in batches so that working memory stays bounded."""
    ids = array(dtype.char)
    progress = _ProgressLogger("tokenizing", total_length)
    chunks = (chunk for segment in segments for chunk in _split_segment(segment, backend))
    for batch in _batch_segments(chunks):
        texts = [segment.text for segment in batch]
        for segment, encoding in zip(batch, _encode_batch(backend, texts), strict=True):
            ids.fromlist([*segment.prefix_ids, *encoding.ids, *segment.suffix_ids])
            progress.advance(len(segment.text))
    return np.frombuffer(ids, dtype)


def _encode_batch(backend: tokenizers.Tokenizer, texts: list[str]) -> list[tokenizers.Encoding]:
    if len(texts) == 1:  # a prompt does not start the library's thread pool
        return [backend.encode(texts[0], add_special_tokens=False)]
    return backend.encode_batch_fast(texts, add_special_tokens=False)


def _split_segment(segment: Segment, backend: tokenizers.Tokenizer) -> Iterator[Segment]:
    """Split a long segment at boundaries where splitting does not change its ids."""
    text, prefix_ids = segment.text, segment.prefix_ids
    start = end = 0
    if len(text) > CHUNK_SIZE:
        for chunk in _iter_bounded_chunks(text, CHUNK_SIZE):
            end += len(chunk)
            if end < len(text) and _is_token_boundary(backend, text, end):
                yield Segment(text[start:end], prefix_ids)
                start, prefix_ids = end, ()
    yield Segment(text[start:], prefix_ids, segment.suffix_ids)


def _is_token_boundary(backend: tokenizers.Tokenizer, text: str, index: int) -> bool:
    def encode(start: int, end: int) -> list[int]:
        return backend.encode(text[start:end], add_special_tokens=False).ids

    start, end = max(index - BOUNDARY_CONTEXT, 0), index + BOUNDARY_CONTEXT
    return encode(start, index) + encode(index, end) == encode(start, end)


def _iter_bounded_chunks(text: str, size: int) -> Iterator[str]:
    """Yield word-aligned chunks. A run without whitespace is split every `4 * size` characters."""
    for chunk in iter_word_aligned_chunks(text, size):
        yield from iter_chunks(chunk, 4 * size)


def _batch_segments(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    batch, character_count = [], 0
    for segment in segments:
        batch.append(segment)
        character_count += len(segment.text) + 16  # even an empty encoding takes memory
        if character_count >= BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


class _ProgressLogger:
    """Logs the completed percentage once per PROGRESS_INTERVAL characters."""

    def __init__(self, description: str, total: int) -> None:
        self.description, self.total, self.completed = description, total, 0

    def advance(self, character_count: int) -> None:
        self.completed += character_count
        if self.completed % PROGRESS_INTERVAL < character_count:
            logger.info("%s: %d%%", self.description, 100 * self.completed // self.total)
