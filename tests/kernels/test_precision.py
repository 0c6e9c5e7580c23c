"""int16 products, and the activations of int8 products, against their definition and bound."""

import numpy as np
import pytest

import minigpt
from minigpt import MinigptError, kernels
from minigpt.kernels.rounding import get_int16_block_size
from tests.arrays import Normal, Quantized, make_arrays, make_column_major
from tests.kernels.kernel_specs import KERNELS
from tests.kernels.runner import (
    assert_results_close,
    make_arguments,
    parametrize_kernels,
    run_numba,
    run_numpy,
)
from tests.tolerances import get_tolerance

PRODUCTS = [s for s in KERNELS if s.name in ("matmul", "batched_matmul", "linear_weight_backward")]


@pytest.fixture(params=[np.asarray, make_column_major], ids=["row-major", "column-major"])
def multiply_int16(request, backend):
    def multiply(a, b):
        with minigpt.autocast("int16"), np.errstate(all="ignore"):
            return kernels.matmul(request.param(a), request.param(b))

    return multiply


def make_operands(m=37, k=800, n=35):
    return make_arrays([Normal(m, k), Normal(k, n)], np.float32)


def get_half_steps(x):
    """Return half of the quantization step of each element of x [rows, k]."""
    block_size = get_int16_block_size(x.shape[1])
    blocks = np.split(np.abs(x), range(block_size, x.shape[1], block_size), axis=1)
    maxima = [np.broadcast_to(block.max(axis=1, keepdims=True), block.shape) for block in blocks]
    return np.hstack(maxima) / 2047 * (0.5 + 2047 * 2.0**-22)  # scaling is itself rounded


def assert_within_int16_bound(actual, a, b):
    """(a + da)(b + db) - ab = a db + da b + da db, then the rounding of a float32 sum."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    a_error, b_error = get_half_steps(a), get_half_steps(b.T).T
    upper = (np.abs(a) + a_error) @ (np.abs(b) + b_error)
    bound = upper - np.abs(a) @ np.abs(b) + get_tolerance(np.float32, len(b)) * upper
    assert (np.abs(actual - a @ b) <= bound).all()


@parametrize_kernels(PRODUCTS)
def test_int16_kernel_rounds_as_numpy_kernel_does(kernel, restore_thread_count):
    for thread_count, cases in (1, kernel.small_sizes[::4]), (3, kernel.large_sizes[-4:]):
        kernels.set_num_threads(thread_count)
        for sizes in cases:
            arguments = make_arguments(kernel, sizes)
            with minigpt.autocast("int16"):
                actual, expected = run_numba(kernel, arguments), run_numpy(kernel, arguments)
            assert_results_close(kernel, sizes, arguments, actual, expected)


@pytest.mark.parametrize("k", [1, 33, 384, 385, 800])
def test_int16_product_is_within_its_bound(multiply_int16, k):
    a, b = make_operands(k=k)
    actual = multiply_int16(a, b)
    assert_within_int16_bound(actual, a, b)
    if k > 1:
        assert 1e-4 < np.linalg.norm(actual - a @ b) / np.linalg.norm(a @ b) < 1e-3


def test_int16_outlier_coarsens_only_its_own_row_and_block(multiply_int16):
    a, b = make_operands()
    expected = multiply_int16(a, b)
    a[5, 700] = 1e4
    actual = multiply_int16(a, b)
    assert_within_int16_bound(actual, a, b)
    np.testing.assert_array_equal(np.delete(actual, 5, axis=0), np.delete(expected, 5, axis=0))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_int16_product_has_the_range_of_float32(multiply_int16, scale):
    a, b = make_operands()
    assert_within_int16_bound(multiply_int16(a * scale, b), a * scale, b)


@pytest.mark.parametrize("sign", [1, -1])
def test_int16_sum_does_not_overflow_at_the_limit(multiply_int16, sign):
    a, b = np.ones((5, 768), np.float32), np.full((768, 20), sign, np.float32)
    np.testing.assert_allclose(multiply_int16(a, b), sign * 768, rtol=1e-5)


def test_int16_product_of_zeros_is_zero(multiply_int16):
    a, b = make_operands()
    a[3], b[:, 4], a[6] = 0, 0, 1e-44
    actual = multiply_int16(a, b)
    assert np.isfinite(actual).all()
    assert not actual[3].any()
    assert not actual[:, 4].any()


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_int16_product_is_nan_where_an_operand_is_not_finite(multiply_int16, value):
    a, b = make_operands()
    a[36, 799] = b[0, 2] = value
    expected = np.zeros((37, 35), bool)
    expected[36] = expected[:, 2] = True
    np.testing.assert_array_equal(np.isnan(multiply_int16(a, b)), expected)


def test_int8_product_rounds_activations_to_int16(backend):
    a, matrix = make_arrays([Normal(9, 770), Quantized(770, 50, "int8")], np.float32)
    a[1, 5], a[2] = 1e3, 0
    b = matrix.dequantize().astype(np.float64)
    half_steps = np.abs(a).max(axis=1, keepdims=True) / 32767 * (0.5 + 32767 * 2.0**-22)
    bound = (half_steps + get_tolerance(np.float32, 770) * np.abs(a)) @ np.abs(b)
    actual = kernels.quantized_matmul(a, matrix)
    assert (np.abs(actual - a @ b) <= bound).all()
    with kernels.use_backend("numpy"):
        errors = np.abs(actual - kernels.quantized_matmul(a, matrix))
    assert np.median(errors) < np.median(np.abs(actual - a @ b)) / 10


def test_autocast_auto_selects_the_fastest_native_precision(backend):
    with minigpt.autocast():
        assert kernels.matmul_precision.get() == kernels.list_native_precisions()[0]
    assert kernels.matmul_precision.get() == kernels.list_native_precisions()[-1] == "float32"


def test_autocast_leaves_float64_exact():
    a, b = make_arrays([Normal(3, 40), Normal(40, 5)], np.float64)
    with minigpt.autocast("int16"):
        np.testing.assert_array_equal(kernels.matmul(a, b), a @ b)


def test_autocast_rejects_unknown_precision():
    with pytest.raises(MinigptError, match="precision must be one of"), minigpt.autocast("int4"):
        pass


def test_int16_head_gradient_keeps_small_probabilities(backend):
    """The rows of this head share a large mean, which cancels only if no probability is lost."""
    generator = np.random.default_rng(0)
    head = minigpt.Tensor(generator.normal(1, 0.01, (10_000, 16)).astype(np.float32))

    def compute_grad(precision):
        x = minigpt.Tensor(np.zeros((20, 16), np.float32), requires_grad=True)
        with minigpt.autocast(precision):
            minigpt.functional.head_cross_entropy(x, head, np.arange(20)).backward()
        return x.grad

    np.testing.assert_allclose(compute_grad("int16"), compute_grad("float32"), atol=1e-6)
