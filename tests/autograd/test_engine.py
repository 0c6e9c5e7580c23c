"""Gradient accumulation, gradient ownership, and when a graph is freed."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigpt import GPT, MinigptError, Tensor, kernels, no_grad
from minigpt import functional as F
from minigpt.autograd import record, record_outputs

pytestmark = pytest.mark.usefixtures("backend")


def make_leaf(values):
    return Tensor(values, requires_grad=True)


def copy_gradients(model):
    return {name: parameter.grad.copy() for name, parameter in model.named_parameters()}


def average(a, b):
    def backward(grad):
        half = grad / 2
        return half, half

    return record((a.data + b.data) / 2, (a, b), backward)


@pytest.fixture
def gc_disabled():
    gc.disable()
    yield
    gc.enable()


# Accumulation


def test_embedding_sums_gradients_of_repeated_id():
    weight = make_leaf(np.zeros((3, 2), np.float32))
    F.embedding([2, 0, 2], weight).backward([[1, 2], [3, 4], [10, 20]])
    assert weight.grad.tolist() == [[3, 4], [0, 0], [11, 22]]


def test_backward_sums_sparse_and_dense_gradients():
    weight = make_leaf(np.zeros((3, 1), np.float32))
    doubled = weight * 2
    F.sum(F.embedding([0, 1], doubled) + F.embedding([1, 1], doubled) + F.sum(doubled)).backward()
    assert weight.grad.tolist() == [[6], [10], [4]]


def test_backward_sums_gradients_of_reused_tensor():
    x = make_leaf([1.0, 2.0])
    y = x + x  # a leaf twice, then a result three times
    F.sum(y * y + y).backward()
    assert x.grad.tolist() == [10, 18]


def test_tied_embedding_gets_gradients_of_lookup_and_head(model, ids, targets):
    untied = GPT(replace(model.config, tie_word_embeddings=False))
    untied.load_state_dict(model.state_dict() | {"lm_head.weight": model.wte.weight.data})
    model.loss(ids, targets).backward()
    untied.loss(ids, targets).backward()
    expected = untied.wte.weight.grad + untied.head.weight.grad
    assert_allclose(model.wte.weight.grad, expected, atol=1e-6)


def test_backward_accumulates_over_graphs_until_zero_grad(model, ids, targets):
    model.loss(ids, targets).backward()
    single_gradients = copy_gradients(model)
    model.zero_grad()
    first, second = model.loss(ids, targets), model.loss(ids, targets) * 2
    first.backward()
    second.backward()
    for name, grad in copy_gradients(model).items():
        assert_allclose(grad, 3 * single_gradients[name], atol=1e-5, err_msg=name)


def test_backward_stops_at_no_grad_detach_and_constant():
    x, constant = make_leaf([2.0]), Tensor([5.0])
    with no_grad():
        square = x * x
    (x * square + x.detach() * constant).backward()
    assert_array_equal(x.grad, [4])
    assert constant.grad is None
    with pytest.raises(MinigptError, match="no_grad"):
        square.backward()


# Ownership


def test_backward_does_not_accumulate_into_shared_gradient():
    a, b = make_leaf([1.0]), make_leaf([1.0])
    x, y = a * 1, b * 1
    ((x * 3 + (x + y)) * 2).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([8], [2])


@pytest.mark.parametrize("make_input", [lambda x: x, lambda x: x * 1], ids=["leaves", "results"])
def test_backward_fn_may_return_one_array_twice(make_input):
    a, b = make_leaf([1.0]), make_leaf([1.0])
    x, y = make_input(a), make_input(b)
    F.sum(x * 10 + average(x, y)).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([10.5], [0.5])


def test_backward_fn_may_return_an_array_that_it_keeps():
    x, constant = make_leaf([1.0]), np.ones(1, np.float32)
    (x * 10 + record(x.data.copy(), (x,), lambda _: (constant,))).backward()
    assert (x.grad.tolist(), constant.tolist()) == ([11], [1])


def test_backward_fn_may_modify_its_argument():
    def backward(grad):
        grad *= 2
        return (grad,)

    a, b, grad_output = make_leaf([1.0]), make_leaf([1.0]), np.ones(1, np.float32)
    (a * 1 + record(b.data * 2, (b,), backward)).backward(grad_output)
    assert (a.grad.tolist(), b.grad.tolist(), grad_output.tolist()) == ([1], [2], [1])


def test_each_leaf_owns_its_gradient():
    a, b, grad_output = make_leaf([1.0, 2.0]), make_leaf([3.0, 4.0]), np.ones(2, np.float32)
    (a + b).backward(grad_output)
    (a * 2).backward(grad_output)
    assert (a.grad.tolist(), b.grad.tolist(), grad_output.tolist()) == ([3, 3], [1, 1], [1, 1])


@pytest.mark.parametrize("owns_grads", [False, True])
def test_leaf_adopts_gradient_only_if_op_owns_it(owns_grads):
    x, grad = make_leaf([1.0]), np.ones(1, np.float32)
    record(x.data.copy(), (x,), lambda _: (grad,), saved=(), owns_grads=owns_grads).backward()
    assert np.shares_memory(x.grad, grad) == owns_grads


def test_model_gradients_are_writable_and_disjoint(model, ids, targets):
    model.loss(ids, targets).backward()
    for index, parameter in enumerate(model.parameters()):
        parameter.grad[...] = index
    assert all((p.grad == index).all() for index, p in enumerate(model.parameters()))


def test_later_op_does_not_overwrite_result_or_its_view():
    x = Tensor(np.ones((200, 200), np.float32))  # large enough to be pooled
    result, view = (x + x).data, (x + x).data[5:].T
    for _ in range(4):
        F.gelu(x + x + x)
    assert (result == 2).all()
    assert (view == 2).all()


def test_backward_ignores_ids_modified_after_forward(model, ids, targets):
    model.loss(ids, targets).backward()
    expected = copy_gradients(model)
    model.zero_grad()
    loss = model.loss(ids, targets)
    ids[...] = targets[...] = 0
    loss.backward()
    np.testing.assert_equal(copy_gradients(model), expected)


# Nodes with several outputs


def test_multi_output_node_runs_once_with_summed_gradients():
    x, calls = make_leaf([1.0]), []

    def backward(*grads):
        calls.append([None if grad is None else grad.item() for grad in grads])
        return (grads[0] + 3 * grads[2],)

    first, _, third = record_outputs([x.data * 1, x.data * 2, x.data * 3], (x,), backward)
    (first * 10 + third + first).backward()
    assert calls == [[11, None, 1]]
    assert x.grad.tolist() == [14]


def test_multi_output_node_validates_each_gradient_against_its_output():
    x = make_leaf([1.0, 2.0, 3.0])
    _, tail = record_outputs([x.data[:1], x.data[1:]], (x,), lambda _, grad: (np.r_[0, grad],))
    tail.backward([5, 6])
    assert x.grad.tolist() == [0, 5, 6]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 0, 2)], ids=str)
def test_chunk_gradient_is_correct_for_any_order_of_attention_operands(order):
    """In the order q, k, v the three gradients are adjacent, and are joined without a copy."""
    data = np.random.default_rng(0).standard_normal((2, 6, 5, 4), np.float32)
    chunked, narrowed = make_leaf(data), make_leaf(data)
    for parts in F.chunk(chunked, 3, 1), [F.narrow(narrowed, 1, 2 * i, 2) for i in range(3)]:
        F.attention(*(parts[index] for index in order)).backward(data[:, :2])
    assert_allclose(chunked.grad, narrowed.grad, atol=1e-6)


# Frozen weights


def test_frozen_linear_weight_gets_no_gradient_computed(model, ids, targets, monkeypatch):
    model.loss(ids, targets).backward()
    expected = model.wpe.weight.grad
    model.zero_grad()
    for parameter in model.parameters():
        parameter.requires_grad = parameter is model.wpe.weight
    for name in "linear_weight_backward", "sum_columns":
        monkeypatch.delattr(kernels, name)
    model.loss(ids, targets).backward()
    assert_array_equal(model.wpe.weight.grad, expected)
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["wpe.weight"]


@pytest.mark.parametrize("is_trainable", [False, True])
def test_head_cross_entropy_multiplies_for_head_only_if_trainable(is_trainable, monkeypatch):
    x, head = make_leaf(np.ones((2, 3))), Tensor(np.ones((5, 3)), is_trainable)
    calls, matmul = [], kernels.matmul
    monkeypatch.setattr(kernels, "matmul", lambda *args: calls.append(args) or matmul(*args))
    F.head_cross_entropy(x, head, [0, 1]).backward()
    assert len(calls) == 2 + is_trainable  # the logits and the gradient of x


@pytest.mark.parametrize("is_trainable", [False, True])
@pytest.mark.parametrize("op", [F.linear, F.matmul, F.multiply])
def test_op_keeps_input_only_for_trainable_weight(op, is_trainable, gc_disabled):
    x = make_leaf(np.ones((2, 2))) * 2
    input_reference = weakref.ref(x.data)
    out = op(x, Tensor(np.ones((2, 2)), is_trainable))
    del x
    assert out.requires_grad
    assert (input_reference() is not None) == is_trainable


# Precision


@pytest.mark.parametrize("is_bfloat16", [False, True])
def test_backward_uses_precision_of_forward_pass(model, ids, targets, is_bfloat16):
    def compute_gradient(is_forward_bfloat16, is_backward_bfloat16):
        x = make_leaf(np.linspace(0, 1, 20 * 21, dtype=np.float32).reshape(20, 21))
        with kernels.autocast("bfloat16" if is_forward_bfloat16 else "float32"):
            out = model.h[0].attn.c_proj(x)
        with kernels.autocast("bfloat16" if is_backward_bfloat16 else "float32"):
            out.backward(x.data)
        return x.grad

    expected = compute_gradient(is_bfloat16, is_bfloat16)
    assert_array_equal(compute_gradient(is_bfloat16, not is_bfloat16), expected)
    assert not np.allclose(compute_gradient(not is_bfloat16, is_bfloat16), expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "other"), [(np.float64, np.float32), (np.float32, np.float64)])
def test_gradient_is_cast_to_dtype_of_its_tensor(dtype, other):
    def compute_gradient(returned_dtype):
        x = make_leaf(np.array([0, 1, 4, 9], dtype))
        y = F.layer_norm(x, Tensor(np.ones(4, dtype)), Tensor(np.zeros(4, dtype)))
        record(y.data, (y,), lambda grad: (grad.astype(returned_dtype),)).backward([1, 0, 0, 0])
        return x.grad

    assert_array_equal(compute_gradient(other), compute_gradient(dtype), strict=True)


# Freeing the graph


def test_second_backward_raises_and_leaves_gradients(model, ids, targets):
    loss = model.loss(ids, targets)
    loss.backward()
    expected = copy_gradients(model)
    with pytest.raises(MinigptError, match="already freed this graph"):
        loss.backward()
    np.testing.assert_equal(copy_gradients(model), expected)


@pytest.mark.parametrize("runs_backward", [True, False])
def test_graph_of_depth_10000_is_freed_by_reference_counting(runs_backward, gc_disabled):
    x = make_leaf([1.0])
    out = x * 1
    first_result = weakref.ref(out.data)  # the next op saves it
    for _ in range(5000):
        out = out * x + 0
    assert first_result() is not None
    if runs_backward:
        out.backward()
        assert x.grad.tolist() == [5001]
    else:
        del out
    assert first_result() is None


def test_training_step_creates_no_reference_cycles(model, ids, targets, gc_disabled):
    model.loss(ids, targets).backward()  # compilation creates some
    gc.collect(0)
    model.loss(ids, targets).backward()
    assert gc.collect(0) == 0


# Invalid gradients


@pytest.mark.parametrize("make_input", [F.gelu, lambda x: x], ids=["result", "leaf"])
def test_backward_rejects_returned_gradient_of_wrong_shape(make_input):
    x = make_input(make_leaf([1.0, 2.0]))
    with pytest.raises(MinigptError, match=r"shape \(2,\) got a gradient of shape \(1,\)"):
        record(x.data.copy(), (x,), lambda grad: (grad[:1],)).backward([1, 1])


@pytest.mark.parametrize("backward_fn", [lambda grad: grad, lambda grad: (grad, grad)])
def test_backward_rejects_wrong_number_of_gradients(backward_fn):
    x = make_leaf([1.0])
    with pytest.raises(MinigptError, match="a tuple of 1 gradients"):
        record(x.data.copy(), (x,), backward_fn).backward()


def test_backward_rejects_stale_gradient_after_resize():
    x = make_leaf([1.0, 2.0])
    F.sum(x).backward()
    x.data = np.ones(1, np.float32)
    with pytest.raises(MinigptError, match="got a gradient of"):
        F.sum(x).backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_backward_rejects_weight_reshaped_in_place(requires_grad):
    x = Tensor(np.ones((20, 4), np.float32), requires_grad)
    weight = make_leaf(np.ones((4, 64), np.float32))
    loss = F.sum(F.linear(x, weight))
    weight.data.shape = 8, 32
    with pytest.raises(MinigptError, match="shape"):
        loss.backward()


@pytest.mark.parametrize(("grad", "message"), [(None, "needs a scalar"), ([1.0], "has shape")])
def test_backward_rejects_missing_or_misshapen_root_gradient(grad, message):
    with pytest.raises(MinigptError, match=message):
        (make_leaf([1.0, 2.0]) * 2).backward(grad)
