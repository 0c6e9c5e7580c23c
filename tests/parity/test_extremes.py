"""Inputs at which a naive formula overflows or cancels catastrophically."""

import numpy as np
import pytest

from minigpt.functional import IGNORE_INDEX
from tests.arrays import Normal, cast_floats, make_arrays
from tests.parity.op_specs import OPS
from tests.tolerances import assert_within, compute_errors, get_tolerance

OP_BY_NAME = {op.name: op for op in OPS}
VALUES = np.resize([1e4, -1e4, 0.0, 9999.0, -3.0], (3, 19))
TARGETS = np.array([0, 1, 3])
WEIGHT, BIAS = Normal(19), Normal(19)

CASES = {
    "softmax of 1e4": ("softmax", VALUES),
    "softmax of only -1e4": ("softmax", np.full((2, 19), -1e4)),
    "softmax with -inf": ("softmax", np.where(VALUES > 0, -np.inf, VALUES)),
    "causal softmax of 1e4": ("causal_softmax", np.resize(VALUES, (19, 19))),
    "logits of 1e4": ("cross_entropy", VALUES, TARGETS),
    "logits of only -1e4": ("cross_entropy", np.full((3, 19), -1e4), TARGETS),
    "a logit of -inf": ("cross_entropy", np.where(VALUES == 0, -np.inf, VALUES), TARGETS * 0),
    "head logits of 1e4": ("head_cross_entropy", np.eye(3), VALUES.T, TARGETS),
    "erf GELU at 1e4": ("gelu", VALUES, "none"),
    "tanh GELU at 1e4": ("gelu tanh", VALUES, "tanh"),
    "erf GELU in its tails": ("gelu", np.linspace(-15, 15, 601), "none"),
    "tanh GELU in its tails": ("gelu tanh", np.linspace(-15, 15, 601), "tanh"),
    "tanh at 1e4": ("tanh", VALUES),
    "ReLU at 0": ("relu", VALUES),
    "LayerNorm of a constant row": ("layer_norm", np.full((2, 19), 0.1), WEIGHT, BIAS, 1e-5),
    "LayerNorm of a constant 1e4": ("layer_norm", np.full((2, 19), 1e4), WEIGHT, BIAS, 1e-5),
    "LayerNorm with mean 1e4": ("layer_norm", 1e4 + np.sin(VALUES), WEIGHT, BIAS, 1e-5),
    "RMSNorm of zeros": ("rms_norm", np.zeros((2, 19)), WEIGHT, 1e-6),
    "RMSNorm of 1e4": ("rms_norm", VALUES, WEIGHT, 1e-6),
    "SwiGLU at 1e4": ("swiglu", VALUES, np.ones_like(VALUES)),
    "SwiGLU in its tails": ("swiglu", np.linspace(-90, 90, 601), np.ones(601)),
}


@pytest.mark.parametrize("case", CASES)
def test_op_matches_pytorch_at_extreme_values(case, dtype):
    name, *arguments = CASES[case]
    arguments = cast_floats(make_arrays(arguments, dtype), dtype)
    op = OP_BY_NAME[name]
    actual, expected = op.run_minigpt(arguments), op.run_torch(cast_floats(arguments))
    # Relative to 1, since a bound relative to inputs of 1e4 would be too loose.
    assert_within(compute_errors(actual, expected, 1.0), get_tolerance(dtype, reduction_length=19))


@pytest.mark.parametrize("name", ["attention", "cached_attention"])
@pytest.mark.parametrize("sign", [1, -1])
def test_attention_matches_pytorch_with_scores_of_1e4(name, sign, dtype):
    qkv = np.zeros((1, 19, 3), dtype)  # one head of size 1
    qkv[0, :, 0], qkv[0, :, 1], qkv[0, :, 2] = sign * 100, 100 + np.arange(19) % 5, np.arange(19)
    arguments = [*np.split(qkv[None], 3, axis=-1), [7, 8] if name == "cached_attention" else None]
    op = OP_BY_NAME[name]
    actual, expected = op.run_minigpt(arguments), op.run_torch(cast_floats(arguments))
    assert_within(compute_errors(actual, expected, qkv), op.get_tolerance(dtype, arguments))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("cross_entropy", [Normal(2, 5)]), ("head_cross_entropy", [Normal(2, 5), Normal(7, 5)])],
)
def test_loss_is_nan_with_zero_gradients_if_all_targets_are_ignored(name, inputs, dtype):
    arguments = [*make_arrays(inputs, dtype), np.full(2, IGNORE_INDEX)]
    actual = OP_BY_NAME[name].run_minigpt(arguments)
    np.testing.assert_equal(actual, OP_BY_NAME[name].run_torch(arguments))
    assert np.isnan(actual["value"])
    assert not actual["gradient 0"].any()
