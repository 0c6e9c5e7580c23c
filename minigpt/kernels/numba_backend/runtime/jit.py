"""Compiling a function whose annotations are its signature."""

import sys
import threading
from annotationlib import get_annotations
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from numba import config, types
from numba.extending import register_jitable

from minigpt.errors import MinigptError
from minigpt.kernels.numba_backend.runtime import disk_cache, numba_internals, pointer

if config.DISABLE_JIT:
    raise MinigptError(
        "the numba backend cannot run with NUMBA_DISABLE_JIT=1; unset it, or set "
        "MINIGPT_BACKEND=numpy"
    )

type Float32Ptr = Any  # see `pointer.py`
type Float64Ptr = Any
type Float16Ptr = Any
type Int64Ptr = Any
type Int8Ptr = Any
type Vector = Any  # see `simd.py`

_NUMBA_TYPES: dict[Any, Any] = {
    bool: types.boolean,
    int: types.int64,
    float: types.float64,
    Float32Ptr: pointer.FLOAT32_PTR,
    Float64Ptr: pointer.PointerType(types.float64),
    Float16Ptr: pointer.FLOAT16_PTR,
    Int64Ptr: pointer.INT64_PTR,
    Int8Ptr: pointer.INT8_PTR,
}
JIT_OPTIONS = frozendict(_nrt=False, error_model="numpy")  # kernels neither allocate nor raise


def get_numba_type(annotation: Any) -> Any:
    """Map a scalar type, a pointer alias or a NamedTuple of those to its Numba type."""
    if annotation in _NUMBA_TYPES:
        return _NUMBA_TYPES[annotation]
    field_types = [get_numba_type(field) for field in get_annotations(annotation).values()]
    return types.BaseTuple.from_types(field_types, annotation)


def jitable[Function: Callable[..., Any]](function: Function, inline: bool = False) -> Function:
    """Make a function callable from kernels as well as from Python."""
    # Functions from one factory must not share a symbol name.
    function.__qualname__ = disk_cache.get_unique_name(function)
    return cast(Function, register_jitable(forceinline=inline, **JIT_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jitable`, but always inline it, so that constant arguments simplify its code."""
    return jitable(function, inline=True)


class JitFunction:
    """A function that is compiled, or loaded from the disk cache, at its first use."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    @cached_property
    def _entry_point(self) -> Callable[..., None]:
        function = self.function
        function.__qualname__ = disk_cache.get_unique_name(function)
        annotations = get_annotations(function).items()
        signature = tuple(get_numba_type(value) for name, value in annotations if name != "return")
        entry = disk_cache.find_entry(function)
        with _reraise_swallowed_interrupt():
            return numba_internals.compile_function(function, signature, entry, **JIT_OPTIONS)


@contextmanager
def _reraise_swallowed_interrupt() -> Iterator[None]:
    """Python discards a KeyboardInterrupt in a finalizer or C callback, and llvmlite has many."""
    if threading.current_thread() is not threading.main_thread():  # it gets no signals
        yield
        return
    interrupts: list[BaseException] = []
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            interrupts.append(unraisable.exc_value)
        else:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = handle_unraisable
        yield
    finally:
        sys.unraisablehook = previous_hook
    if interrupts:
        raise interrupts[0]
