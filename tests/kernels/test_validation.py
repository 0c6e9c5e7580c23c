"""No public kernel passes an unchecked operand to a raw pointer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigpt import MinigptError, Tensor, kernels
from minigpt.kernels import KVLayout, QuantizedMatrix
from tests.arrays import LAYOUTS, Normal, make_arrays, make_read_only, map_arrays
from tests.kernels.kernel_specs import KERNELS
from tests.kernels.runner import (
    assert_backends_agree,
    assert_results_close,
    make_arguments,
    parametrize_kernels,
    run_kernel,
    run_numpy,
)

IN_PLACE_KERNELS = [kernel for kernel in KERNELS if kernel.mutated_indices]


def make_ones(*shape):
    return np.ones(shape, np.float32)


def iter_corruptions(array):
    """Yield variants of `array` with another shape, dtype or type."""
    for axis, size in enumerate(array.shape):
        yield array.take(range(size - 1), axis)
        yield np.concatenate([array, array], axis)
        yield array.take([], axis)
    yield from (array[None], array[0, ...], array.T.copy(), array.flat[0], np.array(array.flat[0]))
    with np.errstate(invalid="ignore"):
        yield from (array.astype(dtype) for dtype in (np.float16, np.int32))
    yield array.astype(array.dtype.newbyteorder())


@parametrize_kernels(KERNELS)
def test_kernel_rejects_corrupted_operand_or_matches_numpy(kernel):
    """Some corruptions are valid, such as more rows. Then the guards check each access."""
    sizes = kernel.small_sizes[-1]
    originals, rejected_count = make_arguments(kernel, sizes), 0
    for index, original in enumerate(originals):
        for corrupted in iter_corruptions(original) if isinstance(original, np.ndarray) else ():
            arguments = [*originals[:index], corrupted, *originals[index + 1 :]]
            try:
                run_kernel(kernel, map_arrays(np.copy, arguments), "numba")
            except MinigptError:
                rejected_count += 1
            except TypeError:  # from NumPy's casting rules; only float32 reaches a pointer
                assert corrupted.dtype == np.int32
            else:
                if corrupted.dtype == original.dtype and corrupted.size:
                    assert_backends_agree(kernel, sizes, arguments)
    assert rejected_count


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.matmul(make_ones(2, 3), np.ones((3, 4))), "cannot mix float32 and"),
        (lambda: kernels.matmul(make_ones(2, 3), make_ones(2, 3)), "cannot multiply"),
        (lambda: kernels.add(make_ones(4, 3), make_ones(3)), r"b must have shape \(4, 3\)"),
        (lambda: kernels.gelu(np.float32(1), False), "must be a NumPy array, got float32"),
        (lambda: kernels.gelu(Tensor([1.0]), False), "must be a NumPy array, got Tensor"),
        (lambda: kernels.cross_entropy_(make_ones(1, 3), np.array([3]), 1), r"in \[0, 3\)"),
        (
            lambda: kernels.scatter_add_rows_(make_ones(5, 3), np.array([-1]), make_ones(1, 3)),
            "got -1",
        ),
        (lambda: kernels.embedding(make_ones(2, 3), np.array([-1])), "got -1"),
        (lambda: kernels.attention(*[make_ones(1, 1, 1, 1)] * 3, 1, [[0], [9]]), "a KVLayout"),
        (lambda: KVLayout([-1], [0]), "slots must be"),
        (lambda: KVLayout([0], [-1]), "past_lengths must be"),
        (lambda: KVLayout([0, 1], [0]), "one for each slot"),
        (lambda: QuantizedMatrix(make_ones(1, 32, 48), make_ones(0), 32, 48), "do not describe"),
    ],
)
def test_kernel_rejects_invalid_call(call, message, backend):
    with pytest.raises(MinigptError, match=message):
        call()


def test_quantized_embedding_rejects_id_in_panel_padding():
    weight = QuantizedMatrix.quantize(make_ones(5, 2), "int8", transposed=True)
    with pytest.raises(MinigptError, match=r"ids must be in \[0, 5\)"):
        kernels.quantized_embedding(weight, np.array([5]))


@pytest.mark.parametrize(
    ("slots", "past_lengths"),
    [([2], [0]), ([0], [7]), ([0, 1], [0, 0]), ([0], np.array([255], np.uint8))],
    ids=["slot", "length", "batch size", "length that overflows uint8"],
)
def test_cache_kernels_reject_layout_outside_cache(slots, past_lengths, backend):
    cache, new, layout = make_ones(2, 1, 8, 4), make_ones(1, 1, 2, 4), KVLayout(slots, past_lengths)
    with pytest.raises(MinigptError, match="does not match"):
        kernels.store_kv_(cache, cache.copy(), new, new, layout)
    with pytest.raises(MinigptError, match="does not match"):
        kernels.attention(new, cache, cache, 1.0, layout)


def test_kv_layout_table_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        KVLayout([0], [0]).table[1] = 1000


@parametrize_kernels(IN_PLACE_KERNELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place_kernel_writes_any_layout_unless_read_only(kernel, layout):
    sizes = kernel.small_sizes[-1]
    originals = make_arguments(kernel, sizes)
    expected = run_numpy(kernel, originals)
    for index in kernel.mutated_indices:
        arguments = map_arrays(np.copy, originals)
        arguments[index] = layout(arguments[index])
        if layout is make_read_only:
            with pytest.raises(ValueError, match="read-only"):
                run_kernel(kernel, arguments, "numba")
            assert_array_equal(arguments[index], originals[index])
        else:
            actual = run_kernel(kernel, arguments, "numba")
            assert_results_close(kernel, sizes, originals, actual, expected)


@pytest.mark.parametrize("out_index", [0, 1])
def test_add_may_overwrite_either_operand(out_index, backend):
    operands = make_arrays([Normal(301, 1031)] * 2, np.float32)
    expected = operands[0] + operands[1]
    assert kernels.add(*operands, operands[out_index]) is operands[out_index]
    assert_array_equal(operands[out_index], expected)


@pytest.mark.parametrize(
    "add_previous_row",
    [
        lambda x: kernels.add(x[1:], x[:-1], x[1:]),
        lambda x: kernels.axpby_(x[1:], x[1:], 1, x[:-1], 1),
        lambda x: kernels.matmul(x[:-1], np.eye(70, dtype=np.float32), None, x[1:]),
    ],
    ids=["add", "axpby_", "matmul"],
)
def test_kernel_reads_overlapping_operand_before_writing(add_previous_row, backend):
    (x,) = make_arrays([Normal(50, 70)], np.float32)
    expected = x[1:] + x[:-1]
    add_previous_row(x)
    assert_allclose(x[1:], expected, atol=1e-6)
