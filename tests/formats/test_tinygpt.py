"""The TinyGPT layout, to and from PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from minigpt import MinigptError, load
from minigpt.formats import load_tokenizer
from reference import TinyGPT
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_logits, compute_logits, edit_tensors, make_lm

ALPHABET = "zyx\n abc"  # not sorted
IDS = [0, 5, 3, 7, 7, 1, 2, 6]


def compute_torch_logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS]))[0][0].numpy()


def make_torch_model(**options):
    torch.manual_seed(0)
    model = TinyGPT(len(ALPHABET), d=16, heads=4, layers=11, ctx=8, **options)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture
def path(tmp_path):
    save_file(make_torch_model().state_dict(), tmp_path / "state_dict.safetensors")
    return tmp_path / "state_dict.safetensors"


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("gelu", "activation"), [("erf", "gelu"), ("tanh", "gelu_new")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_export_loads_strictly_and_gives_same_logits(tmp_path, tied, gelu, activation, dtype):
    lm = make_lm(tie_word_embeddings=tied, activation_function=activation)
    path = tmp_path / "tiny"
    lm.export(path, "torch", dtype, gelu="tanh" if gelu == "tanh" else None)
    model = TinyGPT(lm.tokenizer.vocab_size, d=16, heads=2, layers=2, ctx=16, gelu=gelu)
    model.load_state_dict(load_file(path), strict=True)
    assert_same_logits(
        compute_logits(lm if dtype == "float32" else load(path), IDS), compute_torch_logits(model)
    )
    assert load_tokenizer(path).alphabet == lm.tokenizer.alphabet


@pytest.mark.parametrize(("tied", "gelu"), [(False, None), (True, "tanh")])
def test_load_reads_pytorch_state_dict(tmp_path, tied, gelu):
    model = make_torch_model(tied=tied, gelu=gelu or "erf")
    save_model(model, tmp_path / "state_dict.safetensors")  # it keeps one of two tied tensors
    lm = load(tmp_path / "state_dict.safetensors", n_head=4, alphabet=ALPHABET, gelu=gelu)
    assert lm.model.config.tie_word_embeddings == tied
    assert lm.tokenizer.encode("az\n") == [5, 0, 3]
    assert_same_logits(compute_logits(lm, IDS), compute_torch_logits(model))


def test_pickle_conversion_code_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_torch_model(tied=True)
    torch.save({f"_orig_mod.{k}": v for k, v in model.state_dict().items()}, "tiny.pt")
    with pytest.raises(MinigptError, match="never opens") as caught:
        load("tiny.pt")
    exec(str(caught.value).partition("convert it with: ")[2], {})
    lm = load("model.safetensors", n_head=4, alphabet=ALPHABET)
    assert_same_logits(compute_logits(lm, IDS), compute_torch_logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphabet": ALPHABET}, "number of heads"),
        ({"n_head": 4}, "its alphabet"),
        ({"n_head": 3, "alphabet": ALPHABET}, "divisible by n_head=3"),
        ({"n_head": 4, "alphabet": "abc"}, "3 characters, but the token embedding has 8 rows"),
        ({"n_head": 4, "alphabet": ALPHABET, "gelu": "relu"}, "one of erf, tanh"),
    ],
)
def test_load_rejects_missing_or_invalid_option(path, options, message):
    with raises_minigpt_error(message):
        load(path, **options)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("blocks.10.mlp.2.bias", None),
        ("pos.weight", None),
        ("head.bias", np.zeros(8, "float32")),
        ("ln_f.bias", np.zeros(16, "float32")),
        ("blocks.0.qkv.weight", np.zeros((16, 48), "float32")),
    ],
)
def test_load_rejects_invalid_tensor_by_stored_name(path, name, array):
    edit_tensors(path, {name: array})
    with raises_minigpt_error(repr(name)):
        load(path, n_head=4, alphabet=ALPHABET)


def test_load_rejects_corrupt_metadata(path):
    save_file(load_file(path), path, {"minigpt.config": '{"width": 3}'})
    with raises_minigpt_error(path, "corrupt metadata"):
        load(path)


def test_export_command_converts_state_dict(path, cli, tmp_path):
    result = cli("export", path, "out", "--heads", 4, "--alphabet", ALPHABET)
    assert result.returncode == 0, result.stderr
    assert_same_logits(
        compute_logits(load(tmp_path / "out"), IDS), compute_torch_logits(make_torch_model())
    )
