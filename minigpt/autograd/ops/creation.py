"""Creating tensors. Each function takes `dtype`, `device` and `requires_grad`."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigpt import kernels
from minigpt.autograd.devices import move_array, parse_target
from minigpt.autograd.dtypes import (
    DEFAULT_DTYPES,
    DTYPES,
    FLOAT32,
    INT64,
    Operand,
    as_real_array,
    get_kind,
)
from minigpt.autograd.ops.common import Sizes, call_numpy, parse_sizes
from minigpt.autograd.recording import wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
from minigpt.validation import reject_value, validate_int
lazy from minigpt.autograd.tensor import Tensor


def create_leaf(
    array: Array,
    default_dtype: np.dtype[Any],
    /,
    *,
    dtype: DTypeLike | None = None,
    device: object = None,
    requires_grad: bool = False,
) -> Tensor:
    """Wrap a new array, and apply the options that all creation functions have."""
    target = parse_target(device=device, dtype=default_dtype if dtype is None else dtype)
    array = call_numpy(array.astype, target.dtype, copy=False)
    array = array if target.device is None else move_array(array, target.device)
    return wrap_array(array).requires_grad_(requires_grad)


def parse_shape(sizes: Sequence[Sizes], size: Sequence[int] | None = None) -> Shape:
    shape = parse_sizes("size", sizes if size is None else size)
    if min(shape, default=0) < 0:
        reject_value("size", shape, "integers >= 0")
    return shape


def inherit_options(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The `_like` and `new_` functions default to the dtype and the device of `x`."""
    return {"dtype": x.dtype, "device": x.device} | {
        k: v for k, v in options.items() if v is not None
    }


# From data


def tensor(data: Operand, **options: Any) -> Tensor:
    """Copy `data`. Python floats become float32; an array or a tensor keeps its dtype."""
    array, first_element = np.array(call_numpy(as_real_array, data, "data")), data
    while isinstance(first_element, (tuple, list)) and first_element:
        first_element = first_element[0]
    if not hasattr(first_element, "dtype"):
        return create_leaf(array, DEFAULT_DTYPES[get_kind(array.dtype)], **options)
    if options.get("dtype") is None:
        _check_array_dtype(array)
    return create_leaf(array, array.dtype, **options)


def from_numpy(array: Array) -> Tensor:
    """Return a tensor that shares the memory of `array`."""
    if not isinstance(array, np.ndarray):
        reject_value("array", array, "a NumPy array")
    _check_array_dtype(array)
    return wrap_array(array.view(np.ndarray)).detach()  # `detach` marks the memory as shared


def as_tensor(data: Operand, dtype: DTypeLike | None = None, device: object = None) -> Tensor:
    """Like `tensor`, but without a copy where none is needed."""
    if isinstance(data, np.ndarray) and data.dtype in DTYPES:
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def _check_array_dtype(array: Array) -> None:
    if array.dtype not in DTYPES:
        raise MinigptError(
            f"dtype {array.dtype} is not supported; convert to float32, float64, int64 or bool"
        )


# Constants


def full(size: Sequence[int], fill_value: Operand, **options: Any) -> Tensor:
    value = as_real_array(fill_value, "fill_value")
    leaf = create_leaf(np.asarray(value), DEFAULT_DTYPES[get_kind(value.dtype)], **options)
    leaf.data = kernels.copy(call_numpy(np.broadcast_to, leaf.data, parse_shape([size])))
    return leaf


def zeros(*sizes: Sizes, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    return full(parse_shape(sizes, size), 0.0, **options)


def ones(*sizes: Sizes, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    return full(parse_shape(sizes, size), 1.0, **options)


def full_like(x: Tensor, fill_value: Operand, **options: Any) -> Tensor:
    return new_full(x, x.shape, fill_value, **options)


def zeros_like(x: Tensor, **options: Any) -> Tensor:
    return full_like(x, 0, **options)


def ones_like(x: Tensor, **options: Any) -> Tensor:
    return full_like(x, 1, **options)


def new_full(x: Tensor, size: Sequence[int], fill_value: Operand, **options: Any) -> Tensor:
    return full(size, fill_value, **inherit_options(x, options))


def new_zeros(x: Tensor, *sizes: Sizes, **options: Any) -> Tensor:
    return zeros(*sizes, **inherit_options(x, options))


def new_ones(x: Tensor, *sizes: Sizes, **options: Any) -> Tensor:
    return ones(*sizes, **inherit_options(x, options))


empty, empty_like = zeros, zeros_like


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    return create_leaf(
        np.eye(*parse_shape([n, n if m is None else m]), dtype=bool), FLOAT32, **options
    )


# Ranges


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """`arange(end)` or `arange(start, end, step)`. With integers alone, the dtype is int64."""
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = (x.item() if isinstance(x, Tensor) else x for x in bounds)
    if not (step and math.isfinite(count := (end - start) / step) and count >= 0):
        raise MinigptError(f"step={step} does not lead from start={start} to end={end}")
    is_integer = all(isinstance(x, Integral) for x in (start, end, step))
    start, step = _convert_bounds(start, step, options)
    values = start + step * np.arange(math.ceil(count))
    return create_leaf(values, INT64 if is_integer else FLOAT32, **options)


def linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    start, end = _convert_bounds(float(start), float(end), options)
    return create_leaf(np.linspace(start, end, validate_int("steps", steps)), FLOAT32, **options)


def _convert_bounds(a: float, b: float, options: dict[str, Any]) -> tuple[float, float]:
    """As in PyTorch, an integer dtype truncates the bounds, and not only the values."""
    return (int(a), int(b)) if options.get("dtype") == INT64 else (a, b)
