"""`gradcheck` passes correct backward functions and names the tensor of a wrong one."""

import numpy as np
import pytest

from minigpt import MinigptError, Tensor, gradcheck, nn, no_grad
from minigpt import functional as F
from minigpt.autograd import record


def make_tensor(*shape, dtype=np.float32):
    return Tensor(np.random.default_rng(shape).standard_normal(shape).astype(dtype))


def multiply(a, b, grad_factor=1.0):
    """A custom op whose gradient for `b` is multiplied by `grad_factor`."""
    return record(
        a.data * b.data, (a, b), lambda grad: (grad * b.data, grad * a.data * grad_factor)
    )


def test_gradcheck_passes_composition_of_ops():
    result = gradcheck(
        lambda x, w: F.softmax(F.tanh(x @ w)), [make_tensor(2, 3), make_tensor(3, 4)]
    )
    assert result
    assert list(result.errors) == ["params[0]", "params[1]"]
    assert 0 < result.relative_error < 1e-9


def test_gradcheck_accepts_function_without_arguments_under_no_grad():
    layer, x = nn.Linear(3, 2), make_tensor(4, 3, dtype=np.float64)
    with no_grad():
        assert gradcheck(lambda: F.gelu(layer(x)), layer.parameters())


def test_gradcheck_accepts_single_tensor():
    assert gradcheck(F.mean, make_tensor())


@pytest.mark.parametrize("grad_factor", [0.0, -1.0, 1.0001, np.nan])
def test_gradcheck_names_tensor_with_wrong_gradient(grad_factor):
    result = gradcheck(
        lambda a, b: multiply(a, b, grad_factor), {"a": make_tensor(5), "b": make_tensor(5)}
    )
    assert not result
    assert result.worst == "b"
    assert str(result).endswith("(in b)")
    assert result.errors["a"] < 1e-9


def test_gradcheck_detects_wrong_gradient_of_output_with_constant_sum():
    def softmax_with_no_gradient(x):
        return record(F.softmax(x).data, (x,), lambda grad: (grad * 0,))

    assert not gradcheck(softmax_with_no_gradient, [make_tensor(5)])


def test_gradcheck_detects_detached_input_and_passes_unused_input():
    result = gradcheck(
        lambda a, b, unused: a * b.detach(), [make_tensor(2), make_tensor(2), make_tensor(2)]
    )
    assert [error < 1e-6 for error in result.errors.values()] == [True, False, True]


def test_gradcheck_restores_params_after_exception():
    x = make_tensor(3)
    x.grad = grad = np.ones(3, np.float32)
    data = x.data
    gradcheck(F.tanh, [x])
    with pytest.raises(ZeroDivisionError):
        gradcheck(lambda x: x * (1 / 0), [x])
    assert x.data is data
    assert x.grad is grad
    assert not x.requires_grad
    assert (data.tolist(), grad.tolist()) == (make_tensor(3).data.tolist(), [1, 1, 1])


@pytest.mark.parametrize(
    ("fn", "params", "message"),
    [
        (F.tanh, [], "params is empty"),
        (F.tanh, [np.ones(2)], r"params\[0\] must be a leaf Tensor"),
        (F.tanh, [nn.Parameter([1]) * 2], "must be a leaf Tensor"),
        (lambda x: x.data, [make_tensor(2)], "must return a Tensor, got ndarray"),
        (nn.Dropout(0.5).train(), [make_tensor(50)], "disable dropout"),
    ],
)
def test_gradcheck_rejects_invalid_arguments(fn, params, message):
    with pytest.raises(MinigptError, match=message):
        gradcheck(fn, params)


@pytest.mark.parametrize(
    ("function", "derivative", "value"),
    [
        *[(np.log, np.reciprocal, value) for value in (1e-6, 1e-3, 1.0, 2000.0, 1e12)],
        (np.sin, np.cos, 2000.0),
        (np.exp, np.exp, -10.0),
        (np.exp, np.exp, 50.0),
        (lambda x: x + 1e4, np.ones_like, 1.0),
    ],
)
@pytest.mark.parametrize("grad_factor", [1.0, 0.0, 1.001])
def test_gradcheck_is_independent_of_input_scale(function, derivative, value, grad_factor):
    def apply_op(x):
        return record(
            function(x.data), (x,), lambda grad: (grad * derivative(x.data) * grad_factor,)
        )

    result = gradcheck(apply_op, Tensor(value * np.array([1.0, 1.1, 1.2])))
    assert bool(result) == (grad_factor == 1)


@pytest.mark.parametrize("size", [5, 300])
def test_gradcheck_passes_gradient_that_is_exactly_zero(size):
    layer_norm = nn.LayerNorm(size).to("float64")
    assert gradcheck(lambda x: F.sum(layer_norm(x)), make_tensor(size))
    assert gradcheck(lambda x: F.sum(F.softmax(x)), make_tensor(size))


def test_gradcheck_raises_if_rounding_hides_the_gradient():
    with pytest.raises(MinigptError, match="too large to check"):
        gradcheck(lambda x: record(x.data + 1e13, (x,), lambda grad: (grad * 0,)), make_tensor(3))
