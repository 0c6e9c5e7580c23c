"""Wrapping an op's result in a tensor, and adding the op to the graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minigpt import kernels
from minigpt.autograd.engine import BackwardFn, Edge, Leaf, Node, VersionCounter, ensure_array
from minigpt.autograd.grad_mode import grad_enabled
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor


def record(
    data: Array,
    inputs: Sequence[Tensor],
    backward_fn: BackwardFn,
    saved: Sequence[Tensor] | None = None,
    saves_output: bool = False,
    owns_grads: bool = False,
) -> Tensor:
    """Wrap an op's result, and add the op to the graph if any input requires a gradient.

    `backward_fn` maps the result's gradient to a tuple with a gradient, or None, for each input.
    The defaults are safe for any op. The other parameters save time and memory:

    Args:
        saved: The inputs that `backward_fn` reads; `backward` raises if one has changed in place.
            With it, `data` must be an array, and `backward_fn` must not modify its argument.
        saves_output: Whether `backward_fn` also reads `data`.
        owns_grads: Whether each gradient that it returns is a new array, which avoids a copy.
    """
    out = wrap_array(data)
    if saved is None:
        out.data = data = ensure_array(data)
        saved, saves_output, backward_fn = inputs, True, partial(_call_on_copy, backward_fn)
        for x in inputs:
            if np.may_share_memory(data, x.data):
                out.version = x.version
                out.version.has_views = out.version.has_custom_views = True
    if grad_enabled.get() and (next_edges := _get_next_edges(inputs)):
        saved = (*saved, out) if saves_output else saved
        saved_versions = [(x.version, x.version.count) for x in saved]
        node = Node(backward_fn, next_edges, [(data.shape, data.dtype)], saved_versions, owns_grads)
        out._requires_grad, out.grad_edge = True, Edge(node, 0)
    return out


def record_outputs(
    arrays: Sequence[Array], inputs: Sequence[Tensor], backward_fn: BackwardFn
) -> tuple[Tensor, ...]:
    """Like `record`, for an op with several results that saves no tensor.

    `backward_fn` takes a gradient for each result, or None for one that was not used. It must not
    modify them.
    """
    outputs = tuple(map(wrap_array, arrays))
    if grad_enabled.get() and (next_edges := _get_next_edges(inputs)):
        node = Node(backward_fn, next_edges, [(x.shape, x.dtype) for x in arrays], [], False)
        for index, out in enumerate(outputs):
            out._requires_grad, out.grad_edge = True, Edge(node, index)
    return outputs


def wrap_array(data: Array) -> Tensor:
    """Return a tensor without a gradient whose `.data` is `data` itself."""
    out = object.__new__(Tensor)  # skips the conversions of `__init__`, which no op needs
    out.data, out._requires_grad, out.version = data, False, VersionCounter()
    out.grad = out.grad_edge = out.base = None
    return out


def _call_on_copy(backward_fn: BackwardFn, grad: Array) -> Any:
    """Let `backward_fn` modify `grad`, which may also be the gradient of other tensors."""
    return backward_fn(kernels.copy(grad))


def _get_next_edges(inputs: Sequence[Tensor]) -> list[Edge | Leaf | None]:
    """Return where each input's gradient goes, or an empty list if no input needs one."""
    edges: list[Edge | Leaf | None] = [
        (x.grad_edge or x) if x.requires_grad else None for x in inputs
    ]
    for edge in edges:
        if edge is not None:
            return edges
    return []
