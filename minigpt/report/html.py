"""The content of report.html, and its rendering."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

lazy import jinja2

from minigpt.formats import write_atomically
from minigpt.kernels import Array
from minigpt.report import charts
from minigpt.report.attention_maps import AttentionMaps
from minigpt.report.memorization import MIN_COPIED_LENGTH, MIN_MATCH_LENGTH, MemorizationStats
from minigpt.text import END_OF_TEXT

MAX_VERSE_LENGTH = 100  # characters; a longer line is a paragraph, which may wrap
EMS_PER_CHARACTER = 0.52  # a little above the mean of Latin and Arabic text in common fonts


@dataclass(frozen=True)
class Answer:
    """The answers to one held-out prompt before and after fine-tuning."""

    prompt: str
    expected: str
    before: str
    after: str
    step: int  # of `after`


@dataclass(frozen=True)
class Report:
    """The results of a run so far. The page omits each section that is empty."""

    title: str  # the name of the corpus
    steps: int  # of the whole run
    losses: Sequence[charts.LossRow]  # one row per evaluation
    saved: charts.LossPoint | None = None  # the step and the validation loss of the saved model
    estimated_steps: Collection[int] = ()  # those evaluated on a subset of the validation text
    baselines: Mapping[str, float] = frozendict()  # such as {"uniform": 3.66, "bigram": 2.62}
    samples: Sequence[tuple[int, str]] = ()  # step, text
    prompt: str = ""  # the text that each sample continues
    answers: Sequence[Answer] = ()
    memorization: MemorizationStats | None = None  # of the last sample
    attention: AttentionMaps | None = None
    settings: Mapping[str, object] = frozendict()  # shown as a table, in this order
    command: str = ""  # reproduces the run
    attribution: str = ""  # the source and license of the corpus
    step_losses: Sequence[float] | Array = ()  # training loss of steps 1, 2, ...; NaN if unknown


def write_report(path: str | Path, report: Report) -> None:
    """Render `report` and replace the file at `path` atomically."""
    write_page(
        Path(path),
        "report.html",
        report=report,
        chart=charts.build_loss_chart(
            report.losses, report.step_losses, report.baselines.values(), report.steps
        ),
        last_step=max([len(report.step_losses), *(row[0] for row in report.losses)]),
        charts=charts,
        format_sample=_format_sample,
        get_text_layout=_get_text_layout,
        max_verse_length=MAX_VERSE_LENGTH,
        get_direction=_get_text_direction,
        min_copied_length=MIN_COPIED_LENGTH,
        min_match_length=MIN_MATCH_LENGTH,
    )


def write_page(path: Path, template_name: str, **values: object) -> None:
    page = _get_environment().get_template(template_name).render(values)
    with write_atomically(path) as temp_path:
        temp_path.write_text(page, "utf-8", errors="replace")  # a file name may have surrogates


@cache
def _get_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("minigpt.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


class _TextLayout(NamedTuple):
    line_ems: float  # the width that the longest line needs, unless the text is paragraphs
    has_verses: bool  # whether it is mostly short lines, which must not wrap


def _get_text_layout(text: str) -> _TextLayout:
    lines = _format_sample(text).split("\n")
    verses = [line for line in lines if len(line) <= MAX_VERSE_LENGTH]
    if 2 * sum(map(len, verses)) <= sum(map(len, lines)):
        return _TextLayout(1, has_verses=False)
    length = max(sum(not unicodedata.combining(c) for c in verse) for verse in verses)
    return _TextLayout(round(EMS_PER_CHARACTER * length + 1, 1), has_verses=len(lines) > 1)


def _format_sample(text: str) -> str:
    """Start each document on a new line. A Latin marker would reorder right-to-left text."""
    return text.replace(END_OF_TEXT, "∎\n")


def _get_text_direction(text: str) -> str:
    """Return the direction of most letters in `text`. `dir="auto"` uses only the first letter."""
    classes = [unicodedata.bidirectional(character) for character in _format_sample(text)]
    return "rtl" if classes.count("R") + classes.count("AL") > classes.count("L") else "ltr"
