"""A run ends with the model that it trained, and loses none. These tests use the public API."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt import GPT, GPTConfig, Recipe, nn
from minigpt.training import Diverged, Evaluation, Finished, Interrupted, Step, trainer
from minigpt.training.signals import SIGPIPE
from tests.assertions import snapshot_directory
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    NUMPY_BACKEND,
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    assert_same_weights,
    block_replace,
    collect_events,
    compute_val_loss,
    format_flags,
    interrupt_run,
    list_filenames,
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

COMMAND = sys.executable, "-m", "minigpt", "train", "story.txt", "--out=run"


def create_gpt(vocab_size):
    return GPT(GPTConfig(vocab_size, 8, 1, 2, 16))


@pytest.fixture
def unseen_val():
    """A validation file of characters that story.txt lacks, so that training raises its loss."""
    return write_file("val.txt", "0123456789" * 5)


def test_train_saves_last_weights_if_validation_never_improves(unseen_val, caplog):
    lm = train(val=unseen_val)
    val_losses = read_val_losses("run")
    assert np.argmin(val_losses) == 0
    assert compute_val_loss(lm, "0123456789" * 5) == pytest.approx(val_losses[-1], abs=1e-6)
    assert_same_weights(minigpt.load("run"), lm)
    assert re.search("did not improve.*last weights", caplog.text)
    assert "the saved model, step 12<" in Path("run/report.html").read_text("utf-8")
    assert_same_weights(train(val=unseen_val, resume=True), lm)


def test_init_reports_that_initial_model_is_best(unseen_val, caplog):
    base = train("base", val=unseen_val, steps=1)
    caplog.clear()
    [finished] = collect_events(Finished, init="base", val=unseen_val, lr=0.01)
    assert finished.best.step == 0
    assert_same_weights(minigpt.load("run"), base)
    assert "the initial model is the best" in caplog.text


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, SIGPIPE])
def test_interrupt_evaluates_and_saves_trained_model(stop_signal):
    def stop_training(event):
        if isinstance(event, Step) and event.step == 15:
            if stop_signal == SIGPIPE:
                raise BrokenPipeError
            signal.raise_signal(stop_signal)

    write_file("val.txt", val_text := make_corpus(20, seed=1))
    options = {"steps": 30, "eval_every": 30, "val": "val.txt"}
    with pytest.raises(Interrupted) as caught:
        train(on_event=stop_training, **options)
    assert caught.value.signal == stop_signal
    assert [row[0] for row in read_losses("run")] == ["0", "15"]
    initial_loss, last_loss = read_val_losses("run")
    assert compute_val_loss(minigpt.load("run"), val_text) == pytest.approx(last_loss, abs=1e-6)
    assert last_loss < initial_loss

    assert resume_run() == 15
    train("uninterrupted", **options)
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


@pytest.mark.posix
def test_sighup_saves_trained_model(child_env):
    command = *COMMAND, *format_flags(steps=10**6, eval_every=10**6)
    with subprocess.Popen(
        command,
        env=child_env | NUMPY_BACKEND,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        try:
            assert any(line.startswith(b"step 0") for line in process.stdout)
        finally:
            process.send_signal(signal.SIGHUP)
        process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGHUP
    assert minigpt.load("run").model.ln_f.weight.data.any()  # zero at step 0


@pytest.mark.posix
def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(on_event=make_signal_sender(2, signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert read_losses("run")[-1][0] == "12"


def test_closed_pipe_saves_trained_model(child_env):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe:
        command, env = (*COMMAND, *format_flags()), child_env | NUMPY_BACKEND
        result = subprocess.run(command, env=env, stdout=pipe, stderr=pipe, timeout=120)
    assert result.returncode == 128 + SIGPIPE
    assert minigpt.load("run").model.ln_f.weight.data.any()


@pytest.mark.posix
def test_closed_stderr_does_not_stop_training(child_env):
    command = "sh", "-c", '"$@" 2>&-', "sh", *COMMAND, *format_flags()
    result = subprocess.run(command, env=child_env | NUMPY_BACKEND, stdout=subprocess.PIPE)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith(b"saved in")


def test_cp1252_stdout_gets_escapes(cli):
    write_file("arabic.txt", "قلب " * 100)
    env = NUMPY_BACKEND | {"PYTHONIOENCODING": "cp1252"}
    result = cli("train", "arabic.txt", *format_flags(steps=1), env=env)
    assert "\\u0642" in result.stdout
    assert "?" not in result.stdout


def test_short_run_has_ten_evaluations_and_training_curve():
    train(steps=200, eval_every=None)
    assert [int(row[0]) for row in read_losses("run")] == list(range(0, 201, 20))
    curves = re.findall(r'points="([^"]*)"', Path("run/report.html").read_text("utf-8"))
    assert max(len(points.split()) for points in curves) > 100


@pytest.mark.parametrize("is_last_best", [True, False])
def test_default_evaluations_are_cheap_and_saved_loss_is_exact(is_last_best):
    class CountingGPT(GPT):
        def loss(self, ids, targets):
            token_counts[self.training] += np.size(ids)
            return super().loss(ids, targets)

    token_counts = {True: 0, False: 0}
    val_text = make_corpus(200, seed=1)
    if not is_last_best:  # the loss of these words falls, then rises as the model fits story.txt
        val_text = " ".join(reversed(val_text.split(" ")))
    write_file("val.txt", val_text)
    events = []
    lm = train(
        model=lambda vocab_size: CountingGPT(GPTConfig(vocab_size, 8, 1, 2, 16)),
        recipe=HIGH_LR_RECIPE,
        steps=100,
        batch_size=128,
        eval_every=None,
        val="val.txt",
        on_event=events.append,
    )
    assert len(read_losses("run")) == 11
    full_evaluation_count = 1 if is_last_best else 2
    assert token_counts[False] - full_evaluation_count * len(val_text) < 0.11 * token_counts[True]
    best = events[-1].best
    assert (best.step == 100) == is_last_best
    assert events[-1].val_loss == pytest.approx(compute_val_loss(lm, val_text), abs=1e-6)
    evaluations = [event for event in events if isinstance(event, Evaluation)]
    assert best in evaluations
    assert [event.is_estimate for event in evaluations] == [True] * 10 + [False]
    assert read_val_losses("run") == pytest.approx([e.val_loss for e in evaluations], abs=1e-8)
    assert f"saved model, step {best.step}</dt>" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("last_estimate", "last_loss", "best_step", "val_loss"),
    [(1.5, 2.9, 3, 2.9), (2.1, 2.9, 3, 2.9), (2.1, 3.1, 1, 3.0)],
)
def test_last_evaluation_compares_models_on_same_tokens(
    monkeypatch, last_estimate, last_loss, best_step, val_loss
):
    losses = iter([4.0, 2.0, 2.5, last_estimate, last_loss, 3.0])  # the subset is the easier part
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: next(losses))
    write_file("val.txt", make_corpus(200, seed=1))
    [finished] = collect_events(Finished, steps=3, eval_every=None, val="val.txt")
    assert (finished.best.step, finished.val_loss, finished.improved) == (best_step, val_loss, True)
    assert read_val_losses("run") == [4.0, 2.0, 2.5, last_loss]
    assert collect_events(Finished, steps=3, eval_every=None, resume=True) == [finished]


@pytest.mark.parametrize("eval_every", [1, 4])
def test_overwrite_keeps_old_run_if_new_run_diverges(eval_every):
    train()
    snapshot = snapshot_directory()
    with pytest.raises(Diverged):
        train(overwrite=True, lr=1e9, steps=200, eval_every=eval_every)
    assert snapshot_directory() == snapshot


def test_overwrite_removes_side_files_of_old_model():
    train("old").save("run")
    write_file("run/generation_config.json", '{"eos_token_id": 3}')
    write_file("run/added_tokens.json", '{"<extra>": 20}')
    write_file("run/model.safetensors.index.json", '{"weight_map": {"a": "shard.safetensors"}}')
    write_file("run/shard.safetensors", "")
    write_file("run/README.md", "notes")
    train(overwrite=True, seed=1)
    train("expected", seed=1)
    assert list_filenames("run") == list_filenames("expected") | {"README.md"}
    assert 'eos_token_id": 3' not in Path("run/generation_config.json").read_text()


@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_resume_rejects_zeroed_checkpoint(fraction):
    interrupt_run(5)
    path = Path("run/state.safetensors")
    with path.open("rb+") as file:
        file.seek(int(fraction * path.stat().st_size))
        file.write(bytes(4096))
    assert_raises_minigpt_error("corrupt.*checksum", resume_run)


def save_edited_model():
    lm = minigpt.load("run")
    lm.model.ln_f.bias.data[0] += 1
    lm.save("run", overwrite=True)
    return lm


def test_resume_of_finished_run_keeps_model_that_user_saved():
    train()
    lm = save_edited_model()
    assert resume_run() == 12
    assert_same_weights(minigpt.load("run"), lm)


def test_resume_does_not_replace_model_that_user_saved():
    interrupt_run(5)
    save_edited_model()
    assert_raises_minigpt_error("did not write.*model.safetensors.*move them", resume_run)
    shutil.move("run/model.safetensors", "edited.safetensors")
    assert_same_weights(train(resume=True), minigpt.load("run"))


@pytest.mark.parametrize("removal_step", [55, 60])
def test_train_rewrites_removed_directory(removal_step):
    def remove_directory(event):
        if isinstance(event, Evaluation) and event.step == removal_step:
            shutil.rmtree("runs")

    write_file("val.txt", make_corpus(20)[::-1])
    options = {"val": "val.txt", "steps": 60, "eval_every": 5, "recipe": HIGH_LR_RECIPE}
    lm = train("runs/run", width=32, on_event=remove_directory, **options)
    assert 0 < np.argmin(read_val_losses("runs/run")) < 11
    assert list_filenames("runs/run") == RUN_FILENAMES
    assert_same_weights(minigpt.load("runs/run"), lm)


@pytest.mark.parametrize("name", ["loss.csv", "model.safetensors", "state.safetensors"])
def test_train_writes_file_in_use_at_next_save(monkeypatch, name):
    def open_and_close_file(event):
        if isinstance(event, Step):
            open_names.clear()
            open_names.update([name] if 2 <= event.step < 10 else [])

    train("expected")
    block_replace(monkeypatch, open_names := set())
    train(on_event=open_and_close_file)
    assert read_run_artifacts("run") == read_run_artifacts("expected")


def test_eval_every_1_writes_linear_number_of_bytes(monkeypatch):
    def count_and_replace(source, target, replace=os.replace):
        if Path(target).name in ("state.safetensors", "loss.csv"):
            byte_counts[-1] += Path(source).stat().st_size
        replace(source, target)

    byte_counts = []
    monkeypatch.setattr(os, "replace", count_and_replace)
    for steps in 100, 200:
        byte_counts.append(0)
        train(f"run{steps}", steps=steps, eval_every=1, width=4)
    assert byte_counts[1] < 2 * byte_counts[0]
    assert len(read_losses("run200")) == 201


def test_model_factory_keeps_trained_weights():
    base = train("base", steps=40, eval_every=40)
    train(model=lambda _: base.model, steps=1)
    assert read_val_losses("run")[0] == read_val_losses("base")[-1]


def test_model_factory_keeps_frozen_weights():
    def create_frozen_gpt(vocab_size):
        model = create_gpt(vocab_size)
        model.wte.weight.requires_grad = False
        return model

    lm = train(model=create_frozen_gpt)
    expected = create_gpt(lm.tokenizer.vocab_size)
    np.testing.assert_equal(lm.model.wte.weight.data, expected.wte.weight.data)


def test_model_factory_accepts_wrapped_layer():
    class Wrapper(nn.Module):
        def __init__(self, layer):
            self.layer = layer

        def forward(self, x):
            return self.layer(x)

    def create_wrapped_gpt(vocab_size):
        model = create_gpt(vocab_size)
        model.h[0].attn.c_attn = Wrapper(model.h[0].attn.c_attn)
        return model

    train(model=create_wrapped_gpt)
    assert read_val_losses("run")[-1] < read_val_losses("run")[0]


def test_model_factory_is_initialized_by_explicit_recipe():
    lm = train(model=create_gpt, recipe=Recipe(start="quick"), steps=1)
    assert read_val_losses("run")[0] == pytest.approx(np.log(lm.tokenizer.vocab_size), abs=1e-6)


def test_model_with_extra_attribute_is_exported():
    def create_named_gpt(vocab_size):
        model = create_gpt(vocab_size)
        model.name = "x"
        return model

    assert_same_weights(train(model=create_named_gpt), minigpt.load("run"))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_set_rates_stays_at_floor_after_last_step(schedule):
    recipe = Recipe(lr=1.0, warmup=0, schedule=schedule, floor=0.1)
    [optimizer] = recipe.optimizers(create_gpt(5))
    for step in 10, 15, 1000:
        recipe.set_rates([optimizer], step, 10)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1)
