"""Gradient clipping by the joint norm."""

from collections.abc import Iterable

from minigpt import kernels
from minigpt.autograd import Tensor, wrap_array
from minigpt.optim.optimizer import validate_params
from minigpt.validation import validate_float


def clip_grad_norm(params: Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients to a joint L2 norm of at most `max_norm`. Return the norm before."""
    return float(clip_grad_norm_(params, max_norm))


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Like `clip_grad_norm`, but return a tensor, which needs no device synchronization."""
    max_norm = validate_float("max_norm", max_norm, interval="[]")
    grads = [p.grad for p in dict.fromkeys(validate_params(params)) if p.grad is not None]
    return wrap_array(kernels.clip_grad_norm_(grads, max_norm)) if grads else Tensor(0.0)
