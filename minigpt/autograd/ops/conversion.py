"""Copies, and conversions to another dtype, another device or Python's types."""

from typing import Any

from numpy.typing import DTypeLike

from minigpt import kernels
from minigpt.autograd.aliasing import share_version
from minigpt.autograd.devices import move_array, parse_target
from minigpt.autograd.dtypes import is_float
from minigpt.autograd.ops.common import call_numpy
from minigpt.autograd.recording import record, wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor


def to(
    x: Tensor,
    *args: object,
    device: object = None,
    dtype: DTypeLike | None = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """Convert to a device, a dtype, or those of another tensor. Return `x` if it has them."""
    target, data, source_device = parse_target(*args, device=device, dtype=dtype), x.data, x.device
    if target.dtype is not None:
        data = call_numpy(data.astype, target.dtype, copy=False)
    if (data := move_array(data, target.device or source_device)) is x.data:
        return clone(x) if copy else x
    if not is_float(data.dtype):
        return wrap_array(data)
    # The engine casts each gradient to the dtype of its tensor.
    return record(data, (x,), lambda grad: (move_array(grad, source_device),), saved=())


def type_as(x: Tensor, other: Tensor) -> Tensor:
    return to(x, other)


def clone(x: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return record(kernels.copy(x.data), (x,), lambda grad: (grad,), saved=())


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else clone(x)


def detach(x: Tensor) -> Tensor:
    """Return a tensor that shares the memory of `x` and has no gradient."""
    return share_version(wrap_array(x.data), x)


def numpy(x: Tensor, *, force: bool = False) -> Array:
    """Return an array that shares the memory of `x`."""
    if x.requires_grad and not force:
        raise MinigptError("this tensor requires a gradient; pass its .data, or call .detach()")
    return kernels.read_on_host(detach(x).data)


def tolist(x: Tensor) -> Any:
    return kernels.read_on_host(x.data).tolist()


def item(x: Tensor) -> Any:
    """Return the only element as a Python float, int or bool."""
    if x.data.size != 1:
        raise MinigptError(f"a tensor of shape {x.shape} is not a single number")
    return kernels.read_on_host(x.data).item()
