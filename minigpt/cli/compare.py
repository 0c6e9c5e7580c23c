"""`minigpt compare`."""

from typing import Annotated

import typer

from minigpt.cli.console import escape_control_chars, print_status
from minigpt.errors import MinigptError
from minigpt.validation import format_option, validate_path
lazy from minigpt.report import Comparison, write_comparison
lazy from minigpt.training.run_summary import read_run_summary

commands = typer.Typer()


@commands.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="The output directories of two or more runs.")],
    out: Annotated[str, typer.Option(help="The HTML page to write.")] = "compare.html",
) -> None:
    """Show how runs differ in settings and results, and plot their losses on one page."""
    if len(runs) < 2:
        raise MinigptError("compare needs at least two runs; for one, use minigpt info")
    path = validate_path("out", out)
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise MinigptError(
            f"{path} exists and is not an HTML page; choose another {format_option('out')}"
        )
    comparison = Comparison([read_run_summary(run) for run in runs])
    write_comparison(path, comparison)

    header = {"": runs}
    tables = [
        [[escape_control_chars(cell) for cell in (name, *cells)] for name, cells in table.items()]
        for table in (header | comparison.settings, comparison.results)
    ]
    widths = [max(map(len, column)) for column in zip(*tables[0], *tables[1], strict=True)]
    for rows in tables:
        for row in rows:
            print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
        print()
    for note in comparison.notes:
        print(escape_control_chars(note))
    print_status(f"wrote {out}")
