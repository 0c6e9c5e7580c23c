"""Optimizers that orthogonalize the update of each matrix."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from minigpt import kernels
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.optim.optimizer import (
    Optimizer,
    ParamGroup,
    Params,
    Update,
)

MAX_STACK_ELEMENTS = 1 << 20  # of the matrices that Muon orthogonalizes in one batch
NEWTON_SCHULZ_COEFFS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
WHITENED_NEWTON_SCHULZ_STEPS = 3
WHITENING_RATE, WHITENING_DAMPING = 0.7, 0.005
WHITENING_WARMUP_STEPS, WHITENING_INTERVAL = 16, 4  # P is fitted at each step, then less often


class Muon(Optimizer):
    """Nesterov momentum, orthogonalized by Newton-Schulz iteration (Jordan et al., 2024).

    It updates [in, out] matrices only.
    """

    buffer_names = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, maximize=maximize
        )

    def create_state(self, weight: Array) -> dict[str, Array]:
        if weight.ndim != 2:
            raise MinigptError(f"Muon updates matrices, got shape {weight.shape}; use AdamW")
        return super().create_state(weight)

    def apply_updates(self, updates: list[Update], group: ParamGroup) -> None:
        for stack in _group_by_shape(updates):
            weights, grads, states = zip(*stack, strict=True)
            buffers = [state["momentum_buffer"] for state in states]
            average, look_ahead, step = self._compute_scales(weights, group)
            directions = kernels.empty_like(weights[0], (len(stack), *weights[0].shape))
            kernels.foreach_axpby_(buffers, buffers, grads, average)
            kernels.foreach_axpby_(list(directions), grads, buffers, look_ahead)
            directions = self._orthogonalize(directions, states)
            kernels.foreach_axpby_(weights, weights, list(directions), step)

    def _orthogonalize(self, x: Array, states: Sequence[dict[str, Array]]) -> Array:
        """Move the singular values of each matrix of x [N, in, out] towards 1."""
        kernels.normalize_matrices_(x)
        for _ in range(NEWTON_SCHULZ_STEPS):
            x = _iterate_newton_schulz(x, _compute_gram(x))
        return x

    @kernels.make_replayable
    def _compute_scales(self, weights: Sequence[Array], group: ParamGroup) -> Array:
        """Return [3, N, 2]: the scales of the momentum average, the look-ahead and the step."""
        lr, beta, (n_in, n_out) = group["lr"], group["momentum"], weights[0].shape
        decay_factor = 1 - lr * group["weight_decay"]
        step_size = lr * math.sqrt(max(1, n_out / n_in))
        scales = [beta, 1 - beta], [1 - beta, beta], [decay_factor, -step_size]
        return np.array([[pair] * len(weights) for pair in scales])


class WhitenedMuon(Muon):
    """Muon in coordinates in which a layer's inputs are less correlated, which takes fewer steps.

    Each matrix has a preconditioner P [in, in] that is fitted to whiten its momentum M, as in PSGD
    (Li, 2018). The update is P.T @ orthogonalize(P @ M), at the norm of an orthogonal matrix.
    """

    def create_state(self, weight: Array) -> dict[str, Array]:
        state, n_in = super().create_state(weight), len(weight)
        state["preconditioner"] = kernels.zeros_like(weight, (n_in, n_in))
        np.fill_diagonal(state["preconditioner"], n_in**-0.5)  # its Frobenius norm stays 1
        return state

    def _collect_updates(self, group: ParamGroup) -> list[Update]:
        for weight, _, state in (updates := super()._collect_updates(group)):
            if np.shape(state.get("preconditioner", ())) != (len(weight), len(weight)):
                raise MinigptError(
                    f"a weight of {weight.shape} has no preconditioner of that shape"
                )
            state["preconditioner"] = state["preconditioner"].astype(weight.dtype, copy=False)
        return updates

    def _orthogonalize(self, x: Array, states: Sequence[dict[str, Array]]) -> Array:
        preconditioners = kernels.concatenate([s["preconditioner"][None] for s in states], axis=0)
        x = kernels.batched_matmul(preconditioners, x)
        kernels.normalize_matrices_(x)

        # The Gram matrix's norm bounds the singular values more tightly, which saves iterations.
        gram = _compute_gram(x)
        gram_norms = np.sqrt(kernels.foreach_sum_of_squares(list(gram))).clip(min=1e-7)
        kernels.foreach_scale_([*gram, *x], np.concat([1 / gram_norms, gram_norms**-0.5]))

        direction = _iterate_newton_schulz(x, gram)
        for _ in range(WHITENED_NEWTON_SCHULZ_STEPS - 1):
            direction = _iterate_newton_schulz(direction, _compute_gram(direction))
        direction = kernels.batched_matmul(preconditioners.mT, direction)
        kernels.normalize_matrices_(direction)
        kernels.scale_(direction, math.sqrt(min(x.shape[1:])))

        step = int(states[0]["step"])
        if step <= WHITENING_WARMUP_STEPS or step % WHITENING_INTERVAL == 0:
            for state, updated in zip(
                states, _fit_preconditioners(preconditioners, x), strict=True
            ):
                state["preconditioner"][...] = updated
        return direction


def _fit_preconditioners(preconditioners: Array, whitened: Array) -> Array:
    """Shrink P along the directions in which `whitened` is large, and damp it towards I."""
    updated = kernels.batched_matmul(whitened, kernels.batched_matmul(whitened.mT, preconditioners))
    damping = WHITENING_DAMPING / math.sqrt(whitened.shape[1])
    kernels.matrix_polynomial_(updated, preconditioners, (damping, 1, -WHITENING_RATE))
    kernels.normalize_matrices_(updated)
    return updated


def _group_by_shape(updates: list[Update]) -> Iterator[tuple[Update, ...]]:
    """Yield batches of matrices of one shape and dtype, since batched small products are faster."""
    groups = defaultdict(list)
    for update in updates:
        groups[update.weight.shape, update.weight.dtype].append(update)
    for (shape, _), group in groups.items():
        yield from batched(group, MAX_STACK_ELEMENTS // math.prod(shape) + 1, strict=False)


def _compute_gram(x: Array) -> Array:
    """Return the Gram matrices of x [N, rows, cols], on the shorter side."""
    is_wide = x.shape[1] <= x.shape[2]
    return kernels.batched_matmul(x, x.mT) if is_wide else kernels.batched_matmul(x.mT, x)


def _iterate_newton_schulz(x: Array, gram: Array) -> Array:
    """Map each singular value s to a * s + b * s ** 3 + c * s ** 5."""
    matmul, is_wide = kernels.batched_matmul, x.shape[1] <= x.shape[2]
    polynomial = matmul(gram, gram)
    kernels.matrix_polynomial_(polynomial, gram, NEWTON_SCHULZ_COEFFS)
    return matmul(polynomial, x) if is_wide else matmul(x, polynomial)
