"""The log-probabilities of given tokens: of one long sequence, or of many continuations."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from minigpt import kernels, nn
from minigpt.autograd import call_without_grad, wrap_array
from minigpt.errors import MinigptError
from minigpt.functional.fused_losses import IGNORE_INDEX, MAX_LOGITS_PER_BLOCK
from minigpt.functional.ids import validate_ids
from minigpt.generation.decode import choose_batch_size
from minigpt.generation.model_runner import (
    MAX_BATCH_TOKENS,
    MAX_PADDING,
    Chunk,
    batch_chunks,
    call_model,
    pad_chunks,
)
from minigpt.generation.sequence import SlidingWindow, count_common_prefix
from minigpt.kernels import Array
from minigpt.models import CausalLM, KVCache, supports_cache

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 10
MIN_SHARED_LENGTH = 8  # tokens; a shorter common prefix saves less than smaller batches cost


class Continuation(NamedTuple):
    """Tokens to score after a context. Both are non-empty, and all but the last fit the model."""

    context_ids: list[int]
    target_ids: list[int]


class ContinuationScore(NamedTuple):
    logprob: float  # the sum over the target tokens
    is_greedy: bool  # whether each of them has the highest logit


def score_sequence(model: nn.Module, ids: Array, window: SlidingWindow, start: int = 1) -> Array:
    """Return the log-probability of each of `ids[start:]`, in windows that overlap by half."""
    scorer = _Scorer(model, len(ids) - start)
    batch_size = max(MAX_BATCH_TOKENS // window.size, 1)
    logprobs = []
    for _, windows in groupby(_iter_windows(ids, window, start), key=lambda w: len(w.inputs)):
        for batch in batched(windows, batch_size, strict=False):
            inputs, targets = zip(*batch, strict=True)
            logprobs.append(scorer.score_batch(np.stack(inputs), np.stack(targets)).logprobs)
    return np.concatenate(logprobs)


def score_continuations(
    model: nn.Module, continuations: Sequence[Continuation]
) -> list[ContinuationScore]:
    """Score in batches, and compute a prefix that several inputs share only once."""
    scorer = _Scorer(model, sum(len(each.target_ids) for each in continuations))
    requests = _sort_requests(continuations, scorer.supports_cache)
    independent: list[_Request] = []
    sharing: list[_Request] = []
    for index, request in enumerate(requests):
        is_sharing = any(each.shared_length for each in requests[index : index + 2])
        (sharing if is_sharing else independent).append(request)
    scores = scorer.score_requests(dict(enumerate(independent)), cache=None)
    if sharing:
        scores |= _score_with_shared_prefixes(scorer, sharing)
    return [scores[index] for index in range(len(continuations))]


class _Window(NamedTuple):
    inputs: Array  # [T]
    targets: Array  # [T]; IGNORE_INDEX where a token is not scored


class _TokenScores(NamedTuple):
    logprobs: Array  # [N], for the scored tokens of a batch in row-major order
    is_greedy: Array  # [N]


class _Request(NamedTuple):
    continuation_index: int
    input_ids: list[int]
    target_ids: list[int]  # predicted at the last positions of `input_ids`
    shared_length: int  # the leading positions whose keys and values the previous request has


class _Scorer:
    """Runs a model in eval mode, and logs its progress towards `token_count` scored tokens."""

    def __init__(self, model: nn.Module, token_count: int) -> None:
        self.model: Any = nn.get_eval_model(model)
        self.supports_cache = supports_cache(self.model)
        self._has_separate_head = self.supports_cache or (
            isinstance(self.model, CausalLM) and self.model.has_standard_head()
        )
        self._token_count, self._scored_count, self._report_time = token_count, 0, monotonic()

    def score_batch(self, ids: Array, targets: Array, cache: KVCache | None = None) -> _TokenScores:
        """Score targets [B, T], given ids [B, T] that continue the rows of `cache`."""
        is_scored = targets != IGNORE_INDEX
        target_ids, losses, greedy_ids = targets[is_scored], list[float](), list[int]()

        def score_blocks() -> None:
            for logits in self._iter_logits(ids, is_scored, cache):
                block_ids = target_ids[len(losses) : len(losses) + len(logits)]
                block_ids = validate_ids(block_ids, logits.shape[1])
                greedy_ids.extend(logits.argmax(axis=1).tolist())
                losses.extend(kernels.cross_entropy_(logits, block_ids, 1).tolist())

        call_without_grad(score_blocks)
        if not math.isfinite(total := sum(losses)):
            raise MinigptError(f"the loss is {total}; the model's weights are corrupt")
        self._scored_count += len(losses)
        if monotonic() - self._report_time >= PROGRESS_INTERVAL_SECONDS:
            logger.info("scoring: %d%%", 100 * self._scored_count // self._token_count)
            self._report_time = monotonic()
        return _TokenScores(-np.array(losses), target_ids == greedy_ids)

    def score_requests(
        self, requests: dict[int, _Request], cache: KVCache | None
    ) -> dict[int, ContinuationScore]:
        """Score requests, by row of `cache`, which holds their shared prefixes."""
        chunks = [
            Chunk(row, request.input_ids[request.shared_length :], request.shared_length)
            for row, request in requests.items()
        ]
        capacity = cache.capacity if cache else max((len(c.ids) for c in chunks), default=0)
        scores = {}
        for batch in batch_chunks(chunks, capacity, MAX_PADDING if self.supports_cache else 0):
            ids = pad_chunks(batch)
            targets = np.full_like(ids, IGNORE_INDEX)
            for row_targets, chunk in zip(targets, batch, strict=True):
                target_ids = requests[chunk.row].target_ids
                row_targets[len(chunk.ids) - len(target_ids) : len(chunk.ids)] = target_ids
            rows = [chunk.row for chunk in batch]
            logprobs, is_greedy = self.score_batch(ids, targets, cache and cache.select(rows))
            end = 0
            for row in rows:
                start, end = end, end + len(requests[row].target_ids)
                score = ContinuationScore(
                    logprobs[start:end].sum().item(), all(is_greedy[start:end])
                )
                scores[requests[row].continuation_index] = score
        return scores

    def _iter_logits(self, ids: Array, is_scored: Array, cache: KVCache | None) -> Iterator[Array]:
        """Yield blocks of logits [N, V] for the scored positions. The caller may overwrite them."""
        if not self._has_separate_head:
            yield call_model(self.model, ids, ids.shape[1])[is_scored]
            return
        features = self.model.features(ids, cache).data[is_scored]  # [N, C]
        block_size = max(MAX_LOGITS_PER_BLOCK // self.model.config.vocab_size, 1)
        for start in range(0, len(features), block_size):
            yield self.model.logits(wrap_array(features[start : start + block_size])).data


def _iter_windows(ids: Array, window: SlidingWindow, first_target: int) -> Iterator[_Window]:
    """Yield windows with a stride of half the context, which score `ids[first_target:]` once."""
    half_size = window.size // 2
    start = max(min(len(ids) - 1 - window.size, first_target - 1 - half_size), 0)
    while first_target < len(ids):
        window_ids = ids[start : start + window.size + 1].astype(np.int64)
        inputs, targets = window_ids[:-1], window_ids[1:].copy()
        targets[: first_target - 1 - start] = IGNORE_INDEX
        if start:
            inputs[: len(window.prefix_ids)] = window.prefix_ids
        yield _Window(inputs, targets)
        start, first_target = start + max(half_size, 1), start + len(window_ids)


def _sort_requests(continuations: Sequence[Continuation], can_share: bool) -> list[_Request]:
    """In lexicographic order, no earlier input shares a longer prefix than the previous one."""
    inputs = [each.context_ids + each.target_ids[:-1] for each in continuations]
    requests: list[_Request] = []
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        context_ids, target_ids = continuations[index]
        previous_ids = requests[-1].input_ids if requests and can_share else []
        # The cache has no features, so the position that predicts the first target is not shared.
        length = count_common_prefix(previous_ids, context_ids[:-1])
        shared_length = length if length >= MIN_SHARED_LENGTH else 0
        requests.append(_Request(index, inputs[index], target_ids, shared_length))
    return requests


def _score_with_shared_prefixes(
    scorer: _Scorer, requests: list[_Request]
) -> dict[int, ContinuationScore]:
    """Traverse the prefix tree of sorted requests by depth, with a cache row for each request.

    The parent of a request is the nearest earlier one that shares fewer positions, and so computes
    the last of those that it needs. Row 0 carries the last request of a group to the next group.
    """
    capacity = max(len(request.input_ids) for request in requests)
    group_size = min(choose_batch_size(scorer.model, capacity), len(requests))
    cache: KVCache = scorer.model.new_cache(1 + group_size, capacity)
    scores: dict[int, ContinuationScore] = {}
    for group in batched(requests, group_size, strict=False):
        requests_by_depth: dict[int, dict[int, _Request]] = defaultdict(dict)
        parent_rows, ancestor_rows = {}, [0]
        for row, request in enumerate(group, start=1):
            while ancestor_rows[-1] and (
                group[ancestor_rows[-1] - 1].shared_length >= request.shared_length
            ):
                ancestor_rows.pop()
            parent_rows[row] = ancestor_rows[-1]
            requests_by_depth[len(ancestor_rows)][row] = request
            ancestor_rows.append(row)
        for _, requests_by_row in sorted(requests_by_depth.items()):
            for row, request in requests_by_row.items():
                if request.shared_length:
                    cache.copy_row(parent_rows[row], row)
                cache.select([row]).rewind(request.shared_length)
            scores |= scorer.score_requests(requests_by_row, cache)
        cache.copy_row(len(group), 0)
    return scores
