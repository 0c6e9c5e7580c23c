"""Geometry of the report's charts. They are inline SVG, so no plotting library is imported."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigpt.kernels import Array

type LossRow = tuple[int, float | None, float]  # step, training loss, validation loss

MAX_CURVE_POINTS = 400
MAX_BASELINE_RATIO = 1.2
SMOOTHING_FRACTION = 0.02  # of the steps so far, on each side of a point
OPACITY_LEVELS = 16
MAX_LABEL_LENGTH = 10
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32)} | str.maketrans(" \n", "␣↵")


class LossPoint(NamedTuple):
    step: int
    loss: float


@dataclass(frozen=True)
class LossChart:
    """Coordinates are percentages, so that the chart scales while its text keeps its size."""

    training: list[LossPoint]
    validation: list[LossPoint]
    max_step: int
    min_loss: float
    max_loss: float

    def get_x(self, step: float) -> float:
        return round(100 * step / self.max_step, 2)

    def get_y(self, loss: float) -> float:
        return round(100 * (self.max_loss - loss) / (self.max_loss - self.min_loss), 2)

    def format_points(self, points: list[LossPoint]) -> str:
        return " ".join(f"{self.get_x(step)},{self.get_y(loss)}" for step, loss in points)

    def get_step_ticks(self) -> list[int]:
        return sorted({round(tick) for tick in _compute_ticks(0, self.max_step)})

    def get_loss_ticks(self) -> list[float]:
        return _compute_ticks(self.min_loss, self.max_loss)


def build_loss_chart(
    rows: Sequence[LossRow],
    step_losses: Sequence[float] | Array,
    baselines: Iterable[float],
    max_step: int,
) -> LossChart | None:
    """Return a chart that spans the finite losses, or None if there is no validation loss."""
    validation = [LossPoint(step, loss) for step, _, loss in rows if math.isfinite(loss)]
    if not validation:
        return None
    curve = smooth_losses(step_losses)
    # Steps without a loss of their own, as in a migrated run, have the evaluations' mean.
    training = [
        LossPoint(step, loss)
        for step, loss, _ in rows
        if loss is not None and math.isfinite(loss) and (not curve or step < curve[0].step)
    ] + curve
    losses = [point.loss for point in training + validation]
    # A baseline far above the losses, as in fine-tuning, would flatten the curves.
    losses += [loss for loss in baselines if loss <= MAX_BASELINE_RATIO * max(losses)]
    margin = 0.08 * (max(losses) - min(losses)) + 0.01
    min_loss, max_loss = max(min(losses) - margin, 0), max(losses) + margin
    return LossChart(training, validation, max(max_step, 1), min_loss, max_loss)


def smooth_losses(step_losses: Sequence[float] | Array) -> list[LossPoint]:
    """Return at most MAX_CURVE_POINTS of a centered moving average. `step_losses[0]` is step 1.

    The window is narrower at the start, where the loss falls fast. Non-finite losses are skipped.
    """
    losses = np.asarray(step_losses, np.float64)
    steps = np.flatnonzero(np.isfinite(losses)) + 1
    losses = losses[steps - 1]
    max_radius = max(int(SMOOTHING_FRACTION * len(losses)), 2)
    points = []
    for index in np.linspace(0, len(losses) - 1, min(len(losses), MAX_CURVE_POINTS), dtype=int):
        radius = min(index // 4, max_radius)
        mean = losses[index - radius : index + radius + 1].mean()
        points.append(LossPoint(int(steps[index]), float(mean)))
    return points


def build_heatmap_paths(weights: Array) -> dict[float, str]:
    """Return one SVG path per opacity for `weights` [T, T]: far smaller than a rect per cell."""
    # The square root keeps small weights visible.
    levels = np.rint(np.sqrt(np.nan_to_num(weights)) * OPACITY_LEVELS)
    paths: defaultdict[float, str] = defaultdict(str)
    for row, row_levels in enumerate(levels.tolist()):
        for column, level in enumerate(row_levels):
            if level:
                paths[level / OPACITY_LEVELS] += f"M{column} {row}.5h1"
    return paths


def format_labels(tokens: list[str]) -> list[str]:
    """Truncate `tokens` to MAX_LABEL_LENGTH, and show their spaces and control characters."""
    labels = (
        token if len(token) <= MAX_LABEL_LENGTH else token[: MAX_LABEL_LENGTH - 1] + "…"
        for token in tokens
    )
    return [label.translate(_CONTROL_PICTURES) for label in labels]


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return up to six round numbers in [low, high]."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(size * power for size in (1, 2, 5, 10) if (high - low) / (size * power) <= 5)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
