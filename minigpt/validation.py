"""Argument validation. Every error names the parameter, its valid range and the actual value."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from os import PathLike, fsdecode
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn

from minigpt.errors import MinigptError

MAX_INT = 2**63 - 1
MAX_REPR_LENGTH = 80

_option_names: ContextVar[Mapping[str, str]] = ContextVar("option_names", default=frozendict())


@contextmanager
def use_option_names(option_names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name command-line options, given a map such as `{"top_k": "--top-k"}`."""
    with _option_names.set(option_names):
        yield


def format_option(name: str, value: object = None) -> str:
    """Spell a parameter as the caller does: `steps=5` in Python, `--steps 5` in a command."""
    if (option := _option_names.get().get(name)) is None:
        return name if value is None else f"{name}={format_value(value)}"
    return option if value is None or value is True else f"{option} {value}"


def format_value(value: object) -> str:
    """Return `repr(value)`, truncated so that an error stays one short line."""
    text = " ".join(repr(value).splitlines())
    return text if len(text) <= MAX_REPR_LENGTH else text[: MAX_REPR_LENGTH - 3] + "..."


def reject_value(name: str, value: object, requirement: str) -> NoReturn:
    raise MinigptError(f"{format_option(name)} must be {requirement}, got {format_value(value)}")


def validate_int(name: str, value: object, minimum: int = 0, maximum: float = MAX_INT) -> int:
    """Return `value` as a Python int in [minimum, maximum]. A bool is rejected."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or (number := int(value)) < minimum:  # type: ignore[call-overload]
        bounds = f">= {minimum}" if maximum >= MAX_INT else f"in [{minimum}, {maximum}]"
        reject_value(name, value, f"an integer {bounds}")
    if number > maximum:
        reject_value(name, value, f"an integer in [{minimum}, {maximum}]")
    return int(number)


def validate_float(
    name: str,
    value: Any,
    minimum: float = 0.0,
    maximum: float = math.inf,
    interval: str = "[)",
) -> float:
    """Return `value` as a Python float. `interval` says which bounds are included, as in `(]`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    try:
        number = float(value) if is_number else math.nan
    except OverflowError:  # an int beyond the range of float
        number = math.nan
    is_above_minimum = number >= minimum if interval[0] == "[" else number > minimum
    is_below_maximum = number <= maximum if interval[1] == "]" else number < maximum
    if not (is_above_minimum and is_below_maximum):
        reject_value(name, value, f"a number in {interval[0]}{minimum:g}, {maximum:g}{interval[1]}")
    return number


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        reject_value(name, value, "True or False")
    return value


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        reject_value(name, value, "one of " + ", ".join(choices))
    return value


def validate_path(name: str, value: object) -> Path:
    """Return `value` with a leading ~ expanded. `Path.expanduser` raises for a name like ~draft."""
    return Path(expanduser(validate_path_string(name, value)))  # noqa: PTH111


def validate_path_string(name: str, value: object) -> str:
    """Reject an empty path: an unset shell variable would otherwise mean the current directory."""
    if not (value and isinstance(value, str | PathLike)):
        reject_value(name, value, "a name or a path")
    return fsdecode(value)
