"""Re-exporting minigpt's functions, and naming what this package lacks."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import numpy as np

from minigpt.autograd.ops.creation import from_numpy


def accept_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `function` take an array for a tensor, since `.data` and `.grad` are arrays."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_wrap_arrays, args), **kwargs)

    return call


def _wrap_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_wrap_arrays, value))
    return from_numpy(value) if isinstance(value, np.ndarray) else value


def export_functions(owner: object, names: str) -> dict[str, Callable[..., Any]]:
    """Return the functions of `owner` whose names are in the space-separated `names`."""
    return {name: accept_arrays(getattr(owner, name)) for name in names.split()}


def create_module_getattr(module_name: str) -> Callable[[str], Any]:
    """Return the `__getattr__` of a module."""

    def reject_name(name: str) -> NoReturn:
        raise AttributeError(
            f"{module_name.removeprefix('minigpt.')}.{name} is not implemented in minigpt; "
            "docs/pytorch.md lists what is"
        )

    return reject_name
