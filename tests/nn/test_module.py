"""Module traversal, state dicts, buffers, hooks and constructor arguments."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import GPT, MinigptError, Tensor, nn


class Scale(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter([2.0])
        self.register_buffer("shift", Tensor([1.0]))
        self.register_buffer("table", Tensor([5.0]), persistent=False)
        self.register_buffer("optional", None)

    def forward(self, x, factor=1):
        return (x * self.weight + self.shift) * factor


def test_module_finds_members_in_nested_lists_and_dicts():
    module = nn.Module()
    module.parts = {"wte": nn.Embedding(2, 2), "h": [(nn.Parameter([0]), nn.Dropout(0.5))]}
    assert set(module.state_dict()) == {"parts.wte.weight", "parts.h.0.0"}
    assert not module.eval().parts["h"][0][1].training


def test_named_modules_yields_shared_or_cyclic_module_once():
    module = nn.Module()
    module.first = module.second = nn.Linear(1, 1)
    module.first.owner = module
    assert [name for name, _ in module.named_modules()] == ["", "first"]


def test_state_dict_shares_no_memory_with_model(model):
    weights = model.state_dict()
    model.load_state_dict(weights)
    assert not any(np.shares_memory(weights[name], p.data) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("ln_f.bias", None, "'ln_f.bias' is missing"),
        ("ln_f.bias", np.zeros(1), r"'ln_f.bias' has shape \(1,\), expected \(21,\)"),
        ("ln_f.bias", [None] * 21, "'ln_f.bias' must hold real numbers"),
        ("extra", np.zeros(1), "unexpected tensor 'extra'"),
    ],
)
def test_load_state_dict_rejects_mismatch_and_changes_nothing(model, name, array, message):
    expected, weights = model.state_dict(), GPT(model.config).state_dict() | {name: array}
    with pytest.raises(MinigptError, match=message):
        model.load_state_dict({key: value for key, value in weights.items() if value is not None})
    np.testing.assert_equal(model.state_dict(), expected)


@pytest.mark.parametrize(
    ("create_module", "message"),
    [
        (lambda: nn.LayerNorm(-1), "width must be an integer >= 1, got -1"),
        (lambda: nn.LayerNorm(3, eps=-1), "eps must be"),
        (lambda: nn.LayerNorm(3, eps=np.nan), "eps must be"),
        (lambda: nn.Linear(-1, 3), "n_in must be an integer >= 1, got -1"),
        (lambda: nn.Linear(3, 0), "n_out must be"),
        (lambda: nn.Linear(2.5, 3), "n_in must be"),
        (lambda: nn.Linear(3, 3, std=-1), "std must be"),
        (lambda: nn.Linear(2**40, 2**40), "too large"),
        (lambda: nn.Embedding(-1, 3), "n_rows must be"),
        (lambda: nn.Dropout(1), "p must be"),
    ],
)
def test_layer_rejects_invalid_argument(create_module, message):
    with pytest.raises(MinigptError, match=message):
        create_module()


# Buffers


def test_buffer_is_not_a_parameter_and_is_saved_only_if_persistent():
    module = nn.Module()
    module.layers = [Scale()]
    assert [name for name, _ in module.named_parameters()] == ["layers.0.weight"]
    assert [name for name, _ in module.named_buffers()] == ["layers.0.shift", "layers.0.table"]
    assert list(module.state_dict()) == ["layers.0.weight", "layers.0.shift"]
    assert module.num_parameters() == 1


def test_buffer_is_loaded_and_converted():
    module = Scale()
    module.load_state_dict({"weight": [3], "shift": [4]})
    assert module.to("float64")(Tensor(np.ones(1))).item() == 7
    assert module.table.dtype == np.float64


def test_register_buffer_affects_only_its_instance():
    module = nn.Linear(1, 1)
    module.register_buffer("mask", Tensor([1.0]))
    other = nn.Linear(1, 1)
    other.mask = Tensor([1.0])
    assert not list(other.named_buffers())


def test_register_buffer_rejects_array():
    with pytest.raises(MinigptError, match="tensor must be a Tensor or None"):
        nn.Module().register_buffer("mask", np.ones(1))


# Hooks


def test_forward_hook_observes_module_arguments_and_output():
    module, x, calls = Scale(), Tensor([3.0]), []
    module.register_forward_hook(lambda *args: calls.append(args))
    out = module(x, factor=2)
    assert calls == [(module, (x,), out)]
    assert out.item() == 14


def test_hooks_replace_input_and_output_in_order_and_are_differentiated():
    module, x = Scale(), Tensor([3.0], requires_grad=True)
    module.register_forward_pre_hook(lambda _, args: args[0] - 1)
    module.register_forward_pre_hook(lambda _, args: (args[0], 10))
    module.register_forward_hook(lambda _, args, out: out + 1)
    module.register_forward_hook(lambda _, args, out: out * 2)
    out = module(x)
    out.backward()
    assert (out.item(), x.grad.item()) == (102, 40)


def test_forward_hook_may_return_zero():
    module = Scale()
    module.register_forward_hook(lambda _, args, out: out * 0)
    assert module(Tensor([3.0])).item() == 0


def test_hook_is_removed_by_handle_or_with_block():
    module, x = Scale(), Tensor([3.0])
    with module.register_forward_hook(lambda _, args, out: out * 2) as handle:
        assert (module(x).item(), Scale()(x).item()) == (14, 7)
    handle.remove()  # a second removal does nothing
    assert module(x).item() == 7
    assert not module.has_hooks()


def test_hook_may_remove_itself_without_skipping_next_hook():
    module, x = Scale(), Tensor([3.0])
    handle = module.register_forward_hook(lambda *_: handle.remove())
    module.register_forward_hook(lambda _, args, out: out * 2)
    assert module(x).item() == 14


def test_get_eval_model_shares_weights_and_hooks_and_keeps_mode(model, ids):
    outputs = []
    model.ln_f.register_forward_hook(lambda _, args, out: outputs.append(out))
    eval_model = nn.get_eval_model(model)
    eval_model(ids)
    assert len(outputs) == 1
    assert eval_model.parameters() == model.parameters()
    assert (model.h[0].training, eval_model.h[0].training) == (True, False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_model_copy_computes_same_logits_and_shares_no_memory(model, ids, clone, backend):
    model.loss(ids, ids).backward()  # so that it holds pooled arrays
    model_copy, expected = clone(model), model(ids).data
    expected_cached = model(ids[:1, :1], model.new_cache()).data
    for parameter in model.parameters():
        parameter.data[...] = parameter.grad[...] = np.nan
    assert not any(np.isnan(parameter.grad).any() for parameter in model_copy.parameters())
    assert_array_equal(model_copy(ids).data, expected)
    assert_array_equal(model_copy(ids[:1, :1], model_copy.new_cache()).data, expected_cached)
