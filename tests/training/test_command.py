"""`minigpt train`, as a process, and its progress output."""

import html
import inspect
import io
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import minigpt
from minigpt.cli import progress
from minigpt.cli.train import train as command
from minigpt.training import Sample, Started, Step, TrainingConfig
from minigpt.training.arguments import OPTION_VALIDATORS
from tests.assertions import snapshot_directory
from tests.training.crash_recovery import check_crash_recovery
from tests.training.helpers import (
    NUMPY_BACKEND,
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    create_base_lm,
    format_flags,
    list_filenames,
    make_corpus,
    make_records,
    read_run_artifacts,
    resume_run,
    train,
    write_file,
    write_records,
)

pytestmark = pytest.mark.usefixtures("workdir")


def test_train_command_has_every_library_option():
    expected = inspect.signature(minigpt.train).parameters.keys() - {"model", "on_event"}
    assert inspect.signature(command).parameters.keys() - {"ctx"} == expected
    assert OPTION_VALIDATORS.keys() == expected - {"corpus", "out", "resume", "overwrite"}


def test_train_command_equals_library(cli):
    write_file("story.txt", make_corpus().replace("cat", "\x1b[2J\x07"))
    result = cli("train", "story.txt", *format_flags(seed=4, dropout=0.1))
    assert result.returncode == 0, result.stderr
    train(seed=4, dropout=0.1)
    assert read_run_artifacts("runs/story") == read_run_artifacts("run")
    assert "the uniform baseline has" in result.stdout
    assert result.stdout.count("sample at step") == 4
    assert "\\x1b" in result.stdout
    assert not {"\x1b", "\x07"} & set(result.stdout + result.stderr)
    assert "minigpt generate runs/story" in result.stderr

    snapshot = snapshot_directory()
    second_result = cli("train", "story.txt", env=NUMPY_BACKEND)
    assert (second_result.returncode, second_result.stdout, second_result.stderr.count("\n")) == (
        1,
        "",
        1,
    )
    assert "--resume, replace it with --overwrite" in second_result.stderr
    assert snapshot_directory() == snapshot


def test_train_command_exits_1_on_divergence(cli):
    result = cli("train", "story.txt", *format_flags(lr=1e30), env=NUMPY_BACKEND)
    assert result.returncode == 1
    assert result.stderr.startswith("minigpt: the loss turned NaN")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_train_command_saves_on_signal(child_env, number, status):
    arguments = "train", "story.txt", "--out=run", *format_flags(steps=10**6, eval_every=10**6)
    with subprocess.Popen(
        [sys.executable, "-m", "minigpt", *arguments],
        env=child_env | NUMPY_BACKEND,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert any(line.startswith(b"step 0") for line in process.stdout)
            assert_raises_minigpt_error("another process is training", train, resume=True)
        finally:
            process.send_signal(number)
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == status
    assert b"--resume" in stderr.splitlines()[-1]
    assert b"Traceback" not in stderr
    assert list_filenames("run") == RUN_FILENAMES


@pytest.mark.slow
def test_train_command_resumes_after_random_kills(child_env):
    arguments = "story.txt", *format_flags(steps=200, eval_every=2, dropout=0.1)
    assert check_crash_recovery(8, arguments, ".", child_env) >= 4


@pytest.mark.slow
def test_train_command_extends_lora_run_on_records_after_random_kills(child_env):
    create_base_lm().save("base")
    write_records("pairs.jsonl", make_records())
    for out in "uninterrupted", "killed":
        minigpt.train(
            "pairs.jsonl", out, init="base", lora_rank=2, steps=9, eval_every=2, dropout=0.1
        )
    assert check_crash_recovery(6, ["pairs.jsonl", "--steps=200"], ".", child_env) >= 3


def test_report_command_repeats_run(cli):
    train("my run", steps=5, seed=3)
    resume_run("my run", steps=9)
    page, expected = Path("my run/report.html").read_text("utf-8"), read_run_artifacts("my run")
    shutil.rmtree("my run")
    for line in html.unescape(re.search("<code.*?>(.*)</code>", page, re.S)[1]).splitlines():
        assert cli(*shlex.split(line)[1:]).returncode == 0
    assert read_run_artifacts("my run") == expected


def test_progress_reporter_prints_answers_of_library_call(capsys):
    minigpt.train(make_records(), "run", steps=2, width=16, on_event=minigpt.ProgressReporter())
    output = capsys.readouterr()
    assert re.search(r"answers at step 2 \(100%\):\n  > \w+=\n", output.out)
    assert "last validation loss" in output.out
    assert "minigpt generate run PROMPT" in output.err


class Terminal(io.StringIO):
    def isatty(self):
        return True


def render_progress(monkeypatch, stream, seconds_per_step):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", stream)
    config = TrainingConfig(context=10, batch_size=5, steps=1000)
    with progress.ProgressReporter() as reporter:
        reporter(Started(Path("run"), config, 0, 1, 1, 1, 1, 1, 50, 1))
        for step in range(1, 102):
            reporter(Step(step, 2.5, 30 + step * seconds_per_step))  # after 30 s of compilation
        reporter(Sample(100, "[bold]text[/bold]<|endoftext|>next"))
    return stream.getvalue()


def test_progress_reporter_draws_bar_on_terminal(monkeypatch, capsys):
    stream = render_progress(monkeypatch, Terminal(), 1 / 8)
    assert "101/1,000  loss 2.500  400 tokens/s  0:01:52 left" in stream
    assert stream.count("tokens/s") < 30
    assert stream.rindex("\x1b[?25h") > stream.rindex("\x1b[?25l")  # the cursor is visible again
    assert "    [bold]text[/bold]\n    next" in capsys.readouterr().out


def test_progress_reporter_prints_lines_to_log_file(monkeypatch):
    log = render_progress(monkeypatch, io.StringIO(), 1 / 8)
    assert log == "81/1,000  loss 2.500  400 tokens/s  0:01:55 left\n"
