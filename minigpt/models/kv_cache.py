"""The KV cache: each layer's keys and values so far, so that a new token costs one position."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Self

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor, wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array, KVLayout
from minigpt.validation import validate_int

MIN_ALLOCATED_LENGTH = 256  # positions; the allocation then doubles as the text grows


@dataclass
class _Storage:
    """What a cache shares with its views. Each array is [slots, KV heads, positions, head size]."""

    lengths: list[int]  # of each slot
    allocated_length: int = 0
    keys: list[Array] = field(default_factory=list)  # by layer, allocated by the first pass
    values: list[Array] = field(default_factory=list)


class KVCache:
    """Stores keys and values, and a length for each row, from which its next position follows."""

    def __init__(self, config: object, batch_size: int, capacity: int) -> None:
        self._config, self._capacity = config, validate_int("capacity", capacity, 1)
        self._storage = _Storage([0] * validate_int("batch_size", batch_size, 1))
        self._set_slots(list(range(batch_size)))

    def _set_slots(self, slots: list[int]) -> None:
        self._slots = slots  # where each row is stored
        # Every pass reuses these arrays, so that a recorded pass can be replayed.
        self._layout = KVLayout(slots, [0] * len(slots))
        self._positions: dict[int, Array] = {}  # by the number of new tokens
        self._next_layer = self._new_length = 0  # of the forward pass in progress

    @property
    def capacity(self) -> int:
        """The maximum length of a row."""
        return self._capacity

    @property
    def allocated_length(self) -> int:
        """The positions that each row has memory for. It grows up to `capacity`."""
        return self._storage.allocated_length

    @property
    def lengths(self) -> Array:
        """A copy of each row's length. `rewind` lowers them."""
        return np.array([self._storage.lengths[slot] for slot in self._slots])

    def rewind(self, lengths: int | Sequence[int] | Array) -> None:
        """Keep only the first `lengths` positions: one number, or one for each row."""
        requested, current = np.asarray(lengths), self.lengths
        is_valid = requested.dtype.kind in "iu" and requested.shape in ((), current.shape)
        if not (is_valid and ((requested >= 0) & (requested <= current)).all()):
            raise MinigptError(
                f"lengths must be integers from 0 to the current {current.tolist()}, got {lengths}"
            )
        for slot, length in zip(self._slots, np.resize(requested, len(current)), strict=True):
            self._storage.lengths[slot] = int(length)

    def select(self, rows: Sequence[int]) -> Self:
        """Return a view of some rows, such as the unfinished ones. It shares the storage."""
        if not 0 < len(set(rows)) == len(rows) or not all(map(self._is_valid_row, rows)):
            raise MinigptError(
                f"rows must be one or more distinct indices in [0, {len(self._slots)}), got {rows}"
            )
        view = copy.copy(self)
        view._set_slots([self._slots[row] for row in rows])
        return view

    def copy_row(self, source: int, target: int) -> None:
        """Overwrite row `target` with row `source`."""
        if not (self._is_valid_row(source) and self._is_valid_row(target)):
            raise MinigptError(
                f"source and target must be rows in [0, {len(self._slots)}), "
                f"got source={source}, target={target}"
            )
        storage, source_slot, target_slot = self._storage, self._slots[source], self._slots[target]
        length = storage.lengths[target_slot] = storage.lengths[source_slot]
        for array in self.get_arrays():
            array[target_slot, :, :length] = array[source_slot, :, :length]

    def get_arrays(self) -> list[Array]:
        """Return the live keys and values of every layer."""
        return self._storage.keys + self._storage.values

    # `CausalLM.features` calls `begin_forward`, each attention layer calls `update` in turn, and
    # `end_forward` follows. The lengths change only if the whole pass succeeded.

    def begin_forward(self, config: object, batch_size: int, seq_len: int) -> Array:
        """Check that `seq_len` more tokens fit in each row, and return their positions [B, T]."""
        if config is not self._config and config != self._config:
            raise MinigptError("this cache belongs to another model; use model.new_cache()")
        if batch_size != len(self._slots):
            raise MinigptError(
                f"ids has {batch_size} rows, but the cache's batch_size is {len(self._slots)}"
            )
        past_lengths = [self._storage.lengths[slot] for slot in self._slots]
        if (total := max(past_lengths) + seq_len) > self._capacity:
            raise MinigptError(
                f"a row would have {total} tokens, but the cache's capacity is {self._capacity}"
            )
        if total > self._storage.allocated_length:
            self._grow(total)
        self._layout.set_past_lengths(past_lengths)
        self._next_layer, self._new_length = 0, seq_len
        positions = np.add.outer(past_lengths, np.arange(seq_len))
        self._positions.setdefault(seq_len, positions)[...] = positions
        return self._positions[seq_len]

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, KVLayout]:
        """Append k and v [B, G, T, D] to the next layer. Return the arguments of `F.attention`."""
        if not self._new_length or k.data.shape[2:3] != (self._new_length,):
            raise MinigptError("a cache is updated only by the layers inside model(ids, cache)")
        storage, layer = self._storage, self._next_layer
        if layer == len(storage.keys):
            self._add_layer(k.data)
        keys, values = storage.keys[layer], storage.values[layer]
        kernels.store_kv_(keys, values, k.data, v.data, self._layout)
        self._next_layer += 1
        return wrap_array(keys), wrap_array(values), self._layout

    def mark_all_layers_updated(self) -> None:
        """Stands for the calls of `update` when a recorded pass is replayed."""
        self._next_layer = len(self._storage.keys)

    def end_forward(self, succeeded: bool) -> None:
        new_length, self._new_length = self._new_length, 0
        if not succeeded:
            return
        if not 0 < self._next_layer == len(self._storage.keys):
            raise MinigptError(
                "an attention layer did not use the cache; call the model without it"
            )
        for slot in self._slots:
            self._storage.lengths[slot] += new_length

    def _add_layer(self, k: Array) -> None:
        storage = self._storage
        if any(storage.lengths):
            raise MinigptError("this cache has fewer layers than the model; use model.new_cache()")
        shape = len(storage.lengths), k.shape[1], storage.allocated_length, k.shape[3]
        storage.keys.append(kernels.zeros_like(k, shape))
        storage.values.append(kernels.zeros_like(k, shape))

    def _grow(self, required_length: int) -> None:
        storage = self._storage
        length = max(MIN_ALLOCATED_LENGTH, 1 << (required_length - 1).bit_length())
        length = min(length, self._capacity)
        for arrays in storage.keys, storage.values:
            for layer, previous in enumerate(arrays):
                slot_count, head_count, previous_length, head_dim = previous.shape
                grown = kernels.zeros_like(previous, (slot_count, head_count, length, head_dim))
                grown[:, :, :previous_length] = previous
                arrays[layer] = grown
        storage.allocated_length = length

    def _is_valid_row(self, row: object) -> bool:
        is_integer = isinstance(row, Integral) and not isinstance(row, bool)
        return is_integer and row in range(len(self._slots))
