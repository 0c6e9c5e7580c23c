import numpy as np
import pytest

from minigpt import MinigptError, nn
from minigpt.models import is_unmodified, supports_cache
from minigpt.verify.self_test import perturb_weights


def test_add_lora_starts_at_base_model_and_leaves_it_unchanged(model, ids):
    adapted = nn.add_lora(model, rank=2, alpha=5)
    np.testing.assert_equal(adapted(ids).data, model(ids).data)
    assert adapted.wte.weight.data is model.wte.weight.data
    assert supports_cache(adapted)
    assert is_unmodified(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_add_lora_gives_gradients_to_adapters_only(model, ids, targets):
    adapted = nn.add_lora(model, rank=2)
    adapted.loss(ids, targets).backward()
    names = [name for name, parameter in adapted.named_parameters() if parameter.grad is not None]
    assert len(names) == 2 * 4 * model.config.n_layer
    assert all(name.endswith((".lora_A", ".lora_B")) for name in names)


def test_add_lora_replaces_layers_in_lists_and_keeps_them_shared():
    module = nn.Module()
    module.layers = [nn.Linear(3, 3)] * 2
    first, second = nn.add_lora(module, rank=1).layers
    assert type(first) is nn.LoRALinear
    assert first is second


def test_add_lora_rejects_model_without_linear_layer():
    with pytest.raises(MinigptError, match=r"no nn\.Linear"):
        nn.add_lora(nn.Embedding(3, 3), rank=1)


def test_lora_linear_merge_adds_scaled_product(backend):
    with nn.seeded(0):
        layer = perturb_weights(nn.LoRALinear(nn.Linear(5, 7), rank=2, alpha=5))
    expected = layer.weight.data + 2.5 * layer.lora_A.data.astype(np.float64) @ layer.lora_B.data
    np.testing.assert_allclose(layer.merge().weight.data, expected, atol=1e-6)


def test_merge_lora_computes_same_function(model, ids):
    with nn.seeded(0):
        adapted = perturb_weights(nn.add_lora(model.double(), rank=2, alpha=5))
    merged = nn.merge_lora(adapted)
    assert is_unmodified(merged)
    assert all(parameter.requires_grad for parameter in merged.parameters())
    np.testing.assert_allclose(merged(ids).data, adapted(ids).data, rtol=0, atol=1e-12)
