"""Exports: round trips, rejected models and atomic writes."""

import errno
import os
from dataclasses import asdict, replace

import gguf
import numpy as np
import pytest
import tokenizers

from minigpt import GPT, GPTConfig, LanguageModel, load, nn
from minigpt.formats import TensorFile, remove_temp_files, write_atomically
from minigpt.models import ARCHITECTURES
from tests.assertions import raises_minigpt_error, snapshot_directory
from tests.formats.helpers import assert_same_model, make_lm

OUTPUT_NAMES = "directory", "tiny.safetensors", "tiny.gguf"


def export_tanh(lm, out, **options):
    lm.export(out, gelu="tanh", **options)


@pytest.mark.parametrize("out", OUTPUT_NAMES[:2])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("tokenizer_type", "tied"), [("char", True), ("bpe", False)])
def test_export_round_trip_is_bit_exact(tmp_path, out, dtype, tokenizer_type, tied):
    lm = make_lm(tokenizer_type, unused_row_count=2, tie_word_embeddings=tied, dropout=0.25)
    export_tanh(lm, tmp_path / out, dtype=dtype)
    assert_same_model(load(tmp_path / out), lm, dtype)


@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_export_dequantizes_quantized_weights(directory, tmp_path, weights):
    quantized = load(directory, weights)
    quantized.save(tmp_path / "copy")
    assert_same_model(load(tmp_path / "copy"), quantized)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_gguf_export_stores_transposed_matrices_and_tokenizer(tmp_path, dtype):
    lm = make_lm("bpe", unused_row_count=1, tie_word_embeddings=False)
    lm.export(tmp_path / "tiny.gguf", dtype=dtype)
    reader, weights = gguf.GGUFReader(tmp_path / "tiny.gguf"), lm.model.state_dict()
    actual = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    assert len(actual) == len(weights)
    expected = {
        "blk.1.attn_output.weight": weights["h.1.attn.c_proj.weight"].T.astype(dtype),
        "blk.0.ffn_up.bias": weights["h.0.mlp.c_fc.bias"],
        "output.weight": weights["lm_head.weight"].astype(dtype),
        "position_embd.weight": weights["wpe.weight"][np.minimum(np.arange(512), 15)],
    }
    for name, weight in expected.items():
        assert np.array_equal(actual[name], weight.astype("float32")), name
    assert reader.fields["gpt2.attention.head_count"].contents() == 2
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 301
    assert len(reader.fields["tokenizer.ggml.merges"].contents()) == 300 - 256


@pytest.mark.parametrize(
    ("out", "options", "reason"),
    [
        ("x.gguf", {"activation_function": "gelu"}, "tanh GELU"),
        ("x.gguf", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("x.gguf", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("x.safetensors", {}, 'nn.GELU(approximate="tanh")'),
        ("x.safetensors", {"n_inner": 24}, "n_inner"),
        ("x.safetensors", {"layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        ("x.safetensors", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("x.safetensors", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
    ],
)
def test_export_rejects_config_that_the_consumer_cannot_run(tmp_path, out, options, reason):
    with raises_minigpt_error(reason):
        make_lm(**{"tokenizer_type": "bpe"} | options).export(tmp_path / out)
    assert not snapshot_directory(tmp_path)


def test_gguf_export_names_missing_package(tmp_path, cli):
    make_lm("bpe").save(tmp_path / "model")
    (tmp_path / "gguf.py").write_text("raise ModuleNotFoundError('No module named gguf')")
    result = cli("export", "model", "x.gguf")  # `python -m` finds that file first
    assert result.returncode == 1
    assert result.stderr == "minigpt: GGUF export needs one more package: pip install gguf\n"


def test_export_rejects_modified_model(lm, tmp_path):
    class CustomGPT(GPT):
        pass

    unscaled, extended = make_lm().model, make_lm().model
    unscaled.h[1].attn.attend.scale = 1.0
    extended.h[0].extra = nn.Linear(2, 2)
    for model in CustomGPT(lm.model.config), unscaled, extended:
        with raises_minigpt_error("unmodified"):
            LanguageModel(model, lm.tokenizer).export(tmp_path / "out")
    assert not snapshot_directory(tmp_path)


@pytest.mark.parametrize("out", OUTPUT_NAMES)
@pytest.mark.parametrize(("dtype", "value"), [("float16", -7e4), ("bfloat16", 3.4e38)])
def test_export_rejects_value_that_overflows_dtype(tmp_path, out, dtype, value):
    lm = make_lm("bpe")
    lm.model.h[1].mlp.c_fc.weight.data[3, 5] = value
    with raises_minigpt_error("h.1.mlp.c_fc.weight", f"{value:g}", dtype):
        export_tanh(lm, tmp_path / "new" / out, dtype=dtype)
    assert not snapshot_directory(tmp_path)


@pytest.mark.parametrize(
    "option", [{"format": "onnx"}, {"dtype": "int8"}, {"gelu": "erf"}], ids=str
)
def test_export_rejects_invalid_option(lm, tmp_path, option):
    with raises_minigpt_error(*option, *option.values()):
        lm.export(tmp_path / "out", **option)


@pytest.mark.parametrize("out", OUTPUT_NAMES)
def test_export_requires_overwrite_for_existing_output(tmp_path, out):
    export_tanh(make_lm("bpe"), tmp_path / out)
    before, other = snapshot_directory(tmp_path), make_lm("bpe", n_layer=1)
    with raises_minigpt_error(tmp_path / out, "overwrite=True"):
        export_tanh(other, tmp_path / out)
    assert snapshot_directory(tmp_path) == before
    export_tanh(other, tmp_path / out, overwrite=True)
    assert snapshot_directory(tmp_path).keys() == before.keys()
    assert snapshot_directory(tmp_path) != before


def test_save_with_overwrite_keeps_unrelated_files(lm, directory):
    (directory / "notes.txt").write_text("mine")
    load(directory).save(directory, overwrite=True)
    assert_same_model(load(directory), lm)
    with raises_minigpt_error("is a file"):
        lm.save(directory / "notes.txt", overwrite=True)
    with raises_minigpt_error("not a regular file"):
        export_tanh(lm, directory, format="torch", overwrite=True)
    assert (directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("out", OUTPUT_NAMES)
@pytest.mark.parametrize("exists", [False, True])
def test_export_to_full_disk_changes_no_file(tmp_path, monkeypatch, out, exists):
    path, real_fsync = tmp_path / "new" / out, os.fsync
    if exists:
        export_tanh(make_lm("bpe"), path)
    before, remaining_writes = (
        snapshot_directory(tmp_path),
        [True] * (4 if out == "directory" else 0),
    )

    def fsync(descriptor):
        if not remaining_writes:  # at the last file
            raise OSError(errno.ENOSPC, "No space left on device")
        remaining_writes.pop()
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space") as caught:
        export_tanh(make_lm("bpe", n_layer=1), path, overwrite=True)
    assert caught.value.filename == str(path)
    assert snapshot_directory(tmp_path) == before


def test_remove_temp_files_removes_output_of_killed_writer(tmp_path):
    (tmp_path / "kept").write_text("old")
    writer = write_atomically(tmp_path / "kept")
    writer.__enter__().write_text("half")
    assert len(list(tmp_path.iterdir())) == 2
    remove_temp_files(tmp_path)
    assert snapshot_directory(tmp_path) == {tmp_path / "kept": b"old"}


@pytest.mark.parametrize("out", OUTPUT_NAMES)
def test_export_applies_umask_to_new_files(tmp_path, out):
    previous_umask = os.umask(0o027)
    try:
        export_tanh(make_lm("bpe"), tmp_path / out)
    finally:
        os.umask(previous_umask)
    for path in snapshot_directory(tmp_path):
        assert path.stat().st_mode & 0o777 == (0o750 if path.is_dir() else 0o640)


@pytest.mark.parametrize("out", OUTPUT_NAMES)
def test_export_keeps_mode_of_overwritten_files(tmp_path, out):
    export_tanh(make_lm("bpe"), tmp_path / out)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in paths:
        path.chmod(0o640)
    export_tanh(make_lm("bpe"), tmp_path / out, overwrite=True)
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o640}


@pytest.mark.parametrize("out", OUTPUT_NAMES)
def test_export_is_byte_for_byte_reproducible(tmp_path, out):
    lm, snapshots = make_lm("bpe" if out.endswith(".gguf") else "char"), []
    for _ in range(8):
        export_tanh(lm, tmp_path / out, overwrite=True)
        snapshots.append(snapshot_directory(tmp_path))
    assert snapshots == snapshots[:1] * 8


def test_save_and_load_follow_registry_entry_of_new_architecture(lm, tmp_path, monkeypatch):
    class TransposedConfig(GPTConfig):
        model_type = "transposed"

    gpt2 = ARCHITECTURES["gpt2"]
    mapping = replace(gpt2.weight_mapping, hf_prefix="model.", hf_transposes_linear=True)
    architecture = replace(gpt2, config_class=TransposedConfig, weight_mapping=mapping)
    monkeypatch.setitem(ARCHITECTURES, "transposed", architecture)
    lm.model.config = TransposedConfig(**asdict(lm.model.config))
    lm.save(tmp_path)
    assert TensorFile(tmp_path / "model.safetensors").shapes["model.h.0.mlp.c_fc.weight"] == (
        64,
        16,
    )
    assert_same_model(load(tmp_path), lm)


def test_save_accepts_model_with_extra_attribute(lm, tmp_path):
    lm.model.name = "x"
    lm.save(tmp_path)
    assert_same_model(load(tmp_path), lm)


def test_save_and_load_expand_tilde(lm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lm.save("~/نموذج")
    assert (tmp_path / "نموذج/config.json").is_file()
    assert_same_model(load("~/نموذج"), lm)


@pytest.mark.parametrize("normalizer", ["Lowercase", "NFKC", "NFD", "Strip"])
def test_gguf_export_rejects_normalizer_that_changes_text(tmp_path, normalizer):
    lm = make_lm("bpe")
    lm.tokenizer.backend.normalizer = getattr(tokenizers.normalizers, normalizer)()
    with raises_minigpt_error("keeps case, accents and spaces"):
        lm.export(tmp_path / "x.gguf")
    assert not snapshot_directory(tmp_path)


def test_export_infers_format_from_suffix_and_rejects_pickle_suffix(tmp_path):
    lm = make_lm("bpe")
    for name in "x.pt", "x.PTH", "x.bin":
        with raises_minigpt_error(name, ".safetensors"):
            lm.export(tmp_path / name)
    assert not snapshot_directory(tmp_path)
    lm.export(tmp_path / "X.GGUF")
    assert (tmp_path / "X.GGUF").read_bytes().startswith(b"GGUF")
