"""Prefill and decode passes: next-token logits for a batch of growing sequences."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from minigpt import nn
from minigpt.autograd import Tensor, call_without_grad, wrap_array
from minigpt.errors import MinigptError
from minigpt.generation.sequence import SequenceState, SlidingWindow
from minigpt.kernels import Array
from minigpt.models import CausalLM, KVCache, ReplayedModel, is_unmodified, supports_cache

MAX_PADDING = 16  # positions per row; more would cost as much as a separate forward pass
MIN_REPLAYED_STEPS = 6  # fewer do not repay checking and recording the model
MAX_BATCH_TOKENS = 2048  # positions per forward pass, which bounds the activation memory

_get_training_flag = attrgetter("training")


class Chunk(NamedTuple):
    """The input of one sequence to a forward pass."""

    row: int
    ids: list[int]
    past_length: int | None  # the cached positions before `ids`; None to run without the cache


class ModelRunner:
    """Runs a model in eval mode on up to `batch_size` sequences, each with a row of one KV cache.

    Unless `supports_cache(model)`, there is no cache, and every step calls `model(ids)` on
    unpadded windows. Such a model may not be causal, so only its last position is used.
    """

    def __init__(
        self,
        model: nn.Module,
        window: SlidingWindow,
        batch_size: int,
        capacity: int,
        use_cache: bool = True,
    ) -> None:
        self._set_model(model)
        self.window, self.supports_cache = window, supports_cache(model)
        has_cache = use_cache and self.supports_cache
        capacity = min(capacity, window.size)
        self.cache: KVCache | None = (
            self.model.new_cache(batch_size, capacity) if has_cache else None
        )
        self._window_starts = [0] * batch_size  # the position of each row's first cached token
        self._view_rows, self._view = list(range(batch_size)), self.cache

    def with_model(self, model: CausalLM) -> Self:
        """Return a runner that shares this cache, for a model with the same config and dtype."""
        runner = copy.copy(self)
        runner._set_model(model)
        return runner

    def compute_logits(
        self, sequences: Mapping[int, SequenceState], position_count: int = 1
    ) -> dict[int, Array]:
        """Return, by row, the logits [position_count, V] of each sequence's last positions."""
        if any(map(_get_training_flag, self._modules)):  # can change while a stream is suspended
            self._set_model(nn.get_eval_model(self.model))
        self._step_count += 1
        if self._step_count > 1 and not self._is_replay_checked:
            self._enable_replay(sequences.values())
        source_rows = _find_duplicate_prompts(sequences) if len(sequences) > 1 else {}
        cached_lengths = [] if self.cache is None else self.cache.lengths.tolist()
        chunks = [
            self._get_uncached_chunk(row, sequence, position_count, cached_lengths)
            for row, sequence in sequences.items()
            if row not in source_rows
        ]
        logits = {}
        for batch in [chunks] if len(chunks) == 1 else self._batch_chunks(chunks):
            batch_logits = call_without_grad(self._run_forward, batch, position_count)
            for index, chunk in enumerate(batch):
                logits[chunk.row] = batch_logits[index]
        for row, source_row in source_rows.items():
            logits[row] = logits[source_row]
            if self.cache is not None:
                self.cache.copy_row(source_row, row)
                self._window_starts[row] = self._window_starts[source_row]
        return logits

    def truncate_cache(self, row: int, length: int) -> None:
        """Discard the keys and values of the row's sequence at positions >= `length`."""
        cached_length = max(length - self._window_starts[row], 0)
        if self.cache is not None and self.cache.lengths[row] > cached_length:
            self.cache.select([row]).rewind(cached_length)

    def _set_model(self, model: nn.Module) -> None:
        self.model: Any = model  # a CausalLM if `supports_cache`
        self._modules = [module for _, module in model.named_modules()]
        self._replayed_model: ReplayedModel | None = None
        self._step_count, self._is_replay_checked = 0, False

    def _get_uncached_chunk(
        self, row: int, sequence: SequenceState, position_count: int, cached_lengths: list[int]
    ) -> Chunk:
        """Return the window's tokens that are not cached, and at least `position_count` of them."""
        length = len(sequence)
        start = self.window.get_start(length)
        if self.cache is None or (start and self.window.stride == 1):  # no key would be reused
            ids = sequence.get_tokens_from(start)
            return Chunk(row, self.window.restore_prefix(ids) if start else ids, None)
        past_length = min(cached_lengths[row], length - position_count - start)
        if self._window_starts[row] != start:  # every position has changed, so every key is stale
            self._window_starts[row], past_length = start, 0
        if past_length < cached_lengths[row]:
            self.truncate_cache(row, start + past_length)
        ids = sequence.get_tokens_from(start + past_length)
        if start:
            ids = self.window.restore_prefix(ids, past_length)
        return Chunk(row, ids, past_length)

    def _batch_chunks(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        capacity = self.window.size if self.cache is None else self.cache.capacity
        return batch_chunks(chunks, capacity, MAX_PADDING if self.supports_cache else 0)

    def _run_forward(self, batch: list[Chunk], position_count: int) -> Array:
        """Return logits [B, position_count, V]. The causal mask hides the padding on the right."""
        ids = pad_chunks(batch)
        seq_len = ids.shape[1]
        if not self.supports_cache:
            return call_model(self.model, ids, 1)[:, -1:].copy()  # a view would retain [B, T, V]
        cache = None if batch[0].past_length is None else self._select_cache_rows(batch)
        if seq_len == position_count:
            return self._run_decode_step(ids, cache)
        is_sliding = cache is None and ids.shape == (1, self.window.size) and position_count == 1
        if is_sliding and self._replayed_model:
            return self._replayed_model.compute_window_logits(ids)
        # Chunked prefill (Agrawal et al., 2023). A chunk of this length is alone in its batch.
        while cache is not None and ids.shape[1] >= MAX_BATCH_TOKENS + position_count:
            self.model.features(ids[:, :MAX_BATCH_TOKENS], cache)
            ids = ids[:, MAX_BATCH_TOKENS:]
        features = self.model.features(ids, cache).data  # [B, T, C]
        pad_counts = [seq_len - len(chunk.ids) for chunk in batch]
        if cache is not None and pad_counts[-1]:
            cache.rewind(cache.lengths - pad_counts)
        ends = ids.shape[1] - np.array(pad_counts)[:, None]
        last_features = features[np.arange(len(ids))[:, None], ends + np.arange(-position_count, 0)]
        logits: Array = self.model.logits(wrap_array(last_features)).data
        return logits

    def _run_decode_step(self, ids: Array, cache: KVCache | None) -> Array:
        if cache is not None and self._replayed_model:
            return self._replayed_model.compute_logits(ids, cache)
        logits: Array = self.model.logits(self.model.features(ids, cache)).data
        return logits

    def _enable_replay(self, sequences: Iterable[SequenceState]) -> None:
        """Decide after the prefill, so that it does not delay the first token."""
        steps_left = max(sequence.max_length - len(sequence) for sequence in sequences)
        self._is_replay_checked = steps_left >= MIN_REPLAYED_STEPS
        if self._is_replay_checked and self.supports_cache and is_unmodified(self.model):
            self._replayed_model = ReplayedModel(self.model)

    def _select_cache_rows(self, batch: list[Chunk]) -> KVCache | None:
        """Return a view of the batch's rows. Consecutive decode steps reuse it."""
        rows = [chunk.row for chunk in batch]
        if self.cache is not None and rows != self._view_rows:
            self._view_rows, self._view = rows, self.cache.select(rows)
        return self._view


def batch_chunks(chunks: list[Chunk], capacity: int, max_padding: int) -> Iterator[list[Chunk]]:
    """Yield lists of chunks that can share a forward pass, each in descending length."""
    chunks = sorted(chunks, key=lambda chunk: (chunk.past_length is None, -len(chunk.ids)))
    batch = chunks[:1]
    for chunk in chunks[1:]:
        seq_len = len(batch[0].ids)
        if (
            (chunk.past_length is None) != (batch[0].past_length is None)
            or seq_len - len(chunk.ids) > max_padding
            or seq_len * (len(batch) + 1) > MAX_BATCH_TOKENS
            or seq_len + (chunk.past_length or 0) > capacity
        ):
            yield batch
            batch = []
        batch.append(chunk)
    if batch:
        yield batch


def pad_chunks(batch: list[Chunk]) -> Array:
    """Return ids [B, T], padded on the right to the length of the first chunk."""
    seq_len = len(batch[0].ids)
    return np.array([chunk.ids + [0] * (seq_len - len(chunk.ids)) for chunk in batch])


def call_model(model: nn.Module, ids: Array, position_count: int) -> Array:
    """Return any module's logits for ids [B, T]: at all positions, or the last `position_count`."""
    if not hasattr(model, "forward") and type(model).__call__ is nn.Module.__call__:
        raise MinigptError(f"{type(model).__name__} has no forward; define one that returns logits")
    logits = model(ids)
    valid_shapes = ids.shape, (len(ids), position_count)
    if not (isinstance(logits, Tensor) and logits.shape[:-1] in valid_shapes):
        actual = f"shape {logits.shape}" if isinstance(logits, Tensor) else type(logits).__name__
        raise MinigptError(
            f"{type(model).__name__}.forward must map ids of shape {ids.shape} to a Tensor of "
            f"logits [batch, time, vocabulary], got {actual}"
        )
    if not isinstance(model, CausalLM) and (max_id := ids.max()) >= logits.shape[-1]:
        raise MinigptError(
            f"{type(model).__name__}.forward returns {logits.shape[-1]} logits for a position, but "
            f"its input has the id {max_id}; return a logit for each token of the tokenizer"
        )
    return logits.data


def _find_duplicate_prompts(sequences: Mapping[int, SequenceState]) -> dict[int, int]:
    """Map each row that awaits prefill to an earlier row with the same prompt, if there is one."""
    first_rows: dict[tuple[int, ...], int] = {}
    source_rows = {
        row: first_rows.setdefault(tuple(sequence.tokens), row)
        for row, sequence in sequences.items()
        if len(sequence.tokens) == sequence.prompt_length
    }
    return {row: source_row for row, source_row in source_rows.items() if row != source_row}
