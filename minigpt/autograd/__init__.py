"""Reverse-mode automatic differentiation: tensors, and the graph of the ops that computed them.

`Tensor` takes its methods from `ops`, so every other module here imports it lazily.
"""

from minigpt.autograd.aliasing import mark_as_view
from minigpt.autograd.engine import Gradient, SparseRowGradient
from minigpt.autograd.grad_mode import call_without_grad, grad_enabled, no_grad
from minigpt.autograd.recording import record, record_outputs, wrap_array
from minigpt.autograd.tensor import Tensor

__all__ = [
    "Gradient",
    "SparseRowGradient",
    "Tensor",
    "call_without_grad",
    "grad_enabled",
    "mark_as_view",
    "no_grad",
    "record",
    "record_outputs",
    "wrap_array",
]
