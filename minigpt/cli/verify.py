"""The verification commands: check, trace, diagnose and diff."""

import re
from typing import Annotated, Literal

import typer

from minigpt.cli import options
from minigpt.cli.console import escape_control_chars, exit_with_error, format_count, print_status
from minigpt.errors import MinigptError
from minigpt.validation import reject_value
lazy from minigpt import language_model, verify

commands = typer.Typer()

EXIT_INVALID_INPUT = 2  # as in diff(1), where 1 means that the files differ


@commands.command()
def check() -> None:
    """Check the model, its gradients, the kernels and the KV cache on this machine."""
    failed_names = []
    for name, passed, detail in verify.run_checks():
        print(f"{'ok' if passed else 'FAILED':<6}  {name:<16}  {detail}", flush=True)
        if not passed:
            failed_names.append(name)
    if failed_names:
        exit_with_error(f"failed checks: {', '.join(failed_names)}")


@commands.command()
def trace(
    model: options.Model,
    out: Annotated[str, typer.Option(help="The .safetensors or .npz file to write.")],
    text: Annotated[
        str | None, typer.Argument(help="A short text that fits in the context.")
    ] = None,
    ids: Annotated[
        str | None, typer.Option(help="Token ids to use instead of a text, such as 15,7,22.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "float64"], typer.Option(help="float64 has negligible rounding error.")
    ] = "float32",
    no_grad: Annotated[
        bool, typer.Option("--no-grad", help="Omit the loss and the gradients.")
    ] = False,
    internals: Annotated[
        bool, typer.Option("--internals", help="Add the inside of attention and of the MLP.")
    ] = False,
    decode_steps: Annotated[
        int, typer.Option(help="Run this many final tokens one at a time, through a KV cache.")
    ] = 0,
) -> None:
    """Save each module's output and each gradient for a text, to compare with a port's."""
    if (text is None) == (ids is None):
        raise MinigptError("give either TEXT or --ids")
    token_ids = [] if ids is None else _parse_ids(ids)
    lm = language_model.load(model)
    tensors = verify.trace(
        lm.model.to(dtype),
        token_ids if text is None else lm.tokenizer.encode(text),
        grad=not no_grad,
        internals=internals,
        decode_steps=decode_steps,
    )
    verify.write_trace(out, tensors)
    token_count = format_count(tensors["ids"].size, "token")
    print_status(f"wrote {len(tensors)} tensors for {token_count} to {out}")


@commands.command()
def diagnose(
    model: options.Model,
    port_trace: Annotated[
        str, typer.Argument(help="The port's tensors: .safetensors, .npz or a directory.")
    ],
    precision: Annotated[
        Literal["auto", "float64", "float32", "float16", "bfloat16"],
        typer.Option(help="What the port computes in. auto infers it from the values."),
    ] = "auto",
) -> None:
    """Name each faulty module of a port. Exits 1 for a fault, 2 for invalid input."""
    try:
        diagnosis = verify.diagnose(language_model.load(model).model, port_trace, precision)
    except (MinigptError, OSError) as error:
        exit_with_error(error, EXIT_INVALID_INPUT)
    for fault in diagnosis.faults:
        _print_line(f"fault: {fault.module}: {fault.description}")
    _print_line(_summarize_diagnosis(diagnosis))
    if diagnosis.faults:
        raise typer.Exit(1)


@commands.command()
def diff(
    first: Annotated[
        str, typer.Argument(help="A trace or weights: .safetensors, .npz or a directory.")
    ],
    second: Annotated[str, typer.Argument(help="The tensors to compare it with.")],
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The largest relative error that matches.", show_default="float32 rounding"
        ),
    ] = None,
    shared_only: Annotated[
        bool, typer.Option("--shared-only", help="Skip names that only one file has.")
    ] = False,
) -> None:
    """Name the first tensor that differs. Exits 1 for a difference, 2 for invalid input."""
    try:
        comparisons = verify.diff(first, second, tolerance, shared_only)
    except (MinigptError, OSError) as error:
        exit_with_error(error, EXIT_INVALID_INPUT)
    for name, relative_error, matches, note in comparisons:
        status = "DIFFERS" if not matches else "skipped" if relative_error is None else "ok"
        error_text = "" if relative_error is None else f"{relative_error:.1e}"
        _print_line(f"{status:<7}  {error_text:>7}  {name}{note and f'  ({note})'}")
    _print_line(_format_summary(list(comparisons.tolerances.values())))
    if (first_name := verify.first_difference(comparisons)) is not None:
        _print_line(f"first difference: {first_name}")
        raise typer.Exit(1)
    _print_line(
        f"no difference above {'float32 rounding' if tolerance is None else f'{tolerance:g}'}"
    )


def _parse_ids(text: str) -> list[int]:
    """Accept a list as programs print it: with commas or spaces, and with or without brackets."""
    fields = text.strip().strip("[]").replace(",", " ").split()
    if not (fields and all(re.fullmatch(r"[0-9]{1,18}", field) for field in fields)):
        reject_value("ids", text, "non-negative integers, such as 15,7,22")
    return [int(field) for field in fields]


def _summarize_diagnosis(diagnosis: verify.Diagnosis) -> str:
    parts = [
        f"compared {format_count(len(diagnosis.compared_names), 'tensor')} for "
        f"{format_count(diagnosis.token_count, 'token')} at {diagnosis.precision} precision: "
        + (format_count(len(diagnosis.faults), "fault") if diagnosis.faults else "no fault")
    ]
    if names := diagnosis.skipped_names:
        parts.append(f"skipped {len(names)} that a fault affects")
    if names := diagnosis.ignored_names:
        parts.append(f"ignored {format_count(len(names), 'unknown name')}, such as {names[0]:.80}")
    if precision := diagnosis.suggested_precision:
        parts.append(f"if the port computes in {precision}, pass --precision {precision}")
    return "; ".join(parts)


def _format_summary(tolerances: list[float]) -> str:
    summary = f"compared {format_count(len(tolerances), 'floating-point tensor')}"
    if not tolerances:
        return summary
    bounds = dict.fromkeys(f"{bound:.1e}" for bound in (min(tolerances), max(tolerances)))
    return f"{summary}, tolerance {' to '.join(bounds)}"


def _print_line(line: str) -> None:
    """Print one line. Tensor names come from a file, so they may contain control characters."""
    print(escape_control_chars(line).replace("\n", "\\n"))
