"""Keeping the graph correct when tensors that share memory change in place.

Each view refers to its base, the tensor that owns the memory. A recorded write to a view becomes an
op on the base: `replace_history`. Every view of that base is then out of date, and is recorded
again as a strided view of the base at its next use: `refresh_view`. PyTorch's names for these two
nodes are CopySlices and AsStridedBackward.
"""

from typing import NamedTuple

import numpy as np

from minigpt import kernels
from minigpt.autograd.engine import allocate_zeros
from minigpt.autograd.grad_mode import grad_enabled
from minigpt.autograd.recording import record
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
lazy from minigpt.autograd.tensor import Tensor


def share_version(alias: Tensor, x: Tensor) -> Tensor:
    """Let a write to either tensor count as a change of both. Their graphs stay separate."""
    alias.version = x.version
    alias.version.has_views = True
    return alias


def mark_as_view(view: Tensor, x: Tensor) -> Tensor:
    """Declare that `view`, the result of an op on `x`, selects elements of the memory of `x`."""
    if view._requires_grad == x.requires_grad:  # otherwise `no_grad` has detached it
        view.base = base = x if x.base is None else x.base
        view.base_edge = base.grad_edge
    return share_version(view, x)


def check_write(x: Tensor, is_recorded: bool) -> None:
    """Reject an in-place op on `x` whose result or gradient would be wrong."""
    if _get_broadcast_axes(x.data) or not getattr(x.data.flags, "writeable", True):
        raise MinigptError("cannot write to a read-only or expanded tensor; clone() it first")
    if not is_recorded:
        return
    owner = x if (base := _get_base(x)) is None else base
    if owner.requires_grad and owner.is_leaf:
        raise MinigptError(
            "a leaf that requires a gradient, or a view of one, changes in place only under "
            "no_grad(); or write x = x + y"
        )
    if x.version.has_custom_views:
        raise MinigptError(
            "cannot record an in-place op on memory that a custom op's result shares with its "
            "input; write x = x + y"
        )


def replace_history(x: Tensor, result: Tensor) -> None:
    """Give `x`, whose memory now holds the values of `result`, the graph of `result`."""
    if (base := _get_base(x)) is not None:
        geometry = _ViewGeometry.locate(x.data, base.data)

        def backward(grad: Array) -> tuple[Array, Array]:
            grad_base, grad_view = geometry.allocate(grad)
            kernels.copy_(grad_base, grad)
            grad_result = kernels.copy(grad_view)
            grad_view.fill(0)  # the previous values of the view were overwritten
            return grad_base, grad_result

        x, result = base, record(base.data, (base, result), backward, saved=())
    x._requires_grad, x.grad_edge = True, result.grad_edge


def refresh_view(view: Tensor) -> None:
    """Record `view` again, since an in-place op has replaced the graph of its base."""
    if (base := _get_base(view)) is None:
        return
    geometry, broadcast_axes = (
        _ViewGeometry.locate(view.data, base.data),
        _get_broadcast_axes(view.data),
    )

    def backward(grad: Array) -> tuple[Array]:
        grad_base, grad_view = geometry.allocate(grad)
        grad_view[...] = kernels.sum_axes(grad, broadcast_axes) if broadcast_axes else grad
        return (grad_base,)

    with grad_enabled.set(True):
        view.grad_edge = record(view.data, (base,), backward, saved=()).grad_edge
    view._requires_grad, view.base_edge = True, base.grad_edge


def _get_base(x: Tensor) -> Tensor | None:
    """A copy, or an assignment to `.data`, separates a view from its base."""
    if x.base is not None and not np.may_share_memory(x.data, x.base.data):
        x.base = None
    return x.base


def _get_broadcast_axes(array: Array) -> tuple[int, ...]:
    sizes = enumerate(array.shape if array.size else ())  # NumPy gives empty arrays zero strides
    return tuple(axis for axis, size in sizes if size > 1 and not array.strides[axis])


class _Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    offset: int


class _ViewGeometry(NamedTuple):
    """Where a view and its base lie in the `byte_count` bytes that hold both."""

    base: _Layout
    view: _Layout
    byte_count: int

    @classmethod
    def locate(cls, view: Array, base: Array) -> _ViewGeometry:
        bounds = [*_get_byte_bounds(base), *_get_byte_bounds(view)]
        base_layout, view_layout = (
            _Layout(x.shape, x.strides, kernels.get_address(x) - min(bounds)) for x in (base, view)
        )
        return cls(base_layout, view_layout, max(bounds) - min(bounds))

    def allocate(self, like: Array) -> tuple[Array, Array]:
        """Return zeros with the layout of the base, and the same view of them."""
        buffer = allocate_zeros(like, (self.byte_count // like.itemsize,))
        return kernels.view_strided(buffer, *self.base), kernels.view_strided(buffer, *self.view)


def _get_byte_bounds(array: Array) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = kernels.get_address(array) + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + array.itemsize
