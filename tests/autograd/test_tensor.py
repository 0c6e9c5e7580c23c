"""What a Tensor accepts and converts to, and that scalars do not promote its dtype."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import MinigptError, Tensor
from minigpt import functional as F
from minigpt.autograd import record

SCALAR_OPS = {  # each with its derivative for a scalar of 2
    "x + s": (lambda x, s: x + s, 1),
    "s + x": (lambda x, s: s + x, 1),
    "x - s": (lambda x, s: x - s, 1),
    "s - x": (lambda x, s: s - x, -1),
    "x * s": (lambda x, s: x * s, 2),
    "s * x": (lambda x, s: s * x, 2),
    "x / s": (lambda x, s: x / s, 0.5),
    "scale": (F.scale, 2),
}


@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
@pytest.mark.parametrize(("op", "derivative"), SCALAR_OPS.values(), ids=SCALAR_OPS)
def test_scalar_operand_keeps_float32(op, derivative, shape, backend):
    for scalar in 2, 2.0, np.sqrt(4), np.int64(2), np.array(2.0):
        x = Tensor(np.full(shape, 3, np.float32), requires_grad=True)
        out = op(x, scalar)
        out.backward(np.ones(shape))
        assert out.dtype == x.grad.dtype == np.float32
        assert_array_equal(out.data, 3 * derivative + op(Tensor(0), 2).item())
        assert_array_equal(x.grad, derivative)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, s: F.causal_attention(x, 2, s),
        lambda x, s: F.attention_weights(x, 2, s),
        lambda x, s: F.layer_norm(x, Tensor([1] * 6), Tensor([0] * 6), s),
        lambda x, s: F.dropout(x, s, (0,)),
    ],
    ids=["causal_attention", "attention_weights", "layer_norm", "dropout"],
)
def test_numpy_scalar_option_keeps_float32(op, backend):
    x = Tensor(np.ones((1, 2, 6), np.float32), requires_grad=True)
    out = op(x, np.sqrt(0.25))
    F.mean(out).backward()
    assert out.dtype == x.grad.dtype == np.float32


def test_record_converts_numpy_scalar_result_to_array(backend):
    x = Tensor([1.0, 2.0], requires_grad=True)
    total = record(x.data.sum(), (x,), lambda grad: (np.full(2, grad),))
    loss = total + total
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (6, [2, 2])


def test_op_rejects_numpy_scalar_as_data(backend):
    x = Tensor(1.0)
    x.data = x.data - np.float32(0.5)  # arithmetic on a 0-d array returns a scalar
    with pytest.raises(MinigptError, match="must be a NumPy array"):
        x + x


def test_tensor_truth_value_is_that_of_its_element():
    assert [bool(Tensor(value)) for value in (0.0, [[0.0]], 0.5)] == [False, False, True]
    with pytest.raises(MinigptError, match="not a single number"):
        bool(Tensor([1.0, 2.0]))


@pytest.mark.parametrize("value", [0.0, [0.0, 0.0]], ids=str)
def test_leaf_of_zeros_gets_its_gradient(value):
    x = Tensor(value, requires_grad=True)
    F.sum(F.tanh(x) * 3).backward()
    assert_array_equal(x.grad, 3)


@pytest.mark.parametrize("data", ["text", "2", [1j], [None]], ids=str)
def test_tensor_rejects_data_that_is_not_real(data):
    x = Tensor([1.0], requires_grad=True)
    for function in Tensor, x.backward, lambda other: x + other, lambda other: x * other:
        with pytest.raises(MinigptError, match="real numbers"):
            function(data)


def test_tensor_converts_to_array_only_without_gradient():
    assert np.argmax(Tensor([1, 5, 2])) == 1
    with pytest.raises(MinigptError, match=r"pass its \.data"):
        np.asarray(Tensor([1, 5, 2], requires_grad=True))
