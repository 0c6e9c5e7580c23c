"""Helpers that emit LLVM IR, with Python's operators for index arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin

from minigpt.kernels.numba_backend.runtime.cpu_features import BOUNDS_CHECK
from minigpt.kernels.numba_backend.runtime.numba_internals import cgutils, register_typer

type Value = Any  # an LLVM value

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
ADDRESS = INT8.as_pointer()


class IRBuilder:
    """The function being emitted. `llvm` is llvmlite's builder, and `context` is Numba's."""

    def __init__(self, context: Any, llvm: Any) -> None:
        self.context, self.llvm = context, llvm

    def as_int(self, value: IRInt | int) -> IRInt:
        return value if isinstance(value, IRInt) else IRInt(self, INT64(value))

    def call(self, name: str, return_type: Any, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a C function."""
        argument_types = [argument.type for argument in arguments]
        function_type = ir.FunctionType(return_type or ir.VoidType(), argument_types)
        function = cgutils.get_or_insert_function(self.llvm.module, function_type, name)
        return self.llvm.call(function, arguments)

    def alloca(self, initial_value: Value) -> Value:
        """Return a stack variable, which LLVM will promote to a register."""
        return cgutils.alloca_once_value(self.llvm, initial_value)

    def if_then(self, condition: Value) -> AbstractContextManager[None]:
        return self.llvm.if_then(condition)  # type: ignore[no-any-return]

    @contextmanager
    def for_range(self, count: IRInt) -> Iterator[IRInt]:
        with cgutils.for_range(self.llvm, count.value) as loop:
            yield IRInt(self, loop.index)

    def call_outlined(
        self, name: str, emit: Callable[..., None], signature: Any, values: list[Value]
    ) -> None:
        """Emit `emit` as a function of its own and call it, so that it is compiled only once."""
        convention, module = self.context.call_conv, self.llvm.module
        function = module.globals.get(name)
        if function is None:
            function_type = convention.get_function_type(types.none, signature.args)
            function = ir.Function(module, function_type, name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            callee = IRBuilder(self.context, ir.IRBuilder(function.append_basic_block()))
            arguments = convention.decode_arguments(callee.llvm, signature.args, function)
            emit(callee, *map(callee.wrap_value, signature.args, arguments, strict=True))
            convention.return_native_none(callee.llvm)
        status, _ = convention.call_function(
            self.llvm, function, types.none, signature.args, values
        )
        if BOUNDS_CHECK:
            with self.if_then(status.is_error):
                convention.return_status_propagate(self.llvm, status)

    def wrap_value(self, numba_type: Any, value: Value) -> Any:
        """Wrap an LLVM value as an `IRInt`, an `IRPointer` or a named tuple of those."""
        if isinstance(numba_type, types.BaseNamedTuple):
            fields = cgutils.unpack_tuple(self.llvm, value)
            return numba_type.instance_class(*map(self.wrap_value, numba_type, fields, strict=True))
        if numba_type == types.int64:
            return IRInt(self, value)
        return numba_type.wrap_value(self, value) if hasattr(numba_type, "wrap_value") else value


def _make_operator(instruction: str, *predicate: str) -> Callable[[IRInt, IRInt | int], Any]:
    def emit(left: IRInt, right: IRInt | int) -> Any:
        builder = left.builder
        operands = left.value, builder.as_int(right).value
        result = getattr(builder.llvm, instruction)(*predicate, *operands)
        return result if predicate else IRInt(builder, result)

    return emit


class IRInt:
    """An int64 of the compiled program. Each operator emits its instruction."""

    def __init__(self, builder: IRBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__ = _make_operator("add"), _make_operator("sub"), _make_operator("mul")
    __floordiv__ = _make_operator("udiv")
    __lt__, __gt__ = _make_operator("icmp_signed", "<"), _make_operator("icmp_signed", ">")

    def minimum(self, other: IRInt | int) -> IRInt:
        operands = self.value, self.builder.as_int(other).value
        return IRInt(self.builder, self.builder.call("llvm.smin.i64", INT64, *operands))

    def hide_value(self) -> Value:
        """Pass it through empty assembly, so that LLVM keeps it in one register as it changes."""
        binding.initialize_native_asmparser()
        signature = ir.FunctionType(INT64, [INT64])
        return self.builder.llvm.asm(signature, "", "=r,0", [self.value], False)


def register_lowering(
    function: Any,
    typer: Callable[..., Any],
    emit: Callable[..., Any],
    *argument_types: Any,
    outline_name: str = "",
) -> None:
    """Make `function` callable in a kernel: `typer` gives its signature, and `emit` its code."""

    def lower(context: Any, llvm: Any, signature: Any, values: list[Value]) -> Value:
        builder = IRBuilder(context, llvm)
        if outline_name:
            builder.call_outlined(outline_name, emit, signature, values)
            return context.get_dummy_value()
        result = emit(builder, *map(builder.wrap_value, signature.args, values, strict=True))
        if result is None:
            return context.get_dummy_value()
        return result if isinstance(result, ir.Value) else result.value

    register_typer(function, typer)
    lower_builtin(function, *argument_types or [types.VarArg(types.Any)])(lower)


def intrinsic(
    signature: Any, outline_name: str = ""
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *arguments)`, which emits LLVM IR, into a function that kernels call.

    It is inlined, unless it has an `outline_name`; then it must return nothing.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        register_lowering(emit, lambda *argument_types: signature, emit, outline_name=outline_name)
        return emit

    return decorate
