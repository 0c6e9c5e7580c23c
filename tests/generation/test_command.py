"""`minigpt generate`."""

import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from minigpt import LanguageModel, MinigptError, load
from minigpt.cli import app
from tests.generation.models import make_random_lm

NUMPY_BACKEND = {"MINIGPT_BACKEND": "numpy"}  # a child process starts faster


def save_random_model(directory, alphabet):
    lm = make_random_lm(16, dtype="float32", alphabet=alphabet)
    LanguageModel(lm.model, lm.tokenizer).save(directory / "model")
    return str(directory / "model")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("arabic"), "على قدر\n")


def run_generate(*args, stdin=None):
    return CliRunner().invoke(app, ["generate", *args], input=stdin, catch_exceptions=False)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2},
        {"top_k": 2},
        {"top_p": 0.5},
        {"min_p": 0.5},
        {"repetition_penalty": 5},
        {"window_hop": 12},
        {"stop": "ق"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate_command_passes_each_option_to_the_library(model_directory, options):
    lm, base_options = load(model_directory), {"max_new_tokens": 60, "seed": 1}
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in (base_options | options).items()
    ]
    expected = lm.generate("على", **base_options, **options)
    assert expected != lm.generate("على", **base_options)
    assert run_generate(model_directory, "على", *flags).stdout == f"على{expected}\n"


def test_generate_command_speed_options_do_not_change_the_text(low_draft_cost, model_directory):
    args = model_directory, "--seed=1", "--max-new-tokens=20"
    result = run_generate(*args)
    assert re.fullmatch(r"20 tokens in [\d.]+ s; .* [\d,.]+ tokens per second\n", result.stderr)
    for flag in "--draft=int8", f"--draft={model_directory}", "--no-use-cache", "--weights=float16":
        assert run_generate(*args, flag).stdout == result.stdout


def test_generate_command_does_not_load_a_weight_dtype_as_a_draft_model(model_directory):
    with pytest.raises(MinigptError, match="--draft must be 'int8'"):
        run_generate(model_directory, "--draft=float16")


def test_generate_command_prints_only_the_prompt_for_zero_new_tokens(model_directory):
    result = run_generate(model_directory, "على", "--max-new-tokens=0")
    assert (result.stdout, result.stderr[:8]) == ("على\n", "0 tokens")


def test_generate_command_prints_samples_with_consecutive_seeds(model_directory):
    result = run_generate(
        model_directory, "على", "--num-samples=70", "--seed=3", "--max-new-tokens=5"
    )
    texts = load(model_directory).generate(["على"] * 70, seed=3, max_new_tokens=5)
    assert result.stdout == "---\n".join(f"على{text}\n" for text in texts)
    with pytest.raises(MinigptError, match="--num-samples must be an integer >= 1"):
        run_generate(model_directory, "--num-samples=0")


@pytest.mark.parametrize(
    ("args", "prompt"), [([], "على\nقدر"), (["-"], "على\nقدر"), ([""], ""), (["ع"], "ع")]
)
def test_generate_command_reads_stdin_unless_it_has_a_prompt(model_directory, args, prompt):
    options, piped = ["--seed=0", "--max-new-tokens=9"], "على\r\nقدر\r\n".encode("utf-8-sig")
    expected = prompt + load(model_directory).generate(prompt, seed=0, max_new_tokens=9) + "\n"
    assert run_generate(model_directory, *args, *options, stdin=piped).stdout == expected


def test_generate_command_rejects_stdin_that_is_not_utf8(model_directory):
    with pytest.raises(MinigptError, match="pass it as UTF-8"):
        run_generate(model_directory, stdin="على".encode("cp1256"))


def test_generate_command_escapes_control_characters(tmp_path):
    text = run_generate(save_random_model(tmp_path, "\x1b\a"), "\x1b", "--max-new-tokens=5").stdout
    assert re.fullmatch(r"\\x1b(\\x1b|\\x07){5}\n", text)


def test_generate_command_rejects_an_invalid_option_in_one_line(cli, model_directory):
    result = cli("generate", model_directory, "على", "--temperature=-1", env=NUMPY_BACKEND)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"minigpt: --temperature must .*\n", result.stderr)


def test_generate_command_supports_an_ascii_console(cli, model_directory):
    result = cli(
        "generate", model_directory, "على", env=NUMPY_BACKEND | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stdout[:4]) == (0, "\\u06")


def test_generate_command_streams_and_exits_quietly_on_a_broken_pipe(model_directory, child_env):
    command = [
        sys.executable,
        "-m",
        "minigpt",
        "generate",
        model_directory,
        f"--max-new-tokens={10**9}",
    ]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=child_env | NUMPY_BACKEND, **pipes) as process:
        try:
            assert len(process.stdout.read(10)) == 10
            process.stdout.close()
            process.wait(timeout=60)
        finally:
            process.kill()
        assert process.stderr.read() == b""
