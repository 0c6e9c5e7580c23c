"""Llama and Qwen directories, exchanged with transformers in both directions."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import reference
from minigpt import LlamaConfig, load
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import (
    assert_same_logits,
    assert_same_model,
    compute_logits,
    edit_json,
    edit_tensors,
)
from tests.llama.variants import LLAMA3_SCALING, TINY_FIELDS, make_lm, parametrize_variants

IDS = list(range(3, 35))


def compute_torch_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def create_hf_model(**fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**deepcopy({"model_type": "llama", **TINY_FIELDS, **fields}))
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@parametrize_variants
def test_load_gives_logits_of_transformers(tmp_path, fields):
    expected = create_hf_model(**fields)
    expected.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(make_lm().tokenizer.backend.to_str())
    assert_same_logits(compute_logits(load(tmp_path), IDS), compute_torch_logits(expected))


@parametrize_variants
def test_save_gives_same_logits_in_transformers(tmp_path, fields):
    lm = make_lm(**fields)
    lm.save(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert type(model).__name__ in model.config.architectures
    assert_same_logits(compute_logits(lm, IDS), compute_torch_logits(model))
    assert_same_model(load(tmp_path), lm)


@parametrize_variants
def test_reference_gives_logits_and_gradients_of_transformers(fields):
    expected, ids = create_hf_model(**fields), torch.tensor([IDS])
    args = {"head_dim": 8} | dict(TINY_FIELDS) | fields
    del args["max_position_embeddings"]
    actual = reference.Llama(reference.LlamaArgs(**args))
    actual.load_state_dict({k.removeprefix("model."): v for k, v in expected.state_dict().items()})
    logits, loss = actual(ids, ids.roll(-1).index_fill(1, torch.tensor(len(IDS) - 1), -100))
    output = expected(ids, labels=ids)
    (loss + output.loss).backward()
    assert_same_logits(logits.detach().numpy(), output.logits.detach().numpy())
    for name, parameter in expected.named_parameters():
        grad = actual.get_parameter(name.removeprefix("model.")).grad
        torch.testing.assert_close(grad, parameter.grad, rtol=1e-4, atol=1e-5)


LLAMA3_WITHOUT_LENGTH = {k: v for k, v in LLAMA3_SCALING.items() if not k.startswith("original")}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("llama", {"rope_scaling": LLAMA3_WITHOUT_LENGTH}),
        ("llama", {"rope_scaling": LLAMA3_SCALING, "original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": {"rope_theta": 30.0}, "rope_theta": 500.0}),
        ("llama", {"rope_parameters": {"rope_theta": 30.0}, "rope_scaling": LLAMA3_SCALING}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 30}),
        ("llama", {"head_dim": None, "hidden_act": "swish", "pretraining_tp": 2}),
        ("llama", {"attention_dropout": 0.5, "sliding_window": 4, "use_sliding_window": True}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"sliding_window": 4, "max_window_layers": 0, "use_sliding_window": False}),
        ("qwen2", {"sliding_window": 4, "max_window_layers": 2, "use_sliding_window": True}),
        ("qwen3", {"sliding_window": 32, "max_window_layers": 0, "use_sliding_window": True}),
    ],
    ids=str,
)
def test_load_reads_config_key_as_transformers_does(tmp_path, model_type, changes):
    make_lm(model_type=model_type).save(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    expected = compute_torch_logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_same_logits(compute_logits(load(tmp_path), IDS), expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_from_hf_has_defaults_of_transformers(model_type):
    expected = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    assert LlamaConfig.from_hf({"model_type": model_type}) == LlamaConfig.from_hf(expected)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": LLAMA3_SCALING | {"low_freq_factor": 9}}, "high_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"head_dim": 6}, "q_proj.weight"),
        ({"hidden_size": 30, "head_dim": None}, "hidden_size"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "mistral"}, "'mistral'"),
    ],
    ids=str,
)
def test_load_rejects_config_key_by_name(tmp_path, changes, phrase):
    make_lm(model_type="qwen3").save(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with raises_minigpt_error(phrase):
        load(tmp_path)


def test_load_ignores_stored_rope_frequencies(tmp_path):
    (lm := make_lm()).save(tmp_path)
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(tmp_path / "model.safetensors", {name: np.ones(4, np.float32)})
    assert_same_model(load(tmp_path), lm)
