"""Arrays between NaN guard regions. An out-of-bounds read gives NaN; a write corrupts a guard."""

from dataclasses import replace

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from minigpt.kernels import FLOAT32, QuantizedMatrix
from minigpt.kernels.allocator import CACHE_LINE

# Repeated, these bits are a NaN in float32, float16 and bfloat16. In float32 it is a signalling
# NaN, so that even adding zero to it in place changes its bits.
GUARD_PATTERN = 0x7FA0
GUARD_BYTES = 4096  # on each side: many vectors, and whole cache lines


class GuardedAllocator:
    def __init__(self):
        self._arrays = []

    def empty(self, shape, dtype=FLOAT32):
        """Replaces `allocator.empty`. An element that is never written stays NaN."""
        return self._allocate_like(np.empty(shape, dtype), offset=0)

    def copy(self, operand):
        """Copy the values and strides. The gaps between the elements are guards too."""
        if isinstance(operand, QuantizedMatrix):
            panels, scales = (self._copy(x, offset=0) for x in (operand.panels, operand.scales))
            return replace(operand, panels=panels, scales=scales)
        if isinstance(operand, np.ndarray) and operand.dtype != bool:  # no pointer takes a mask
            return self._copy(operand, offset=operand.itemsize)  # not vector-aligned
        return operand

    def owns_array(self, array):
        return any(np.may_share_memory(array, guarded) for guarded in self._arrays)

    def get_corrupted_shapes(self):
        """Return the shapes of the arrays whose guards have changed."""
        return [x.shape for x in self._arrays if (_get_guards(x) != GUARD_PATTERN).any()]

    def _copy(self, array, offset):
        out = self._allocate_like(array, offset)
        out[...] = array
        out.flags.writeable = array.flags.writeable
        return out

    def _allocate_like(self, array, offset):
        low, high = byte_bounds(array)
        block = np.full((high - low) // 2 + GUARD_BYTES, GUARD_PATTERN, np.uint16)
        start = GUARD_BYTES - block.ctypes.data % CACHE_LINE + offset + array.ctypes.data - low
        self._arrays.append(np.ndarray(array.shape, array.dtype, block, start, array.strides))
        return self._arrays[-1]


def _get_guards(array):
    """Return the block that contains `array`, without the array's own elements."""
    block = array.base
    start = (array.ctypes.data - block.ctypes.data) // 2
    if array.flags.forc:
        return np.concatenate([block[:start], block[start + array.nbytes // 2 :]])
    guards = block.copy()
    shape, strides = (*array.shape, array.itemsize // 2), (*array.strides, 2)
    as_strided(guards[start:], shape, strides)[...] = GUARD_PATTERN
    return guards
