"""The error metric of the parity tests."""

import math

import numpy as np
import pytest

from minigpt.verify import relative_error
from minigpt.verify.metrics import CHUNK_SIZE

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("actual", "expected", "inputs", "error"),
    [
        ([1, -3], [1, -4], [], 0.25),
        ([1, -3], [1, -4], [[2], [-10]], 0.1),
        ([1, -3], [1, -4], [[2]], 0.25),
        ([0], [0], [], 0),
        ([], [], [], 0),
        ([1e-30], [0], [], INF),
        ([NAN, 1], [1, 1], [], INF),
        ([NAN], [NAN], [], INF),
        ([-INF, 3], [-INF, 4], [], 0.25),
        ([INF], [-INF], [], INF),
        ([3], [4], [[INF, NAN]], 0.25),
        ([1], [1, 1], [], INF),
        (np.uint8([1]), np.uint8([2]), [], 0.5),
        (np.int8([0]), np.int8([-128]), [], 1),
        (np.float16([6e4]), np.float16([-6e4]), [], 2),
    ],
    ids=str,
)
def test_relative_error_matches_expected_value(actual, expected, inputs, error):
    assert relative_error(actual, expected, *inputs) == error


@pytest.mark.parametrize("index", [0, CHUNK_SIZE - 1, CHUNK_SIZE, -1])
@pytest.mark.parametrize(("value", "error"), [(3, 2), (NAN, INF)])
def test_relative_error_detects_one_element_in_any_chunk(index, value, error):
    expected = np.ones(2 * CHUNK_SIZE + 1)
    actual = expected.copy()
    actual[index] = value
    assert relative_error(actual, expected) == error
