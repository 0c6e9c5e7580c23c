"""Checkpoints: interruption, bit-exact resumption, stored keys and migration."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import minigpt
from minigpt import Recipe
from minigpt.formats import TensorFile, write_tensors
from minigpt.training import (
    Interrupted,
    baselines,
    checkpoint,
    signals,
)
from tests.conftest import ROOT
from tests.training.helpers import (
    RUN_FILENAMES,
    assert_raises_minigpt_error,
    interrupt_run,
    list_filenames,
    make_corpus,
    make_signal_sender,
    read_losses,
    read_run_artifacts,
    resume_run,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_resume_is_bit_identical(backend, recipe):
    handler = signal.getsignal(signal.SIGINT)
    write_file("val.txt", make_corpus(20)[::-1])  # so that the best weights are not the last
    options = {"recipe": recipe, "dropout": 0.2, "grad_accum": 2, "lr": 0.1, "val": "val.txt"}
    train("uninterrupted", steps=40, **options)
    interrupt_run(1, steps=40, **options)
    for step, number in (4, signal.SIGTERM), (33, signal.SIGINT), (40, signal.SIGTERM):
        with pytest.raises(Interrupted, match="resume=True") as caught:
            minigpt.train(
                "story.txt", "run", resume=True, on_event=make_signal_sender(step, number)
            )
        assert caught.value.signal == number
    assert resume_run() == 40
    assert "best.wte.weight" in load_file("run/state.safetensors")
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")
    assert list_filenames("run") == RUN_FILENAMES
    assert signal.getsignal(signal.SIGINT) is handler


def test_second_sigint_raises_at_once(monkeypatch):
    def send_twice(event):
        make_signal_sender(6)(event)
        make_signal_sender(6)(event)

    with pytest.raises(Interrupted):  # a repeat within the debounce interval is ignored
        train("debounced", on_event=send_twice)
    monkeypatch.setattr(signals, "DEBOUNCE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train(on_event=send_twice)
    assert (resume_run("debounced"), resume_run()) == (6, 4)


def test_train_runs_outside_main_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(train).result()
    assert list_filenames("run") == RUN_FILENAMES


def test_resume_without_checkpoint_starts_at_step_0():
    train("uninterrupted")
    train(resume=True)
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpus": "other.txt"}, "the corpus text differs"),
        ({"val": "other.txt"}, "text differs"),
        ({"minutes": 1e-6}, "12 steps take .* minutes, but got minutes=1e-06; omit"),
        ({"steps": 2}, "has steps=12, but got steps=2; omit"),
        ({"seed": 1}, "has seed=0, but got seed=1"),
        ({"width": 32}, "width=16"),
        ({"lr": 0.5}, "lr=0.5"),
        ({"recipe": "classic"}, "recipe='tuned'"),
        ({"recipe": Recipe()}, "recipe differs"),
        ({"tokenizer": "bpe:300"}, "tokenizer='char'"),
        ({"split": "tail"}, "split='interleaved'"),
        ({"corpus_format": "lines"}, "the corpus text differs"),
        ({"baselines": True}, "has no baselines"),
        ({"model": baselines.MLP}, "another model"),
    ],
)
def test_resume_rejects_different_options(options, message):
    interrupt_run(1)
    write_file("other.txt", make_corpus().replace("cat", "act", 1))
    assert_raises_minigpt_error(message, resume_run, **options)


def test_resume_compares_resolved_paths():
    interrupt_run(1, out="base")
    interrupt_run(2, tokenizer="base")
    assert_raises_minigpt_error("has tokenizer='base'", resume_run, tokenizer="other/base")
    assert resume_run(tokenizer="./base/") == 2
    assert resume_run(tokenizer=Path("base").resolve()) == 12
    minigpt.train("story.txt", out="tuned", init="base", steps=1)
    assert minigpt.train("story.txt", out="tuned", init="base/", resume=True)


def test_resume_identifies_corpus_by_checksum():
    Path("wide.txt").write_text(make_corpus(), "utf-16")
    interrupt_run(2, corpus="wide.txt", encoding="utf-16")
    assert resume_run(corpus=shutil.move("wide.txt", "moved.txt")) == 2
    assert resume_run(encoding="utf-8") == 12


def test_resume_needs_no_init_model():
    train("base", tokenizer="bpe:270")
    train("uninterrupted", init="base", context=4)
    interrupt_run(5, init="base", context=4)
    shutil.rmtree("base")
    assert resume_run() == 5
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_resume_with_custom_model_and_recipe():
    options = {"model": baselines.MLP, "recipe": Recipe(lr=0.01, warmup=2, clip=float("inf"))}
    train("uninterrupted", **options)
    interrupt_run(5, **options)
    assert_raises_minigpt_error("resume it from Python, with model=", resume_run)
    assert_raises_minigpt_error(
        "another model", resume_run, model=lambda size: baselines.MLP(size, hidden_size=7)
    )
    assert resume_run(**options) == 5
    np.testing.assert_equal(
        load_file("run/state.safetensors"), load_file("uninterrupted/state.safetensors")
    )


def test_resume_rejects_unreadable_checkpoint():
    interrupt_run(1)
    path = Path("run/state.safetensors")
    arrays, metadata = load_file(path), TensorFile(path).metadata
    write_tensors(path, arrays, metadata | {"format_version": "3"})
    assert_raises_minigpt_error("format version 3.*upgrade", resume_run)
    for run in "{", "[]", json.dumps({"settings": {}}):
        write_tensors(path, arrays, metadata | {"run": run})
        assert_raises_minigpt_error("corrupt", resume_run)
    path.write_bytes(path.read_bytes()[:-9])
    assert_raises_minigpt_error("truncated", resume_run)


def test_format_1_run_resumes_to_same_losses():
    """Every release must pass this with data/run-v1 as it is. See the README there."""
    shutil.copytree(ROOT / "data/run-v1", "run")
    before = read_losses("run")
    score = minigpt.load("run").score("the cat likes milk.\n")
    assert score.loss == pytest.approx(0.508673, abs=1e-4)
    assert resume_run(corpus="run/story.txt") == 100
    *kept, last = read_losses("run")
    assert kept == before
    uninterrupted = [120, 0.442652, 0.392273]
    assert list(map(float, last)) == pytest.approx(uninterrupted, abs=2e-4)


def test_format_2_runs_resume_to_same_losses():
    """Every release must pass this with data/run-v2 as it is. See the README there."""
    shutil.copytree(ROOT / "data/run-v2", "run")
    assert minigpt.load("run").score("the cat likes milk.").loss == pytest.approx(
        1.115271, abs=1e-4
    )
    assert resume_run("run/lora", "run/lora/pairs.jsonl", init="run") == 25
    assert resume_run(corpus="run/story.txt") == 100
    uninterrupted = {"run": [120, 1.176677, 1.046581], "run/lora": [40, 0.680859, 1.157630]}
    for directory, expected in uninterrupted.items():
        assert list(map(float, read_losses(directory)[-1])) == pytest.approx(expected, abs=2e-4)


def test_format_1_run_with_frozen_weights_resumes():
    def create_frozen_gpt(vocab_size):
        model = minigpt.GPT(minigpt.GPTConfig(vocab_size, 16, 1, 2, 16))
        model.wpe.weight.requires_grad = False  # format 1 has optimizer state for it all the same
        return model

    shutil.copytree(ROOT / "data/run-v1", "run")
    assert resume_run(corpus="run/story.txt", model=create_frozen_gpt) == 100


def test_resume_rejects_different_dtype():
    def create_float64_model(vocab_size):
        return minigpt.GPT(minigpt.GPTConfig(vocab_size, 8, 1, 2, 16), dtype="float64")

    train("uninterrupted", model=create_float64_model)
    interrupt_run(5, model=create_float64_model)
    assert_raises_minigpt_error("saved in float64, not float32.*model argument", resume_run)
    train(model=create_float64_model, resume=True)
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_train_rejects_quantized_model(weights):
    train("first")
    quantized = minigpt.load("first", weights).model
    assert_raises_minigpt_error(
        f"{weights} weights are for inference", train, model=lambda _: quantized
    )


def test_format_1_run_migrates_and_resumes_again():
    for name in "run", "uninterrupted":
        shutil.copytree(ROOT / "data/run-v1", name)
    resume_run("uninterrupted", "run/story.txt")
    with pytest.raises(Interrupted):
        minigpt.train("run/story.txt", "run", resume=True, on_event=make_signal_sender(110))
    assert TensorFile("run/state.safetensors").metadata["format_version"] == "2"
    assert resume_run(corpus="run/story.txt", split="tail") == 110
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_format_1_run_keeps_model_that_user_saved():
    shutil.copytree(ROOT / "data/run-v1", "run")
    lm = minigpt.load("run")
    lm.model.ln_f.bias.data[0] += 1
    lm.save("run", overwrite=True)
    assert_raises_minigpt_error("did not write", resume_run, corpus="run/story.txt")


@pytest.mark.parametrize("record_class", checkpoint.FIELD_BY_KEY)
def test_stored_keys_cover_every_field(record_class):
    field_names = [field.name for field in fields(record_class)]
    assert sorted(checkpoint.FIELD_BY_KEY[record_class].values()) == sorted(field_names)


def test_stored_keys_name_optimizer_buffers_as_pytorch_does():
    interrupt_run(1)
    keys = [key for key in load_file("run/state.safetensors") if key.startswith("optimizer.")]
    expected = {"exp_avg", "exp_avg_sq", "step", "momentum_buffer", "preconditioner"}
    assert {key.rpartition(".")[2] for key in keys} == expected


def rewrite_config(edit):
    path = Path("run/state.safetensors")
    stored = checkpoint.read_checkpoint(path)
    run = stored.run | {"config": edit(stored.run["config"])}
    checkpoint.write_checkpoint(path, replace(stored, run=run), stored.model_files)


def test_resume_gives_missing_option_its_default():
    train("uninterrupted")
    interrupt_run(5)
    rewrite_config(lambda config: {k: v for k, v in config.items() if k != "grad_accum"})
    assert resume_run() == 5
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_resume_rejects_option_of_later_version():
    interrupt_run(5)
    rewrite_config(lambda config: config | {"future_option": 1})
    assert_raises_minigpt_error("'future_option'.*upgrade", resume_run)


def test_resume_restores_buffers():
    class CountingMLP(baselines.MLP):
        def __init__(self, vocab_size):
            super().__init__(vocab_size)
            self.register_buffer("call_count", minigpt.Tensor(0.0))

        def forward(self, ids):
            self.call_count.data += self.training
            return super().forward(ids)

    interrupt_run(5, model=CountingMLP)
    assert train(model=CountingMLP, resume=True).model.call_count.item() == 12
