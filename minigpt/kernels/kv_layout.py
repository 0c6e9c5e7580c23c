"""Where the rows of a batch are in the arrays of a KV cache."""

from collections.abc import Sequence

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array


class KVLayout:
    """Row b is stored in `slots[b]`, which holds `past_lengths[b]` positions before the new ones.

    It changes only through `set_past_lengths`, which keeps the bounds that kernels check.
    """

    __slots__ = ("_max_past_length", "_max_slot", "_table")

    def __init__(self, slots: Sequence[int], past_lengths: Sequence[int]) -> None:
        if not len(slots) or min(slots) < 0:
            raise MinigptError(f"slots must be one or more indices >= 0, got {slots}")
        self._table, self._max_slot = np.array([slots, slots], np.int64), int(max(slots))
        self.set_past_lengths(past_lengths)

    def set_past_lengths(self, past_lengths: Sequence[int]) -> None:
        """Update the table in place, so that recorded kernels see the new lengths."""
        if len(past_lengths) != self._table.shape[1] or min(past_lengths) < 0:
            raise MinigptError(f"past_lengths must be >= 0, one for each slot, got {past_lengths}")
        # A Python int, since the sum in `fits` could overflow a NumPy one.
        self._table[1], self._max_past_length = past_lengths, int(max(past_lengths))

    @property
    def table(self) -> Array:
        """A read-only view [2, B]: the slots, then the past lengths."""
        view = self._table.view()
        view.flags.writeable = False
        return view

    def fits(self, batch_size: int, seq_len: int, slot_count: int, capacity: int) -> bool:
        return (
            self._table.shape[1] == batch_size
            and self._max_slot < slot_count
            and self._max_past_length + seq_len <= capacity
        )
