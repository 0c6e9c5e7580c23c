"""From a corpus to training and validation text, to token ids, to batches.

A corpus of examples takes the same path, with the classes in `sft_data.py`.
"""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minigpt.errors import MinigptError
from minigpt.formats import load_tokenizer
from minigpt.kernels import Array
from minigpt.text import (
    END_OF_TEXT,
    Corpus,
    Tokenizer,
    create_corpus,
    read_corpus,
    read_corpus_v1,
    shuffle_documents,
    shuffle_sorted_lists,
    split_corpus,
    split_corpus_v1,
)
from minigpt.text.normalization import iter_chunks
from minigpt.training.arguments import CorpusSource
from minigpt.training.batches import BATCH_STREAM, Batch
from minigpt.training.config import DatasetSize, TrainingConfig
from minigpt.training.sft_data import (
    MIN_LEAKED_LENGTH,
    ExampleDataset,
    ExampleSplits,
    create_example_splits,
    join_examples,
    tokenize_examples,
)
from minigpt.validation import format_option

logger = logging.getLogger(__name__)

GOLDEN_RATIO = (5**0.5 - 1) / 2

type Splits = TextSplits | ExampleSplits
type Dataset = TokenDataset | ExampleDataset


@dataclass(frozen=True)
class TokenDataset:
    """The token ids of the training text and of the validation text."""

    train: Array
    val: Array

    @property
    def size(self) -> DatasetSize:
        val_count = len(self.val)
        return DatasetSize(
            train_tokens=len(self.train), val_tokens=val_count, val_targets=val_count
        )

    @property
    def preview_ids(self) -> Array:
        """The ids from which samples and attention maps start."""
        return self.val

    def get_batches(self, config: TrainingConfig, step: int, sampling: str) -> list[Batch]:
        return [self.get_batch(config, step, sampling)]  # all rows have one length

    def get_validation_batches(self, context: int, max_tokens: int) -> list[Batch]:
        return [self.get_validation_batch(context, max_tokens)]

    def get_batch(self, config: TrainingConfig, step: int, sampling: str = "random") -> Batch:
        """Return the global batch of `step`, which depends on the seed and the step alone."""
        row_count, offset_count = config.global_batch_size, len(self.train) - config.context
        if sampling == "random":
            generator = np.random.default_rng([config.seed, step, BATCH_STREAM])
            offsets = generator.integers(offset_count, size=row_count)
        else:  # a low-discrepancy sequence: each offset falls in one of the widest gaps so far
            phase = np.random.default_rng([config.seed, BATCH_STREAM]).random()
            fractions = (phase + GOLDEN_RATIO * (step * row_count + np.arange(row_count))) % 1
            offsets = (fractions * offset_count).astype(np.int64)
        return _gather_sequences(self.train, offsets, config.context)

    def get_validation_batch(self, context: int, max_tokens: int) -> Batch:
        """Return all non-overlapping sequences or, above `max_tokens`, an evenly spaced subset."""
        sequence_count = (len(self.val) - 1) // context
        row_count = min(sequence_count, max(max_tokens // context, 1))
        offsets = np.arange(row_count) * sequence_count // row_count * context
        return _gather_sequences(self.val, offsets, context)


@dataclass(frozen=True)
class TextSplits:
    name: str
    attribution: str
    train: str
    val: str
    split: str | None  # None if `val` is a separate corpus
    is_legacy: bool = False  # in checkpoint format 1, END_OF_TEXT does not end a document

    def compute_checksums(self) -> dict[str, str]:
        """Return checksums that identify the texts, whatever their paths and encodings."""
        if self.split is None:
            return {"corpus": _hash_texts(self.train), "val": _hash_texts(self.val)}
        return {"corpus": _hash_texts(self.train, self.val), "val": ""}

    def count_val_bytes(self) -> int:
        """Count the UTF-8 bytes of the validation text. The end of a document counts as one."""
        marker_count = 0 if self.is_legacy else self.val.count(END_OF_TEXT)
        return len(self.val.encode()) - marker_count * (len(END_OF_TEXT) - 1)


def read_splits(
    source: CorpusSource,
    output_directory: Path,
    *,
    val: CorpusSource | None,
    split: str | None,
    corpus_format: str | None,
    text_field: str | None,
    encoding: str | None,
) -> Splits:
    """Read the corpus, and either split it or read `val`. The parameters are those of `train`."""

    def read(name: str, source: CorpusSource, other_source: CorpusSource | None) -> Corpus:
        if not isinstance(source, str):
            return create_corpus(source, name, corpus_format, text_field)
        return read_corpus(
            source,
            encoding,
            corpus_format=corpus_format,
            text_field=text_field,
            exclude=[x for x in (str(output_directory), other_source) if isinstance(x, str)],
            allow_examples=True,
        )

    def shuffle_lists(text: str, name: str) -> str:
        keeps_order = corpus_format == "text" or split == "tail"
        return text if keeps_order else shuffle_sorted_lists(text, name)

    corpus = read("corpus", source, val)
    val_corpus = None if val is None else read("val", val, source)
    if corpus.examples or (val_corpus and val_corpus.examples):
        return create_example_splits(corpus, val_corpus, split or "interleaved")
    if val_corpus is None:
        split = split or ("tail" if corpus.is_builtin else "interleaved")
        train_text, val_text = split_corpus(shuffle_lists(corpus.text, corpus.name), split)
        return TextSplits(corpus.name, corpus.attribution, train_text, val_text, split)
    train_text = _remove_leaked_text(corpus.text, val_corpus.text)
    train_text = shuffle_documents(shuffle_lists(train_text, corpus.name))
    val_text = shuffle_documents(shuffle_lists(val_corpus.text, val_corpus.name))
    return TextSplits(corpus.name, corpus.attribution, train_text, val_text, split=None)


def read_legacy_texts(path_or_name: str, val: str | None, encoding: str | None) -> TextSplits:
    """Read the texts of a run that began in checkpoint format 1."""
    corpus = read_corpus_v1(path_or_name, encoding)
    if val is None:
        return TextSplits(
            corpus.name, corpus.attribution, *split_corpus_v1(corpus.text), "tail", True
        )
    val_text = read_corpus_v1(val, encoding).text
    return TextSplits(corpus.name, corpus.attribution, corpus.text, val_text, None, is_legacy=True)


def create_tokenizer(option: str, splits: Splits) -> Tokenizer:
    """Return the tokenizer for `option`: char, bpe:SIZE, or a model whose tokenizer to load."""
    train_text, val_text = (
        part if isinstance(part, str) else join_examples(part)
        for part in (splits.train, splits.val)
    )
    has_documents = END_OF_TEXT in train_text or END_OF_TEXT in val_text
    if option == "char":
        # An empty corpus gets its error from `ensure_min_length`.
        return Tokenizer.characters(train_text, val_text or " ", end_of_text=has_documents)
    prefix, _, size = option.partition(":")
    if prefix != "bpe":
        return load_tokenizer(option)
    if not size.isdecimal():
        raise MinigptError(
            f"{format_option('tokenizer', option)} needs a vocabulary size, as in bpe:1000"
        )
    return Tokenizer.train_bpe(train_text, int(size), end_of_text=has_documents)


def tokenize_splits(splits: Splits, tokenizer: Tokenizer) -> Dataset:
    if isinstance(splits, ExampleSplits):
        return tokenize_examples(splits, tokenizer)
    encode = tokenizer.encode_array if splits.is_legacy else tokenizer.encode_documents
    return TokenDataset(encode(splits.train), encode(splits.val))


def ensure_min_length(dataset: TokenDataset, texts: TextSplits, context: int) -> TokenDataset:
    """Return `dataset` with at least one sequence and its last target in each part, or raise."""
    train_length, val_length, min_length = len(dataset.train), len(dataset.val), context + 1
    if min(train_length, val_length) >= min_length:
        return dataset
    hint = f"add text or lower {format_option('context')}"
    if texts.split is not None:
        if train_length + val_length > 10 * context:
            # A cut at a line end left less than a tenth for validation.
            return TokenDataset(*np.split(np.append(dataset.train, dataset.val), [-min_length]))
        raise MinigptError(
            f"{texts.name} is too short: it has {train_length + val_length:,} tokens and needs "
            f"{10 * context + 1:,}, so that the tenth for validation has {min_length:,} for a "
            f"context of {context}; {hint}, or give {format_option('val')}"
        )
    name, length = texts.name, train_length
    if train_length >= min_length:
        name, length = format_option("val"), val_length
    raise MinigptError(
        f"{name} is too short: it has {length:,} tokens and needs {min_length:,} "
        f"for a context of {context}; {hint}"
    )


def _remove_leaked_text(train_text: str, val_text: str) -> str:
    """Remove from `train_text` copies of `val_text`, and of its documents."""
    length = len(train_text)
    val_body = val_text.removesuffix(END_OF_TEXT).strip()
    # A text that occurs many times is a pattern of the corpus, and not a copy of a part of it.
    if len(val_body) >= MIN_LEAKED_LENGTH and train_text.count(val_body) == 1:
        train_text = train_text.replace(val_body, "")
    if END_OF_TEXT in train_text:
        val_documents = map(str.strip, val_text.split(END_OF_TEXT))
        leaked = {document for document in val_documents if len(document) >= MIN_LEAKED_LENGTH}
        train_text = "".join(
            document + END_OF_TEXT
            for document in train_text.split(END_OF_TEXT)
            if (body := document.strip()) and body not in leaked
        )
    if removed_count := length - len(train_text):
        logger.warning(
            "the corpus repeats text of %s; %s characters are excluded from training",
            format_option("val"),
            f"{removed_count:,}",
        )
    return train_text


def _gather_sequences(tokens: Array, offsets: Array, context: int) -> Batch:
    rows = tokens[offsets[:, None] + np.arange(context + 1)].astype(np.int64)
    return Batch(rows[:, :-1], rows[:, 1:])


def _hash_texts(*texts: str) -> str:
    digest = hashlib.sha256()
    for text in texts:
        for chunk in iter_chunks(text):
            digest.update(chunk.encode())
    return digest.hexdigest()
