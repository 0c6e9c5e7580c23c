"""Loss curves, as SVG files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minigpt.training import Evaluation

VAL_COLOR, TRAIN_COLOR, BASELINE_COLOR = "#1560bd", "#c2610a", "#7c858e"
MAX_COLUMN_COUNT = 4


def plot_ablations(
    path: Path, runs: Mapping[str, Sequence[Evaluation]], baseline: Sequence[Evaluation]
) -> None:
    """Plot one panel for each run, with the baseline's validation loss for comparison."""
    column_count = min(len(runs), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(runs) / MAX_COLUMN_COUNT)
    figure = Figure((max(2.4 * column_count, 6), 2 * row_count + 0.6), layout="constrained")
    for index, (name, evaluations) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, title=name)
        axes.plot(
            *_get_val_curve(baseline), "--", color=BASELINE_COLOR, label="validation, unchanged"
        )
        _plot_losses(axes, evaluations)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("step", size="medium")
    figure.supylabel("loss (nats)", size="medium")
    _save_figure(figure, path)


def plot_run(path: Path, evaluations: Sequence[Evaluation], baselines: Mapping[str, float]) -> None:
    """Plot one run, and label its baselines and its best validation loss in the right margin."""
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats)")
    for loss in baselines.values():
        axes.axhline(loss, color=BASELINE_COLOR, linestyle="--", linewidth=1)
    _plot_losses(axes, evaluations)
    loss_by_model = {**baselines, "GPT": min(e.val_loss for e in evaluations)}
    for name, loss in loss_by_model.items():
        color = BASELINE_COLOR if name in baselines else VAL_COLOR
        transform = axes.get_yaxis_transform()
        axes.text(1.01, loss, f"{name} {loss:.2f}", transform=transform, va="center", color=color)
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.9), frameon=False)
    _save_figure(figure, path)


def _plot_losses(axes: Axes, evaluations: Sequence[Evaluation]) -> None:
    train_losses = {e.step: e.train_loss for e in evaluations if e.train_loss is not None}
    axes.plot(list(train_losses), list(train_losses.values()), color=TRAIN_COLOR, label="training")
    axes.plot(*_get_val_curve(evaluations), color=VAL_COLOR, label="validation")
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)


def _get_val_curve(evaluations: Sequence[Evaluation]) -> tuple[list[int], list[float]]:
    return [e.step for e in evaluations], [e.val_loss for e in evaluations]


def _save_figure(figure: Figure, path: Path) -> None:
    """Fix the element ids and omit the date, so that the output is deterministic."""
    with matplotlib.rc_context({"svg.hashsalt": "minigpt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
