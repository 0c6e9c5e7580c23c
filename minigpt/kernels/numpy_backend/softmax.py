"""Softmax over the last axis, and the cross-entropy loss."""

import numpy as np

from minigpt.kernels.allocator import Array, empty
from minigpt.kernels.dispatch import NUMPY, register_kernel


@register_kernel(NUMPY)
def softmax(x: Array) -> Array:
    # Subtracting the maximum leaves the result unchanged, and prevents overflow in exp.
    out = np.subtract(x, x.max(axis=-1, keepdims=True), out=empty(x.shape, x.dtype))
    np.exp(out, out=out)
    out /= out.sum(axis=-1, keepdims=True)
    return out


@register_kernel(NUMPY)
def causal_softmax(scores: Array) -> Array:
    masked = np.positive(scores, out=empty(scores.shape, scores.dtype))
    apply_causal_mask_(masked)
    return softmax(masked)


def apply_causal_mask_(scores: Array) -> None:
    """Set the scores [..., queries, keys] of future keys to -inf. The last query sees all keys."""
    query_count, key_count = scores.shape[-2:]
    is_visible = np.tri(query_count, key_count, key_count - query_count, dtype=bool)
    np.copyto(scores, -np.inf, where=~is_visible)


@register_kernel(NUMPY)
def softmax_backward(grad: Array, probabilities: Array) -> Array:
    weighted_mean = np.vecdot(grad, probabilities)[..., None]
    out: Array = np.subtract(grad, weighted_mean, out=empty(grad.shape, grad.dtype))
    out *= probabilities
    return out


@register_kernel(NUMPY)
def cross_entropy_(logits: Array, targets: Array, grad_scale: float) -> Array:
    target_index = np.arange(len(targets)), targets
    logits -= logits.max(axis=-1, keepdims=True)
    target_logits = logits[target_index]
    np.exp(logits, out=logits)
    exp_sums = logits.sum(axis=-1)
    logits *= grad_scale / exp_sums[:, None]  # the gradient is softmax minus one-hot
    logits[target_index] -= grad_scale
    losses: Array = np.log(exp_sums) - target_logits
    return losses
