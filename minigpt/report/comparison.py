"""Several runs side by side: the settings that differ, the results and the loss curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from minigpt.report import charts
from minigpt.report.charts import LossPoint
from minigpt.report.html import write_page

type Table = dict[str, list[str]]  # a cell for each run, by the row's name

MISSING_VALUE = "-"


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    name: str
    settings: Mapping[str, object]  # None for an option that does not apply
    step: int
    steps: int
    seconds: float
    trained_parameters: int
    saved: LossPoint  # the step and the validation loss of the saved model
    curve: Sequence[LossPoint]
    bytes_per_token: float | None  # of the validation text; None if unknown
    vocab_checksum: str
    val_checksum: str
    is_custom: bool = False  # whether no config describes the model

    def convert_to_bits_per_byte(self, loss: float) -> float | None:
        return self.bytes_per_token and loss / math.log(2) / self.bytes_per_token

    def format_results(self) -> dict[str, str]:
        bits_per_byte = self.convert_to_bits_per_byte(self.saved.loss)
        return {
            "validation loss": f"{self.saved.loss:.4f}",
            "bits per byte": MISSING_VALUE if bits_per_byte is None else f"{bits_per_byte:.4f}",
            "saved step": f"{self.saved.step:,}",
            "steps done": f"{self.step:,} of {self.steps:,}",
            "seconds": f"{self.seconds:,.1f}",
            "trained parameters": f"{self.trained_parameters:,}",
        }


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[RunSummary]

    @property
    def uses_bits_per_byte(self) -> bool:
        return len({run.vocab_checksum for run in self.runs}) > 1

    @property
    def unit(self) -> str:
        return "bits per byte" if self.uses_bits_per_byte else "nats per token"

    @property
    def settings(self) -> Table:
        names = dict.fromkeys(name for run in self.runs for name in run.settings)
        rows = {name: [run.settings.get(name) for run in self.runs] for name in names}
        return {
            name: [MISSING_VALUE if value is None else str(value) for value in values]
            for name, values in rows.items()
            if len(set(values)) > 1
        }

    @property
    def results(self) -> Table:
        columns = [run.format_results() for run in self.runs]
        return {name: [column[name] for column in columns] for name in columns[0]}

    @property
    def notes(self) -> list[str]:
        notes = []
        if len({run.val_checksum for run in self.runs}) > 1:
            notes.append("The validation texts differ, so the losses do not rank the models.")
        if self.uses_bits_per_byte:
            notes.append("The tokenizers differ, so compare bits per byte, and not the loss.")
            notes += [
                f"{run.name} has no bits per byte or curve until it is resumed with its corpus."
                for run in self.runs
                if run.bytes_per_token is None
            ]
        return notes

    def get_curve(self, run: RunSummary) -> list[LossPoint]:
        """Return the points of `run` in `unit`. An untrained model's would flatten all curves."""
        points = [point for point in run.curve if point.step or run.settings.get("init")]
        if not self.uses_bits_per_byte:
            return points
        scale = run.convert_to_bits_per_byte(1.0)
        return [LossPoint(step, loss * scale) for step, loss in points] if scale else []


def write_comparison(path: Path, comparison: Comparison) -> None:
    curves = [comparison.get_curve(run) for run in comparison.runs]
    rows = [(step, None, loss) for curve in curves for step, loss in curve]
    chart = charts.build_loss_chart(rows, (), (), max(run.step for run in comparison.runs))
    write_page(path, "comparison.html", comparison=comparison, curves=curves, chart=chart)
