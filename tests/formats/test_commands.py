"""`minigpt score`, `export` and `info`, and the modules that startup imports."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from minigpt import GPT, LanguageModel, load
from minigpt.cli import app
from minigpt.formats import count_parameters_by_component
from minigpt.models import PRESETS
from minigpt.text import Tokenizer
from tests.assertions import snapshot_directory
from tests.formats.helpers import assert_same_model, make_lm
from tests.text.samples import ARABIC, PROSE

OPTIONAL_MODULES = {"huggingface_hub", "httpx2", "scipy", "matplotlib", "pooch", "gguf", "torch"}
HEAVY_MODULES = OPTIONAL_MODULES | {
    "numpy",
    "numba",
    "tokenizers",
    "safetensors",
    "jinja2",
    "rich",
    "mpi4py",
}


def run_command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_score_command_matches_library(lm, directory, tmp_path):
    path, score = tmp_path / "text.txt", lm.score(PROSE)
    path.write_text(PROSE, "utf-16", newline="\r\n")
    command = "score", directory, path, "--encoding", "utf-16"
    assert json.loads(run_command(*command, "--json")) == asdict(score)
    assert f"bits per byte  {score.bits_per_byte:.4f}\n" in run_command(*command)
    int8_score = json.loads(run_command(*command, "--json", "--weights", "int8"))
    assert int8_score == asdict(load(directory, "int8").score(PROSE))


def test_score_command_reads_records_as_documents(tmp_path):
    lm = make_lm("bpe")
    lm.save(tmp_path / "model")
    path = tmp_path / "records.data"
    path.write_text(json.dumps({"id": "1", "verse": ARABIC.strip()}) + "\n")
    options = "--corpus-format", "jsonl", "--text-field", "verse", "--json"
    actual = json.loads(run_command("score", tmp_path / "model", path, *options))
    assert actual == asdict(lm.score(ARABIC.strip() + "<|endoftext|>"))


def test_export_command_passes_options(lm, directory, tmp_path):
    out = tmp_path / "tiny"
    out.write_text("old")
    options = "--format", "torch", "--dtype", "float16", "--gelu", "tanh", "--overwrite"
    assert run_command("export", directory, out, *options) == ""
    assert_same_model(load(out), lm, "float16")


def test_info_command_prints_config_tokenizer_and_parameters(tmp_path):
    tokenizer = Tokenizer.from_alphabet("\x1b\x9b[bold]</script>0123456789ABCDEFGHIJKL")
    LanguageModel(GPT(PRESETS["mini"].create_config("gpt2", 39)), tokenizer).save(tmp_path)
    rows = [" ".join(line.split()) for line in run_command("info", tmp_path).splitlines()]
    for row in "n_layer 4", "stored as float32", "kind characters", "token embedding 3,744 0.8%":
        assert row in rows
    assert r"alphabet '\x1b\x9b[bold]</script>0123456789ABCDEFGHIJKL'" in rows
    assert rows[-1] == "total 457,440 100.0%"


@pytest.mark.parametrize(
    ("preset", "vocab_size", "total"), [("tinygpt", 64, 1_024_384), ("gpt2", 50257, 124_439_808)]
)
def test_count_parameters_by_component_sums_to_total(preset, vocab_size, total):
    assert (
        count_parameters_by_component(PRESETS[preset].create_config("gpt2", vocab_size)).total()
        == total
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["export", "model", "model"], "--overwrite"),
        (["export", "model", "latin.txt/out"], "Not a directory: 'latin.txt/out'"),
        (["score", "model", "latin.txt"], "--encoding"),
        (["info", "./\x1b[2J"], r"\x1b[2J"),
    ],
)
def test_command_error_is_one_line_and_changes_no_file(cli, directory, tmp_path, args, message):
    (tmp_path / "latin.txt").write_text("café", "cp1252")
    before = snapshot_directory(tmp_path)
    result = cli(*args)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert message in line
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import minigpt", HEAVY_MODULES),
        ("from minigpt.cli import app; app(['--help'], standalone_mode=False)", HEAVY_MODULES),
        (
            "import minigpt; minigpt.load('model').tokenizer.encode('The')",
            OPTIONAL_MODULES | {"numba"},
        ),
    ],
    ids=["import", "help", "load"],
)
def test_startup_imports_only_required_modules(directory, child_env, code, forbidden_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    output = subprocess.check_output(command, cwd=directory.parent, env=child_env, text=True)
    modules = set(output.splitlines()[-1].split())
    assert "minigpt" in modules
    assert not modules & forbidden_modules


def test_info_command_accepts_closed_stdout(directory, child_env):
    command = ["sh", "-c", '"$@" >&-', "sh", sys.executable, "-m", "minigpt", "info", directory]
    result = subprocess.run(command, env=child_env, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
