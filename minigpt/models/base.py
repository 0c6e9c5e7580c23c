"""The config protocol and the base class that all architectures share."""

from functools import cache
from types import MethodType
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor, grad_enabled
from minigpt.errors import MinigptError
from minigpt.functional.ids import as_id_array
from minigpt.kernels import Array, make_replayable
from minigpt.models.kv_cache import KVCache
from minigpt.validation import validate_int
lazy from minigpt.models.training_replay import compute_loss_features

type EmbeddingModule = nn.Embedding | nn.QuantizedEmbedding

# Python adds `__annotate_func__` to a class that has an annotation.
_CACHE_INDEPENDENT_METHODS = frozenset({"__annotate_func__", "__init__", "__repr__", "loss"})


class ModelConfig(Protocol):
    """A frozen dataclass that has these values under transformers' standard names."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def model_type(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_position_embeddings(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def num_hidden_layers(self) -> int: ...
    @property
    def num_attention_heads(self) -> int: ...
    @property
    def num_key_value_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def tie_word_embeddings(self) -> bool: ...
    @property
    def dropout(self) -> float: ...

    @classmethod
    def from_hf(cls, fields: dict[str, Any]) -> Self:
        """Read config.json. A key that changes the output is applied or rejected."""

    def to_hf(self) -> dict[str, Any]:
        """Return the fields of config.json that describe the architecture."""


class CausalLM(nn.Module):
    """A decoder-only language model. Dimensions: batch B, positions T, hidden size C, vocabulary V.

    A subclass sets `config`, and defines `token_embedding` and `compute_features`. If the config
    does not tie the word embeddings, it also has `lm_head`, a second embedding.
    """

    config: ModelConfig
    lm_head: EmbeddingModule

    @property
    def token_embedding(self) -> EmbeddingModule:
        raise NotImplementedError

    def compute_features(self, ids: Array, positions: Array, cache: KVCache | None) -> Tensor:
        """Run the layers: ids [B, T] at positions [T] or [B, T] -> [B, T, C]."""
        raise NotImplementedError

    @property
    def head(self) -> EmbeddingModule:
        """The output projection. A token's logit is the dot product of its row with a feature."""
        return self.token_embedding if self.config.tie_word_embeddings else self.lm_head

    def features(self, ids: ArrayLike, cache: KVCache | None = None) -> Tensor:
        """ids [B, T] -> final hidden states [B, T, C]. With a cache, ids continue its rows."""
        ids = self._validate_ids(ids)
        if cache is None:
            return self.compute_features(ids, _create_positions(ids.shape[1]), None)
        positions, features = cache.begin_forward(self.config, *ids.shape), None
        try:
            with grad_enabled.set(False):
                features = self.compute_features(ids, positions, cache)
        finally:
            cache.end_forward(succeeded=features is not None)
        return features

    def logits(self, features: Tensor) -> Tensor:
        """[..., C] -> [..., V]."""
        return self.head.as_linear(features)

    def forward(self, ids: ArrayLike, cache: KVCache | None = None) -> Tensor:
        """ids [B, T] -> next-token logits [B, T, V]. A pass with a cache has no gradient."""
        with grad_enabled.set(grad_enabled.get() and cache is None):
            return self.logits(self.features(ids, cache))

    def loss(self, ids: ArrayLike, targets: ArrayLike) -> Tensor:
        """Return the mean cross-entropy of targets [B, T], in nats. Targets of -100 are ignored."""
        if self.has_standard_head():  # then the fused op is equivalent, and needs less memory
            features = compute_loss_features(self, ids)  # `features(ids)`, with less Python
            return F.head_cross_entropy(features, self.head.weight, targets)
        return F.cross_entropy(self(ids), targets)

    def new_cache(self, batch_size: int = 1, capacity: int | None = None) -> KVCache:
        """Return an empty KV cache for up to `capacity` positions a row; by default the context."""
        context = self.config.max_position_embeddings
        capacity = context if capacity is None else validate_int("capacity", capacity, 1, np.inf)
        return KVCache(self.config, batch_size, min(capacity, context))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the activations."""
        weight = self.head.weight
        return weight.dtype if isinstance(weight, Tensor) else np.dtype(np.float32)

    def has_standard_head(self) -> bool:
        """Whether calling the model is exactly `features(ids) @ head.weight.T`."""
        return (
            all(_is_inherited(self, name, CausalLM) for name in ("__call__", "forward", "logits"))
            and any(
                _is_inherited(self.head, "as_linear", head_class)
                for head_class in (nn.Embedding, nn.QuantizedEmbedding)
            )
            and not self.has_hooks()
        )

    def _validate_ids(self, ids: ArrayLike) -> Array:
        ids = as_id_array(ids)
        if ids.ndim != 2 or not ids.size:
            raise MinigptError(f"ids must be [batch, time] and not empty, got shape {ids.shape}")
        if (seq_len := ids.shape[1]) > (context := self.config.max_position_embeddings):
            raise MinigptError(f"ids has {seq_len} tokens, but the context length is {context}")
        return ids


@make_replayable
def _create_positions(seq_len: int) -> Array:
    return np.arange(seq_len)


def supports_cache(model: nn.Module) -> bool:
    """Whether decoding in chunks through `features`, a KV cache and `logits` equals `model(ids)`.

    Overridden methods and hooks could mix positions in any way, so they rule it out, unless the
    overriding class itself sets `supports_cache = True`.
    """
    return isinstance(model, CausalLM) and all(
        _class_supports_cache(cast(type, type(module)))
        and not (module.has_hooks() or has_patched_method(module))
        for _, module in model.named_modules()
    )


def has_patched_method(module: nn.Module) -> bool:
    """Whether an instance attribute hides a method, as after `module.forward = ...`."""
    return not _get_method_names(cast(type, type(module))).isdisjoint(vars(module))


@cache
def _get_method_names(module_class: type) -> frozenset[str]:
    members = {name: getattr(module_class, name) for name in dir(module_class)}
    return frozenset(k for k, v in members.items() if callable(v) or isinstance(v, property))


@cache
def _class_supports_cache(module_class: type) -> bool:
    """True if the class declares it, or overrides nothing of a parent class that does."""
    overridden: set[str] = set()
    for ancestor in module_class.__mro__:
        if "supports_cache" in vars(ancestor):
            methods = _get_method_names(ancestor) - _CACHE_INDEPENDENT_METHODS
            return bool(vars(ancestor)["supports_cache"]) and overridden.isdisjoint(methods)
        overridden.update(vars(ancestor))
    return False


def _is_inherited(instance: object, method_name: str, base_class: type) -> bool:
    expected = MethodType(getattr(base_class, method_name), instance)
    return getattr(instance, method_name, None) == expected
