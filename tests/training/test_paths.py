"""Every path, to a text, a model or an output, follows one rule."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt import verify
from minigpt.cli import app
from minigpt.text import read_corpus
from tests.training.helpers import (
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    list_filenames,
    make_corpus,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


def run_command(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False)


def test_paths_expand_tilde(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    write_file(home / "corpus.txt", make_corpus(seed=1))
    write_file(home / "val.txt", make_corpus(seed=2))
    lm = train("~/run", "~/corpus.txt", val="~/val.txt")
    verify.write_trace("~/trace", verify.trace(lm.model, [1, 2]))
    assert verify.first_difference(verify.diff("~/trace", home / "trace")) is None
    assert read_corpus("~/corpus.txt").text == make_corpus(seed=1)
    assert list_filenames(home) == {"corpus.txt", "val.txt", "run", "trace"}
    assert not Path("~").exists()


def test_paths_keep_tilde_without_user():
    train("~draft", write_file("~story.txt", make_corpus()))
    assert list_filenames("~draft") == RUN_FILENAMES


def test_paths_reject_empty_string():
    lm = train()
    for args in ["score", "run", ""], ["export", "run", "", "--overwrite"], ["info", ""]:
        assert_raises_minigpt_error("must be a name or a path, got ''", run_command, *args)
    for function in minigpt.load, lm.save, read_corpus:
        assert_raises_minigpt_error("must be a name or a path, got None", function, None)
