"""Adam and AdamW."""

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import numpy as np

from minigpt import kernels
from minigpt.kernels import Array
from minigpt.optim.optimizer import Optimizer, ParamGroup, Params, Update, add_l2_penalty


class AdamW(Optimizer):
    """Adam (Kingma and Ba, 2015) with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    buffer_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def apply_updates(self, updates: list[Update], group: ParamGroup) -> None:
        weights, grads, states = zip(*updates, strict=True)
        exp_avgs, exp_avg_sqs = ([state[name] for state in states] for name in self.buffer_names)
        params = self._compute_params(states, group)
        kernels.foreach_adamw_(weights, grads, exp_avgs, exp_avg_sqs, params)

    @kernels.make_replayable
    def _compute_params(self, states: Iterable[dict[str, Array]], group: ParamGroup) -> Array:
        """Return a row of `AdamWParams` for each parameter."""
        lr, (beta1, beta2) = group["lr"], group["betas"]
        decay_factor, steps = 1 - lr * group["weight_decay"], [int(s["step"]) for s in states]
        rows = {}
        for step in set(steps):
            # Bias correction: exp_avg and exp_avg_sq are initialized to zero.
            bias_correction1, bias_correction2 = 1 - beta1**step, 1 - beta2**step
            rows[step] = kernels.AdamWParams(
                lr / bias_correction1,
                decay_factor,
                beta1,
                beta2,
                bias_correction2**-0.5,
                group["eps"],
            )
        return np.array(list(rows.values()))[[list(rows).index(step) for step in steps]]


class Adam(AdamW):
    """The original Adam, whose weight decay is a term of the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, maximize=maximize)

    def apply_updates(self, updates: list[Update], group: ParamGroup) -> None:
        without_decay: Any = ChainMap({"weight_decay": 0.0}, group)
        super().apply_updates(add_l2_penalty(updates, group), without_decay)
