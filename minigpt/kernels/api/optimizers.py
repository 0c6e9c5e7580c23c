"""The optimizers' kernels. Each takes all tensors at once, in a single launch.

Hyperparameters come in host arrays, so that a recorded step can be replayed with new values.
"""

from collections.abc import Sequence

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array
from minigpt.kernels.api.checks import check_operand, reject_non_array
from minigpt.kernels.dispatch import select_kernels
from minigpt.kernels.formulas import AdamWParams

FLOAT64 = np.dtype(np.float64)


def foreach_adamw_(
    weights: Sequence[Array],
    grads: Sequence[Array],
    exp_avgs: Sequence[Array],
    exp_avg_sqs: Sequence[Array],
    params: Array,
) -> None:
    """Apply `formulas.adamw` in place. Row i of params [N, 6] is the `AdamWParams` of weight i."""
    _check_lists(weights, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs)
    check_operand("params", params, (len(weights), len(AdamWParams._fields)), FLOAT64)
    select_kernels(weights[0]).foreach_adamw_(weights, grads, exp_avgs, exp_avg_sqs, params)


def foreach_axpby_(
    outs: Sequence[Array], xs: Sequence[Array], ys: Sequence[Array], scales: Array
) -> None:
    """out = a * x + b * y, for (a, b) in scales [N, 2]. `out` is x, or overlaps neither."""
    _check_lists(outs, xs=xs, ys=ys)
    check_operand("scales", scales, (len(outs), 2), FLOAT64)
    select_kernels(outs[0]).foreach_axpby_(outs, xs, ys, scales)


def foreach_scale_(xs: Sequence[Array], factors: Array) -> None:
    _check_lists(xs)
    check_operand("factors", factors, (len(xs),), FLOAT64)
    select_kernels(xs[0]).foreach_scale_(xs, factors)


def foreach_sum_of_squares(xs: Sequence[Array]) -> Array:
    """Return one float64 for each array."""
    _check_lists(xs)
    return select_kernels(xs[0]).foreach_sum_of_squares(xs)


def clip_grad_norm_(grads: Sequence[Array], max_norm: float) -> Array:
    """Scale `grads` to a joint L2 norm of at most `max_norm`. Return the norm before, as 0-d."""
    _check_lists(grads)
    return select_kernels(grads[0]).clip_grad_norm_(grads, float(max_norm))


def normalize_matrices_(x: Array) -> None:
    """Divide each matrix of x [N, rows, cols] by its Frobenius norm, if that is at least 1e-7."""
    _check_stack(x)
    select_kernels(x).normalize_matrices_(x)


def matrix_polynomial_(square: Array, x: Array, coeffs: tuple[float, float, float]) -> None:
    """Overwrite `square`, which is x @ x, with a * I + b * x + c * x @ x, for coeffs (a, b, c)."""
    _check_stack(x)
    _check_stack(square)
    check_operand("square", square, (len(x), x.shape[2], x.shape[1]), x.dtype)
    check_operand("square", square, x.shape, x.dtype)
    select_kernels(x).matrix_polynomial_(square, x, tuple(map(float, coeffs)))


def _check_lists(first: Sequence[Array], **others: Sequence[Array]) -> None:
    if not len(first) or any(len(arrays) != len(first) for arrays in others.values()):
        raise MinigptError("the lists of arrays must have the same length, at least 1")
    for array in first:
        if not isinstance(array, np.ndarray):
            reject_non_array("an operand", array)
    for name, arrays in others.items():
        for array, like in zip(arrays, first, strict=True):
            check_operand(name, array, like.shape, like.dtype)


def _check_stack(x: Array) -> None:
    if x.ndim != 3 or not x.flags.c_contiguous:
        raise MinigptError(f"x must be a contiguous stack of matrices, got shape {x.shape}")
