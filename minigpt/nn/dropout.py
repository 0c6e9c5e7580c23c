"""Dropout (Srivastava et al., 2014) with counter-based masks, which need no generator state."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from minigpt.autograd import Tensor
from minigpt.autograd.ops.random import get_rng
from minigpt.functional.layers import hash_dropout_key, hashed_dropout
from minigpt.kernels import Array, make_replayable
from minigpt.nn.module import Module
from minigpt.validation import validate_float

_copy_counts: WeakKeyDictionary[Dropout, int] = WeakKeyDictionary()


class Dropout(Module):
    """In training mode, zero each element with probability `p`. Each call has a new mask."""

    supports_cache = True

    def __init__(self, p: float = 0.5) -> None:
        self.p = validate_float("p", p, maximum=1)
        # `spawn` consumes no random numbers, so adding dropout changes no initial weight.
        self.seed = int(get_rng().spawn(1)[0].integers(2**63))
        self.step = self.index = self.call_count = self.first_row = 0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        return hashed_dropout(x, self.p, self._advance_key(), self.first_row)

    def extra_repr(self) -> str:
        return f"p={self.p}"

    @make_replayable
    def _advance_key(self) -> Array:
        key = self.seed, self.step, self.index, *([self.call_count] if self.call_count else [])
        self.call_count += 1
        return hash_dropout_key(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Give the copy another seed, or cloned layers would all drop the same elements."""
        memo[id(self)] = clone = type(self).__new__(type(self))
        vars(clone).update(deepcopy(vars(self), memo))
        copy_count = _copy_counts[self] = _copy_counts.get(self, 0) + 1
        clone.seed = int(np.random.default_rng([self.seed, copy_count]).integers(2**63))
        return clone


def seed_dropout(modules: Iterable[Dropout], seed: int, step: int = 0, first_row: int = 0) -> None:
    """Select the masks of training step `step`, for the rows of its batch from `first_row` on."""
    for index, module in enumerate(modules):
        module.seed, module.step, module.index = seed, step, index
        module.call_count, module.first_row = 0, first_row


def find_dropout_modules(model: Module) -> list[Dropout]:
    return [module for _, module in model.named_modules() if isinstance(module, Dropout)]
