"""Copying named arrays into named tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from minigpt.autograd import Tensor
from minigpt.autograd.dtypes import Operand, as_real_array
from minigpt.errors import MinigptError


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(
    weights: Mapping[str, Tensor], state_dict: Mapping[str, Operand], strict: bool
) -> IncompatibleKeys:
    """Nothing changes unless all shapes match and, if `strict`, all names too."""
    arrays = {name: as_real_array(value, f"tensor {name!r}") for name, value in state_dict.items()}
    missing_keys = [name for name in weights if name not in arrays]
    unexpected_keys = [name for name in arrays if name not in weights]
    if strict and missing_keys:
        raise MinigptError(f"tensor {missing_keys[0]!r} is missing")
    if strict and unexpected_keys:
        raise MinigptError(f"unexpected tensor {unexpected_keys[0]!r}")
    shared_names = [name for name in weights if name in arrays]
    for name in shared_names:
        if (shape := arrays[name].shape) != weights[name].shape:
            raise MinigptError(f"tensor {name!r} has shape {shape}, expected {weights[name].shape}")
    for name in shared_names:
        weights[name].data[...] = arrays[name]
        weights[name].version.count += 1
    return IncompatibleKeys(missing_keys, unexpected_keys)
