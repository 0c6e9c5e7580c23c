"""Every import of Numba's private API. pyproject.toml pins the tested minor version."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numba
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.imputils import RefType, iternext_impl
from numba.core.serialize import dumps
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

__all__ = ["SAFE_CONVERSION", "cgutils", "get_host_cpu_features"]

SAFE_CONVERSION = Conversion.safe


class CacheEntry(Protocol):
    """Where the machine code of one function is stored."""

    def read(self, directory: Path) -> bytes | None: ...
    def write(self, directory: Path, payload: bytes) -> None: ...
    def log_miss(self) -> None: ...


def compile_function(
    function: Callable[..., None], signature: Any, entry: CacheEntry | None, **options: Any
) -> Callable[..., None]:
    """Return the native entry point, which skips the cost of Numba's dispatcher at each call."""
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **options)
    if entry is not None:
        try:
            dispatcher._cache = _Cache(function, entry)
        except RuntimeError:  # no directory is writable
            entry.log_miss()
    return dispatcher.compile(signature)  # type: ignore[no-any-return]


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba chooses the directory and serializes the code. `entry` decides what is valid."""

    def __init__(self, function: Callable[..., None], entry: CacheEntry) -> None:
        super().__init__(function)
        self.entry = entry

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class first loads all of Numba's libraries, which only compiling needs.
        payload = self.entry.read(Path(self.cache_path))
        return payload and self._impl.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            self.entry.write(Path(self.cache_path), dumps(self._impl.reduce(result)))


def register_typer(function: Any, typer: Callable[..., Any]) -> None:
    """Type calls of `function` by `typer(*argument_types)`: a signature, or None to decline."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, argument_types: Any, keyword_types: Any) -> Any:
            return typer(*argument_types)

    infer_global(function, types.Function(Template))


def register_iterator(iterator_type: Any, emit_next: Callable[..., None]) -> None:
    """Lower `for` over this type by `emit_next(context, builder, signature, values, result)`."""
    lower_builtin("iternext", iterator_type)(iternext_impl(RefType.UNTRACKED)(emit_next))


def emit_jitable_call(context: Any, builder: Any, function: Any, *arguments: Any) -> Any:
    """Emit a call of a `jitable` function on (Numba type, LLVM value) pairs."""
    argument_types, values = zip(*arguments, strict=True)
    callee = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(callee, argument_types, {})
    return context.get_function(callee, signature)(builder, values)
