"""The gradient check: compares `backward` with central finite differences."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature

import numpy as np

from minigpt.autograd import Tensor, grad_enabled, no_grad
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import validate_float
from minigpt.verify.metrics import compute_max_abs, compute_max_abs_diff

# Near the cube root of float64's epsilon, where rounding error and truncation error balance
# (Nocedal and Wright, Numerical Optimization, section 8.1).
FINITE_DIFFERENCE_EPS = 1e-5
STEP_DIVISORS = (1e2, 1e4)  # of the retries, for a function with high curvature
OUTPUT_ROUNDING = 64 * math.ulp(1.0)  # the assumed relative rounding error of `fn`
DEFAULT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class GradcheckResult:
    """The result of `gradcheck`. It is true if every error is below the tolerance."""

    errors: dict[str, float]  # the relative error of each tensor's gradient
    absolute_error: float
    tolerance: float

    @property
    def worst(self) -> str:
        """The name of the tensor with the largest relative error."""
        return max(self.errors, key=self.errors.__getitem__)

    @property
    def relative_error(self) -> float:
        return self.errors[self.worst]

    def __bool__(self) -> bool:
        return self.relative_error < self.tolerance

    def __str__(self) -> str:
        return (
            f"largest absolute error {self.absolute_error:.1e}, "
            f"largest relative error {self.relative_error:.1e} (in {self.worst})"
        )


def gradcheck(
    fn: Callable[..., Tensor],
    params: Mapping[str, Tensor] | Iterable[Tensor],
    tolerance: float = DEFAULT_TOLERANCE,
) -> GradcheckResult:
    """Compare the gradients of `fn` with finite differences, for every element of `params`.

    Args:
        fn: Takes `params` as its arguments, or no arguments, and returns a tensor of any shape.
            Any other tensor that it uses must be float64.
        params: Leaf tensors. They are checked in float64, and restored with their gradients.
        tolerance: The bound on each gradient's error, relative to its largest element.
    """
    tolerance = validate_float("tolerance", tolerance, interval="()")
    named_params = _validate_params(params)
    if any(argument.default is argument.empty for argument in signature(fn).parameters.values()):
        fn = partial(fn, *named_params.values())
    errors, absolute_error, max_gradient, max_noise = {}, 0.0, 0.0, 0.0
    with _use_float64(set(named_params.values())):
        grad_output, output_rounding = _run_backward(fn)
        differentiate = partial(_compute_numerical_gradient, fn, grad_output)
        for name, x in named_params.items():
            analytical = np.zeros(x.shape) if x.grad is None else x.grad
            steps = FINITE_DIFFERENCE_EPS * np.maximum(np.abs(x.data), 1)
            noise = output_rounding / steps  # the rounding error of a finite difference
            numerical = differentiate(x.data, steps)
            for divisor in STEP_DIVISORS:
                if _compute_error(analytical, numerical, noise) < tolerance:
                    break
                # A smaller step is better only where it changes more than its own rounding error.
                refined = differentiate(x.data, steps / divisor)
                numerical = np.where(
                    abs(refined - numerical) <= noise * divisor, numerical, refined
                )
            errors[name] = _compute_error(analytical, numerical, noise)
            absolute_error = max(absolute_error, compute_max_abs_diff(analytical, numerical))
            max_gradient = max(max_gradient, compute_max_abs(numerical))
            max_noise = max(max_noise, compute_max_abs(noise))
    result = GradcheckResult(errors, absolute_error, tolerance)
    if result and max_noise > max(1e-3 * max_gradient, DEFAULT_TOLERANCE):
        raise MinigptError(
            f"the output of fn is too large to check a gradient of {max_gradient:.1e}: rounding "
            f"changes it by up to {max_noise:.1e}; subtract the constant part of the output"
        )
    return result


def _compute_error(analytical: Array, numerical: Array, noise: Array) -> float:
    """Return the error relative to the gradient, on a scale at which `noise` alone passes."""
    scale = np.maximum(compute_max_abs(numerical), noise / DEFAULT_TOLERANCE)
    return compute_max_abs_diff(analytical / scale, numerical / scale)


def _compute_numerical_gradient(
    fn: Callable[[], Tensor], grad_output: Array, data: Array, steps: Array
) -> Array:
    """Return central differences: two forward passes for each element of `data`."""
    gradient = np.empty(data.shape)
    with no_grad(), np.errstate(all="ignore"):  # a step may leave the domain of `fn`
        for index in np.ndindex(data.shape):
            value = data[index]
            data[index] = upper = value + steps[index]
            upper_output = fn().data.copy()  # it may be a view of `data`
            data[index] = lower = value - steps[index]
            gradient[index] = np.vdot(upper_output - fn().data, grad_output) / (upper - lower)
            data[index] = value
    return gradient


def _run_backward(fn: Callable[[], Tensor]) -> tuple[Array, float]:
    """Differentiate `sum(grad_output * fn())`. Return `grad_output` and that sum's rounding error.

    `grad_output` is random because a plain sum hides errors: that of a softmax is always 1.
    """
    with grad_enabled.set(True):
        output, repeated_output = fn(), fn()
    if not isinstance(output, Tensor):
        raise MinigptError(f"fn must return a Tensor, got {type(output).__name__}")
    if not np.array_equal(output.data, repeated_output.data, equal_nan=True):
        raise MinigptError("fn is not deterministic; disable dropout with eval()")
    rng = np.random.default_rng(0)
    grad_output = rng.standard_normal(output.shape) if output.shape else np.ones(())
    # At least 1, because an output near zero may be the difference of larger terms.
    output_scale = max(float(np.linalg.norm(np.ravel(grad_output * output.data))), 1.0)
    output.backward(grad_output.copy())
    return grad_output, OUTPUT_ROUNDING * output_scale


def _validate_params(params: Mapping[str, Tensor] | Iterable[Tensor]) -> dict[str, Tensor]:
    if isinstance(params, Tensor):
        params = [params]
    if not isinstance(params, Mapping):
        params = {f"params[{index}]": x for index, x in enumerate(params)}
    for name, x in params.items():
        if not isinstance(x, Tensor) or not x.is_leaf:
            raise MinigptError(f"{name} must be a leaf Tensor, such as a parameter")
    if not any(x.data.size for x in params.values()):
        raise MinigptError("params is empty; pass the tensors to differentiate")
    return dict(params)


@contextmanager
def _use_float64(tensors: set[Tensor]) -> Iterator[None]:
    """Replace the data with float64 copies. In float32, rounding exceeds the effect of a step."""
    saved_states = [(x, x.data, x.grad, x.requires_grad) for x in tensors]
    try:
        for x in tensors:
            x.data, x.grad, x.requires_grad = np.asarray(x.data).astype(np.float64), None, True
        yield
    finally:
        for x, data, grad, requires_grad in saved_states:
            x.data, x.grad, x.requires_grad = data, grad, requires_grad
