"""Parameter initialization: the random generator, modes that skip it, and PyTorch's schemes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor, no_grad
from minigpt.autograd.ops.random import Generator, get_rng, rng_override
from minigpt.errors import MinigptError
from minigpt.kernels import Shape
from minigpt.nn.module import Parameter
from minigpt.validation import validate_choice, validate_float, validate_int

_mode: ContextVar[Literal["random", "zeros", "meta"]] = ContextVar("init_mode", default="random")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Derive the initial weights and dropout masks of the modules created inside from `seed`."""
    with rng_override.set(np.random.default_rng(validate_int("seed", seed, maximum=np.inf))):
        yield


@contextmanager
def skip_init() -> Iterator[None]:
    """Leave the parameters of the modules created inside at zero, to be loaded afterwards."""
    with _mode.set("zeros"):
        yield


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Give the parameters of the modules created inside a shape, but no memory."""
    with _mode.set("meta"):
        yield


def create_parameter(shape: Shape, mean: float = 0.0, std: float = 0.0) -> Parameter:
    """Return a float32 parameter drawn from a normal distribution."""
    std = validate_float("std", std)
    try:
        if _mode.get() == "meta":
            return Parameter(np.broadcast_to(np.float32(0), shape))
        data = kernels.zeros(shape)
    except ValueError:
        raise MinigptError(f"a parameter of shape {shape} is too large for an array") from None
    if _mode.get() == "random":
        if std:
            get_rng().standard_normal(dtype=data.dtype, out=data)
            data *= std
        if mean:
            data += mean
    return Parameter(data)


# Each of these overwrites a tensor, and returns it. A matrix is [in, out].


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0, std: float = 1, generator: Generator | None = None
) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0, b: float = 1, generator: Generator | None = None
) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


def xavier_normal_(tensor: Tensor, gain: float = 1) -> Tensor:
    return normal_(tensor, std=_get_xavier_std(tensor, gain))


def xavier_uniform_(tensor: Tensor, gain: float = 1) -> Tensor:
    return _fill_uniform(tensor, _get_xavier_std(tensor, gain))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, std=_get_kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _fill_uniform(tensor, _get_kaiming_std(tensor, a, mode, nonlinearity))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor of the standard deviation that offsets an activation's loss of variance."""
    leaky_gain = math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    gains = {
        "linear": 1,
        "sigmoid": 1,
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": leaky_gain,
    }
    return gains[validate_choice("nonlinearity", nonlinearity, gains)]


def _get_xavier_std(tensor: Tensor, gain: float) -> float:
    """Glorot and Bengio (2010): keep the variance of both activations and gradients, on average."""
    return gain * math.sqrt(2 / sum(_count_fans(tensor).values()))


def _get_kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    """He et al. (2015): keep the variance of the activations, or with fan_out of the gradients."""
    fans = _count_fans(tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(
        fans[validate_choice("mode", mode, fans)]
    )


def _count_fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2 or not tensor.numel():
        raise MinigptError(f"fan-in and fan-out need a matrix, got shape {tensor.shape}")
    n_in, n_out = tensor.shape[:2]
    return {"fan_in": tensor.numel() // n_out, "fan_out": tensor.numel() // n_in}


def _fill_uniform(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)
