"""Each `TensorOpSpec` on `minigpt.torch` and on PyTorch."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigpt.torch
from minigpt import Tensor, kernels
from tests.arrays import LAYOUTS, cast_floats, is_float_array, make_arrays, map_arrays
from tests.parity.op_spec import make_grad_output
from tests.parity.strategies import seeds
from tests.parity.tensor_op_specs import TENSOR_OPS
from tests.tolerances import assert_within, compute_errors, get_reference_error_bound, get_tolerance

CONFIGURATIONS = [(np.float32, "numba"), (np.float64, "numpy"), (np.float32, "numpy")]
METHODS_WITHOUT_SPEC = {  # conversions, creation and random numbers: see tests/torch
    *("to", "type_as", "detach", "numpy", "tolist", "item", "fill_", "bernoulli", "multinomial"),
    *("new_full", "new_zeros", "new_ones", "normal_", "uniform_"),
}


def run_op(op, library, arrays):
    """Return each output and each gradient, by name."""
    arguments = map_arrays(library.from_numpy, arrays)
    leaves = {i: arguments[i].requires_grad_() for i, x in enumerate(arrays) if is_float_array(x)}
    outputs = op.run(library, *arguments)
    results, loss = {}, None
    for index, out in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
        out = library.as_tensor(out)
        results[f"output {index}"] = value = out.detach().numpy()
        if out.requires_grad:
            term = (out * library.from_numpy(make_grad_output(value.shape, value.dtype))).sum()
            loss = term if loss is None else loss + term * (index + 1)
    if loss is not None:
        loss.backward()
    grads = {f"gradient {i}": np.asarray(x.grad) for i, x in leaves.items() if x.grad is not None}
    return results | grads


def test_tensor_op_specs_cover_every_method():
    """An in-place method is its ordinary op and then a write, so a few stand for all."""
    methods = {
        name
        for name, member in vars(Tensor).items()
        if inspect.isfunction(member) and member.__module__.startswith("minigpt.autograd.ops")
    }
    names = {op.name for op in TENSOR_OPS} | METHODS_WITHOUT_SPEC
    assert {
        name for name in methods if name.removesuffix("_") not in names and name[0] != "_"
    } <= names


@pytest.mark.slow
@pytest.mark.parametrize("op", TENSOR_OPS, ids=lambda op: op.name)
@given(data=st.data())
def test_tensor_op_value_and_gradients_match_pytorch(op, data):
    seed = data.draw(seeds)
    dtype, backend = CONFIGURATIONS[seed % 3]
    layout = [np.copy, *LAYOUTS][seed % 7]
    arrays = make_arrays(data.draw(op.strategy), dtype, seed)
    with kernels.use_backend(backend):
        actual = run_op(
            op, minigpt.torch, operands := map_arrays(layout, map_arrays(np.copy, arrays))
        )
    np.testing.assert_equal(operands, arrays, "the op modified its inputs")

    rounded, exact = run_op(op, torch, arrays), run_op(op, torch, cast_floats(arrays))
    assert {k: x.dtype for k, x in actual.items()} == {k: x.dtype for k, x in rounded.items()}
    inputs = [*filter(is_float_array, arrays), 1.0]
    tolerance = get_tolerance(dtype, max(np.size(x) for x in (*inputs, *exact.values())))
    bounds = {  # where the problem is ill-conditioned, PyTorch's own error sets the bound
        name: max(tolerance, get_reference_error_bound(error) if error else 0)
        for name, error in compute_errors(rounded, exact, *inputs).items()
    }
    assert_within(compute_errors(actual, exact, *inputs), bounds)
