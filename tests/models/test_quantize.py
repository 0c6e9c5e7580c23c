"""Models with float16 and int8 weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigpt import MinigptError, kernels
from minigpt.kernels.numpy_backend import matmul as numpy_matmul
from minigpt.models import build_model, get_weight_dtype


@pytest.fixture(params=["float16", "int8"])
def quantized_model(request, model):
    quantized_model = build_model(model.config, model.state_dict().get, request.param)
    assert get_weight_dtype(quantized_model) == request.param
    return quantized_model


def test_quantized_model_equals_float_model_with_its_state_dict(
    model, quantized_model, ids, targets, backend, monkeypatch
):
    """Apart from the int16 activations of int8, whose bound is in kernels/test_precision.py."""
    if get_weight_dtype(quantized_model) == "int8":
        monkeypatch.setattr(numpy_matmul, "round_to_integers", lambda x, *_: x)
        multiply = numpy_matmul.quantized_matmul
        monkeypatch.setattr(kernels, "quantized_matmul", lambda a, b, c=None: multiply(a, b, c))
    model.load_state_dict(quantized_model.state_dict())
    assert_allclose(quantized_model(ids).data, model(ids).data, atol=2e-5)
    expected_loss = model.loss(ids, targets).item()
    assert quantized_model.loss(ids, targets).item() == pytest.approx(expected_loss, abs=2e-5)
    assert quantized_model.num_parameters() == model.num_parameters()


def test_quantized_weight_is_within_rounding_of_original(model, quantized_model):
    """int8 has 127 steps up to the maximum of a group, and float16 has 11 significant bits."""
    is_int8 = get_weight_dtype(quantized_model) == "int8"
    relative_bound = 0.5 / 127 + 2**-11 if is_int8 else 2**-11
    actual = quantized_model.state_dict()
    for name, expected in model.state_dict().items():
        assert_allclose(actual[name], expected, atol=relative_bound * np.abs(expected).max())


def test_quantized_model_rejects_training_and_modification(model, quantized_model, ids):
    with pytest.raises(MinigptError, match="cannot be trained"):
        quantized_model.loss(ids, ids).backward()
    with pytest.raises(MinigptError, match="read-only"):
        quantized_model.load_state_dict(model.state_dict())
    with pytest.raises(MinigptError, match="read-only"):
        quantized_model.to("float64")


@pytest.mark.parametrize("value", [np.nan, 1e5])
def test_build_model_rejects_weight_that_cannot_be_quantized(model, value):
    model.wte.weight.data[0, 0] = value
    with pytest.raises(MinigptError, match="NaN or too large for float16"):
        build_model(model.config, model.state_dict().get, "float16")
