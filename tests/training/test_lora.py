"""LoRA runs: what they train, store and need in order to resume."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import minigpt
from minigpt import LanguageModel
from minigpt.training import Diverged, Evaluation
from minigpt.training.baselines import MLP
from minigpt.training.output_directory import OutputDirectory
from tests.training.helpers import (
    LORA_FILENAMES,
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    assert_same_weights,
    create_base_lm,
    interrupt_run,
    list_filenames,
    make_corpus,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_file,
)

LORA_OPTIONS = frozendict(init="base", lora_rank=2)


@pytest.fixture(autouse=True)
def base_lm(workdir):
    lm = create_base_lm()
    lm.save("base")
    return lm


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_lora_run_trains_linear_layers_and_saves_merged_model_and_adapter(model_type):
    (base := create_base_lm(model_type)).save("base", overwrite=True)
    lm = train(**LORA_OPTIONS)
    assert read_val_losses("run")[-1] < read_val_losses("run")[0] - 0.05
    assert list_filenames("run") == LORA_FILENAMES
    for path in "run", "run/adapter":
        assert_same_weights(minigpt.load(path), lm)
    weights = lm.model.state_dict()
    for name, weight in base.model.state_dict().items():
        is_linear = weight.ndim == 2 and name.startswith(("h.", "layers."))
        assert np.linalg.matrix_rank(np.atleast_2d(weights[name] - weight), 1e-5) == 2 * is_linear
    config = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(Path("base").resolve())


def test_lora_checkpoint_and_optimizers_hold_no_frozen_weight():
    interrupt_run(5, **LORA_OPTIONS)
    keys = load_file("run/state.safetensors").keys() - {"metrics.step_losses"}
    assert keys
    assert all(".lora_" in key for key in keys)
    state = OutputDirectory(Path("run")).load_state(None)
    assert [
        p for optimizer in state.optimizers for p in optimizer.state
    ] == state.trainable_parameters


def test_lora_run_writes_merged_model_only_when_it_stops():
    def check_directory(event):
        if isinstance(event, Evaluation):
            assert "model.safetensors" not in list_filenames("run")
            loaded_models.append(minigpt.load("run"))

    loaded_models = []
    interrupt_run(2, **LORA_OPTIONS)
    assert list_filenames("run") == LORA_FILENAMES
    lm = train(resume=True, on_event=check_directory, **LORA_OPTIONS)
    assert_same_weights(loaded_models[-1], lm)
    assert list_filenames("run") == LORA_FILENAMES


def test_lora_run_saves_best_model_if_it_is_not_the_last():
    write_file("val.txt", make_corpus(20)[::-1])
    lm = train(val="val.txt", steps=40, eval_every=2, lr=0.05, **LORA_OPTIONS)
    assert np.argmin(read_val_losses("run")) < 20
    for path in "run", "run/adapter":
        assert_same_weights(minigpt.load(path), lm)
    train("again", init="run", val="val.txt", steps=1)
    assert read_val_losses("again")[0] == pytest.approx(min(read_val_losses("run")), abs=1e-5)


def test_lora_run_keeps_best_model_after_divergence():
    with pytest.raises(Diverged):
        train(lr=1e30, **LORA_OPTIONS)
    assert list_filenames("run") == LORA_FILENAMES
    assert_same_weights(minigpt.load("run"), minigpt.load("base"))


def test_lora_resume_verifies_base_model_wherever_it_is():
    train("uninterrupted", dropout=0.1, **LORA_OPTIONS)
    interrupt_run(5, dropout=0.1, **LORA_OPTIONS)
    shutil.move("base", "moved")
    assert_raises_minigpt_error("cannot load the run's base model.*init", resume_run)
    assert_raises_minigpt_error("other weights", resume_run, init="uninterrupted")
    assert resume_run(init="moved") == 5
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")
    assert_same_weights(minigpt.load("run/adapter"), minigpt.load("run"))


def test_lora_resume_of_finished_run_updates_path_of_base_model():
    lm = train(**LORA_OPTIONS)
    resume_run(init=shutil.move("base", "moved"))
    assert_same_weights(minigpt.load("run/adapter"), lm)


def test_lora_run_takes_base_model_from_memory(base_lm):
    train("expected", **LORA_OPTIONS)
    interrupt_run(5, init=base_lm, lora_rank=2)
    assert_raises_minigpt_error("was in memory", resume_run)
    resume_run(init=base_lm)
    assert read_run_artifacts("run") == read_run_artifacts("expected")
    assert_same_weights(minigpt.load("run/adapter", base="base"), minigpt.load("run"))
    assert_same_weights(base_lm, minigpt.load("base"))


def test_lora_save_survives_crash_before_any_rename(monkeypatch):
    crash_directories, rename = [], os.replace

    def copy_then_rename(source, target):
        if Path(target).parent in (Path("run"), Path("run/adapter")):
            crash_directories.append(shutil.copytree("run", f"crash{len(crash_directories)}"))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        train(steps=2, **LORA_OPTIONS)
    assert len(crash_directories) > 10
    for directory in crash_directories:
        lm = train(directory, steps=2, resume=True, **LORA_OPTIONS)
        assert read_run_artifacts(directory) == read_run_artifacts("run")
        assert list_filenames(directory) == LORA_FILENAMES
        assert_same_weights(minigpt.load(f"{directory}/adapter"), lm)


def test_overwrite_removes_adapter_of_old_run():
    train(**LORA_OPTIONS)
    train(overwrite=True)
    assert list_filenames("run") == RUN_FILENAMES


def test_lora_rejects_unusable_base_model(base_lm):
    assert_raises_minigpt_error("would replace", train, "base", overwrite=True, **LORA_OPTIONS)
    assert_raises_minigpt_error(
        "at most the model's hidden size, 32", train, init="base", lora_rank=33
    )
    custom_lm = LanguageModel(MLP(base_lm.tokenizer.vocab_size), base_lm.tokenizer)
    assert_raises_minigpt_error("nn.add_lora", train, init=custom_lm, lora_rank=2)
