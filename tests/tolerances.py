"""The error bounds of the numerical tests, with their reasons. The metric is `relative_error`."""

import numpy as np

from minigpt.verify import relative_error

FLOAT32_EPSILON = 2.0**-23
FLOAT64_TOLERANCE = 1e-10  # a million roundings in float64, and a thousandth of one in float32
TRAJECTORY_TOLERANCE = 1e-7  # Adam divides a gradient of pure rounding error by little over eps
MAX_ERROR_RATIO = 4  # of minigpt's float32 error to PyTorch's


def get_tolerance(dtype, reduction_length):
    """In float32: 4 roundings for the formula itself, and one for each term of its sums."""
    is_float64 = np.dtype(dtype) == np.float64
    return FLOAT64_TOLERANCE if is_float64 else (4 + reduction_length) * FLOAT32_EPSILON


def get_reference_error_bound(torch_error):
    """PyTorch's error counts as at least half an ulp, which even correct rounding can reach."""
    return MAX_ERROR_RATIO * max(torch_error, FLOAT32_EPSILON / 2)


def compute_errors(actual, expected, *inputs):
    """Return the relative error of each array of `actual`, by name."""
    assert actual.keys() == expected.keys()
    return {name: relative_error(actual[name], expected[name], *inputs) for name in expected}


def assert_within(errors, bounds):
    """`bounds` is one number, or one for each name. A failure lists every error above its bound."""
    bounds = bounds if isinstance(bounds, dict) else dict.fromkeys(errors, bounds)
    failures = [
        f"{name}: error {error:.2e}, bound {bounds[name]:.2e}"
        for name, error in errors.items()
        if not error <= bounds[name]
    ]
    assert errors
    assert not failures, "\n".join(failures)


def assert_within_reference_bound(errors, torch_errors):
    bounds = {name: get_reference_error_bound(error) for name, error in torch_errors.items()}
    assert_within(errors, bounds)
