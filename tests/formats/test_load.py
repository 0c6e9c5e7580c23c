"""Loading Hugging Face directories, valid and corrupt."""

import json
import os
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from minigpt import load
from minigpt.formats import TensorFile, load_tokenizer, open_model, write_tensors
from minigpt.models import get_weight_dtype
from minigpt.text import Tokenizer
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import (
    assert_same_model,
    compute_logits,
    edit_json,
    edit_tensors,
    make_lm,
)
from tests.text.samples import PROSE

WEIGHTS = "model.safetensors"


def shard_weights(directory):
    tensors = load_file(directory / WEIGHTS)
    (directory / WEIGHTS).unlink()
    weight_map = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, directory / file)
    (directory / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("prefix", ["", "transformer.", "_orig_mod.transformer."])
@pytest.mark.parametrize("sharded", [False, True])
def test_load_is_exact_for_all_dtypes_prefixes_and_shards(lm, directory, dtype, prefix, sharded):
    tensors = {prefix + name: w.astype(dtype) for name, w in lm.model.state_dict().items()}
    tensors[f"{prefix}h.0.attn.bias"] = np.tri(16, dtype=bool)[None, None]
    tensors[f"{prefix}h.1.attn.masked_bias"] = np.array(-1e4, "float32")
    save_file(tensors, directory / WEIGHTS)
    if sharded:
        shard_weights(directory)
    assert_same_model(load(directory), lm, dtype)


def test_load_weights_file_reads_sibling_config(lm, directory):
    path = (directory / WEIGHTS).rename(directory / "best.safetensors")
    assert_same_model(load(str(path)), lm)
    (directory / "config.json").unlink()
    with raises_minigpt_error(path, "config.json"):
        load(path)


def test_load_returns_aligned_private_weights(lm, directory):
    loaded = load(directory)
    for parameter in loaded.model.parameters():
        assert parameter.requires_grad
        assert parameter.data.ctypes.data % 64 == 0
        parameter.data += 1
    assert_same_model(load(directory), lm)


def test_load_is_isolated_from_concurrent_save(lm, directory):
    checkpoint = open_model(directory)
    make_lm(n_layer=1).save(directory, overwrite=True)
    assert np.array_equal(
        checkpoint.weights.load_model().head.weight.data, lm.model.head.weight.data
    )


@pytest.mark.parametrize(("weights", "tolerance"), [("float16", 0.003), ("int8", 0.05)])
def test_load_quantizes_weights(lm, directory, weights, tolerance):
    quantized, ids = load(directory, weights), list(range(16))
    exact = compute_logits(lm, ids)
    assert get_weight_dtype(quantized.model) == weights
    assert (
        0 < np.abs(compute_logits(quantized, ids) - exact).max() < tolerance * np.abs(exact).max()
    )


def test_load_resolves_weight_tying(lm, directory):
    embedding = lm.model.head.weight.data
    edit_tensors(directory / WEIGHTS, {"lm_head.weight": embedding})
    assert_same_model(load(directory), lm)
    edit_tensors(directory / WEIGHTS, {"transformer.wte.weight": None})
    assert_same_model(load(directory), lm)
    edit_tensors(directory / WEIGHTS, {"transformer.wte.weight": embedding + 1})
    untied = load(directory).model
    assert np.array_equal(untied.head.weight.data, embedding)
    assert np.array_equal(untied.wte.weight.data, embedding + 1)


def test_load_applies_config_aliases(lm, directory):
    edit_json(directory / "config.json", n_embd=768, n_layer=12, n_head=12, n_positions=1024)
    edit_json(directory / "config.json", hidden_size=16, num_hidden_layers=2)
    edit_json(directory / "config.json", num_attention_heads=2, max_position_embeddings=16)
    assert_same_model(load(directory), lm)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "bert"),
        ("add_cross_attention", True),
        ("is_causal", False),
        ("activation_function", "relu"),
        ("n_layer", "2"),
        ("n_embd", -1),
        ("layer_norm_epsilon", None),
        ("scale_attn_weights", "false"),
    ],
)
def test_load_rejects_unsupported_config_value_by_key(directory, key, value):
    edit_json(directory / "config.json", **{key: value})
    with raises_minigpt_error(directory / "config.json", key, value):
        load(directory)


@pytest.mark.parametrize("key", ["vocab_size", "n_positions", "n_layer", "n_embd", "n_inner"])
def test_load_rejects_huge_config_before_allocating(directory, key):
    load(directory)  # so that no import counts
    edit_json(directory / "config.json", **{key: 10**12})
    tracemalloc.start()
    try:
        with raises_minigpt_error(10**12):
            load(directory)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("transformer.h.1.attn.c_attn.bias", None, "missing"),
        ("transformer.h.2.ln_1.bias", np.zeros(16, "float32"), "unexpected"),
        ("ln_f.bias", np.zeros(16, "float32"), "second copy"),
        ("transformer.h.0.mlp.c_fc.weight", np.zeros((64, 16), "float32"), "needs (16, 64)"),
        ("transformer.h.0.mlp.c_fc.weight", np.zeros((16, 64), "int8"), "quantized"),
    ],
)
def test_load_rejects_invalid_tensor_by_name(directory, name, array, message):
    edit_tensors(directory / WEIGHTS, {name: array})
    with raises_minigpt_error(name.removeprefix("transformer."), message):
        load(directory)


def test_load_rejects_larger_character_vocabulary(lm, directory):
    Tokenizer.characters(PROSE + "#").backend.save(str(directory / "tokenizer.json"))
    with raises_minigpt_error(f"{lm.tokenizer.vocab_size + 1} characters", "trained with"):
        load(directory)


@pytest.mark.parametrize("has_recorded_alphabet", [True, False])
def test_load_rejects_smaller_character_vocabulary(directory, has_recorded_alphabet):
    if not has_recorded_alphabet:
        edit_tensors(directory / WEIGHTS, {})  # drops the metadata
    Tokenizer.characters(PROSE.replace(",", "")).backend.save(str(directory / "tokenizer.json"))
    with raises_minigpt_error("55 characters", "trained with"):
        load(directory)


def test_load_rejects_other_character_vocabulary_of_equal_size(directory):
    Tokenizer.characters(PROSE.replace(",", "~")).backend.save(str(directory / "tokenizer.json"))
    with raises_minigpt_error("not the model's"):
        load(directory)


@pytest.mark.parametrize("row_count", [59, 64])
def test_load_accepts_padded_character_vocabulary_without_recorded_alphabet(tmp_path, row_count):
    lm = make_lm(unused_row_count=row_count - 56)
    lm.save(tmp_path)
    edit_tensors(tmp_path / WEIGHTS, {})
    alphabet = lm.tokenizer.alphabet if row_count % 64 else None
    assert_same_model(load(tmp_path, alphabet=alphabet), lm)


def test_load_accepts_token_without_embedding_row_until_it_is_used(tmp_path):
    lm, backend = make_lm("bpe"), make_lm("bpe").tokenizer.backend
    lm.save(tmp_path / "model")
    backend.add_tokens(["<verse>"])
    backend.save(str(tmp_path / "model/tokenizer.json"))
    loaded = load(tmp_path / "model")
    assert loaded.score(PROSE) == lm.score(PROSE)
    assert loaded.generate("The", seed=0) == lm.generate("The", seed=0)
    for method in loaded.score, loaded.generate:
        with raises_minigpt_error("300"):
            method("The <verse>")
    loaded.save(tmp_path / "copy")
    loaded.export(tmp_path / "copy.gguf")
    assert load(tmp_path / "copy").tokenizer.encode("<verse>") == [300]


def test_load_reports_actual_and_expected_size_of_truncated_file(directory):
    size = (directory / WEIGHTS).stat().st_size
    os.truncate(directory / WEIGHTS, 10_000)
    with raises_minigpt_error("10,000 bytes", f"{size:,}"):
        load(directory)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:4], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: struct.pack("<Q", 2**60) + data[8:], "corrupt"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        (lambda data: b"<!DOCTYPE html><html></html>", "not a safetensors file"),
        (lambda data: b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
        (lambda data: b"PK\3\4" + bytes(64), "pickle"),
    ],
)
def test_load_describes_invalid_weights_file(directory, corrupt, message):
    path = directory / WEIGHTS
    path.write_bytes(corrupt(path.read_bytes()))
    with raises_minigpt_error(path, message):
        load(directory)


def test_load_rejects_file_truncated_after_opening(directory):
    checkpoint = open_model(directory)
    os.truncate(directory / WEIGHTS, 10_000)
    with raises_minigpt_error("truncated"):
        checkpoint.weights.load_model()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", WEIGHTS])
def test_load_names_missing_file(directory, name):
    (directory / name).unlink()
    with raises_minigpt_error(directory, f"has no {name}"):
        load(directory)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_load_names_corrupt_json_file(directory, name, data):
    (directory / name).write_bytes(data)
    with raises_minigpt_error(directory / name):
        load(directory)


def test_load_rejects_shard_outside_directory(directory):
    shard_weights(directory)
    (directory / "part-1.safetensors").rename(directory.parent / "part-1.safetensors")
    with raises_minigpt_error("has no part-1.safetensors"):
        load(directory)
    edit_json(directory / f"{WEIGHTS}.index.json", weight_map={"a": "../part-1.safetensors"})
    with raises_minigpt_error("same directory"):
        load(directory)


def test_load_prints_conversion_code_for_pickle_directory(directory):
    (directory / WEIGHTS).rename(directory / "pytorch_model.bin")
    with raises_minigpt_error("never opens", f"torch.load('{directory}/pytorch_model.bin'"):
        load(directory)


def test_load_reads_vocab_and_merges_files(tmp_path):
    lm = make_lm("bpe", unused_row_count=1)
    lm.save(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    lm.tokenizer.backend.model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text('{"<verse>": 300}')
    tokenizer = load(tmp_path).tokenizer
    assert tokenizer.encode(PROSE + "<verse>") == [*lm.tokenizer.encode(PROSE), 300]
    assert tokenizer.decode(tokenizer.encode(PROSE)) == PROSE
    (tmp_path / "merges.txt").unlink()
    with raises_minigpt_error("has no merges.txt"):
        load(tmp_path)


@pytest.mark.parametrize(("stored", "expected"), [(3, 3), ([3, 4], 3), (50256, None), (-1, None)])
def test_load_ignores_eos_id_outside_vocabulary(directory, stored, expected):
    edit_json(directory / "generation_config.json", eos_token_id=stored)
    assert load(directory).tokenizer.eos_id == expected


def test_load_tokenizer_needs_no_weights(lm, directory):
    (directory / WEIGHTS).unlink()
    for source in directory, directory / "tokenizer.json":
        assert load_tokenizer(source).to_json() == lm.tokenizer.to_json()


@pytest.mark.parametrize(
    "option", [{"weights": "int4"}, {"n_head": 4}, {"alphabet": "ab"}, {"gelu": "erf"}], ids=str
)
def test_load_rejects_contradicting_option(directory, option):
    with raises_minigpt_error(*option, *option.values()):
        load(directory, **option)


def test_write_tensors_round_trips_all_dtypes_and_strides(tmp_path):
    grid = np.arange(24).reshape(4, 6)
    types = "bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "bfloat16"
    arrays = {dtype: grid.astype(dtype).T for dtype in types}
    arrays |= {"sliced": grid[::2, 1::2], "scalar": np.array(1.5), "empty": np.zeros((0, 3))}
    write_tensors(tmp_path / "t", arrays, {"note": "على"})
    file = TensorFile(tmp_path / "t")
    assert file.metadata == {"note": "على"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(file.read(name), array, strict=True)
    with raises_minigpt_error("'other' is missing"):
        file.read("other")


def test_load_accepts_json_with_bom(lm, directory):
    for path in directory.glob("*.json"):
        path.write_bytes("\N{BYTE ORDER MARK}".encode() + path.read_bytes())
    assert_same_model(load(directory), lm)


def test_load_accepts_non_utf8_directory_name(lm, directory):
    assert_same_model(load(directory.rename(directory.with_name(os.fsdecode(b"caf\xe9")))), lm)
