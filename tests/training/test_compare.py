"""`minigpt compare`, and the run section of `minigpt info`."""

import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt.cli import app
from minigpt.report import Comparison
from minigpt.training.baselines import MLP
from minigpt.training.run_summary import read_run_summary
from tests.conftest import ROOT
from tests.training.helpers import (
    assert_raises_minigpt_error,
    interrupt_run,
    make_corpus,
    read_val_losses,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def parse_table(output):
    rows = (re.split(r"\s{2,}", line.strip()) for line in output.splitlines())
    return {name: cells for name, *cells in rows if cells}


def test_compare_shows_settings_that_differ_and_results():
    train("a", lr=0.01)
    interrupt_run(6, out="<b>\x1b", lr=0.02, seed=1)
    output = run_command("compare", "a", "<b>\x1b")
    table = parse_table(output)
    assert list(table)[:4] == ["a", "lr", "seed", "validation loss"]
    assert (table["a"], table["lr"]) == (["<b>\\x1b"], ["0.01", "0.02"])
    assert table["validation loss"] == [
        f"{min(read_val_losses(run)):.4f}" for run in ("a", "<b>\x1b")
    ]
    assert table["steps done"] == ["12 of 12", "6 of 12"]
    assert "differ" not in output
    page = Path("compare.html").read_text("utf-8")
    assert [len(points.split()) for points in re.findall('points="(.*?)"', page)] == [3, 2]
    assert "nats per token" in page
    assert "<b>" not in page
    assert not re.search(r'src=|href="[^#]|url\(|@import', page)


def test_compare_converts_to_bits_per_byte_if_tokenizers_differ():
    write_file("arabic.txt", make_corpus().replace("cat", "قطة"))
    write_file("val.txt", val_text := make_corpus(200, seed=1).replace("cat", "قطة"))
    for name, tokenizer in ("char", "char"), ("bpe", "bpe:280"):
        train(name, "arabic.txt", tokenizer=tokenizer, val="val.txt")
    output = run_command("compare", "char", "bpe", "--out", "pages/both.html")
    expected = [minigpt.load(name).score(val_text).bits_per_byte for name in ("char", "bpe")]
    assert list(map(float, parse_table(output)["bits per byte"])) == pytest.approx(
        expected, rel=0.02
    )
    assert "tokenizers differ" in output
    last_points = re.findall(r"step 12: ([\d.]+)", Path("pages/both.html").read_text("utf-8"))
    assert last_points == parse_table(output)["bits per byte"]


def test_compare_reads_format_1_run_with_or_without_its_corpus():
    shutil.copytree(ROOT / "data/run-v1", "old")
    train("new", tokenizer="bpe:270")
    notes = Comparison([read_run_summary("old"), read_run_summary("new")]).notes
    assert re.search("validation texts differ.*old has no bits per byte", " ".join(notes))
    assert parse_table(run_command("compare", "old", "new"))["bits per byte"][0] == "-"
    shutil.copy("old/story.txt", "story.txt")
    assert read_run_summary("old").bytes_per_token == 1


def test_compare_rejects_invalid_arguments():
    train().save("model")
    for arguments, message in [
        (["run"], "at least two"),
        (["run", "model"], "model has no state.safetensors"),
        (["run", "run", "--out", "story.txt"], "not an HTML page; choose another --out"),
    ]:
        assert_raises_minigpt_error(message, run_command, "compare", *arguments)


@pytest.mark.parametrize("options", [{}, {"model": MLP}])
def test_info_shows_loss_steps_and_corpus_of_run(options):
    train(**options)
    table = parse_table(run_command("info", "run"))
    assert (table["corpus"], table["steps done"]) == (["story.txt"], ["12 of 12"])
    assert table["validation loss"] == [f"{min(read_val_losses('run')):.4f}"]
    assert ("n_layer" in table) == (not options)


def test_info_shows_model_of_run_with_corrupt_checkpoint():
    train()
    write_file("run/state.safetensors", "")
    table = parse_table(run_command("info", "run"))
    assert "n_layer" in table
    assert "corpus" not in table
