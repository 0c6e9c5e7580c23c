"""The output directory: locking, overwriting, and writes that fail."""

import os
import shutil
from pathlib import Path
lazy import resource

import numpy as np
import pytest

import minigpt
from minigpt import MinigptError
from minigpt.training import (
    Diverged,
    Evaluation,
    Started,
    Step,
    baselines,
    callbacks,
    output_directory,
)
from tests.assertions import snapshot_directory
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    assert_same_weights,
    block_replace,
    compute_val_loss,
    interrupt_run,
    list_filenames,
    make_corpus,
    read_losses,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


def test_train_rejects_existing_run():
    train()
    assert_raises_minigpt_error("resume=True.*overwrite=True", train)


def test_overwrite_removes_only_run_files():
    train()
    write_file("run/notes.txt", "notes")
    train(model=baselines.MLP, steps=4, overwrite=True)
    assert list_filenames("run") == RUN_FILENAMES - {"generation_config.json"} | {"notes.txt"}
    assert Path("run/notes.txt").read_text() == "notes"
    assert len(read_losses("run")) == 2


def test_overwrite_keeps_old_run_after_invalid_option():
    train()
    assert_raises_minigpt_error("too short", train, context=5000, overwrite=True)


@pytest.mark.parametrize("resume", [False, True])
def test_train_rejects_directory_with_saved_model(resume):
    train().save("model")
    assert_raises_minigpt_error("no run to resume.*overwrite=True", train, "model", resume=resume)


@pytest.mark.parametrize("out", ["story.txt", "story.txt/run", "new/" + "x" * 300, "odd"])
def test_train_rejects_unwritable_directory(out):
    Path("odd/report.html").mkdir(parents=True)
    assert_raises_minigpt_error("choose another out", train, out, overwrite=True)


@pytest.mark.parametrize("option", [{}, {"resume": True}, {"overwrite": True}])
def test_lock_rejects_second_run(option):
    def start_another(event):
        if isinstance(event, Started | Step):
            assert_raises_minigpt_error("another process is training in run", train, **option)

    train(steps=2, on_event=start_another)
    assert list_filenames("run") == RUN_FILENAMES


def test_checkpoint_is_saved_on_timer(monkeypatch):
    assert callbacks.SAVE_INTERVAL_SECONDS < 300
    monkeypatch.setattr(callbacks, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(ZeroDivisionError):
        train(on_event=lambda event: isinstance(event, Step) and 1 / (event.step - 7))
    assert resume_run() == 6


@pytest.mark.parametrize("overwrite", [False, True])
def test_save_survives_crash_before_any_rename(monkeypatch, overwrite):
    crash_directories, rename = [], os.replace

    def copy_then_rename(source, target):
        if Path(target).parent.name == "run":
            crash_directories.append(shutil.copytree("run", f"crash{len(crash_directories)}"))
        rename(source, target)

    if overwrite:
        train(width=8, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        train(steps=5, overwrite=overwrite)
    assert len(crash_directories) > 10
    if overwrite:
        assert minigpt.load(crash_directories.pop(0)).model.config.n_embd == 8
    for directory in crash_directories:
        if {"model.safetensors", "tokenizer_config.json"} <= list_filenames(directory):
            assert minigpt.load(directory).model.config.n_embd == 16
        train(directory, steps=5, resume=True)
        assert read_run_artifacts(directory) == read_run_artifacts("run")
        assert list_filenames(directory) == RUN_FILENAMES


@pytest.mark.posix
def test_save_keeps_checkpoint_on_full_disk():
    train("uninterrupted")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(event):
        if isinstance(event, Step) and event.step == 6:
            saved.update(snapshot_directory("run"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    saved = {}
    try:
        with pytest.raises(MinigptError, match=r"cannot save in run: .*too large.*resume=True"):
            train(on_event=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    del saved[Path("run/.minigpt.lock")]
    assert snapshot_directory("run") == saved
    assert resume_run() == 4
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_divergence_keeps_best_model(backend):
    with pytest.raises(Diverged, match=r"at step \d+.*lr=100000000") as caught:
        train(lr=1e9, steps=200, eval_every=1)
    assert int(read_losses("run")[-1][0]) == caught.value.step - 1
    assert list_filenames("run") == RUN_FILENAMES
    train("again", init="run", steps=1)
    assert read_val_losses("again")[0] == min(read_val_losses("run"))


def test_train_rejects_nan_initial_model():
    lm = train()
    lm.model.ln_f.bias.data[0] = np.nan
    lm.save("broken")
    assert_raises_minigpt_error("before any training", train, "new", init="broken")


def test_divergence_writes_best_model_of_unsaved_evaluations(monkeypatch):
    monkeypatch.setattr(callbacks, "MIN_SAVE_INTERVAL_FRACTION", 2)  # saves only step 0
    monkeypatch.setattr(callbacks, "MIN_SAVE_INTERVAL_SECONDS", 1000)
    models = []

    def create_model(vocab_size):
        models.append(minigpt.GPT(minigpt.GPTConfig(vocab_size, 8, 1, 2, 16)))
        return models[0]

    def corrupt_weights(event):
        if isinstance(event, Step) and event.step == 9:
            assert len(read_losses("run")) == 1
            models[0].ln_f.bias.data[0] = np.nan

    write_file("val.txt", val_text := make_corpus(20, seed=1))
    with pytest.raises(Diverged):
        train(model=create_model, recipe=HIGH_LR_RECIPE, val="val.txt", on_event=corrupt_weights)
    assert [row[0] for row in read_losses("run")] == ["0", "4", "8"]
    loss = compute_val_loss(minigpt.load("run"), val_text)
    assert loss == pytest.approx(read_val_losses("run")[-1], abs=1e-6)
    assert resume_run() == 0


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors"])
def test_train_fails_if_model_stays_in_use(monkeypatch, name):
    train("uninterrupted")
    monkeypatch.setattr(output_directory, "RETRY_DELAYS", [0])
    with monkeypatch.context() as patch:
        block_replace(patch, {name})
        with pytest.raises(MinigptError, match=r"cannot save the model.*resume=True"):
            train()
    train(resume=True)
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_save_keeps_model_that_was_replaced_during_run(monkeypatch):
    monkeypatch.setattr(output_directory, "RETRY_DELAYS", [])
    other = train("other", seed=1)

    def replace_model(event):
        if isinstance(event, Evaluation) and event.step == 4:
            other.save("run", overwrite=True)

    with pytest.raises(
        MinigptError, match=r"another program changed model.safetensors.*resume=True"
    ):
        train(on_event=replace_model)
    assert_same_weights(minigpt.load("run"), other)
    Path("run/model.safetensors").unlink()
    assert_same_weights(train(resume=True), minigpt.load("run"))


def test_save_locks_recreated_directory():
    def remove_directory(event):
        if isinstance(event, Step) and event.step == 2:
            shutil.rmtree("run")
        if isinstance(event, Step) and event.step == 6:
            assert_raises_minigpt_error("another process is training", train, resume=True)

    train(on_event=remove_directory)
    assert list_filenames("run") == RUN_FILENAMES


def test_save_on_timer_keeps_model_of_interruption(monkeypatch):
    interrupt_run(3, eval_every=12)
    expected = minigpt.load("run")
    monkeypatch.setattr(callbacks, "SAVE_INTERVAL_SECONDS", 0)

    def check_model(event):
        if isinstance(event, Step):
            assert_same_weights(minigpt.load("run"), expected)

    minigpt.train("story.txt", "run", resume=True, on_event=check_model)
    assert [row[0] for row in read_losses("run")] == ["0", "12"]
