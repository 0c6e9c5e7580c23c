"""Operand checks. Compiled kernels use raw pointers, so they rely on these."""

from typing import NoReturn

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array, Shape


def check_operand(name: str, array: Array, shape: Shape, dtype: np.dtype) -> None:
    if array.shape != shape or array.dtype != dtype or type(array) is not np.ndarray:
        check_array(name, array, dtype)
        if array.shape != shape:
            raise MinigptError(f"{name} must have shape {shape}, got {array.shape}")


def check_array(name: str, array: Array, dtype: np.dtype) -> None:
    if not isinstance(array, np.ndarray):
        reject_non_array(name, array)
    if array.dtype != dtype:
        reject_mixed_dtypes(array.dtype, dtype)


def reject_non_array(name: str, value: object) -> NoReturn:
    raise MinigptError(f"{name} must be a NumPy array, got {type(value).__name__}")


def reject_mixed_dtypes(*dtypes: np.dtype) -> NoReturn:
    names = " and ".join(sorted(set(map(str, dtypes))))
    raise MinigptError(f"cannot mix {names} operands in one op; convert them to one dtype")


def check_indices(name: str, indices: Array, limit: int) -> None:
    """Require an int64 array with values in [0, limit)."""
    if not isinstance(indices, np.ndarray) or indices.dtype != np.int64:
        raise MinigptError(f"{name} must be an int64 array")
    if indices.size > 64:
        is_valid = indices.min() >= 0 and indices.max() < limit
    else:  # Python is faster than a NumPy reduction here
        values = indices.ravel().tolist()
        is_valid = not values or (min(values) >= 0 and max(values) < limit)
    if not is_valid:
        value = indices[(indices < 0) | (indices >= limit)].flat[0]
        raise MinigptError(f"{name} must be in [0, {limit}), got {value}")
