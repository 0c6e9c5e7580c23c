"""In-place ops, whose names end in an underscore. Each is an ordinary op and then a write."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

from minigpt.autograd.aliasing import check_write
from minigpt.autograd.dtypes import Operand, get_kind
from minigpt.autograd.grad_mode import grad_enabled
from minigpt.autograd.ops.indexing import write
from minigpt.errors import MinigptError
lazy from minigpt.autograd.tensor import Tensor


def make_in_place[**P](
    op: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Return the form of `op` that overwrites its first operand."""

    @wraps(op)
    def apply_in_place(x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        operands = [value for value in (x, *args, *kwargs.values()) if isinstance(value, Tensor)]
        is_recorded = grad_enabled.get() and any(operand.requires_grad for operand in operands)
        check_write(x, is_recorded)
        is_shared = x.version.has_views
        # The op may save its input for the backward pass, so that must survive the write.
        original = x.clone() if is_recorded and is_shared else x
        others: Any = [original if value is x else value for value in args]
        result = op(original, *others, **kwargs)
        if result.shape != x.shape:
            raise MinigptError(f"cannot assign shape {result.shape} to shape {x.shape} in place")
        if get_kind(result.dtype) > get_kind(x.dtype):
            raise MinigptError(f"cannot assign a {result.dtype} result to {x.dtype} in place")
        if is_shared or not is_recorded:
            write(x, result)
        else:  # no other tensor sees the old array, so the ops that saved it can keep it
            result = result.to(x.dtype)
            x.data, x.version = result.data, result.version
            x._requires_grad, x.grad_edge = result.requires_grad, result.grad_edge
        return x

    return apply_in_place


def copy_(x: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    write(x, src)
    return x


def fill_(x: Tensor, value: Operand) -> Tensor:
    return copy_(x, value)


def zero_(x: Tensor) -> Tensor:
    return copy_(x, 0)
