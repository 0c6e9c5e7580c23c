"""Loading the weights of a PyTorch module into minigpt's own modules, which are [in, out]."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from minigpt import MinigptError, nn


def create_model(nn):
    """Every matrix is square, and one layer is used twice."""
    shared = nn.Linear(4, 4)
    mlp = nn.Sequential(shared, nn.Tanh(), shared, nn.SiLU(), nn.Linear(4, 4, bias=False))
    return nn.Sequential(nn.Embedding(4, 4), nn.LayerNorm(4), mlp)


def test_load_torch_state_dict_transposes_linear_weights_alone():
    torch.manual_seed(0)
    model, reference = create_model(nn), create_model(torch.nn)
    model.load_torch_state_dict(reference.state_dict())
    expected = reference(torch.arange(4)).detach().numpy()
    assert_allclose(model(np.arange(4)).data, expected, atol=1e-6)


def test_load_torch_state_dict_rejects_native_layout():
    layer = nn.Linear(2, 3)
    with pytest.raises(MinigptError, match=r"has shape \(2, 3\), expected \(3, 2\)"):
        layer.load_torch_state_dict(layer.state_dict())
