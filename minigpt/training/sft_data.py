"""Supervised fine-tuning (SFT): from examples to token ids, to batches with a loss mask.

Each example has a row of its own, so none attends to another. A step takes examples of similar
length, and pads them on the right, where the causal mask hides the padding.
"""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minigpt.errors import MinigptError
from minigpt.functional import IGNORE_INDEX
from minigpt.kernels import Array
from minigpt.text import (
    END_OF_TEXT,
    Corpus,
    Example,
    Tokenizer,
    encode_chat_with_mask,
    get_chat_template,
    oov,
    split_examples,
)
from minigpt.training.batches import BATCH_STREAM, Batch
from minigpt.training.config import DatasetSize, TrainingConfig
from minigpt.validation import format_option

logger = logging.getLogger(__name__)

MAX_PADDING_FRACTION = 0.1
LENGTH_JITTER = 0.1  # varies which examples share a step, from one epoch to the next
MAX_LISTED_LOCATIONS = 3
PROGRESS_INTERVAL = 20_000  # examples; about ten seconds
MIN_LEAKED_LENGTH = 200  # characters; a shorter text can occur in both parts by chance


@dataclass(frozen=True)
class ExampleSplits:
    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    split: str | None  # None if `val` is a separate corpus
    attribution: str = ""

    @property
    def has_messages(self) -> bool:
        return not isinstance(self.train[0].prompt, str)

    def compute_checksums(self) -> dict[str, str]:
        if self.split is None:
            return {"corpus": _hash_examples(self.train), "val": _hash_examples(self.val)}
        return {"corpus": _hash_examples([*self.train, *self.val]), "val": ""}

    def count_val_bytes(self) -> int:
        """Count the UTF-8 bytes of the validation answers. An end token counts as one."""
        answers = [example.completion for example in self.val]
        chats = (example.prompt for example in self.val if not isinstance(example.prompt, str))
        answers += [m["content"] for chat in chats for m in chat if m["role"] == "assistant"]
        return sum(len(answer.encode()) + 1 for answer in answers)


class EncodedExample(NamedTuple):
    ids: Array  # [T + 1]
    is_counted: Array  # [T + 1]: whether the token belongs to an answer


@dataclass
class ExampleDataset:
    train: list[EncodedExample]
    val: list[EncodedExample]
    _epoch_cache: dict[tuple[int, ...], list[Array]] = field(default_factory=dict, repr=False)

    @cached_property
    def size(self) -> DatasetSize:
        train_lengths, val_lengths = _get_lengths(self.train), _get_lengths(self.val)
        return DatasetSize(
            train_tokens=int(train_lengths.sum()),
            val_tokens=int(val_lengths.sum()),
            val_targets=sum(int(example.is_counted[1:].sum()) for example in self.val),
            train_examples=len(self.train),
            val_examples=len(self.val),
            max_length=int(max(train_lengths.max(), val_lengths.max())),
        )

    @property
    def preview_ids(self) -> Array:
        return self.val[0].ids

    def get_batches(self, config: TrainingConfig, step: int, sampling: str = "") -> list[Batch]:
        """Return the rows of `step`, which depend on the seed and the step alone.

        Each epoch reads each example once, whatever `sampling` is.
        """
        steps_per_epoch = math.ceil(len(self.train) / config.global_batch_size)
        epoch, index = divmod(step, steps_per_epoch)
        if (key := (config.seed, epoch, steps_per_epoch)) not in self._epoch_cache:
            self._epoch_cache = {key: self._plan_epoch(*key)}
        examples = [self.train[i] for i in self._epoch_cache[key][index]]
        return list(_pad_examples(examples, config.max_batch_tokens))

    def get_validation_batches(self, context: int, max_tokens: int) -> list[Batch]:
        """Return all examples or, above `max_tokens`, a subset that is evenly spaced by length."""
        count = len(self.val)
        subset_count = min(max(count * max_tokens // self.size.val_tokens, 1), count)
        ranks = (2 * np.arange(subset_count) + 1) * count // (2 * subset_count)
        indices = _get_lengths(self.val).argsort(stable=True)[ranks]
        return list(_pad_examples([self.val[index] for index in indices], None))

    def _plan_epoch(self, seed: int, epoch: int, step_count: int) -> list[Array]:
        """Return the indices of each step's examples."""
        generator = np.random.default_rng([seed, epoch, BATCH_STREAM])
        jitter = generator.uniform(1, 1 + LENGTH_JITTER, len(self.train))
        steps = np.array_split((_get_lengths(self.train) * jitter).argsort(stable=True), step_count)
        return [steps[index] for index in generator.permutation(step_count)]


def create_example_splits(corpus: Corpus, val_corpus: Corpus | None, split: str) -> ExampleSplits:
    """Split the examples of `corpus`, or pair them with those of `val_corpus`."""
    if val_corpus is None:
        train, val = split_examples(corpus.examples, split)
        if not train:
            raise MinigptError(
                f"{corpus.name} has only one distinct record, so none can be held out; "
                f"add records, or give {format_option('val')}"
            )
        return ExampleSplits(corpus.name, train, val, split)
    if not (corpus.examples and val_corpus.examples):
        raise MinigptError(
            f"one of the corpus and {format_option('val')} has fine-tuning records, and the other "
            "has text; give both in the same form"
        )
    leaked = {e for e in val_corpus.examples if len(join_examples([e])) >= MIN_LEAKED_LENGTH}
    train = [example for example in corpus.examples if example not in leaked]
    if not train:
        raise MinigptError(f"{format_option('val')} has every record of the corpus; give others")
    if leaked_count := len(corpus.examples) - len(train):
        logger.warning(
            "the corpus repeats records of %s; %s are excluded from training",
            *(format_option("val"), f"{leaked_count:,}"),
        )
    return ExampleSplits(corpus.name, train, val_corpus.examples, split=None)


def ensure_end_token(tokenizer: Tokenizer, splits: ExampleSplits) -> Tokenizer:
    """Return a tokenizer with a token that ends an answer: its own, or else the newline."""
    if tokenizer.eos_id is not None:
        return tokenizer
    newline_ids = tokenizer.encode("\n") if tokenizer.normalize_text("\n") else []
    for example in (*splits.train, *splits.val):
        if len(newline_ids) != 1 or "\n" in example.completion.removesuffix("\n"):
            raise MinigptError(
                f"{example.location}: the tokenizer has no end token, and a newline cannot end "
                "this answer; write each answer on one line, or use a model trained on documents"
            )
    logger.warning("the tokenizer has no end token, so from now on a newline ends generation")
    return Tokenizer(tokenizer.backend, tokenizer.bos_id, newline_ids[0], tokenizer.hf_config)


def tokenize_examples(splits: ExampleSplits, tokenizer: Tokenizer) -> ExampleDataset:
    examples, encoded = [*splits.train, *splits.val], []
    with _limit_oov_warnings():
        for count, example in enumerate(examples, 1):
            encoded.append(_encode_example(example, tokenizer))
            if count % PROGRESS_INTERVAL == 0:
                logger.info("tokenizing: %d%%", 100 * count // len(examples))
    return ExampleDataset(encoded[: len(splits.train)], encoded[len(splits.train) :])


def check_example_lengths(
    dataset: ExampleDataset, splits: ExampleSplits, context: int, max_context: float
) -> None:
    """Reject examples that do not fit in `context`. The model has `max_context` positions."""
    lengths = _get_lengths([*dataset.train, *dataset.val])
    if not len(indices := np.flatnonzero(lengths > context)):
        return
    examples, indices = (
        [*splits.train, *splits.val],
        indices[(-lengths[indices]).argsort(stable=True)],
    )
    longest, *others = (examples[index].location for index in indices[:MAX_LISTED_LOCATIONS])
    max_length, hint = int(lengths.max()), "shorten or remove each"
    if max_length <= max_context:
        hint += f", or use {format_option('context', max_length)}"
    raise MinigptError(
        f"{longest}: the record is too long: it has {max_length:,} tokens, and the context is "
        f"{context:,}"
        + (f"; {len(indices):,} are too long in all (next: {'; '.join(others)})" if others else "")
        + f"; {hint}"
    )


def join_examples(examples: Sequence[Example]) -> str:
    """Return the examples as documents, from which to build a tokenizer."""
    return "".join(e.format_prompt() + e.completion + END_OF_TEXT for e in examples)


@contextmanager
def _limit_oov_warnings() -> Iterator[None]:
    """Log each kind of warning once, since every example could repeat it."""
    logged_formats: set[str] = set()

    def is_first(record: logging.LogRecord) -> bool:
        is_new = record.msg not in logged_formats
        logged_formats.add(record.msg)
        return is_new

    oov.logger.addFilter(is_first)
    try:
        yield
    finally:
        oov.logger.removeFilter(is_first)


def _encode_example(example: Example, tokenizer: Tokenizer) -> EncodedExample:
    """Encode the prompt as `generate` or `chat` does, so that training sees what they will."""
    try:
        if isinstance(example.prompt, str):
            start_id = tokenizer.eos_ids[0] if tokenizer.bos_id is None else tokenizer.bos_id
            prompt_ids = tokenizer.encode_prompt(example.prompt) or [start_id]
            answer_ids = tokenizer.encode_continuation(example.prompt, example.completion)
            if answer_ids[-1:] != [tokenizer.eos_id]:
                answer_ids.append(tokenizer.eos_ids[0])
            ids, mask = (
                prompt_ids + answer_ids,
                [False] * len(prompt_ids) + [True] * len(answer_ids),
            )
        elif get_chat_template(tokenizer) is None:
            raise MinigptError(
                f"'messages' needs a chat template; give {format_option('init')} a chat model, or "
                "write the records with 'prompt' and 'completion'"
            )
        else:
            reply = {"role": "assistant", "content": example.completion}
            ids, mask = encode_chat_with_mask(tokenizer, [*example.prompt, reply])
    except MinigptError as error:
        raise MinigptError(f"{example.location}: {error}") from None
    length = len(mask) - mask[::-1].index(True)  # no counted target reads a later token
    return EncodedExample(np.array(ids[:length], np.int32), np.array(mask[:length]))


def _get_lengths(examples: Sequence[EncodedExample]) -> Array:
    """Return the positions that each example needs. Its last token is only a target."""
    return np.array([len(example.ids) - 1 for example in examples])


def _pad_examples(examples: list[EncodedExample], max_tokens: int | None) -> Iterator[Batch]:
    """Yield batches, longest first, and start a new one before the padding gets too large."""
    rows: list[EncodedExample] = []
    token_count = 0
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        length = len(example.ids) - 1
        padded_count = (len(rows) + 1) * (len(rows[0].ids) - 1) if rows else length
        has_excess_padding = token_count + length <= (1 - MAX_PADDING_FRACTION) * padded_count
        if rows and (has_excess_padding or padded_count > (max_tokens or math.inf)):
            yield _stack_rows(rows)
            rows, token_count = [], 0
        rows.append(example)
        token_count += length
    yield _stack_rows(rows)


def _stack_rows(rows: list[EncodedExample]) -> Batch:
    ids = np.zeros((len(rows), len(rows[0].ids) - 1), np.int64)
    targets = np.full_like(ids, IGNORE_INDEX)
    for index, row in enumerate(rows):
        length = len(row.ids) - 1
        ids[index, :length] = row.ids[:-1]
        targets[index, :length] = np.where(row.is_counted[1:], row.ids[1:], IGNORE_INDEX)
    return Batch(ids, targets)


def _hash_examples(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(f"{example.format_prompt()}\0{example.completion}\0".encode())
    return digest.hexdigest()
