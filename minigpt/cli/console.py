"""Console output that all commands share: status lines, errors and escaping."""

import logging
import os
import sys
from io import TextIOWrapper
from typing import NoReturn, TextIO

# A terminal executes control characters, so all but newline and tab are printed as escapes.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"
}


def escape_control_chars(text: str) -> str:
    return text.translate(_ESCAPES)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_status(message: object) -> None:
    """Print one line on stderr. A stderr that cannot be written does not fail the command."""
    try:
        print(escape_control_chars(str(message)), file=sys.stderr, flush=True)
    except OSError:
        discard_output(sys.stderr)


def exit_with_error(error: object, status: int = 1) -> NoReturn:
    print_status(f"minigpt: {error}")
    sys.exit(status)


def discard_output(stream: TextIO) -> None:
    """Redirect a broken `stream` to the null device, or Python's flush at exit would fail too."""
    descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(descriptor, stream.fileno())
    os.close(descriptor)


def configure_streams() -> None:
    """Make stdout and stderr accept any text, even if they were closed when the process began."""
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        if isinstance(stream := getattr(sys, name), TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # cp1252, for one, has no Arabic


def configure_logging() -> None:
    """Send the library's log to stderr."""
    logger = logging.getLogger("minigpt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_StderrHandler())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())
