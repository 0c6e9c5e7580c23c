"""The whole GPT on unusual and invalid input. tests/parity does the same for each op."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigpt
from minigpt import GPT, GPTConfig, MinigptError, Tensor, nn
from minigpt.kernels.numba_backend.runtime import ParallelKernel
from minigpt.models import PRESETS
from minigpt.verify.self_test import perturb_weights
from tests.arrays import LAYOUTS


@pytest.mark.parametrize(
    ("preset", "vocab_size", "expected"),
    [("mini", 39, 457_440), ("tinygpt", 64, 1_024_384), ("gpt2", 50_257, 124_439_808)],
)
def test_preset_has_published_parameter_count(preset, vocab_size, expected):
    with nn.skip_init():
        assert GPT(PRESETS[preset].create_config("gpt2", vocab_size)).num_parameters() == expected


def test_new_gpt_is_in_training_mode():
    model = GPT(GPTConfig(vocab_size=2))
    assert all(module.training for _, module in model.named_modules())


@pytest.mark.parametrize("weight_dtype", ["float32", "int8"])
def test_loaded_gpt_is_in_eval_mode(weight_dtype):
    model = minigpt.load(Path(__file__).parents[2] / "data/run-v1", weight_dtype).model
    assert not any(module.training for _, module in model.named_modules())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gpt_accepts_weights_and_ids_in_any_layout(model, ids, targets, layout, backend):
    def compute_results(ids, targets):
        model.zero_grad()
        model.loss(ids, targets).backward()
        cached_logits = model(ids[:1, :1], model.new_cache())
        return [model(ids).data, cached_logits.data, *(p.grad for p in model.parameters())]

    expected_results = compute_results(ids, targets)
    for parameter in model.parameters():
        parameter.data = layout(parameter.data)
    actual_results = compute_results(layout(ids), layout(targets))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_allclose(actual, expected, atol=1e-5)


def write_weights_in_place(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data[...] = weights[name]


def rebind_weights(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]


@pytest.mark.parametrize(
    "set_weights", [write_weights_in_place, rebind_weights, GPT.load_state_dict]
)
def test_gpt_uses_updated_weights_in_next_pass(model, ids, set_weights, backend):
    def compute_results(model):  # one row runs the GEMV kernels, and many rows the GEMM
        cached_logits = model(ids[:1, :1], model.new_cache())
        return [model(ids).data, cached_logits.data, model.loss(ids, ids).data]

    other, previous_results = perturb_weights(GPT(model.config), seed=1), compute_results(model)
    set_weights(model, other.state_dict())
    results = zip(previous_results, compute_results(model), compute_results(other), strict=True)
    for previous, actual, expected in results:
        assert not np.allclose(actual, previous, atol=1e-3)
        assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64, ">i4"])
def test_gpt_accepts_any_integer_dtype(model, ids, targets, dtype, backend):
    expected = model.loss(ids.tolist(), targets.tolist()).item()
    assert model.loss(ids.astype(dtype), targets.astype(dtype)).item() == expected


def test_gpt_runs_with_every_size_equal_to_one(backend):
    model = GPT(GPTConfig(vocab_size=1, n_positions=1, n_layer=1, n_head=1, n_embd=1, n_inner=1))
    loss = model.loss([[0]], [[0]])
    loss.backward()
    assert loss.item() == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_gpt_propagates_nan_from_any_weight(model, ids, targets, backend):
    for name, parameter in model.named_parameters():
        original, parameter.data.flat[0] = parameter.data.flat[0], np.nan
        assert np.isnan(model(ids).data).any(), name
        assert np.isnan(model(ids[:1, :1], model.new_cache()).data).any(), name
        assert np.isnan(model.loss(ids, targets).item()), name
        parameter.data.flat[0] = original


@pytest.mark.parametrize(
    ("invalid_ids", "message"),
    [
        ([[0, -1]], "id -1 is outside the vocabulary of 11"),
        ([[0, 11]], "id 11 is outside the vocabulary of 11"),
        (np.array([[2**64 - 1]], np.uint64), "id 18446744073709551615 is outside"),
        ([[2**70]], "must be integers"),
        ([[1.0]], "must be integers, got float64"),
        ([[True]], "must be integers, got bool"),
        ([["a"]], "must be integers"),
        ([[0] * 7], "7 tokens, but the context length is 6"),
        ([0, 1], r"\[batch, time\]"),
        ([[]], "not empty"),
        ([[0], [0, 1]], "same length"),
        (Tensor([[0, 1]]), "must be integers, got a float32 Tensor"),
    ],
    ids=str,
)
def test_gpt_rejects_invalid_ids_before_launching_a_kernel(
    model, invalid_ids, message, monkeypatch
):
    cache = model.new_cache()
    monkeypatch.setattr(ParallelKernel, "_launch", None)
    for call in model, lambda ids: model(ids, cache), lambda ids: model.loss(ids, ids):
        with pytest.raises(MinigptError, match=message):
            call(invalid_ids)
    assert cache.lengths.tolist() == [0]


@pytest.mark.parametrize(
    ("invalid_ids", "message"),
    [
        ([[0, -1]], "id -1"),
        ([[0, 11]], "id 11"),
        ([[0.0, 1.0]], "integers"),
        ([0, 1], "shape"),
        ([[0], [0, 1]], "same length"),
    ],
    ids=str,
)
def test_loss_rejects_invalid_targets(model, invalid_ids, message, backend):
    with pytest.raises(MinigptError, match=message):
        model.loss([[0, 1]], invalid_ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_embd": 10, "n_head": 4}, "n_embd must be divisible by n_head=4, got 10"),
        ({"n_head": 0}, "n_head must be an integer"),
        ({"n_layer": 1.5}, "n_layer must be an integer"),
        ({"dropout": 1}, "dropout must be"),
        ({"layer_norm_epsilon": np.nan}, "layer_norm_epsilon must be"),
        ({"activation_function": "relu"}, "activation_function must be one of"),
        ({"tie_word_embeddings": "no"}, "True or False"),
    ],
    ids=str,
)
def test_gpt_config_rejects_invalid_field(options, message):
    with pytest.raises(MinigptError, match=message):
        GPTConfig(vocab_size=11, **options)
