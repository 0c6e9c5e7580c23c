"""Random tensors. The numbers come from NumPy's PCG64, so a seed gives other ones than PyTorch."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import FLOAT32, INT64, is_float, parse_dtype, require_float
from minigpt.autograd.ops.common import Sizes, parse_int
from minigpt.autograd.ops.creation import create_leaf, inherit_options, parse_shape
from minigpt.errors import MinigptError
from minigpt.validation import reject_value, validate_float, validate_int
lazy from minigpt.autograd.tensor import Tensor


class Generator:
    """A stream of random numbers. Until it is seeded, it uses the system's entropy."""

    def __init__(self, device: object = None) -> None:
        self._rng: np.random.Generator | None = None

    def manual_seed(self, seed: int) -> Self:
        self._rng = np.random.default_rng(parse_int("seed", seed) % 2**64)
        return self


default_generator = Generator()
rng_override: ContextVar[np.random.Generator | None] = ContextVar("rng_override", default=None)


def manual_seed(seed: int) -> Generator:
    """Seed the random functions, and the initial weights and dropout masks of modules."""
    return default_generator.manual_seed(seed)


def get_rng(generator: Generator | None = None) -> np.random.Generator:
    rng = generator._rng if generator else rng_override.get() or default_generator._rng
    return rng or np.random.default_rng()


# New tensors


def rand(*sizes: Sizes, **options: Any) -> Tensor:
    """Uniform in [0, 1)."""
    return _draw_floats(np.random.Generator.random, sizes, **options)


def randn(*sizes: Sizes, **options: Any) -> Tensor:
    """Standard normal."""
    return _draw_floats(np.random.Generator.standard_normal, sizes, **options)


def _draw_floats(
    distribution: Any,
    sizes: Sequence[Sizes],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    if not is_float(dtype := parse_dtype(FLOAT32 if dtype is None else dtype)):
        reject_value("dtype", dtype, "float32 or float64")
    values = distribution(get_rng(generator), parse_shape(sizes, size), dtype)
    return create_leaf(values, dtype, **options)


def rand_like(x: Tensor, **options: Any) -> Tensor:
    return rand(x.shape, **inherit_options(x, options))


def randn_like(x: Tensor, **options: Any) -> Tensor:
    return randn(x.shape, **inherit_options(x, options))


def randint(*args: Any, generator: Generator | None = None, **options: Any) -> Tensor:
    """`randint(low=0, high, size)`: integers in [low, high)."""
    size = options.pop("size") if "size" in options else args[-1]
    bounds = [bound for bound in args if bound is not size]
    high = parse_int("high", options.pop("high") if "high" in options else bounds.pop())
    low = parse_int("low", bounds.pop() if bounds else options.pop("low", 0))
    if low >= high or bounds:
        raise MinigptError(f"randint needs low < high and a size, got low={low} and high={high}")
    return create_leaf(
        get_rng(generator).integers(low, high, parse_shape([size])), INT64, **options
    )


def randint_like(x: Tensor, *bounds: int, **options: Any) -> Tensor:
    return randint(*bounds, size=x.shape, **inherit_options(x, options))


def randperm(n: int, *, generator: Generator | None = None, **options: Any) -> Tensor:
    return create_leaf(get_rng(generator).permutation(validate_int("n", n)), INT64, **options)


def bernoulli(x: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with probability `x`, and otherwise 0."""
    if not ((x >= 0) & (x <= 1)).all():
        raise MinigptError("bernoulli needs probabilities in [0, 1]")
    return (x - rand_like(x, generator=generator)).ceil().abs()


def multinomial(
    x: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draw indices for each row of weights x [N] or [B, N], in proportion to the weights."""
    require_float("multinomial", x)
    if x.ndim not in (1, 2):
        raise MinigptError(f"multinomial needs weights [N] or [B, N], got shape {x.shape}")
    weights, rng = np.atleast_2d(kernels.read_on_host(x.data)), get_rng(generator)
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(axis=1).all()):
        raise MinigptError("multinomial needs finite weights >= 0, with one above 0 in each row")
    count = validate_int("num_samples", num_samples, 1, np.inf if replacement else x.shape[-1])
    if replacement or count == 1:  # invert the cumulative distribution
        cumulative = weights.cumsum(axis=1, dtype=np.float64)
        rows = [row.searchsorted(rng.random(count) * row[-1], "right") for row in cumulative]
        indices = np.array(rows)
    else:  # rank by weight / Exp(1) (Efraimidis and Spirakis, 2006)
        indices = np.argsort(-weights / rng.exponential(size=weights.shape))[:, :count].copy()
    return create_leaf(indices.reshape(*x.shape[:-1], count), INT64, device=x.device)


# In place


def normal_(x: Tensor, mean: float = 0, std: float = 1, **options: Any) -> Tensor:
    return x.copy_(randn_like(x, **options) * validate_float("std", std) + mean)


def uniform_(x: Tensor, a: float = 0, b: float = 1, **options: Any) -> Tensor:
    """Uniform in [a, b)."""
    return x.copy_(rand_like(x, **options) * validate_float("b - a", b - a) + a)
