"""Generic tests, each of which runs on every `OpSpec`."""

import inspect
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import MinigptError, Tensor, kernels, nn, no_grad
from minigpt import functional as F
from minigpt.functional import fused_losses
from minigpt.kernels.numba_backend.runtime import ParallelKernel
from tests.arrays import LAYOUTS, Normal, cast_floats, is_float_array, make_arrays, map_arrays
from tests.parity import torch_ops
from tests.parity.op_spec import as_tensors
from tests.parity.op_specs import OPS
from tests.parity.strategies import seeds
from tests.parity.tensor_op_specs import TENSOR_OPS
from tests.tolerances import (
    FLOAT64_TOLERANCE,
    assert_within,
    assert_within_reference_bound,
    compute_errors,
)

FUSED_OPS = [
    op for op in OPS if op.name in ("linear", "attention", "causal_attention", "head_cross_entropy")
]
DIFFERENTIABLE_OPS = [op for op in OPS if op.has_gradient]
OPS_WITH_FLOAT_INPUT = [op for op in OPS if op.function is not F.quantized_embedding]


def parametrize_ops(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name.replace(" ", "-"))


def parametrize_invalid_inputs(ops):
    cases = [
        pytest.param(op, message, id=f"{op.name}-{message}")
        for op in ops
        for message in op.invalid_inputs
    ]
    return pytest.mark.parametrize(("op", "message"), cases)


def test_op_specs_cover_every_public_op():
    public_names = {name for name in F.__all__ if inspect.isfunction(getattr(F, name))}
    names = {op.function.__name__ for op in OPS} | {op.name for op in TENSOR_OPS}
    assert {getattr(F, name).__name__ for name in public_names - {"unfused"}} <= names


@parametrize_ops(OPS)
@given(data=st.data())
def test_op_value_and_gradients_match_pytorch(op, dtype, data):
    arguments = op.draw_arguments(data, dtype)
    originals = map_arrays(np.copy, arguments)
    actual = op.run_minigpt(arguments)
    assert_within(op.compute_errors(actual, originals), op.get_tolerance(dtype, originals))
    assert {type(array) for array in actual.values()} == {np.ndarray}
    expected_dtype = dtype if op in OPS_WITH_FLOAT_INPUT else kernels.FLOAT32
    assert {array.dtype for array in actual.values()} == {expected_dtype}
    np.testing.assert_equal(arguments, originals, "the op modified its inputs")


def test_op_defaults_match_pytorch():
    (x,) = make_arrays([Normal(2, 3, 5, std=0.1)], np.float64)
    norm, torch_norm = nn.LayerNorm(5).to("float64"), torch.nn.LayerNorm(5).double()
    pairs = {
        "gelu": (F.gelu, torch.nn.GELU()),
        "transpose": (F.transpose, lambda x: x.mT),
        "chunk": (lambda x: F.chunk(x, 2)[1], lambda x: x.chunk(2)[1]),
        "sum": (F.sum, torch.sum),
        "mean": (F.mean, torch.mean),
        "LayerNorm": (norm, torch_norm),
        "layer_norm": (lambda x: F.layer_norm(x, norm.weight, norm.bias), torch_norm),
    }
    actual = {name: op(Tensor(x)).data for name, (op, _) in pairs.items()}
    expected = {name: op(torch.tensor(x)).detach().numpy() for name, (_, op) in pairs.items()}
    assert_within(compute_errors(actual, expected), FLOAT64_TOLERANCE)


def test_attention_reference_groups_heads_as_pytorch_does():
    specs = Normal(2, 6, 5, 4), Normal(2, 2, 5, 4), Normal(2, 2, 5, 4)
    q, k, v = map(torch.tensor, make_arrays(specs, np.float64))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(torch_ops.attention(q, k, v, None), expected)


@parametrize_ops(OPS)
@given(data=st.data())
def test_op_is_independent_of_memory_layout(op, backend, data):
    arguments = op.draw_arguments(data, np.float32)
    expected = op.run_minigpt(cast_floats(arguments))
    inputs = list(filter(is_float_array, arguments))
    for layout in LAYOUTS:
        errors = compute_errors(op.run_minigpt(arguments, layout), expected, *inputs, 1.0)
        named_errors = {f"{name}, {layout.__name__}": error for name, error in errors.items()}
        assert_within(named_errors, op.get_tolerance(np.float32, arguments))


@parametrize_ops(DIFFERENTIABLE_OPS)
@given(data=st.data())
def test_op_with_frozen_inputs_has_same_value_and_remaining_gradient(op, data):
    """Ops skip work for an input that needs no gradient, and under `no_grad`."""
    arguments = op.draw_arguments(data, np.float64)
    expected = op.run_minigpt(arguments)
    indices = [index for index, x in enumerate(arguments) if is_float_array(x)]
    index = indices[data.draw(seeds) % len(indices)]
    actual = op.run_minigpt(arguments, trainable_indices=[index])
    with no_grad():
        actual["no_grad"] = op.function(*as_tensors(arguments)).data
    expected = {name: expected.get(name, expected["value"]) for name in actual}
    assert_within(compute_errors(actual, expected, 1.0), FLOAT64_TOLERANCE)


@parametrize_ops(OPS_WITH_FLOAT_INPUT)
@given(data=st.data())
def test_op_propagates_nan(op, backend, data):
    arguments = op.draw_arguments(data, np.float32)
    inputs = list(filter(is_float_array, arguments))
    array = inputs[data.draw(seeds) % len(inputs)]
    array.flat[data.draw(st.integers(0, array.size - 1))] = np.nan
    actual = np.isnan(op.run_minigpt(arguments)["value"])
    expected = np.isnan(op.run_torch(arguments)["value"])
    assert actual.any() == expected.any()
    # Not equal: PyTorch multiplies a masked NaN by its zero probability, and minigpt may skip it.
    assert not (actual & ~expected).any()


@parametrize_ops(OPS)
def test_op_rounding_error_on_large_case_is_comparable_to_pytorch(op, backend):
    assert_within_reference_bound(*op.compute_large_case_errors())


@parametrize_invalid_inputs(OPS)
def test_op_rejects_invalid_input_before_launching_a_kernel(op, message, monkeypatch):
    monkeypatch.setattr(ParallelKernel, "_launch", None)
    with pytest.raises(MinigptError, match=re.escape(message)):
        op.function(*as_tensors(make_arrays(op.invalid_inputs[message], np.float32)))


@parametrize_invalid_inputs([op for op in FUSED_OPS if op.function is F.attention])
def test_unfused_attention_rejects_invalid_input(op, message):
    with F.unfused(), pytest.raises(MinigptError, match=re.escape(message)):
        op.function(*as_tensors(make_arrays(op.invalid_inputs[message], np.float32)))


@parametrize_ops(FUSED_OPS)
@given(data=st.data())
def test_unfused_op_matches_pytorch_and_fused_op(op, dtype, data):
    arguments = op.draw_arguments(data, dtype)
    with F.unfused():
        unfused = op.run_minigpt(arguments)
    tolerance = op.get_tolerance(dtype, arguments)
    assert_within(op.compute_errors(unfused, arguments), tolerance)
    inputs = filter(is_float_array, arguments)
    assert_within(compute_errors(op.run_minigpt(arguments), unfused, *inputs, 1.0), tolerance)


@parametrize_ops(FUSED_OPS)
def test_unfused_op_calls_no_fused_kernel(op, monkeypatch):
    for name in "matmul", "attention":
        monkeypatch.delattr(kernels, name)
    arguments = as_tensors(make_arrays(op.large_case, np.float64))
    with F.unfused():
        assert op.function(*arguments).requires_grad
    with pytest.raises(AttributeError):
        op.function(*arguments)


@parametrize_ops([op for op in FUSED_OPS if op.function is F.head_cross_entropy])
@given(data=st.data())
def test_head_cross_entropy_matches_pytorch_with_several_blocks(op, dtype, monkeypatch, data):
    monkeypatch.setattr(fused_losses, "MAX_LOGITS_PER_BLOCK", 50)
    arguments = op.draw_arguments(data, dtype)
    errors = op.compute_errors(op.run_minigpt(arguments), arguments)
    assert_within(errors, op.get_tolerance(dtype, arguments))
