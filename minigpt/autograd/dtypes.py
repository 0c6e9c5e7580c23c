"""The four dtypes, and PyTorch's rules for the dtype of a result."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigpt import kernels
from minigpt.autograd.engine import ignore_float_errors
from minigpt.autograd.recording import wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import reject_value
lazy from minigpt.autograd.tensor import Tensor

type DType = np.dtype[Any]
type Operand = Tensor | ArrayLike

BOOL: DType = np.dtype(np.bool)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
DTYPES = BOOL, INT64, FLOAT32, FLOAT64
DEFAULT_DTYPES = BOOL, INT64, FLOAT32  # of a Python number, by `get_kind`
_KINDS = frozendict(b=0, i=1, u=1)


def get_kind(dtype: DType) -> int:
    """Return 0 for bool, 1 for an integer and 2 for a float. Each can hold those before it."""
    return _KINDS.get(dtype.kind, 2)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in _KINDS


def parse_dtype(dtype: DTypeLike) -> DType:
    for supported in DTYPES:
        if dtype is not None and supported == dtype:
            return supported
    reject_value("dtype", dtype, "float32, float64, int64 or bool")


def require_float(op_name: str, x: Tensor) -> None:
    if x.data.dtype.kind in _KINDS:
        raise MinigptError(f"{op_name} needs a float tensor, got {x.dtype}; call .float() on it")


def as_real_array(data: Operand, name: str) -> Array:
    """Convert to an array of real numbers. A plain cast would turn None into NaN."""
    if isinstance(data, Tensor):
        return data.data
    array: Any = data if hasattr(data, "__array_function__") else np.asarray(data)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise MinigptError(f"{name} must hold real numbers, got {array.dtype}")
    return array  # type: ignore[no-any-return]


def promote(*operands: Operand, minimum: DType = BOOL, like: object = None) -> list[Tensor]:
    """Return the operands as tensors of one dtype, whose kind is at least that of `minimum`.

    The priority is by kind, then by operand (a tensor, a 0-d tensor, a number or an array), then by
    width. So `float32_tensor * np.float64(2)` is float32.
    If no operand is a tensor, `like` determines the device.
    """
    dtype = max((get_kind(minimum), 0, 0, minimum), *map(_rank_operand, operands))[-1]
    first_tensor = next((x for x in (*operands, like) if isinstance(x, Tensor)), None)
    return [as_operand(x, dtype, first_tensor) for x in operands]


def promote_to_float(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.to(FLOAT32)


@ignore_float_errors
def as_operand(value: Operand, dtype: DType, like: Tensor | None) -> Tensor:
    """Return `value` as a tensor of `dtype`. A number or an array goes to the device of `like`."""
    if isinstance(value, Tensor):
        return value if value.data.dtype == dtype else value.to(dtype)
    array = as_real_array(value, "an operand")
    if like is None:
        return wrap_array(np.asarray(array, dtype))
    return wrap_array(kernels.asarray(array, like.data, dtype))


def _rank_operand(x: Operand) -> tuple[int, int, int, DType]:
    if isinstance(x, Tensor):
        return get_kind(x.dtype), 2 if x.ndim else 1, x.dtype.itemsize, x.dtype
    kind = get_kind(as_real_array(x, "an operand").dtype)
    return kind, 0, 0, DEFAULT_DTYPES[kind]
