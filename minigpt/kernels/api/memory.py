"""Access to an array's memory from outside of kernels."""

import numpy as np

from minigpt.kernels.allocator import Array, Shape
from minigpt.kernels.graph import recording_graph


def get_address(array: Array) -> int:
    """Return the address of the first element."""
    return array.ctypes.data


def view_strided(buffer: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    """Return a view of the contiguous `buffer`. `strides` and `offset` count bytes."""
    return np.ndarray(shape, buffer.dtype, buffer, offset, strides)


def read_on_host(array: Array) -> Array:
    """Return `array` for Python code to read, which may then branch on its values."""
    prevent_replay()
    return array


def prevent_replay() -> None:
    """Tell the graph that is recording that its kernels alone do not repeat the computation."""
    if (graph := recording_graph.get()) is not None:
        graph.record_call((np.empty(0),), ())  # an operand that no kernel computed
