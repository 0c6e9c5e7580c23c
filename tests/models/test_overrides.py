"""A fused, cached or exported form of a model is used only where it equals `forward`."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigpt import GPT, Tensor, nn
from minigpt import functional as F
from minigpt.models import build_model, is_unmodified, supports_cache
from minigpt.models.gpt2 import MLP


class ForwardOverride(GPT):
    def forward(self, ids, cache=None):
        return -super().forward(ids, cache)


class LogitsOverride(GPT):
    def logits(self, features):
        return -super().logits(features)


class FeaturesOverride(GPT):
    def features(self, ids, cache=None):
        return -super().features(ids, cache)


class CallOverride(GPT):
    def __call__(self, *args):
        return -super().__call__(*args)


class HeadOverride(nn.Embedding):
    def as_linear(self, x):
        return -super().as_linear(x)


class DeclaredLogitsOverride(LogitsOverride):
    supports_cache = True


class OverrideOfDeclared(DeclaredLogitsOverride):
    def logits(self, features):
        return super().logits(features) * 2


class LossOverride(GPT):
    weight_penalty: float = 0.0

    def loss(self, ids, targets):
        return super().loss(ids, targets) + self.weight_penalty


class ReluMLP(MLP):
    def forward(self, x):
        return self.c_proj(F.relu(self.c_fc(x)))


def make_class_setter(module_class):
    return lambda model: setattr(model, "__class__", module_class)


def patch_method(name):
    def negate_method(model):
        method = getattr(model, name)
        setattr(model, name, lambda *args: -method(*args))

    return negate_method


def add_negating_hook(model):
    model.register_forward_hook(lambda _, args, out: -out)


NEGATIONS = {  # each makes the model return the negative of its logits
    "forward": make_class_setter(ForwardOverride),
    "logits": make_class_setter(LogitsOverride),
    "features": make_class_setter(FeaturesOverride),
    "__call__": make_class_setter(CallOverride),
    "as_linear": lambda model: setattr(model.wte, "__class__", HeadOverride),
    "patched forward": patch_method("forward"),
    "patched logits": patch_method("logits"),
    "hook": add_negating_hook,
}


@pytest.mark.parametrize("negate_logits", NEGATIONS.values(), ids=NEGATIONS)
def test_loss_and_its_gradient_follow_override(model, ids, targets, negate_logits):
    reference = copy.deepcopy(model)
    expected = F.cross_entropy(-reference(ids), targets)
    negate_logits(model)
    actual = model.loss(ids, targets)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    actual.backward()
    expected.backward()
    assert_allclose(model.wte.weight.grad, reference.wte.weight.grad, atol=1e-5)


def test_loss_is_fused_without_override(model, ids, targets, monkeypatch):
    expected = F.cross_entropy(model(ids), targets).item()
    monkeypatch.delattr(F, "cross_entropy")
    assert model.loss(ids, targets).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "modify",
    [
        *NEGATIONS.values(),
        make_class_setter(OverrideOfDeclared),
        lambda model: setattr(model.h[1], "mlp", ReluMLP(model.config)),
        lambda model: setattr(model, "extra", nn.Module()),
        lambda model: model.h[0].attn.register_forward_pre_hook(lambda *_: None),
        lambda model: patch_method("forward")(model.h[0].attn),
    ],
)
def test_supports_cache_is_false_after_undeclared_override(model, modify):
    modify(model)
    assert not supports_cache(model)


@pytest.mark.parametrize(
    "modify",
    [
        make_class_setter(DeclaredLogitsOverride),
        make_class_setter(LossOverride),
        lambda model: model.h.append(model.h[0]),
        lambda model: setattr(model, "name", "poet"),
        lambda model: model.register_forward_hook(lambda *_: None).remove(),
    ],
)
def test_supports_cache_is_true_where_cached_pass_is_equal(model, ids, modify):
    modify(model)
    assert supports_cache(model)
    cache = model.new_cache(batch_size=2)
    model.features(ids[:, :4], cache)
    logits = model.logits(model.features(ids[:, 4:], cache))
    assert_allclose(logits.data, model(ids).data[:, 4:], atol=2e-5)


MODIFICATIONS = {
    "subclass": make_class_setter(LogitsOverride),
    "submodule class": lambda model: setattr(model.h[1], "mlp", ReluMLP(model.config)),
    "patched method": patch_method("forward"),
    "repeated block": lambda model: model.h.append(model.h[0]),
    "copied block": lambda model: model.h.append(copy.deepcopy(model.h[0])),
    "removed block": lambda model: model.h.pop(),
    "shared weight": lambda model: setattr(model.ln_f, "bias", model.h[0].ln_1.bias),
    "removed bias": lambda model: setattr(model.h[0].mlp.c_fc, "bias", None),
    "extra parameter": lambda model: setattr(model, "gain", nn.Parameter([1.0])),
    "extra buffer": lambda model: model.register_buffer("gain", Tensor([1.0])),
    "resized embedding": lambda model: setattr(model, "wte", nn.Embedding(12, 21)),
    "epsilon": lambda model: setattr(model.ln_f, "eps", 0.1),
    "attention scale": lambda model: setattr(model.h[0].attn.attend, "scale", 1.0),
    "activation": lambda model: setattr(model.h[0].mlp.act, "approximate", "none"),
    "config": lambda model: setattr(model, "config", replace(model.config, n_head=7)),
}


@pytest.mark.parametrize("modify", MODIFICATIONS.values(), ids=MODIFICATIONS)
def test_is_unmodified_is_false_after_modification(model, modify):
    assert is_unmodified(model)
    modify(model)
    assert not is_unmodified(model)


def test_is_unmodified_ignores_changes_that_keep_the_architecture(model):
    assert is_unmodified(build_model(model.config, model.state_dict().get, "int8"))
    model.name, model.dropout.p, model.wpe.weight.requires_grad = "poet", 0.5, False
    model.wte.weight.data[...] = np.nan
    model.register_forward_hook(lambda *_: None)
    assert is_unmodified(model.to("float64").eval())


def test_model_predicates_are_false_for_other_module():
    assert not is_unmodified(nn.Linear(1, 1))
    assert not supports_cache(nn.Linear(1, 1))
