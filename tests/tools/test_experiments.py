"""The ablation studies of `tools.experiments`."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from minigpt import MinigptError
from minigpt.models import supports_cache
from minigpt.models.gpt2 import Attention
from minigpt.training import samples
from tools.experiments import ablations, plot_loss, tables, variants
from tools.experiments.__main__ import run_ablations
from tools.experiments.ablations import ABLATIONS, BASELINE

IDS = np.array([[1, 2, 3, 4]])


def compute_logits(name, ids=IDS):
    return ABLATIONS[name].create_model(5)(ids).data[0]


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablation_is_causal_unless_it_is_no_mask(name):
    is_causal = np.array_equal(compute_logits(name)[:3], compute_logits(name, [[1, 2, 3, 0]])[:3])
    assert is_causal == (name != "no-mask")


@pytest.mark.parametrize("name", [name for name in ABLATIONS if name != "no-mask"])
def test_causal_ablation_supports_the_kv_cache(name):
    model = ABLATIONS[name].create_model(5)
    assert supports_cache(model)
    cache = model.new_cache()
    model(IDS[:, :3], cache)
    np.testing.assert_allclose(
        model(IDS[:, 3:], cache).data[0], compute_logits(name)[3:], atol=1e-5
    )


@pytest.mark.parametrize("name", [name for name in ABLATIONS if name != BASELINE])
def test_ablation_changes_either_the_model_or_its_training(name):
    ablation, baseline = ABLATIONS[name], ABLATIONS[BASELINE]
    model_differs = not np.array_equal(compute_logits(name), compute_logits(BASELINE))
    training_differs = (ablation.recipe, ablation.step_multiplier) != (
        baseline.recipe,
        baseline.step_multiplier,
    )
    assert model_differs != training_differs
    assert ablation.batch_size * ablation.create_model(5).config.n_positions == 1024


def test_unmasked_attention_matches_causal_attention_at_the_last_position():
    masked, unmasked = (ABLATIONS[name].create_model(5) for name in (BASELINE, "no-mask"))
    assert type(masked.h[0].attn) is Attention
    assert type(unmasked.h[0].attn) is variants.UnmaskedAttention
    x = masked.wte(IDS) * 200
    expected, actual = (model.h[0].attn(x).data[0, -1] for model in (masked, unmasked))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_no_positions_ablation_keeps_the_position_embedding_at_zero():
    model = ABLATIONS["no-positions"].create_model(5)
    model.loss(IDS, IDS).backward()
    assert model.wpe.weight.grad is None
    assert not model.wpe.weight.data.any()


def test_run_ablations_rejects_an_unknown_name_before_training(tmp_path):
    with pytest.raises(MinigptError, match=r"one of .*no-mask,.* got 'no-masks'"):
        run_ablations(["no-masks"], "text", 1, 0, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_run_ablations_trains_plots_and_tabulates_every_ablation(tmp_path, monkeypatch):
    monkeypatch.setattr(ablations, "TOKENS_PER_STEP", 128)
    monkeypatch.setattr(samples, "SAMPLE_LENGTH", 8)
    monkeypatch.setattr(tables, "SAMPLE_LENGTH", 60)
    markdown = run_ablations(list(ABLATIONS), "to be | or <not> to be\n" * 60, 2, 0, tmp_path)

    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in markdown.splitlines()]
    loss_rows, sample_rows = rows[2 : 2 + len(ABLATIONS)], rows[-3:]
    for name, row in zip(ABLATIONS, loss_rows, strict=True):
        step, _, loss, _ = (tmp_path / name / "loss.csv").read_text().split()[-1].split(",")
        assert (row[0].strip(), int(step)) == (name, 4 if name == "twice-as-long" else 2)
        assert float(row[3]) == pytest.approx(float(loss), abs=1e-3)
    assert [(float(row[0]), len(row)) for row in sample_rows] == [(0.2, 4), (0.8, 4), (1.5, 4)]
    assert (tmp_path / "results.md").read_text("utf-8") == markdown
    elements = ElementTree.parse(tmp_path / "experiments.svg").iter()
    assert sum(element.get("id", "").startswith("axes_") for element in elements) == len(ABLATIONS)

    plot_loss.main(tmp_path / BASELINE, tmp_path / "loss.svg")
    assert f"uniform {math.log(11):.2f}" in (tmp_path / "loss.svg").read_text("utf-8")
