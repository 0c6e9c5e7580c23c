"""Pointers as in C: `p + n`, `p[n]`, `if p`. An array passed to a kernel arrives as a pointer.

With NUMBA_BOUNDSCHECK=1 a pointer also carries its array's bounds, and every access is checked.
"""

import operator
from typing import Any

from numba import types
from numba.extending import NativeValue, models, register_model, unbox
from numpy.lib.array_utils import byte_bounds

from minigpt.kernels.numba_backend.runtime.cpu_features import BOUNDS_CHECK
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    ADDRESS,
    INT64,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
    register_lowering,
)
from minigpt.kernels.numba_backend.runtime.numba_internals import cgutils


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        super().__init__(f"{element_type}*")

    def wrap_value(self, builder: IRBuilder, value: Value) -> IRPointer:
        return IRPointer(builder, self, value)


FLOAT32_PTR, INT64_PTR = PointerType(types.float32), PointerType(types.int64)
FLOAT16_PTR, INT8_PTR = PointerType(types.uint16), PointerType(types.int8)  # Numba has no float16


@register_model(PointerType)
class _PointerModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        names = ["address", "low", "high"] if BOUNDS_CHECK else ["address"]
        super().__init__(manager, pointer_type, [(name, types.voidptr) for name in names])


class IRPointer:
    """A pointer of the compiled program, for code that emits LLVM IR."""

    def __init__(self, builder: IRBuilder, pointer_type: PointerType, value: Value) -> None:
        self.builder, self.pointer_type, self.value = builder, pointer_type, value
        self.element_type = builder.context.get_value_type(pointer_type.element_type)
        self.itemsize = pointer_type.element_type.bitwidth // 8

    @classmethod
    def from_address(
        cls, builder: IRBuilder, pointer_type: PointerType, address: Value
    ) -> IRPointer:
        """Return a pointer whose accesses are never bounds-checked."""
        bounds = [INT64(0).inttoptr(ADDRESS), INT64(-1).inttoptr(ADDRESS)] if BOUNDS_CHECK else []
        fields = [builder.llvm.bitcast(address, ADDRESS), *bounds]
        return cls(builder, pointer_type, cgutils.make_anonymous_struct(builder.llvm, fields))

    @property
    def address(self) -> Value:
        return self.builder.llvm.extract_value(self.value, 0)

    def __add__(self, count: IRInt | int) -> IRPointer:
        builder = self.builder
        address = builder.llvm.gep(self.address, [(builder.as_int(count) * self.itemsize).value])
        value = builder.llvm.insert_value(self.value, address, 0)
        return IRPointer(builder, self.pointer_type, value)

    def is_not_null(self) -> Value:
        return cgutils.is_not_null(self.builder.llvm, self.address)

    def load(self) -> Value:
        return self.builder.llvm.load(self.cast_for_access(self.element_type), align=1)

    def store(self, value: Value) -> None:
        self.builder.llvm.store(value, self.cast_for_access(self.element_type), align=1)

    def cast_for_access(self, llvm_type: Any, count: IRInt | int = 1) -> Value:
        """Return the address as a pointer to `llvm_type`, for an access of `count` elements."""
        builder, llvm = self.builder, self.builder.llvm
        if BOUNDS_CHECK:
            low, high = (llvm.extract_value(self.value, index) for index in (1, 2))
            is_below = llvm.icmp_unsigned("<", self.address, low)
            is_above = llvm.icmp_unsigned(">", (self + count).address, high)
            is_outside = llvm.and_(builder.as_int(count) > 0, llvm.or_(is_below, is_above))
            with builder.if_then(is_outside):
                message = "a kernel accessed memory out of bounds"
                builder.context.call_conv.return_user_exc(llvm, IndexError, (message,))
        return llvm.bitcast(self.address, llvm_type.as_pointer())


@unbox(PointerType)  # type: ignore[untyped-decorator]
def _unbox_array(pointer_type: PointerType, array: Value, call: Any) -> Any:
    """Return the address of an array's first element, or null for None."""
    builder, llvm, python = IRBuilder(call.context, call.builder), call.builder, call.pyapi
    result = builder.alloca(call.context.get_constant_null(pointer_type))
    with builder.if_then(llvm.icmp_unsigned("!=", array, python.borrow_none())):
        fields = [_emit_load_data_address(llvm, llvm.bitcast(array, ADDRESS))]
        if BOUNDS_CHECK:
            get_bounds = python.unserialize(python.serialize_object(byte_bounds))
            bounds = python.call_function_objargs(get_bounds, [array])
            fields += [python.long_as_voidptr(python.tuple_getitem(bounds, i)) for i in (0, 1)]
            python.decref(bounds)
            python.decref(get_bounds)
        llvm.store(cgutils.make_anonymous_struct(llvm, fields), result)
    return NativeValue(llvm.load(result))


def _emit_load_data_address(llvm: Any, array: Value) -> Value:
    """In PyArrayObject, the data pointer directly follows the PyObject header."""
    field = llvm.gep(array, [INT64(object.__basicsize__)])
    return llvm.load(llvm.bitcast(field, ADDRESS.as_pointer()))


@intrinsic(FLOAT32_PTR(types.int64))
def get_array_data(builder: IRBuilder, array_id: IRInt) -> Value:
    """Return a pointer into the float32 array with this `id`. It is not bounds-checked."""
    address = _emit_load_data_address(builder.llvm, builder.llvm.inttoptr(array_id.value, ADDRESS))
    return IRPointer.from_address(builder, FLOAT32_PTR, address).value


def _emit_setitem(builder: IRBuilder, pointer: IRPointer, index: IRInt, value: Any) -> None:
    (pointer + index).store(value.value if isinstance(value, IRInt) else value)


def _register_operator(function: Any, get_signature: Any, emit: Any, *other_types: Any) -> None:
    def typer(first_type: Any, *rest: Any) -> Any:
        return get_signature(first_type) if isinstance(first_type, PointerType) else None

    register_lowering(function, typer, emit, PointerType, *other_types)


_INT = types.int64
_register_operator(operator.add, lambda p: p(p, _INT), lambda _, p, n: p + n, _INT)
_register_operator(
    operator.getitem, lambda p: p.element_type(p, _INT), lambda _, p, n: (p + n).load(), _INT
)
_register_operator(
    operator.setitem, lambda p: types.none(p, _INT, p.element_type), _emit_setitem, _INT, types.Any
)
_register_operator(bool, lambda p: types.boolean(p), lambda _, p: p.is_not_null())


@intrinsic(FLOAT32_PTR())
def null(builder: IRBuilder) -> Value:
    return builder.context.get_constant_null(FLOAT32_PTR)
