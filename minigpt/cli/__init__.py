"""The command line. Each command parses its arguments, calls the library and prints."""

import sys

import typer

from minigpt.cli import chat, compare, evaluate, generate, model_commands, train, verify
from minigpt.cli.console import (
    configure_logging,
    configure_streams,
    discard_output,
    exit_with_error,
)
from minigpt.errors import MinigptError
from minigpt.validation import use_option_names

app = typer.Typer(
    help="Train, run and check a GPT written from scratch on NumPy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts in half the time
)
for module in train, compare, generate, chat, model_commands, evaluate, verify:
    app.add_typer(module.commands)


@app.callback()
def register_option_names(context: typer.Context) -> None:
    # Library errors then say `--top-k` where Python callers see `top_k`.
    command = context.command.commands[context.invoked_subcommand]  # type: ignore[attr-defined]
    options = {p.name: p.opts[0] for p in command.params if p.opts[0].startswith("--")}
    context.with_resource(use_option_names(options))


def main() -> None:
    configure_streams()
    configure_logging()
    try:
        try:
            app(prog_name="minigpt")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        discard_output(sys.stdout)
        sys.exit(1)
    except (MinigptError, OSError) as error:
        exit_with_error(error)
    except MemoryError:
        exit_with_error("out of memory; try a smaller model, batch or text")
