"""How kernels run: the backend, the thread count and the precision of matrix products."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from math import ceil
from pathlib import Path

lazy import threadpoolctl

from minigpt.errors import MinigptError
from minigpt.validation import validate_choice, validate_int

BACKENDS = ("numba", "numpy")
MAX_THREADS = 256

backend_override: ContextVar[str | None] = ContextVar("backend_override", default=None)
matmul_precision = ContextVar("matmul_precision", default="float32")
thread_count_callbacks: list[Callable[[], None]] = []
_thread_count: int | None = None


def get_backend() -> str:
    return backend_override.get() or _get_default_backend()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's kernels on `numba` or `numpy`, overriding MINIGPT_BACKEND."""
    with backend_override.set(_validate_backend("backend", name)):
        yield


def get_num_threads() -> int:
    return _thread_count or _get_default_thread_count()


def set_num_threads(count: int) -> None:
    """Set the thread count of the process, BLAS's too. Call it while no kernel is running."""
    global _thread_count
    _thread_count = validate_int("count", count, 1, MAX_THREADS)
    threadpoolctl.threadpool_limits(_thread_count, user_api="blas")
    for callback in thread_count_callbacks:
        callback()


def get_settings() -> tuple[str, int, str]:
    """Return all that decides, beside the operands, which kernels are launched."""
    return get_backend(), get_num_threads(), matmul_precision.get()


def get_cpu_count() -> int:
    """Return the number of cores available to this process, or its cgroup quota if that is less."""
    cpu_count = os.process_cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpu_count, ceil(int(quota) / int(period)))
    except OSError, ValueError:  # no such file, or a quota of "max"
        return cpu_count


@cache
def has_numba() -> bool:
    """Whether Numba is installed. It has no wheel for some platforms; see docs/platforms.md."""
    return find_spec("numba") is not None


def _validate_backend(name: str, value: str) -> str:
    if validate_choice(name, value, BACKENDS) == "numba" and not has_numba():
        raise MinigptError(f"{name} is 'numba', but Numba is not installed; use 'numpy'")
    return value


@cache
def _get_default_backend() -> str:
    default = "numba" if has_numba() else "numpy"
    name = _validate_backend("MINIGPT_BACKEND", os.environ.get("MINIGPT_BACKEND") or default)
    if name == "numpy":
        set_num_threads(get_num_threads())  # BLAS does not read MINIGPT_NUM_THREADS
    return name


@cache
def _get_default_thread_count() -> int:
    if not (text := os.environ.get("MINIGPT_NUM_THREADS")):
        return min(get_cpu_count(), MAX_THREADS)
    count = int(text) if text.isdecimal() else text
    return validate_int("MINIGPT_NUM_THREADS", count, 1, MAX_THREADS)
