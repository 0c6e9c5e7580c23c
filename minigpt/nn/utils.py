"""Gradient clipping, under PyTorch's name."""

from collections.abc import Iterable

from minigpt import optim
from minigpt.autograd import Tensor
from minigpt.validation import reject_value


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients to a joint L2 norm of at most `max_norm`. Return the norm before."""
    if norm_type != 2:
        reject_value("norm_type", norm_type, "2")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm = optim.clip_grad_norm_(parameters, max_norm)
    return norm.to(parameters[0].dtype) if parameters else norm
