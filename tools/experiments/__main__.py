"""`python -m tools.experiments`: train the ablations, then plot and tabulate their losses."""

from pathlib import Path
from typing import Annotated

import typer

from minigpt import MinigptError
from minigpt.cli.console import exit_with_error, print_status
from minigpt.text import read_corpus
from minigpt.validation import validate_choice
from tools.experiments import figures, tables
from tools.experiments.ablations import ABLATIONS, BASELINE, train_ablation


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(ABLATIONS)}. By default, all.")
    ] = None,
    corpus: Annotated[
        str, typer.Option(help="A file, a directory or a built-in dataset.")
    ] = "shakespeare",
    characters: Annotated[
        int, typer.Option(min=1, help="Truncate the corpus to this length.")
    ] = 100_000,
    steps: Annotated[int, typer.Option(min=1, help="The training steps of each run.")] = 800,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[
        Path, typer.Option(help="The output directory; results are overwritten.")
    ] = Path("runs/experiments"),
) -> None:
    """Train the baseline and each ablation, and compare their losses."""
    try:
        text = read_corpus(corpus).text[:characters]
        print(run_ablations(names or list(ABLATIONS), text, steps, seed, out), end="")
    except (MinigptError, OSError) as error:
        exit_with_error(error)
    print_status(f"wrote {out / 'experiments.svg'} and {out / 'results.md'}")


def run_ablations(
    names: list[str], text: str, steps: int, seed: int, output_directory: Path
) -> str:
    """Write each run's directory, the figure and the tables. Return the tables as Markdown."""
    for name in names:
        validate_choice("NAMES", name, ABLATIONS)
    output_directory.mkdir(parents=True, exist_ok=True)
    corpus_path, results = output_directory / "experiments-text.txt", {}
    corpus_path.write_text(text, "utf-8")
    for name in dict.fromkeys([BASELINE, *names]):
        print_status(f"training {name}")
        results[name] = train_ablation(
            ABLATIONS[name], corpus_path, output_directory / name, steps, seed
        )

    evaluations = {name: result.evaluations for name, result in results.items()}
    figures.plot_ablations(output_directory / "experiments.svg", evaluations, evaluations[BASELINE])
    markdown = tables.format_loss_table(results, text)
    if lm := results[BASELINE].lm:
        markdown += "\n" + tables.format_temperature_table(lm, text, seed)
    (output_directory / "results.md").write_text(markdown, "utf-8")
    return markdown


if __name__ == "__main__":
    typer.run(main)
