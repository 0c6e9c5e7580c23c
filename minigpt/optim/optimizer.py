"""What all optimizers share: parameter groups, their validation, and the state dict."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor
from minigpt.autograd.engine import clear_grads
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import reject_value, validate_bool, validate_float

# The keys of a group that change no update.
METADATA_KEYS = ("params", "name", "param_names", "initial_lr", "lr_scale")
LEGACY_STATE_KEYS = frozendict(  # from the names of version 0.1 to the present ones
    mean="exp_avg", square="exp_avg_sq", steps="step", momentum="momentum_buffer"
)

type ParamGroup = dict[str, Any]  # "params", and the hyperparameters that apply to them
type Params = Iterable[Tensor] | Iterable[ParamGroup]


class Update(NamedTuple):
    weight: Array
    grad: Array
    state: dict[str, Array]


class Optimizer:
    """Takes tensors, or parameter groups such as `{"params": [...], "weight_decay": 0}`.

    To follow a learning-rate schedule, set `"lr"` in each of `param_groups` before a step.
    """

    buffer_names: tuple[str, ...]  # the arrays that it keeps for each parameter, beside "step"

    def __init__(self, params: Params, **defaults: Any) -> None:
        if not (items := _as_list(params)):
            raise MinigptError("the optimizer got no parameters")
        groups = items if all(isinstance(item, dict) for item in items) else [{"params": items}]
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = [
            defaults | group | {"params": validate_params(group.get("params"))} for group in groups
        ]
        self.state: dict[Tensor, dict[str, Array]] = {}
        for group in self.param_groups:
            self._validate_group(group)
            for index, parameter in enumerate(group["params"]):
                if parameter in self.state:
                    raise MinigptError(f"params[{index}] is listed twice, so it would step twice")
                if not parameter.is_leaf:
                    raise MinigptError(
                        f"params[{index}] is not a leaf tensor and receives no .grad; "
                        "wrap its data in nn.Parameter"
                    )
                self.state[parameter] = self.create_state(parameter.data)

    def create_state(self, weight: Array) -> dict[str, Array]:
        buffers = {name: kernels.zeros_like(weight) for name in self.buffer_names}
        return {"step": np.zeros((), np.int64)} | buffers

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self.state, set_to_none)

    def step(self) -> None:
        """Update, in place, each parameter that has a gradient."""
        # Validate everything first, so that an error leaves no weight updated.
        for group in self.param_groups:
            group.update(self._validate_group(group))
        updates_by_group = [self._collect_updates(group) for group in self.param_groups]
        for group, updates in zip(self.param_groups, updates_by_group, strict=True):
            for parameter in group["params"]:
                parameter.version.count += parameter.grad is not None
            if updates:
                _increment_steps([update.state for update in updates])
                self.apply_updates(updates, group)

    def apply_updates(self, updates: list[Update], group: ParamGroup) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the state, under names such as `3.exp_avg` and `param_groups.0.lr`."""
        arrays = {name: array.copy() for name, array in self._get_named_state().items()}
        for index, group in enumerate(self.param_groups):
            arrays |= {f"param_groups.{index}.{key}": np.array(group[key]) for key in self.defaults}
        return arrays

    def load_state_dict(self, arrays: Mapping[str, Array]) -> None:
        """Restore the state and the hyperparameters. Nothing changes if they do not match."""
        arrays = {_migrate_state_key(name): np.asarray(array) for name, array in arrays.items()}
        groups = [
            {
                key: arrays.pop(f"param_groups.{index}.{key}", np.array(group[key])).tolist()
                for key in self.defaults
            }
            for index, group in enumerate(self.param_groups)
        ]
        groups = [self._validate_group(group) for group in groups]
        state = self._get_named_state()
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in arrays.items()}:
            raise MinigptError("this optimizer state was saved for other parameters")
        for name, array in state.items():
            array[...] = arrays[name]
        for group, hyperparameters in zip(self.param_groups, groups, strict=True):
            group |= hyperparameters

    def _get_named_state(self) -> dict[str, Array]:
        states = enumerate(self.state.values())
        return {f"{index}.{key}": array for index, state in states for key, array in state.items()}

    def _collect_updates(self, group: ParamGroup) -> list[Update]:
        updates = []
        for parameter in group["params"]:
            weight, grad = parameter.data, parameter.grad
            if grad is None:
                continue
            shape, dtype, state = weight.shape, weight.dtype, self.state.get(parameter, {})
            if grad.shape != shape:
                raise MinigptError(f"a weight of {shape} has a gradient of {grad.shape}")
            for name in self.buffer_names:
                if (buffer := state.get(name)) is None or buffer.shape != shape:
                    raise MinigptError(f"a weight of {shape} has no {name} of that shape")
                if buffer.dtype is not dtype:  # after `Module.to`
                    state[name] = buffer.astype(dtype, copy=False)
            grad = -grad if group["maximize"] else grad
            if type(grad) is not type(weight) or grad.dtype is not dtype:
                grad = kernels.asarray(grad, weight, dtype)
            updates.append(Update(weight, grad, state))
        return updates

    def _validate_group(self, group: ParamGroup) -> ParamGroup:
        """Return the hyperparameters as Python numbers. Reject a key that would be ignored."""
        for key in group.keys() - self.defaults.keys() - set(METADATA_KEYS):
            supported = ", ".join(self.defaults)
            raise MinigptError(f"{type(self).__name__} has no option {key!r}; it has {supported}")
        return {key: _validate_hyperparameter(key, group[key]) for key in self.defaults}


def validate_params(params: object) -> list[Tensor]:
    for item in (tensors := _as_list(params)):
        if not isinstance(item, Tensor):
            raise MinigptError(
                f"params must be tensors, as in model.parameters(), got {type(item).__name__}"
            )
    return tensors


def add_l2_penalty(updates: list[Update], group: ParamGroup) -> list[Update]:
    """Add weight_decay * weight to a copy of each gradient."""
    if not group["weight_decay"]:
        return updates
    weights, grads, states = zip(*updates, strict=True)
    sums = list(map(kernels.empty_like, grads))
    kernels.foreach_axpby_(
        sums, grads, weights, np.tile([1, group["weight_decay"]], (len(sums), 1))
    )
    return list(map(Update, weights, sums, states, strict=True))


@kernels.make_replayable
def _increment_steps(states: list[dict[str, Array]]) -> None:
    for state in states:
        state["step"][()] = int(state["step"]) + 1


def _as_list(params: object) -> list[Any]:
    """A single tensor stands for a list of one."""
    return (
        list(params)
        if isinstance(params, Iterable) and not isinstance(params, Tensor)
        else [params]
    )


def _validate_hyperparameter(name: str, value: Any) -> Any:
    if name in ("maximize", "nesterov"):
        return validate_bool(name, value)
    if name != "betas":
        number = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
        return validate_float(name, number, maximum=1 if name == "momentum" else math.inf)
    if np.shape(value) != (2,):
        reject_value(name, value, "two numbers in [0, 1)")
    return tuple(validate_float(name, beta, maximum=1) for beta in value)


def _migrate_state_key(name: str) -> str:
    """Translate a key of a `state_dict` that version 0.1 wrote."""
    index, _, key = name.partition(".")
    return f"{index}.{LEGACY_STATE_KEYS.get(key, key)}"
