"""The caching allocator reuses only free blocks, and returns idle memory to the system."""

import sys

import numpy as np
import pytest

from minigpt import kernels
from minigpt.kernels import allocator

SHAPE = 100, 100  # large enough to be pooled
MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(allocator, "_pool", allocator._Pool())
    return allocator._pool


def get_address(array):
    return array.ctypes.data


@pytest.mark.parametrize("allocate", [kernels.empty, kernels.zeros])
def test_large_array_is_aligned_to_cache_line(allocate):
    arrays = [allocate((5000 + size,)) for size in range(20)]
    assert {get_address(array) % allocator.CACHE_LINE for array in arrays} == {0}


def test_empty_reuses_freed_block():
    """malloc also reuses an address, but then the NumPy arrays in between would take it."""
    array = kernels.empty(SHAPE)
    array.fill(1)
    address = get_address(array)
    del array
    numpy_arrays = [np.full(SHAPE, 2, np.float32) for _ in range(50)]
    reused = kernels.empty(SHAPE)
    assert address not in map(get_address, numpy_arrays)
    assert get_address(reused) == address
    assert (reused == 1).all()


@pytest.mark.parametrize(
    "make_view",
    [lambda x: x[3:], lambda x: x.T.reshape(4, 25, 100)[1], memoryview, lambda x: x.flat],
)
def test_empty_does_not_reuse_block_of_live_view(make_view):
    array = kernels.empty(SHAPE)
    array.fill(1)
    view = make_view(array)
    del array
    for other in [kernels.empty(SHAPE) for _ in range(50)]:
        other.fill(2)
    assert (np.array(view) == 1).all()


def test_freeing_a_block_runs_no_python_code():
    """Python discards a KeyboardInterrupt that is raised inside a finalizer."""
    array, events = kernels.empty(SHAPE), []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_qualname)))
    del array
    sys.setprofile(None)
    assert [name for event, name in events if event == "call"] == []


def test_pool_is_bounded_under_changing_shapes(pool):
    max_bytes = 64 * MEGABYTE
    for byte_count in range(MEGABYTE, max_bytes, MEGABYTE):
        kernels.empty((byte_count // 4,))
    assert max_bytes / 2 < pool.reserved_bytes <= 1.5 * max_bytes + allocator.MAX_EXCESS_BYTES


def test_pool_releases_idle_block_and_keeps_used_one(pool):
    kernels.empty((16 * MEGABYTE,))
    addresses = {get_address(kernels.empty(SHAPE)) for _ in range(3 * allocator.MIN_TRIM_INTERVAL)}
    assert pool.reserved_bytes < MEGABYTE
    assert len(addresses) == 1


def test_pool_learns_to_keep_block_of_long_cycle(pool):
    """A deep model's step makes more calls than the initial trim interval."""
    reserved_bytes = []
    for _ in range(8):
        kernels.empty((MEGABYTE,))
        for _ in range(3 * allocator.MIN_TRIM_INTERVAL):
            kernels.empty((1,))
        reserved_bytes.append(pool.reserved_bytes)
    assert reserved_bytes[0] == 0
    assert reserved_bytes[-3:] == [4 * MEGABYTE] * 3
