"""Inference passes that are recorded once and then replayed.

A decode step of a small model spends more time in Python than in kernels. Consecutive steps launch
the same kernels on the same arrays, so only the token ids and the cache's lengths need updating.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from minigpt import kernels
from minigpt.autograd import no_grad, wrap_array
from minigpt.functional.ids import validate_ids
from minigpt.kernels import Array, Shape
from minigpt.models.base import CausalLM
from minigpt.models.kv_cache import KVCache

MAX_REPLAYED_TOKENS = 64  # a graph keeps all its activations, and larger passes gain little


class _RecordedPass(NamedTuple):
    ids: Array
    graph: kernels.Graph[Array]


class ReplayedModel:
    """Wraps a model in eval mode that `is_unmodified`. Its weights may change only in place.

    A pass that computes anything outside of kernels, such as `F.relu`, always runs eagerly.
    """

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._conditions: tuple[object, ...] = ()  # under which `_passes` were recorded
        self._passes: dict[Shape, _RecordedPass | None] = {}  # None if it cannot be replayed

    def compute_logits(self, ids: Array, cache: KVCache) -> Array:
        """Return `model(ids, cache).data`."""
        model = self.model
        ids = validate_ids(ids, model.config.vocab_size)
        if self._must_run_eagerly(ids):
            return model(ids, cache).data
        positions, logits = cache.begin_forward(model.config, *ids.shape), None
        try:
            logits = self._run_pass(ids, positions, cache)
            cache.mark_all_layers_updated()
        finally:
            cache.end_forward(succeeded=logits is not None)
        return logits

    def compute_window_logits(self, ids: Array) -> Array:
        """Return `model(ids).data[:, -1:]` for one row of ids [1, T], without a cache."""
        ids = validate_ids(ids, self.model.config.vocab_size)
        positions = np.arange(ids.shape[1])[None]
        if self._must_run_eagerly(ids):
            return self._run_model(ids, positions, None)
        return self._run_pass(ids, positions, None)

    def _must_run_eagerly(self, ids: Array) -> bool:
        return ids.size > MAX_REPLAYED_TOKENS or self._passes.get(ids.shape, True) is None

    def _run_model(self, ids: Array, positions: Array, cache: KVCache | None) -> Array:
        with no_grad():
            features = self.model.compute_features(ids, positions, cache)
            return self.model.logits(features if cache else wrap_array(features.data[:, -1:])).data

    def _run_pass(self, ids: Array, positions: Array, cache: KVCache | None) -> Array:
        # When the cache grows, its arrays are replaced.
        conditions = cache, cache and cache.allocated_length, kernels.get_settings()
        if conditions != self._conditions:
            self._passes, self._conditions = {}, conditions
        if not (recorded := self._passes.get(ids.shape)):
            return self._record_pass(ids.copy(), positions, cache)
        recorded.ids[...] = ids
        recorded.graph.replay()
        return recorded.graph.output.copy()

    def _record_pass(self, ids: Array, positions: Array, cache: KVCache | None) -> Array:
        graph = kernels.Graph(lambda: self._run_model(ids, positions, cache))
        inputs = [ids, positions, *(cache.get_arrays() if cache else ()), *self._weights]
        is_exact = graph.depends_only_on(inputs)
        self._passes[ids.shape] = _RecordedPass(ids, graph) if is_exact else None
        return graph.output.copy()

    @cached_property
    def _weights(self) -> list[Array]:
        return [tensor.data for _, tensor in self.model.named_tensors()]
