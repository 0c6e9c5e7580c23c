"""The optimizers' kernels. Row i of their last argument applies to the i-th arrays."""

from collections.abc import Sequence

import numpy as np

from minigpt.kernels import formulas
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMPY, register_kernel, select_kernels

type Arrays = Sequence[Array]


@register_kernel(NUMPY)
def foreach_adamw_(
    weights: Arrays, grads: Arrays, exp_avgs: Arrays, exp_avg_sqs: Arrays, params: Array
) -> None:
    operands = zip(weights, grads, exp_avgs, exp_avg_sqs, params.tolist(), strict=True)
    for weight, grad, exp_avg, exp_avg_sq, row in operands:
        updated = formulas.adamw(weight, grad, exp_avg, exp_avg_sq, formulas.AdamWParams(*row))
        weight[...], exp_avg[...], exp_avg_sq[...] = updated


@register_kernel(NUMPY)
def foreach_axpby_(outs: Arrays, xs: Arrays, ys: Arrays, scales: Array) -> None:
    for out, x, y, (x_scale, y_scale) in zip(outs, xs, ys, scales.tolist(), strict=True):
        select_kernels(out).axpby_(out, x, x_scale, y, y_scale)


@register_kernel(NUMPY)
def foreach_scale_(xs: Arrays, factors: Array) -> None:
    for x, factor in zip(xs, factors.tolist(), strict=True):
        x *= factor


@register_kernel(NUMPY)
def foreach_sum_of_squares(xs: Arrays) -> Array:
    return np.array([np.square(x).sum(dtype=np.float64) for x in xs])


@register_kernel(NUMPY)
def clip_grad_norm_(grads: Arrays, max_norm: float) -> Array:
    kernels = select_kernels(grads[0])
    norm = np.sqrt(kernels.foreach_sum_of_squares(grads).sum())
    factor = max_norm / (float(norm) + 1e-6)
    if not factor >= 1:  # also when the norm is NaN
        kernels.foreach_scale_(grads, np.full(len(grads), factor))
    return np.asarray(norm)


@register_kernel(NUMPY)
def normalize_matrices_(x: Array) -> None:
    kernels, matrices = select_kernels(x), list(x)
    norms = np.sqrt(kernels.foreach_sum_of_squares(matrices))
    kernels.foreach_scale_(matrices, 1 / np.maximum(norms, 1e-7))


@register_kernel(NUMPY)
def matrix_polynomial_(square: Array, x: Array, coeffs: tuple[float, float, float]) -> None:
    select_kernels(x).axpby_(square, square, coeffs[2], x, coeffs[1])
    square.reshape(len(x), -1, copy=False)[:, :: x.shape[1] + 1] += coeffs[0]  # the diagonals
