"""Each Numba kernel against its NumPy definition in float64, with every array between NaN guards.

This file does not import PyTorch, so it is quick to run again for each processor type.
"""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from minigpt import kernels
from minigpt.kernels import allocator, dispatch
from minigpt.kernels.numba_backend import matmul
from tests.arrays import ALIGNED_LAYOUTS, cast_floats, is_float_array, make_row_padded
from tests.kernels.guards import GuardedAllocator
from tests.kernels.kernel_specs import KERNELS
from tests.kernels.runner import (
    assert_backends_agree,
    assert_results_close,
    make_arguments,
    parametrize_kernels,
    run_numba,
    run_numpy,
)

BFLOAT16_KERNELS = [spec for spec in KERNELS if spec.name in ("matmul", "linear_weight_backward")]
GEMM_KERNELS = BFLOAT16_KERNELS + [spec for spec in KERNELS if spec.name == "batched_matmul"]


def test_kernel_specs_cover_every_numba_kernel():
    assert set(dispatch.KERNEL_TABLE[dispatch.NUMBA]) == {kernel.name for kernel in KERNELS}


@parametrize_kernels(KERNELS)
def test_kernel_matches_numpy_at_small_sizes(kernel):
    for sizes in kernel.small_sizes:
        assert_backends_agree(kernel, sizes, make_arguments(kernel, sizes))


@parametrize_kernels(KERNELS)
def test_kernel_matches_numpy_at_large_sizes_on_1_3_and_8_threads(kernel, restore_thread_count):
    """Some reductions are split by thread, so results are bit-exact only at equal thread counts."""
    cases = {sizes: make_arguments(kernel, sizes) for sizes in kernel.large_sizes}
    expected = {sizes: run_numpy(kernel, cast_floats(cases[sizes])) for sizes in cases}
    for thread_count in 1, 3, 8:
        kernels.set_num_threads(thread_count)
        for sizes, arguments in cases.items():
            actual = run_numba(kernel, arguments)
            assert_results_close(kernel, sizes, arguments, actual, expected[sizes])
            if thread_count == 3:
                for name, repeated in run_numba(kernel, arguments).items():
                    assert np.array_equal(repeated, actual[name], equal_nan=True), f"{name} varies"


@parametrize_kernels(KERNELS)
@pytest.mark.parametrize("layout", ALIGNED_LAYOUTS)
def test_kernel_matches_numpy_for_any_input_layout(kernel, layout):
    for sizes in kernel.small_sizes[:: -len(kernel.small_sizes) // 3]:
        arguments = make_arguments(kernel, sizes)
        for index, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray) and index not in kernel.mutated_indices:
                arguments[index] = layout(argument)
        assert_backends_agree(kernel, sizes, arguments)


@parametrize_kernels(GEMM_KERNELS)
def test_gemm_kernel_matches_numpy_where_blas_replaces_the_gemm(kernel, monkeypatch):
    monkeypatch.setattr(matmul, "USE_BLAS", True)
    monkeypatch.setattr(matmul, "_run_gemm", None)
    for sizes in kernel.small_sizes[::7] + kernel.large_sizes[-1:]:
        assert_backends_agree(kernel, sizes, make_arguments(kernel, sizes))


@pytest.mark.native_bfloat16
@parametrize_kernels(BFLOAT16_KERNELS)
def test_bfloat16_kernel_is_exact_for_representable_inputs(kernel):
    for sizes in kernel.small_sizes[::5] + kernel.large_sizes[2:5]:
        arguments = make_arguments(kernel, sizes)
        for array in filter(is_float_array, arguments):
            array[...] = array.astype(ml_dtypes.bfloat16)
        with kernels.autocast("bfloat16"):
            assert_backends_agree(kernel, sizes, arguments)


@pytest.mark.native_bfloat16
@parametrize_kernels(BFLOAT16_KERNELS)
def test_bfloat16_kernel_rounds_as_numpy_kernel_does(kernel):
    sizes = kernel.large_sizes[-1]
    arguments = make_arguments(kernel, sizes)
    with kernels.autocast("bfloat16"):
        actual, expected = run_numba(kernel, arguments), run_numpy(kernel, arguments)
    assert_results_close(kernel, sizes, arguments, actual, expected)


def test_guarded_allocator_allocates_numba_results(monkeypatch):
    """Only a Numba kernel calls `allocator.empty` by that name, so this shows that one runs."""
    guards, x = GuardedAllocator(), np.ones((9, 9), np.float32)
    monkeypatch.setattr(allocator, "empty", guards.empty)
    with kernels.use_backend("numba"):
        assert guards.owns_array(kernels.matmul(x, x))


@pytest.mark.parametrize("index", [-1, 3, 9], ids=["before", "between rows", "after"])
def test_guarded_allocator_detects_out_of_bounds_access(index):
    guards = GuardedAllocator()
    array = guards.copy(make_row_padded(np.ones((2, 3), np.float32)))
    out_of_bounds = as_strided(array, (2,), (4 * index,))[1:]
    assert np.isnan(out_of_bounds).all()
    assert not guards.get_corrupted_shapes()
    with np.errstate(invalid="ignore"):
        out_of_bounds += 0
    assert guards.get_corrupted_shapes() == [(2, 3)]
