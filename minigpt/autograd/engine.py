"""The autograd graph and its backward traversal: reverse mode (Linnainmaa, 1970)."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import numpy as np

from minigpt import kernels
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape

_sequence_counter = count()

# As in PyTorch, log(0) and 0 / 0 give -inf and NaN without a warning.
ignore_float_errors = np.errstate(all="ignore")


@dataclass(slots=True)
class SparseRowGradient:
    """The gradient of an embedding weight, which is zero except in the rows that were looked up."""

    shape: Shape
    ids: Array  # [N]; the rows of a repeated id add up
    values: Array  # [N, C]

    def add_to(self, total: Array) -> None:
        kernels.scatter_add_rows_(total, self.ids, self.values)


@dataclass(slots=True)
class SliceGradient:
    """A gradient that is zero except in one slice. A loop over x[t] then costs O(T), not O(T^2)."""

    shape: Shape
    key: tuple[Any, ...]  # a basic index
    values: Array

    def add_to(self, total: Array) -> None:
        target = total[self.key]
        kernels.copy_(target, kernels.binary("add", target, self.values))


type Gradient = Array | SparseRowGradient | SliceGradient
_SPARSE_GRADIENTS = SparseRowGradient, SliceGradient
_SCALAR_TYPES = np.generic, float

# Maps the gradient of each output to that of each input. None means zero, or not needed.
type BackwardFn = Callable[..., Sequence[Gradient | None]]


class Leaf(Protocol):
    """A tensor that no op computed, such as a weight. Its gradient accumulates in `.grad`."""

    data: Array
    grad: Array | None


class VersionCounter:
    """Counts the in-place changes of an array. Tensors that share memory share one counter."""

    count = 0
    has_views = False
    has_custom_views = False  # results of a user's op, whose gradient the layout does not determine


class Node:
    """One recorded op. It refers only to earlier nodes, so the graph has no reference cycles."""

    __slots__ = (
        "backward_fn",
        "next_edges",
        "outputs",
        "owns_grads",
        "precision",
        "saved_versions",
        "sequence_nr",
    )

    def __init__(
        self,
        backward_fn: BackwardFn,
        next_edges: list[Edge | Leaf | None],
        outputs: list[tuple[Shape, np.dtype[Any]]],
        saved_versions: list[tuple[VersionCounter, int]],
        owns_grads: bool,
    ) -> None:
        self.backward_fn: BackwardFn | None = backward_fn
        self.next_edges = next_edges  # where each input's gradient goes; None if it needs none
        self.outputs = outputs  # the shape and dtype that each output's gradient must have
        self.saved_versions = saved_versions  # of the tensors that `backward_fn` reads
        self.owns_grads = owns_grads  # whether `backward_fn` returns new, distinct arrays
        self.precision = kernels.matmul_precision.get()
        self.sequence_nr = next(_sequence_counter)


@dataclass(slots=True)
class Edge:
    """One output of a node."""

    node: Node
    output_index: int


@dataclass(slots=True)
class _PendingGrad:
    array: Array
    is_owned: bool  # nothing else refers to the array, so it may be modified in place


def add_leaf_grad(leaf: Leaf, grad: Gradient, is_owned: bool) -> None:
    """Add `grad` to `leaf.grad`. If it `is_owned`, nothing else refers to it."""
    like = leaf.data if leaf.grad is None else leaf.grad
    previous = None if leaf.grad is None else _PendingGrad(leaf.grad, True)
    total = _accumulate_grad(previous, _validate_grad(grad, like.shape, like.dtype), is_owned)
    leaf.grad = total.array if total.is_owned else kernels.copy(total.array)


@ignore_float_errors
def backward(
    root: Edge | Leaf,
    root_grad: Array,
    on_leaf: Callable[[Leaf, Gradient, bool], None] = add_leaf_grad,
) -> None:
    """Propagate `root_grad` from `root`, and pass each gradient of a leaf to `on_leaf`."""
    pending_grads: dict[Node, list[_PendingGrad | None]] = {}  # for each output of a node
    queue: list[tuple[int, Node]] = []  # latest first, so a node runs after all that use its output

    def propagate_grad(target: Edge | Leaf, grad: Gradient, is_owned: bool) -> None:
        if isinstance(target, Edge):
            node, index = target.node, target.output_index
            if (totals := pending_grads.get(node)) is None:
                totals = pending_grads[node] = [None] * len(node.outputs)
                heapq.heappush(queue, (-node.sequence_nr, node))
            shape, dtype = node.outputs[index]
            grad = _validate_grad(grad, shape, dtype)
            totals[index] = _accumulate_grad(totals[index], grad, is_owned)
        else:
            on_leaf(target, grad, is_owned)

    propagate_grad(root, root_grad, is_owned=False)
    while queue:
        _, node = heapq.heappop(queue)
        input_grads = _run_node(node, [x.array if x else None for x in pending_grads.pop(node)])
        for target, grad in zip(node.next_edges, input_grads, strict=True):
            if target is not None and grad is not None:
                propagate_grad(target, grad, node.owns_grads)
        node.backward_fn, node.next_edges = None, []  # frees the arrays that the op saved


def _run_node(node: Node, output_grads: list[Array | None]) -> Sequence[Gradient | None]:
    if node.backward_fn is None:
        raise MinigptError("backward() has already freed this graph; run the forward pass again")
    for counter, expected_count in node.saved_versions:
        if counter.count != expected_count:
            raise MinigptError(
                "a tensor that backward() needs was modified in place after the forward pass; "
                "call backward() first, or write x = x + y"
            )
    with kernels.matmul_precision.set(node.precision):
        input_grads = node.backward_fn(*output_grads)
    if not isinstance(input_grads, (tuple, list)) or len(input_grads) != len(node.next_edges):
        raise MinigptError(
            f"a backward function must return a tuple of {len(node.next_edges)} gradients, "
            "one for each input"
        )
    return input_grads


def _validate_grad(grad: Gradient, shape: Shape, dtype: np.dtype[Any]) -> Gradient:
    if grad.shape != shape:
        raise MinigptError(f"a tensor of shape {shape} got a gradient of shape {grad.shape}")
    if isinstance(grad, _SPARSE_GRADIENTS) or (shape and grad.dtype is dtype):
        return grad
    return ensure_array(grad).astype(dtype, copy=False)


def _accumulate_grad(total: _PendingGrad | None, grad: Gradient, is_owned: bool) -> _PendingGrad:
    """Return total + grad, written over whichever of the two is owned."""
    if isinstance(grad, _SPARSE_GRADIENTS):
        if total is None:
            array = allocate_zeros(grad.values, grad.shape)
        else:
            array = total.array if total.is_owned else kernels.copy(total.array)
        grad.add_to(array)
        return _PendingGrad(array, True)
    if total is None:
        return _PendingGrad(grad, is_owned)
    out = total.array if total.is_owned else grad if is_owned else None
    return _PendingGrad(kernels.add(total.array, grad, out), True)


def clear_grads(leaves: Iterable[Leaf], set_to_none: bool) -> None:
    for leaf in leaves:
        if set_to_none:
            leaf.grad = None
        elif leaf.grad is not None:
            leaf.grad.fill(0)


def allocate_zeros(like: Array, shape: Shape) -> Array:
    """Return a temporary array of zeros with the dtype and device of `like`."""
    array = kernels.empty_like(like, shape)
    array.fill(0)
    return array


def ensure_array(value: Any) -> Array:
    """NumPy returns a scalar in place of a 0-d array. Convert it back."""
    return np.array(value) if isinstance(value, _SCALAR_TYPES) else value
