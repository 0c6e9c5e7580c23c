"""Extending a run, and choosing its steps from a time budget."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.training import Finished, Interrupted, Started, run_length, trainer
from tests.conftest import ROOT
from tests.training.helpers import (
    assert_raises_minigpt_error,
    assert_same_weights,
    collect_events,
    compute_val_loss,
    interrupt_run,
    make_corpus,
    make_signal_sender,
    read_losses,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("stop_step", [None, 7])
def test_extension_keeps_history_and_resumes_bit_identically(stop_step):
    options = {"dropout": 0.1, "eval_every": None}
    interrupt_run(stop_step, **options) if stop_step else train(**options)
    old_losses = read_losses("run")[:-1]
    shutil.copytree("run", "uninterrupted")
    assert resume_run("uninterrupted", steps=40) == (stop_step or 12)
    with pytest.raises(Interrupted):
        resume_run_until(21, steps=40)
    assert resume_run() == 21
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")
    assert read_losses("run")[: len(old_losses)] == old_losses
    assert read_losses("run")[-1][0] == "40"
    assert resume_run(steps=40) == 40


def resume_run_until(step, **options):
    minigpt.train("story.txt", "run", resume=True, on_event=make_signal_sender(step), **options)


@pytest.mark.parametrize("options", [{}, {"lr": 0.003, "dropout": 0.0, "eval_every": 50}])
def test_extension_has_settings_of_new_run_of_that_length(options):
    options = {"eval_every": None, "batch_size": 64} | options
    train(steps=3, **options)
    [extended] = collect_events(Started, steps=100, resume=True, **options)
    [new] = collect_events(Started, out="new", steps=100, **options)
    assert vars(extended.settings) == vars(new.settings) | {"extended_at": 3}
    assert minigpt.load("run").model.config.dropout == new.settings.dropout
    assert (new.settings.dropout > 0) == ("dropout" not in options)


def test_extension_keeps_earlier_model_if_it_stays_best():
    write_file("val.txt", val_text := make_corpus(200)[::-1])
    options = {"val": "val.txt", "eval_every": None, "width": 32, "lr": 0.02}
    train(steps=6, **options)
    [finished] = collect_events(Finished, steps=150, resume=True, **options)
    assert finished.best.step < 150
    assert finished.val_loss < read_val_losses("run")[-1]
    assert compute_val_loss(minigpt.load("run"), val_text) == pytest.approx(
        finished.val_loss, abs=1e-6
    )


def test_extension_does_not_replace_model_that_user_saved():
    lm = train()
    lm.model.ln_f.bias.data[0] += 1
    lm.save("run", overwrite=True)
    assert_raises_minigpt_error("did not write", resume_run, steps=20)


def test_extension_of_format_1_run_keeps_its_options():
    shutil.copytree(ROOT / "data/run-v1", "run")
    events = []
    minigpt.train("run/story.txt", "run", resume=True, steps=300, on_event=events.append)
    assert (events[0].settings.dropout, events[0].settings.eval_every) == (0, 30)
    options = {"context": 16, "batch_size": 8, "dropout": 0, "split": "tail"}
    train("new", "run/story.txt", steps=300, eval_every=30, **options)
    assert read_val_losses("run")[-1] < read_val_losses("new")[-1] + 0.02


@pytest.mark.slow
def test_extension_ends_near_run_of_that_length():
    options = {"layers": 2, "width": 48, "batch_size": 16}
    minigpt.train("python-docs", "run", steps=500, **options)
    resume_run(corpus="python-docs", steps=1000)
    minigpt.train("python-docs", "new", steps=1000, **options)
    assert read_val_losses("run")[-1] < read_val_losses("new")[-1] + 0.02


@pytest.fixture
def mock_clock(monkeypatch):
    """Make each step take one second, and nothing else any time."""

    def train_step(*args, train_step=trainer.train_step, **kwargs):
        clock[0] += 1
        return train_step(*args, **kwargs)

    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for module in trainer, run_length:
        monkeypatch.setattr(module, "train_step", train_step)
    return clock


def test_minutes_fills_budget_and_equals_run_with_those_steps(mock_clock):
    options = {"dropout": 0.1, "batch_size": 64}
    lm = train(steps=None, minutes=1, **options)
    steps = int(read_losses("run")[-1][0])
    assert 54 <= mock_clock[0] <= 60
    assert_same_weights(train("expected", steps=steps, **options), lm)
    assert read_run_artifacts("run") == read_run_artifacts("expected")
    assert f"--steps {steps} --out run" in Path("run/report.html").read_text("utf-8")


def test_minutes_run_resumes_with_its_steps_and_extends_to_larger_total(mock_clock):
    train("uninterrupted", steps=None, minutes=0.5)
    interrupt_run(5, steps=None, minutes=0.5)
    assert resume_run(minutes=0.5) == 5
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")
    resume_run(minutes=1)
    assert read_losses("run")[-1][0] == "60"
    assert resume_run(minutes=1) == 60


def test_minutes_below_one_step_trains_one_step():
    train(steps=None, minutes=1e-9)
    assert [row[0] for row in read_losses("run")] == ["0", "1"]
    assert np.isfinite(read_val_losses("run")).all()
