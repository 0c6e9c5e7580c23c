"""In-place operators, and the version counters that keep gradients correct after them."""

import copy
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigpt import MinigptError, Tensor, nn, no_grad, optim
from minigpt import functional as F
from minigpt.autograd import record

pytestmark = pytest.mark.usefixtures("backend")

parametrize_operators = pytest.mark.parametrize(  # each with its result for 6 and 2
    ("in_place_op", "expected"),
    [(operator.iadd, 8), (operator.isub, 4), (operator.imul, 12), (operator.itruediv, 3)],
)


def make_leaf(values):
    return Tensor(values, requires_grad=True)


@parametrize_operators
def test_in_place_op_modifies_weight_only_under_no_grad(in_place_op, expected):
    for weight in make_leaf([6.0]), nn.Parameter([6.0]), nn.Parameter([6.0], requires_grad=False):
        with no_grad():
            assert in_place_op(weight, 2) is weight
        assert weight.item() == expected
    with pytest.raises(MinigptError, match="only under no_grad"):
        in_place_op(make_leaf([6.0]), 2)


@parametrize_operators
def test_in_place_op_modifies_constant_tensor(in_place_op, expected):
    velocities = [Tensor([6.0]), Tensor(6.0), Tensor([3.0]) * 2]
    for velocity in velocities:
        in_place_op(velocity, 2)
    assert [velocity.item() for velocity in velocities] == [expected] * 3


@parametrize_operators
def test_in_place_op_on_detached_tensor_modifies_weight(in_place_op, expected):
    weight = make_leaf([6.0])
    in_place_op(weight.detach(), 2)
    assert weight.item() == expected


@parametrize_operators
def test_in_place_op_on_result_keeps_value_saved_by_earlier_op(in_place_op, expected):
    x, weight = make_leaf([6.0]) * 1, make_leaf([1.0])
    product = x * weight
    assert in_place_op(x, 2) is x
    assert x.item() == expected
    product.backward()
    assert weight.grad.tolist() == [6]


def test_in_place_sum_into_constant_is_recorded():
    x, total = make_leaf([3.0]), Tensor([0.0])
    alias = total
    for _ in range(2):
        total += x * x
    alias.backward()
    assert (alias.item(), x.grad.tolist()) == (18, [12])


@pytest.mark.parametrize(
    "make_view",
    [lambda x: x[0], lambda x: F.chunk(x, 2)[0], lambda x: F.split_heads(x[None], 2)[:, :, 0]],
    ids=["index", "chunk", "split_heads"],
)
def test_in_place_op_on_view_is_recorded_on_base_and_other_views(make_view):
    x = make_leaf([[1.0, 2.0], [3.0, 4.0]])
    base = x * 1
    column, view = base[:, 1], make_view(base)
    view *= 5
    (base.sum() + column.sum() * 10).backward()
    assert (column.tolist(), x.grad.tolist()) == ([10, 4], [[5, 55], [1, 11]])


def test_in_place_op_on_view_follows_negative_strides_of_base():
    base, x = Tensor(np.zeros((2, 3), np.float32)[::-1, ::-2]), make_leaf([1.0, 2.0])
    base[0] = x
    base.T[1].mul_(3)
    base.backward([[10, 20], [30, 40]])
    assert x.grad.tolist() == [10, 60]


def test_view_of_constant_gets_gradient_once_its_base_is_written():
    base, x = Tensor([0.0, 0.0]), make_leaf(2.0)
    view = base[1:]
    base[1] = x
    with no_grad():  # the first look at the view must not lose its graph
        assert view.requires_grad
    (view * 3).backward()
    assert x.grad == 3


def test_copied_view_is_independent_of_its_base():
    base, x = Tensor([1.0, 2.0]), make_leaf([3.0])
    base_copy, view_copy = copy.deepcopy((base, base[:1]))
    view_copy *= x
    view_copy.backward()
    assert (base_copy.tolist(), base_copy.requires_grad, x.grad.tolist()) == ([1, 2], False, [1])


@pytest.mark.parametrize(
    ("make_target", "message"),
    [
        (lambda x: x[0], "or a view of one"),
        (lambda x: (x * 1).expand(3, 2), "expanded tensor"),
        (lambda x: record((y := x * 1).data, (y,), lambda grad: (-grad,)), "custom op"),
        (lambda x: x.long(), "float32 result to int64"),
    ],
)
def test_in_place_op_rejects_target_and_changes_nothing(make_target, message):
    target = make_target(make_leaf([1.0, 2.0]))
    expected = target.tolist()
    with pytest.raises(MinigptError, match=message):
        target += 0.5
    assert target.tolist() == expected


def test_in_place_op_rejects_broadcast_of_its_target():
    x = Tensor([1.0])
    with pytest.raises(MinigptError, match=r"shape \(2,\) to shape \(1,\)"):
        x += Tensor([1.0, 2.0])


def exp(x):
    out = np.exp(x.data)
    return record(out, (x,), lambda grad: (grad * out,))


@pytest.mark.parametrize(
    "op", [F.tanh, F.relu, F.softmax, F.causal_softmax, exp, lambda x: F.attention(x, x, x)]
)
def test_backward_rejects_modified_saved_output(op):
    out = op(make_leaf(np.ones((1, 1, 2, 2), np.float32)))
    detached = out.detach()
    detached *= 0
    with pytest.raises(MinigptError, match="modified in place after the forward pass"):
        F.sum(out).backward()


def update_in_place(layer):
    with no_grad():
        layer.weight -= 1


WEIGHT_UPDATES = {
    "in place": update_in_place,
    "AdamW": lambda layer: optim.AdamW(layer.weight).step(),
    "Muon": lambda layer: optim.Muon(layer.weight).step(),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": np.eye(2)}),
}
WEIGHT_VIEWS = {
    "identity": lambda weight: weight,
    "detach": Tensor.detach,
    "transpose": F.transpose,
    "reshape": lambda weight: F.reshape(weight, (2, 2)),
    "narrow": lambda weight: F.narrow(weight, 1, 0, 1),
    "chunk": lambda weight: F.chunk(weight, 2, 1)[1],
    "custom view": lambda weight: record(weight.data.T, (weight,), lambda grad: (grad.T,)),
}


@pytest.mark.parametrize("is_trainable", [True, False])
@pytest.mark.parametrize("make_view", WEIGHT_VIEWS.values(), ids=WEIGHT_VIEWS)
@pytest.mark.parametrize("update_weight", WEIGHT_UPDATES.values(), ids=WEIGHT_UPDATES)
def test_backward_rejects_weight_modified_after_forward(update_weight, make_view, is_trainable):
    layer, x = nn.Linear(2, 2, bias=False), make_leaf([[1.0, 2.0]])
    layer.weight.requires_grad, layer.weight.grad = is_trainable, np.eye(2, dtype=np.float32)
    stale_loss = F.sum(F.linear(x, make_view(layer.weight)))
    update_weight(layer)
    with pytest.raises(MinigptError, match="modified in place after the forward pass"):
        stale_loss.backward()
    assert x.grad is None
    F.sum(F.linear(x, make_view(layer.weight))).backward()
    assert_allclose(x.grad[0], make_view(layer.weight).data.sum(axis=1), rtol=1e-6)


def test_optimizer_step_keeps_graphs_of_other_weights_valid():
    updated, skipped = make_leaf([1.0]), make_leaf([3.0])
    square = skipped * skipped
    (updated * 2).backward()
    optim.AdamW([updated, skipped]).step()
    square.backward()
    assert skipped.grad.tolist() == [6]
