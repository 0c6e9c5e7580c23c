"""The cross-entropy loss and its gradient, in one pass over each row. A task is a range of rows."""

import math

from minigpt.kernels import allocator
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.elementwise import count_row_tasks, get_row_range
from minigpt.kernels.numba_backend.operands import is_writable_contiguous, make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    parallel_for,
)
from minigpt.kernels.numba_backend.softmax import store_softmax
from minigpt.kernels.numpy_backend import softmax as reference


@register_kernel(NUMBA)
def _cross_entropy_(logits: Array, targets: Array, grad_scale: float) -> Array:
    if not is_writable_contiguous(logits):
        return reference.cross_entropy_(logits, targets, grad_scale)
    losses = allocator.empty((len(logits),))
    _cross_entropy_kernel._launch(
        logits, make_contiguous(targets), grad_scale, losses, *logits.shape
    )
    return losses


@ParallelKernel
def _cross_entropy_kernel(
    thread_id: int,
    logits: Float32Ptr,
    targets: Int64Ptr,
    grad_scale: float,
    losses: Float32Ptr,
    row_count: int,
    width: int,
) -> None:
    for task in parallel_for(thread_id, count_row_tasks(row_count, width)):
        for row in get_row_range(task, row_count, width):
            x, target = logits + row * width, targets[row]
            target_logit = x[target]
            row_max, exp_sum = store_softmax(x, x, width, grad_scale)
            x[target] -= grad_scale  # the gradient is softmax minus one-hot
            losses[row] = math.log(exp_sum) - (target_logit - row_max)
