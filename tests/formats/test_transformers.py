"""Weights and configs, exchanged with transformers in both directions."""

import json
import unicodedata

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, pipeline

from minigpt import load
from tests.formats.helpers import TINY_CONFIG, assert_same_logits, compute_logits, make_lm
from tests.text.samples import PROSE

IDS = list(range(3, 19))


def compute_torch_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize("tokenizer_type", ["char", "bpe"])
@pytest.mark.parametrize("tied", [True, False])
def test_save_gives_same_logits_ids_and_text_in_transformers(tmp_path, tokenizer_type, tied):
    lm = make_lm(tokenizer_type, tie_word_embeddings=tied)
    lm.save(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(compute_logits(lm, IDS), compute_torch_logits(model.train()))  # no dropout

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(unicodedata.normalize("NFD", PROSE).replace("\n", "\r\n")).input_ids
    assert ids == lm.tokenizer.encode(PROSE)
    assert tokenizer.decode(ids) == PROSE

    generator = pipeline("text-generation", str(tmp_path), device="cpu")
    [output] = generator("The dog", max_new_tokens=8, do_sample=False)
    actual = lm.generate("The dog", max_new_tokens=8, temperature=0)
    assert output["generated_text"] == "The dog" + actual


def test_pipeline_with_default_length_stays_within_context(directory):
    [output] = pipeline("text-generation", str(directory), device="cpu")("The dog")
    assert len(output["generated_text"]) == TINY_CONFIG["n_positions"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_export_in_16_bits_opens_with_that_dtype(lm, tmp_path, dtype):
    lm.export(tmp_path, dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert model.dtype == getattr(torch, dtype)
    assert_same_logits(compute_logits(load(tmp_path), IDS), compute_torch_logits(model.float()))


def test_save_removes_files_of_previous_model(lm, directory):
    (directory / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    (directory / "added_tokens.json").write_text(json.dumps({"dog": 50257}))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": 3}))
    (directory / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", "additional_chat_templates/tools.jinja":
        (directory / name).write_text("{{ messages }}")
    (directory / "model.safetensors").rename(directory / "part.safetensors")
    index = {"weight_map": {"wte.weight": "part.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    lm.save(directory, overwrite=True)
    assert [path.name for path in directory.glob("*.safetensors*")] == ["model.safetensors"]
    assert AutoTokenizer.from_pretrained(directory).chat_template is None
    assert len(AutoTokenizer.from_pretrained(directory)) == lm.tokenizer.vocab_size
    assert AutoModelForCausalLM.from_pretrained(directory).generation_config.eos_token_id is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_inner": 24},
        {"activation_function": "gelu"},
        {"activation_function": "gelu_fast"},
        {"activation_function": "gelu_pytorch_tanh"},
        {"layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"tie_word_embeddings": False},
        {"reorder_and_upcast_attn": True},
    ],
    ids=str,
)
def test_config_key_is_applied_on_load_and_save(lm, tmp_path, options):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=80, attn_implementation="eager", **TINY_CONFIG, **options)
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    lm.tokenizer.backend.save(str(tmp_path / "tokenizer.json"))

    loaded = load(tmp_path)
    assert_same_logits(compute_logits(loaded, IDS), compute_torch_logits(model))
    loaded.save(tmp_path / "reloaded")
    reloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "reloaded", attn_implementation="eager"
    )
    assert_same_logits(compute_torch_logits(reloaded), compute_torch_logits(model))
