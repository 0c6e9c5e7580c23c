"""Stochastic gradient descent."""

from collections.abc import Sequence

import numpy as np

from minigpt import kernels
from minigpt.kernels import Array
from minigpt.optim.optimizer import Optimizer, ParamGroup, Params, Update, add_l2_penalty


class SGD(Optimizer):
    """Gradient descent, with momentum in the form of Sutskever et al. (2013)."""

    buffer_names = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def apply_updates(self, updates: list[Update], group: ParamGroup) -> None:
        weights, grads, states = zip(*add_l2_penalty(updates, group), strict=True)
        buffers = [state["momentum_buffer"] for state in states]
        average, look_ahead, step = self._compute_scales(states, group)
        directions: Sequence[Array] = grads
        if group["momentum"]:
            kernels.foreach_axpby_(directions := buffers, buffers, grads, average)
        if group["momentum"] and group["nesterov"]:
            directions = list(map(kernels.empty_like, grads))
            kernels.foreach_axpby_(directions, grads, buffers, look_ahead)
        kernels.foreach_axpby_(weights, weights, directions, step)

    @kernels.make_replayable
    def _compute_scales(self, states: Sequence[dict[str, Array]], group: ParamGroup) -> Array:
        """Return [3, N, 2]: the scales of the momentum average, the look-ahead and the step."""
        momentum, count = group["momentum"], len(states)
        # The first gradient starts the average, so it is not dampened.
        average = [[momentum, 1 - group["dampening"] * (state["step"] > 1)] for state in states]
        return np.array([average, [[1, momentum]] * count, [[1, -group["lr"]]] * count], float)
