"""Selecting the precision of matrix products. `rounding.py` defines each one."""

from collections.abc import Iterator
from contextlib import contextmanager

from minigpt.kernels.config import get_backend, matmul_precision
from minigpt.validation import validate_choice
lazy from minigpt.kernels.numba_backend import matmul as numba_matmul

PRECISIONS = ("auto", "float32", "bfloat16", "int16")


@contextmanager
def autocast(precision: str = "auto") -> Iterator[None]:
    """Round the operands of this thread's float32 matrix products. Sums stay in float32.

    `backward()` uses the precision of the forward pass, wherever it is called.
    """
    with matmul_precision.set(resolve_precision(precision)):
        yield


def resolve_precision(precision: str) -> str:
    """Return `precision`, or for `auto` the fastest one of this processor and backend."""
    if validate_choice("precision", precision, PRECISIONS) == "auto":
        return list_native_precisions()[0]
    return precision


def list_native_precisions() -> tuple[str, ...]:
    """Return those with instructions of their own, the fastest first. The others are emulated."""
    return numba_matmul.list_native_precisions() if get_backend() == "numba" else ("float32",)


def has_bfloat16() -> bool:
    return "bfloat16" in list_native_precisions()
