"""The mean cross-entropy as one op, alone and fused with the output head."""

from math import prod

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor, grad_enabled, record
from minigpt.autograd.dtypes import require_float
from minigpt.autograd.engine import allocate_zeros
from minigpt.errors import MinigptError
from minigpt.functional.fusion import fusion_enabled
from minigpt.functional.ids import Ids, as_id_array, validate_ids
from minigpt.functional.layers import linear
from minigpt.functional.quantized import quantized_linear
from minigpt.kernels import Array, QuantizedMatrix, Shape

IGNORE_INDEX = -100  # a target that does not count in the loss
MAX_LOGITS_PER_BLOCK = 1 << 24  # 64 MB of float32: a third of GPT-2's context


def mean_cross_entropy(logits: Tensor, targets: Ids, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Return the mean of -log softmax(logits [..., V])[target] over the targets not ignored."""
    require_float("cross_entropy", logits)
    shape = logits.shape
    if not shape or not shape[-1]:
        raise MinigptError(f"logits need a last axis that is not empty, got shape {shape}")
    positions, target_ids = _select_targets(targets, shape[:-1], shape[-1], ignore_index)
    grad_rows = kernels.embedding(logits.data.reshape(-1, shape[-1]), positions)  # a copy
    losses = kernels.cross_entropy_(grad_rows, target_ids, 1 / max(len(positions), 1))

    def backward(grad: Array) -> tuple[Array]:
        kernels.scale_(grad_rows, grad)
        return (_insert_ignored_rows(grad_rows, positions, shape),)

    return record(kernels.mean(losses), (logits,), backward, saved=(), owns_grads=True)


def head_cross_entropy(x: Tensor, head: Tensor | QuantizedMatrix, targets: Ids) -> Tensor:
    """Return the cross-entropy of x [..., C] @ head [V, C].T, a block of logits at a time."""
    x_needs_grad = grad_enabled.get() and x.requires_grad
    if isinstance(head, QuantizedMatrix):
        if not head.transposed:
            raise MinigptError("a [V, C] head must be quantized with transposed=True")
        if x_needs_grad or not fusion_enabled.get():
            return mean_cross_entropy(quantized_linear(x, head), targets)
    elif not fusion_enabled.get():
        return mean_cross_entropy(linear(x, head, transpose_weight=True), targets)

    shape = x.shape
    if len(head.shape) != 2 or shape[-1:] != head.shape[1:] or 0 in (*shape, *head.shape):
        raise MinigptError(f"cannot multiply shape {shape} by a [V, C] head of {head.shape}")
    positions, target_ids = _select_targets(targets, shape[:-1], head.shape[0])
    rows = x.data.reshape(-1, shape[-1])
    rows = rows if len(positions) == len(rows) else kernels.embedding(rows, positions)
    inputs = (x,) if isinstance(head, QuantizedMatrix) else (x, head)
    head_needs_grad = grad_enabled.get() and isinstance(head, Tensor) and head.requires_grad

    # A block of logits is freed before the backward pass, so its gradients are computed here.
    losses, grad_blocks, grad_head = [], [], None
    block_size = max(MAX_LOGITS_PER_BLOCK // head.shape[0], 1)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        if isinstance(head, QuantizedMatrix):
            logits = kernels.quantized_matmul(rows[block], head)
        else:
            logits = kernels.matmul(rows[block], head.data.T)
        losses.append(kernels.cross_entropy_(logits, target_ids[block], 1 / len(rows)))
        if x_needs_grad:  # `logits` now holds its own gradient
            with kernels.matmul_precision.set(_get_softmax_grad_precision()):
                grad_blocks.append(kernels.matmul(logits, inputs[-1].data))
        if head_needs_grad:
            grad_head = kernels.matmul(logits.T, rows[block], None, grad_head)
    if not losses:  # every target is ignored
        losses, grad_blocks = [kernels.empty_like(rows, (0,))], [kernels.copy(rows)]
        grad_head = kernels.zeros_like(inputs[-1].data) if head_needs_grad else None

    def backward(grad: Array) -> tuple[Array | None, Array | None]:
        if grad_head is not None:
            kernels.scale_(grad_head, grad)
        if not x_needs_grad:
            return None, grad_head
        grad_rows = _join_blocks(grad_blocks)
        kernels.scale_(grad_rows, grad)
        return _insert_ignored_rows(grad_rows, positions, shape), grad_head

    return record(kernels.mean(_join_blocks(losses)), inputs, backward, saved=(), owns_grads=True)


def _get_softmax_grad_precision() -> str:
    """int16 would round the many small probabilities of a row to zero, which biases their sum."""
    precision = kernels.matmul_precision.get()
    return "float32" if precision == "int16" else precision


@kernels.make_replayable
def _select_targets(
    targets: Ids, shape: Shape, vocab_size: int, ignore_index: int = IGNORE_INDEX
) -> tuple[Array, Array]:
    """Return the flat positions of the targets that count, and their ids."""
    array = as_id_array(targets)
    if array.shape != shape:
        raise MinigptError(f"targets must have shape {shape}, got {array.shape}")
    positions = np.flatnonzero(array != ignore_index)
    return positions, validate_ids(array.ravel()[positions], vocab_size)


def _insert_ignored_rows(rows: Array, positions: Array, shape: Shape) -> Array:
    """Return an array of `shape` that has `rows` at the flat `positions`, and zeros elsewhere."""
    if rows.size == prod(shape):
        return rows.reshape(shape)
    all_rows = allocate_zeros(rows, (prod(shape[:-1]), shape[-1]))
    kernels.scatter_add_rows_(all_rows, positions, rows)
    return all_rows.reshape(shape)


def _join_blocks(blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else kernels.concatenate(blocks, axis=0)
