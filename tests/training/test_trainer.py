"""The training loop, evaluation, events and the report."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt import GPT, GPTConfig, Recipe, kernels, optim
from minigpt.models import PRESETS
from minigpt.training import (
    Baseline,
    Evaluation,
    Finished,
    Sample,
    Started,
    Step,
    TrainingConfig,
    baselines,
    callbacks,
)
from minigpt.training.data import TokenDataset
from minigpt.training.samples import SAMPLE_LENGTH
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    RUN_FILENAMES,
    collect_events,
    compute_val_loss,
    filter_events,
    interrupt_run,
    list_filenames,
    make_corpus,
    read_losses,
    read_run_artifacts,
    read_val_losses,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")


def test_train_classic_equals_reference_loop(backend):
    lm = train(recipe="classic", seed=3, split="tail")

    ids = lm.tokenizer.encode_array(make_corpus())
    dataset = TokenDataset(*np.split(ids, [int(0.9 * len(ids))]))
    model = GPT(GPTConfig(lm.tokenizer.vocab_size, 8, n_layer=1, n_head=2, n_embd=16), seed=3)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.data.ndim > 1)} for p in model.parameters()]
    optimizer = optim.AdamW(groups, betas=(0.9, 0.99))
    step_losses = []
    for step in range(12):
        loss = model.loss(
            *dataset.get_batch(TrainingConfig(steps=1, context=8, batch_size=4, seed=3), step)
        )
        optimizer.zero_grad()
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 100
        optimizer.step()
        step_losses.append(loss.item())

    np.testing.assert_equal(lm.model.state_dict(), model.state_dict())
    means = [float(row[1]) for row in read_losses("run")[1:]]
    assert means == pytest.approx(np.reshape(step_losses, (3, 4)).mean(axis=1), abs=1e-7)


def test_train_beats_bigram_baseline(backend):
    events = collect_events(
        steps=150, eval_every=150, width=32, batch_size=8, recipe=HIGH_LR_RECIPE
    )
    baseline_losses = {event.name: event.val_loss for event in filter_events(Baseline, events)}
    first, last = read_val_losses("run")
    assert first == pytest.approx(baseline_losses["uniform"], abs=0.3)
    assert last < baseline_losses["bigram"] - 0.3 < baseline_losses["uniform"] - 1


def test_get_batch_covers_all_offsets_and_shifts_targets():
    dataset = TokenDataset(np.arange(12, dtype=np.uint8), np.arange(0))
    ids, targets = dataset.get_batch(TrainingConfig(steps=1, context=8, batch_size=100), step=0)
    assert set(ids[:, 0]) == {0, 1, 2, 3}
    np.testing.assert_equal(ids, ids[:, :1] + np.arange(8))
    np.testing.assert_equal(targets, ids + 1)


def test_evaluate_averages_all_sequences_without_dropout():
    write_file("val.txt", val := make_corpus(150, seed=1))  # two batches, of unequal size
    lm = train(val="val.txt", dropout=0.5)
    assert min(read_val_losses("run")) == pytest.approx(compute_val_loss(lm, val), abs=1e-6)


def test_get_validation_batch_spaces_subset_evenly():
    ids, _ = TokenDataset(np.arange(0), np.arange(3_000_000)).get_validation_batch(64, 256_000)
    assert ids.size == 256_000
    assert set(np.diff(ids[:, 0])) == {11 * 64, 12 * 64}


def test_grad_accum_equals_large_batch_with_dropout():
    large_batch = train("large_batch", batch_size=6, dropout=0.3, recipe=Recipe(lr=1e-2, warmup=0))
    accumulated = train(
        "accumulated", batch_size=2, grad_accum=3, dropout=0.3, recipe=Recipe(lr=1e-2, warmup=0)
    )
    assert read_val_losses("accumulated") == pytest.approx(read_val_losses("large_batch"), abs=1e-5)
    np.testing.assert_allclose(
        accumulated.model.wte.weight.data, large_batch.model.wte.weight.data, atol=1e-5
    )


def test_train_depends_on_seed_and_dropout():
    for out, seed, dropout in ("a", 1, 0.2), ("same", 1, 0.2), ("seed", 2, 0.2), ("off", 1, 0):
        train(out, seed=seed, dropout=dropout)
    assert read_run_artifacts("a") == read_run_artifacts("same")
    assert read_losses("seed")[-1] != read_losses("a")[-1] != read_losses("off")[-1]


def test_train_saves_and_returns_best_model():
    write_file("val.txt", make_corpus(20)[::-1])  # its loss rises as the model fits story.txt
    lm = train(val="val.txt", steps=60, eval_every=5, width=32, recipe=HIGH_LR_RECIPE)
    curve = read_val_losses("run")
    assert 0 < np.argmin(curve) < len(curve) - 1
    np.testing.assert_equal(minigpt.load("run").model.state_dict(), lm.model.state_dict())
    assert not lm.model.training
    train("again", init="run", val="val.txt", steps=1)
    assert read_val_losses("again")[0] == min(curve)


def test_train_writes_loss_csv_in_default_directory():
    train(out=None, steps=10)
    assert list_filenames("runs/story") == RUN_FILENAMES
    header, first, *rest = Path("runs/story/loss.csv").read_text().splitlines()
    assert header == "step,train_loss,val_loss,seconds"
    assert re.fullmatch(r"0,,\d\.\d{6,},\d+\.\d{2,}", first)
    assert all(re.fullmatch(r"\d+,\d\.\d{6,},\d\.\d{6,},\d+\.\d{2,}", row) for row in rest)
    assert [row[0] for row in read_losses("runs/story")] == ["0", "4", "8", "10"]


def test_train_emits_events_and_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr("minigpt.training.samples.SAMPLE_LENGTH", SAMPLE_LENGTH)
    events = collect_events(steps=20, split="tail")
    assert (type(events[0]), type(events[-1])) == (Started, Finished)
    assert (events[0].train_tokens, events[0].step) == (int(0.9 * len(make_corpus())), 0)
    assert [event.step for event in filter_events(Step, events)] == list(range(1, 21))
    assert [event.step for event in filter_events(Evaluation, events)] == [0, 4, 8, 12, 16, 20]
    assert events[-1].best == min(
        filter_events(Evaluation, events), key=lambda event: event.val_loss
    )
    samples = filter_events(Sample, events)
    assert [(event.step, len(event.text)) for event in samples] == [(n, 240) for n in (0, 2, 8, 20)]
    assert capfd.readouterr().out == ""


def test_report_describes_run():
    write_file("my story.txt", "</script><b>" + make_corpus())
    events = collect_events(corpus="my story.txt", seed=5)
    page = Path("run/report.html").read_text("utf-8")
    assert "minigpt train &#39;my story.txt&#39; --layers 1" in page
    assert "--seed 5" in page
    assert "bigram" in page
    visible_text = " ".join(re.sub(r"<[^>]*>", " ", page).split())  # tags hold coordinates
    best = events[-1].best
    assert f"step {best.step} {best.val_loss:.2f}" in visible_text
    assert "</script><b>" not in page


def test_report_is_written_during_run_without_changing_it(monkeypatch):
    write_file("val.txt", make_corpus(20)[::-1])
    options = {"val": "val.txt", "steps": 40, "width": 32, "dropout": 0.1, "recipe": HIGH_LR_RECIPE}
    train("reference", **options)
    monkeypatch.setattr(callbacks, "REPORT_INTERVAL_SECONDS", 0)
    has_report = []
    train(on_event=lambda event: has_report.append(Path("run/report.html").exists()), **options)
    assert has_report[len(has_report) // 2]
    assert read_run_artifacts("run") == read_run_artifacts("reference")


def test_mlp_baseline_does_not_change_run(monkeypatch):
    monkeypatch.setattr(baselines, "MLP_STEPS", 120)
    baseline_losses = {
        event.name: event.val_loss
        for event in filter_events(Baseline, collect_events(baselines=True))
    }
    assert baseline_losses["MLP"] < baseline_losses["bigram"] < baseline_losses["uniform"]
    assert "MLP" in Path("run/report.html").read_text("utf-8")
    assert Baseline("MLP", baseline_losses["MLP"]) in collect_events(resume=True)
    train("reference")
    assert read_run_artifacts("run") == read_run_artifacts("reference")


class NegatedGPT(GPT):
    def features(self, ids, cache=None):
        return super().features(ids, cache) * -1.0


@pytest.mark.parametrize(
    "model_factory", [baselines.MLP, lambda size: NegatedGPT(GPTConfig(size, 8, 1, 2, 16))]
)
def test_custom_model_is_saved_with_its_weights(model_factory):
    lm = train(model=model_factory, steps=30, eval_every=30, recipe=HIGH_LR_RECIPE)
    assert type(lm.model) is type(model_factory(5))
    assert read_val_losses("run")[1] < read_val_losses("run")[0] - 0.2
    loaded = minigpt.load("run", module=model_factory)
    np.testing.assert_equal(loaded.model.state_dict(), lm.model.state_dict())
    assert (loaded.context, loaded.generate("the", seed=0)) == (8, lm.generate("the", seed=0))


def test_model_factory_exports_unmodified_gpt():
    lm = train(model=lambda size: GPT(GPTConfig(size, 8, 1, 2, 16, dropout=0.25)))
    assert minigpt.load("run").model.config.n_embd == 16
    assert lm.model.dropout.p == 0.25


@pytest.mark.parametrize("precision", ["bfloat16", "int16"])
def test_precision_rounds_products_and_keeps_float32_weights(monkeypatch, precision):
    monkeypatch.setattr(kernels, "list_native_precisions", lambda: (precision, "float32"))
    with kernels.use_backend("numpy"):  # which rounds alike on every processor
        train("exact", precision="float32")
        lm = train("rounded", precision=precision)
    assert lm.model.wte.weight.dtype == np.float32
    assert read_losses("rounded")[0] == read_losses("exact")[0]  # evaluations are in float32
    assert read_losses("rounded")[-1] != read_losses("exact")[-1]
    assert read_val_losses("rounded") == pytest.approx(read_val_losses("exact"), abs=0.02)


def test_bfloat16_falls_back_to_float32_with_warning(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "list_native_precisions", lambda: ("float32",))
    train("exact", precision="float32")
    assert "float32" not in caplog.text
    train("fallback", precision="bfloat16")
    assert "runs in float32" in caplog.text
    assert read_run_artifacts("fallback") == read_run_artifacts("exact")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "int16"),
        ({"recipe": "classic"}, "float32"),
        ({"recipe": minigpt.Recipe()}, "float32"),
        ({"recipe": "classic", "precision": "auto"}, "int16"),
        ({"precision": "float32"}, "float32"),
    ],
)
def test_precision_defaults_to_auto_only_for_tuned(monkeypatch, options, expected):
    monkeypatch.setattr("minigpt.kernels.precision.list_native_precisions", lambda: ("int16",))
    [started] = collect_events(Started, **options)
    assert started.settings.precision == expected


def test_precision_defaults_to_float32_for_custom_head(monkeypatch):
    monkeypatch.setattr("minigpt.kernels.precision.list_native_precisions", lambda: ("int16",))
    train("base")
    for options, expected in ({"init": "base"}, "int16"), ({"model": baselines.MLP}, "float32"):
        [started] = collect_events(Started, overwrite=True, **options)
        assert started.settings.precision == expected


def test_resume_keeps_precision_that_auto_selected():
    with kernels.use_backend("numpy"):
        interrupt_run(5, precision="auto")
    [started] = collect_events(Started, resume=True, precision="auto")
    assert started.settings.precision == "float32"


@pytest.mark.parametrize(("arch", "expected"), [(None, "llama"), ("gpt2", "gpt2")])
def test_preset_small_defaults_to_llama(arch, expected):
    assert train(preset="small", arch=arch).model.config.model_type == expected


def test_train_defaults_on_mutanabbi(external_data_directory):
    class StopTrainingError(Exception):
        pass

    def stop_at_evaluation(event):
        events.append(event)
        if isinstance(event, Evaluation):
            raise StopTrainingError

    events = []
    with pytest.raises(StopTrainingError):
        minigpt.train(
            external_data_directory / "corpora/mutanabbi.txt",
            split="tail",
            on_event=stop_at_evaluation,
        )
    run = events[0]
    assert (run.folder, run.parameters, run.vocab_size) == (Path("runs/mutanabbi"), 457_440, 39)
    assert (run.settings.steps, run.settings.recipe) == (2500, "tuned")
    assert run.settings.batch_size == PRESETS["mini"].batch_size
    assert events[-1].val_loss == pytest.approx(math.log(39), abs=0.3)
