"""`minigpt eval`."""

import json
from typing import Annotated

import typer
from typer import Option

from minigpt.cli import options
from minigpt.cli.console import escape_control_chars
lazy from minigpt.language_model import load

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    model: options.Model,
    tasks: Annotated[str, Option(help="Names of tasks or groups, separated by commas.")],
    limit: Annotated[int | None, Option(help="Use only this many examples of each task.")] = None,
    num_fewshot: Annotated[
        int | None, Option(help="Solved examples before each prompt. Default: the task's own.")
    ] = None,
    include_path: Annotated[str | None, Option(help="A directory with more task files.")] = None,
    weights: options.Weights = "float32",
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Run benchmarks of lm-evaluation-harness, such as LAMBADA."""
    from minigpt.evaluation import evaluate_tasks, format_report  # needs the extra `eval`

    report = evaluate_tasks(
        load(model, weights=weights),
        tasks,
        limit=limit,
        num_fewshot=num_fewshot,
        include_path=include_path,
    )
    print(json.dumps(report["results"]) if as_json else escape_control_chars(format_report(report)))
