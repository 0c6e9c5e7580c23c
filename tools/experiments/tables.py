"""The results, as Markdown tables."""

import math
from collections.abc import Mapping

from minigpt import LanguageModel
from minigpt.cli.console import escape_control_chars
from minigpt.report import measure_memorization
from tools.experiments.ablations import AblationResult

TEMPERATURES = (0.2, 0.8, 1.5)
SAMPLE_LENGTH, EXCERPT_LENGTH = 1000, 90  # characters of each temperature's sample

_MARKDOWN_ESCAPES = str.maketrans({char: "\\" + char for char in "\\`*_[]<>|&~$"} | {"\n": " / "})


def format_loss_table(results: Mapping[str, AblationResult], corpus: str) -> str:
    rows = []
    for name, result in results.items():
        final = result.evaluations[-1]
        losses = (final.train_loss, final.val_loss) if result.lm else (math.nan, math.nan)
        loss_cells = [f"{loss:.3f}" for loss in losses]
        known_words = _format_known_word_fraction(result.sample, corpus)
        rows.append([name, f"{result.parameter_count:,}", *loss_cells, known_words])
    return _format_table(
        ["Run", "Parameters", "Training loss", "Validation loss", "Known words"], rows
    )


def format_temperature_table(lm: LanguageModel, corpus: str, seed: int) -> str:
    rows = []
    for temperature in TEMPERATURES:
        text = lm.generate(
            max_new_tokens=SAMPLE_LENGTH, temperature=temperature, seed=seed, stop_at_eos=False
        )
        words = text.split()
        distinct_words = f"{len(set(words)) / max(len(words), 1):.0%}"
        excerpt = escape_control_chars(text[:EXCERPT_LENGTH].strip()).translate(_MARKDOWN_ESCAPES)
        known_words = _format_known_word_fraction(text, corpus)
        rows.append([str(temperature), known_words, distinct_words, excerpt])
    return _format_table(
        ["Temperature", "Known words", "Distinct words", "Start of the sample"], rows
    )


def _format_known_word_fraction(text: str, corpus: str) -> str:
    stats = measure_memorization(text, corpus)
    return f"{stats.known_word_count / max(stats.word_count, 1):.0%}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
