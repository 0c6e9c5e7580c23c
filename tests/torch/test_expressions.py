"""Short programs whose `result` is the same on both libraries, and what `minigpt.torch` rejects."""

import copy
import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import minigpt.torch
from minigpt import MinigptError

# The last statement of each is an expression. x is float32 [2, 3, 4], and w a leaf [2, 3].
PROGRAMS = """
x.size(), x.size(-1), x.dim(), x.ndim, x.numel(), len(x), x.stride(), x.mT.stride(1)
x.is_contiguous(), x.T.is_contiguous(), (x.mT * 2).is_contiguous(), (x.mT * 2).mT.view(-1)
[row.sum().item() for row in x], 5 in x, 0.5 in x, list(reversed(x[0, 0]))
float(x[0, 0, 1]), int(x[0, 1, 1]), bool(x[0, 0, 0]), "abc"[x[0, 0, 2].long()], f"{w.sum():.2f}"
x.long().max().item(), (x > 3).any().item(), x[0].tolist(), x.numpy(), np.asarray(x)
x == None, x != None, x in [x], {x: 1}[x], torch.is_tensor(x), x.device.type
x.long() / 2, x.long() // 5, x.long() * 1.5, x.long() + True, (x > 3) + 1, (x > 3) * (x > 5)
x + x.double(), x + x[0, 0, 0].double(), x.long() + x[0, 0, 0].double(), x * np.float64(2)
2 - x, 2 / (x + 1), 2**x, 7 % (x + 1), 7 // (x + 1), -x, abs(-x), x % 5, ~(x > 3) | (x > 9)
x.long().sum(), (x > 3).sum(), x.long().sqrt(), x.sum(axis=1, keepdims=True), x.var(False)
x.to("cpu") is x, x.to(x.device, torch.float64), x.to(x.long()), x.cpu().bool(), x.float() is x
x[0, :, [1, 2]], x[[0, 1], :, [1, 2]], x[:, [0, 2], [1, 1]], x[..., None, -1], x[True], x[[]]
x[x > 20], x[x[..., 0] > 9], x[torch.tensor(1)], x[:, torch.tensor([True, False, True])]
x[range(2), torch.tensor([[0], [2]])], x[np.array([1])], x[: torch.tensor(1)], x[None, 0, [1]]
x[0] = 1; x[1, :, [0, 3]] = torch.ones(3, 2) * 7; x[x > 20] = -1; x[:, 0] += 2; x
x[0, 0] = torch.ones(1, 1, 4); y = x.long(); y[0] = 2.7; y[1, [0]] = torch.ones(1, 1, 4).long(); x, y
y = x.view(6, 4); y.mul_(2).add_(x[0, 0].clone(), alpha=3).clamp_(max=30); y[0].fill_(2); x
y = x.reshape(-1); z = x.mT.reshape(-1); x.zero_(); y, z
a = np.ones(3); y = torch.from_numpy(a); z = torch.tensor(a); y += 1; y.numpy()[0] = 7; a, y, z
torch.tensor(3), torch.tensor([1, 2.5]), torch.tensor([True]), torch.tensor([]), torch.Tensor([1])
torch.tensor([x[0, 0, 1], x[0, 0, 2]]), torch.tensor([np.float64(1)]), torch.as_tensor(np.ones(2))
torch.zeros(2, 3), torch.ones((2,), dtype=torch.long), torch.zeros(size=[1]), torch.full((2,), 3)
torch.arange(4), torch.arange(1, 2, 0.25), torch.arange(5, 0, -2), torch.linspace(0, 1, 5)
torch.eye(2), torch.ones_like(x > 1), x.new_zeros(2), x.long().new_full((1,), 2), x.new_ones(1, 2)
values, indices = x.max(1); values, indices, x.max(), torch.max(x, -x), x.topk(2).indices
torch.where(x > 3, 1.0, 0.0), torch.where(x > 3, x, 0), torch.cat([x, torch.tensor([]), x.long()])
(x - x).log(), x / 0, (-x).sqrt(), (x * 100).exp(), (x * 1e38 * 10) - (x * 1e38 * 10)
w.is_leaf, (w * 2).is_leaf, w.grad_fn, (w * 2).grad_fn is None, w.grad, w.detach().requires_grad
(w**2).backward(gradient=torch.ones(2, 3)); torch.norm(w.grad), torch.cat([w.grad, w.data])
(w * w).sum().backward(); w.data -= 0.5 * w.grad; w.grad = None; w.detach()
(w - w.detach()).max().backward(); w.grad, x.var(), x.std(1)
y = w.clone(); y[0] = 0; y.relu_(); y.sum().backward(); w.grad
y = torch.zeros(3); y[1] = w.sum(); y[[0, 2]] = w[0, :2]; (y * y).sum().backward(); w.grad
w[torch.tensor([[0, -1], [1, 1]])].sum().backward(); w.grad
y = copy.deepcopy(w); y.sum().backward(); z = pickle.loads(pickle.dumps(x[0])); y.grad, w.grad, z
F.layer_norm(x, (3, 4)), F.rms_norm(x, [4]), F.dropout(x, 1.0), F.dropout(x, training=False)
F.linear(x[..., :3], w, w[:, 0]), F.cross_entropy(w, w.softmax(1)), nn.MSELoss()(w, w * 2)
y = x - 5; nn.ReLU(inplace=True)(y); y, nn.LeakyReLU(0.2)(-x), nn.Flatten()(x), nn.Softmax(1)(x)
m = nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Embedding(4, 5), nn.Dropout(0.1)); repr(m)
m = nn.Sequential(OrderedDict(a=nn.Tanh(), b=nn.Linear(1, 1))); list(m[1:].state_dict()), len(m)
m = nn.ModuleList([nn.LayerNorm(2)] * 2); list(m.state_dict()), len(list(m.parameters()))
m = nn.ModuleList([nn.Tanh()]); m.append(nn.Linear(1, 1)); list(m[1:].state_dict()), repr(m[-1])
m = nn.ModuleDict({"a": nn.Tanh()}); m["b"] = nn.SiLU(); list(m), "b" in m, m.b is m["b"], len(m)
m = nn.Linear(2, 3); m.hidden = [nn.Linear(1, 1)]; [p.shape for p in m.parameters()]
m = nn.Linear(2, 3); m.state_dict()["weight"].fill_(2); m.weight.detach(), next(m.parameters()).shape
m = nn.Linear(2, 3); tuple(m.load_state_dict({"bias": torch.ones(3), "z": x}, strict=False)), m.bias
m = nn.Sequential(nn.Sequential(nn.Tanh()), nn.SiLU()); a = []; m.apply(lambda c: a.append(repr(c))); a
m = nn.Sequential(nn.Linear(1, 1)).requires_grad_(False).double(); m[0].bias.requires_grad, m[0].bias.dtype == torch.float64
m = nn.Sequential(nn.Sequential(nn.Tanh())); [n for n, _ in m.named_children()], len([*m.modules()])
m = nn.LayerNorm(4); m(x).sum().backward(); m.zero_grad(set_to_none=False); m.bias.grad
repr(nn.Parameter(torch.ones(2))), repr(w), repr(torch.zeros(0, 2)), repr(x.double()), f"{x[0]}"
""".strip().splitlines()  # noqa: E501

UNSUPPORTED = {
    "torch.float16": "torch.float16 is not implemented",
    "nn.Conv2d": "torch.nn.Conv2d is not implemented",
    "F.conv2d": "torch.nn.functional.conv2d is not implemented",
    "torch.optim.RMSprop": "torch.optim.RMSprop is not implemented",
    "x.half()": "half",
    "w.sum().backward(retain_graph=True)": "retain_graph",
    "torch.add(x, x, out=x)": "'out'",
    "nn.GRU(1, 1, bidirectional=True)": "bidirectional",
    "F.softmax(x)": "'dim'",
    "x.to('mps')": "device must be",
    "nn.Linear(1, 1).to('mps')": "device must be",
    "torch.zeros(1, device='mps')": "device must be",
    "torch.from_numpy(np.ones(1, np.int32))": "int32 is not supported",
    "torch.Tensor(2, 3)": "requires_grad must be",
    "x[[[0, 1], [1, 2]]]": "ambiguous",
    "x[2]": "out of bounds",
    "x[x]": "signed integers or bools",
    "x.mT.view(-1)": "use reshape",
    "x.long().mean()": "needs a float tensor",
    "F.gelu(x.long())": "needs a float tensor",
    "x.long().requires_grad_()": "needs a float tensor",
    "(w * 2).requires_grad_(False)": "only on a leaf",
    "x.masked_fill(x.long(), 0)": "dtype bool",
    "x.gather(0, -x.long())": "index must be in",
    "x.long() // 0": "division by zero",
    "-(x > 0)": "invert a mask with ~",
    "torch.cat([x, x[0]])": "cannot join",
    "torch.einsum('ij->i', x)": "does not match",
    "torch.multinomial(-x[0], 1)": "finite weights",
    "nn.ModuleList([w])": "must be a Module",
}


def run_program(library, source):
    *statements, expression = source.split("; ")
    namespace = {
        "torch": library,
        "nn": library.nn,
        "F": library.nn.functional,
        "x": library.arange(24.0).view(2, 3, 4),
        "w": library.tensor([[1.0, -2.0, 3.0], [0.5, 2.0, -1.0]], requires_grad=True),
    } | {"np": np, "copy": copy, "pickle": pickle, "OrderedDict": OrderedDict}
    exec("\n".join(statements), namespace)
    return eval(expression, namespace)


def assert_same(actual, expected):
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (torch.Tensor, np.ndarray)):
        arrays = [
            x if isinstance(x, np.ndarray) else x.detach().numpy() for x in (actual, expected)
        ]
        np.testing.assert_allclose(*arrays, rtol=1e-6, atol=1e-6, strict=True)
    else:
        assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("source", PROGRAMS, ids=lambda source: source[:40])
def test_expression_matches_pytorch(source):
    assert_same(run_program(minigpt.torch, source), run_program(torch, source))


@pytest.mark.parametrize(("source", "message"), UNSUPPORTED.items(), ids=list(UNSUPPORTED))
def test_unsupported_expression_raises_error_that_names_it(source, message):
    with pytest.raises((MinigptError, AttributeError, TypeError), match=re.escape(message)):
        run_program(minigpt.torch, source)


@given(
    shape=array_shapes(min_dims=0, max_dims=3, max_side=30) | st.just((1001,)) | st.just((40, 40)),
    scale=st.sampled_from([1, 1e-6, 50, 1e9]),
    dtype=st.sampled_from(["float32", "float64", "int64", "bool"]),
    is_rounded=st.booleans(),
)
def test_tensor_repr_matches_pytorch(shape, scale, dtype, is_rounded):
    values = np.random.default_rng(0).standard_normal(shape) * scale
    array = np.asarray(np.round(values) if is_rounded else values).astype(dtype)
    assert repr(minigpt.torch.from_numpy(array)) == repr(torch.from_numpy(array))


def test_no_grad_decorator_applies_to_generator_and_not_to_its_consumer():
    @minigpt.torch.no_grad()
    def iterate_modes():
        for _ in range(2):
            yield minigpt.torch.is_grad_enabled()

    assert [(mode, minigpt.torch.is_grad_enabled()) for mode in iterate_modes()] == [
        (False, True)
    ] * 2
