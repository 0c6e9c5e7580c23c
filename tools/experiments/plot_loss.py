"""`python -m tools.experiments.plot_loss RUN OUT.svg`: a run's loss curves and baselines."""

from pathlib import Path

import typer

from minigpt import MinigptError
from minigpt.cli.console import exit_with_error
from minigpt.training.output_directory import OutputDirectory
from tools.experiments.figures import plot_run


def main(run: Path, out: Path) -> None:
    """Plot the run in the directory RUN to the file OUT."""
    try:
        if (state := OutputDirectory(run).load_state(None)) is None:
            raise MinigptError(
                f"{run} has no checkpoint; pass the --out directory of minigpt train"
            )
        plot_run(out, state.metrics.evaluations, state.metrics.baselines)
    except (ValueError, OSError) as error:  # Matplotlib raises ValueError for an unknown suffix
        exit_with_error(error)


if __name__ == "__main__":
    typer.run(main)
