"""Runs a `KernelSpec` on each backend, and compares the results."""

import numpy as np
import pytest

from minigpt import kernels
from minigpt.kernels import allocator
from minigpt.kernels.numba_backend.runtime import thread_pool
from minigpt.kernels.numpy_backend import attention as numpy_attention
from tests.arrays import cast_floats, is_float_array, make_arrays, map_arrays
from tests.kernels.guards import GuardedAllocator
from tests.tolerances import assert_within, compute_errors, get_tolerance


def parametrize_kernels(specs):
    return pytest.mark.parametrize("kernel", specs, ids=str)


def make_arguments(kernel, sizes):
    return make_arrays(kernel.make_arguments(*sizes), np.float32)


def run_kernel(kernel, arguments, backend):
    """Return its results and the arguments that it modifies in place, by name."""
    with kernels.use_backend(backend):
        out = (kernel.function or getattr(kernels, kernel.name))(*arguments)
    outputs = out if isinstance(out, tuple) else (out,)
    results = {f"result {index}": x for index, x in enumerate(outputs) if x is not None}
    return results | {f"argument {index}": arguments[index] for index in kernel.mutated_indices}


def run_numpy(kernel, arguments):
    return run_kernel(kernel, map_arrays(np.copy, arguments), "numpy")


def run_numba(kernel, arguments):
    """Run on guarded copies. Assert that the guards and the read-only arguments are unchanged."""
    guards = GuardedAllocator()
    guarded_arguments = [guards.copy(argument) for argument in arguments]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocator, "empty", guards.empty)
        patch.setattr(numpy_attention, "empty", guards.empty)  # it allocates for both backends
        patch.setattr(allocator, "zeros", guards.empty)  # for the workspace, which is reset here
        patch.setattr(thread_pool._thread_state, "workspace", ())
        results = run_kernel(kernel, guarded_arguments, "numba")
    assert not guards.get_corrupted_shapes(), f"{kernel} wrote out of bounds"
    for index, original in enumerate(arguments):
        if isinstance(original, np.ndarray) and index not in kernel.mutated_indices:
            assert np.array_equal(guarded_arguments[index], original, equal_nan=True), (
                f"{kernel} modified argument {index}"
            )
    return results


def assert_results_close(kernel, sizes, arguments, actual, expected):
    for name, array in expected.items():
        is_unfilled = np.isnan(array)  # positions of a KV cache, which must stay unwritten
        if is_unfilled.any():
            assert np.array_equal(np.isnan(actual[name]), is_unfilled), f"{name} at {sizes}"
            actual, expected = ({**x, name: x[name][~is_unfilled]} for x in (actual, expected))
    errors = compute_errors(actual, expected, *filter(is_float_array, arguments))
    case = f"at {sizes}, {kernels.get_num_threads()} threads"
    tolerance = get_tolerance(np.float32, kernel.reduction_length(*sizes))
    assert_within({f"{name} {case}": error for name, error in errors.items()}, tolerance)


def assert_backends_agree(kernel, sizes, arguments):
    """Compare Numba in float32 with NumPy in float64."""
    actual, expected = run_numba(kernel, arguments), run_numpy(kernel, cast_floats(arguments))
    assert_results_close(kernel, sizes, arguments, actual, expected)
    assert {array.dtype for array in actual.values() if is_float_array(array)} <= {kernels.FLOAT32}
