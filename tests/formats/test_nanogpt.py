"""nanoGPT checkpoints, converted by the code that the error message prints."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from minigpt import MinigptError, load
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import TINY_CONFIG, assert_same_logits, compute_logits, make_lm

ALPHABET = "\n abcdef"
IDS = [0, 5, 3, 7, 7, 1, 2, 6]


def save_checkpoint(path, has_bias=False, vocab_size=8, is_nested=True):
    """Write a checkpoint in the layout of nanoGPT's trainer, and return the logits of IDS."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=vocab_size, activation_function="gelu", **TINY_CONFIG)
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if has_bias or not name.endswith(".bias"):
            parameter += 0.3 * torch.randn_like(parameter)
    state_dict = {
        f"_orig_mod.{name}": tensor.T if ".c_" in name and tensor.ndim == 2 else tensor
        for name, tensor in model.state_dict().items()
        if has_bias or not name.endswith(".bias")
    }
    checkpoint = {
        "model": state_dict,
        "optimizer": {"state": {}, "param_groups": []},
        "model_args": {"n_head": 2, "block_size": 16, "bias": has_bias, "dropout": 0.2},
        "best_val_loss": torch.tensor(1.5),
    }
    torch.save(checkpoint if is_nested else state_dict, path)
    return model(torch.tensor([IDS])).logits[0].numpy()


def run_printed_conversion(path):
    with pytest.raises(MinigptError, match="never opens") as caught:
        load(path)
    exec(str(caught.value).partition("convert it with: ")[2], {})


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("filename", ["", "ckpt.pt"])
def test_load_reads_converted_checkpoint(tmp_path, has_bias, filename):
    expected = save_checkpoint(tmp_path / "ckpt.pt", has_bias)
    run_printed_conversion(tmp_path / filename)
    with raises_minigpt_error("alphabet="):
        load(tmp_path)
    lm = load(tmp_path / "model.safetensors", alphabet=ALPHABET)
    assert_same_logits(compute_logits(lm, IDS), expected)
    assert (lm.model.config.tie_word_embeddings, lm.model.config.dropout) == (True, 0.2)
    quantized = load(tmp_path, "int8", alphabet=ALPHABET)
    assert_same_logits(compute_logits(quantized, IDS), expected, 0.05)


def test_load_requires_n_head_without_model_args(tmp_path):
    expected = save_checkpoint(tmp_path / "ckpt.pt", is_nested=False)
    run_printed_conversion(tmp_path)
    with raises_minigpt_error("n_head="):
        load(tmp_path, alphabet=ALPHABET)
    assert_same_logits(compute_logits(load(tmp_path, n_head=2, alphabet=ALPHABET), IDS), expected)


def test_conversion_keeps_existing_model_and_load_uses_its_tokenizer(tmp_path):
    lm = make_lm("bpe")
    lm.save(tmp_path)
    expected = save_checkpoint(tmp_path / "ckpt.pt", vocab_size=300)
    run_printed_conversion(tmp_path / "ckpt.pt")
    assert_same_logits(compute_logits(load(tmp_path), IDS), compute_logits(lm, IDS), 0)
    converted = load(tmp_path / "model-converted.safetensors")
    assert_same_logits(compute_logits(converted, IDS), expected)
    assert converted.tokenizer.to_json() == lm.tokenizer.to_json()


@pytest.mark.slow
def test_load_uses_gpt2_tokenizer_for_gpt2_vocabulary_size(tmp_path, external_data_directory):
    save_checkpoint(tmp_path / "ckpt.pt", vocab_size=50304)
    run_printed_conversion(tmp_path)
    assert load(tmp_path).tokenizer.encode("The dog") == [464, 3290]
