"""AdamW, Muon and clipping against PyTorch: alone, and over 100 steps of training."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import nn, optim
from minigpt.verify import relative_error
from tests.arrays import Normal, make_arrays
from tests.parity import strategies
from tests.parity.trajectories import (
    MAX_NORM,
    ExactMuon,
    ExactWhitenedMuon,
    create_adamw,
    create_muon_and_adamw,
    train_model_pair,
)
from tests.tolerances import (
    TRAJECTORY_TOLERANCE,
    assert_within,
    get_reference_error_bound,
    get_tolerance,
)

STEP_COUNT = 4
MUON_OPTIONS = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1}


def run_minigpt_optimizer(optimizer_class, arrays, **options):
    """Return the weight `arrays[0]` after one step with each later array as its gradient."""
    weight = nn.Parameter(arrays[0].copy())
    optimizer = optimizer_class([weight], **options)
    for grad in arrays[1:]:
        weight.grad = grad.copy()
        optimizer.step()
        np.testing.assert_array_equal(weight.grad, grad)
    assert weight.dtype == arrays[0].dtype
    return weight.data


def run_torch_optimizer(optimizer_class, arrays, dtype=torch.float64, **options):
    """The same in PyTorch, whose matrices are transposed."""
    weight, *grads = (torch.tensor(array.T.copy(), dtype=dtype) for array in arrays)
    optimizer = optimizer_class([weight], **options)
    for grad in grads:
        weight.grad = grad
        optimizer.step()
    return weight.numpy().T


@pytest.mark.parametrize("create_optimizers", [create_adamw, create_muon_and_adamw])
def test_training_trajectory_matches_pytorch(create_optimizers):
    errors, history = train_model_pair(create_optimizers)
    assert_within(errors, TRAJECTORY_TOLERANCE)
    assert history["losses"][-1] < history["losses"][0] / 2
    assert history["norms"].min() < MAX_NORM < history["norms"].max()  # some steps are clipped


@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.3, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}], ids=str
)
@given(grad=strategies.any_arrays | st.just(Normal(19, std=1e-8)))  # the last is as small as eps
def test_adamw_matches_pytorch(dtype, options, grad):
    arrays = make_arrays([Normal(*grad.shape, std=0.01), *[grad] * STEP_COUNT], dtype)
    actual = run_minigpt_optimizer(optim.AdamW, arrays, **options)
    expected = run_torch_optimizer(torch.optim.AdamW, arrays, **options)
    error = relative_error(actual, expected, arrays[0], options.get("lr", 1e-3))
    assert error <= get_tolerance(dtype, reduction_length=4 * STEP_COUNT)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.3, "momentum": 0.9, "dampening": 0.4, "weight_decay": 0.2}),
        ("SGD", {"lr": 0.3, "momentum": 0.5, "nesterov": True, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.3, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}),
    ],
    ids=str,
)
def test_sgd_and_adam_match_pytorch(dtype, name, options):
    arrays = make_arrays([Normal(5, 19)] * (1 + STEP_COUNT), dtype)
    actual = run_minigpt_optimizer(getattr(optim, name), arrays, **options)
    expected = run_torch_optimizer(getattr(torch.optim, name), arrays, **options)
    assert relative_error(actual, expected) <= get_tolerance(dtype, reduction_length=4 * STEP_COUNT)


@given(n_in=strategies.widths, n_out=strategies.widths, std=st.sampled_from([1.0, 1e-4, 0.0]))
def test_muon_matches_its_definition(dtype, n_in, n_out, std):
    arrays = make_arrays(
        [Normal(n_in, n_out, std=0.1), *[Normal(n_in, n_out, std=std)] * STEP_COUNT], dtype
    )
    actual = run_minigpt_optimizer(optim.Muon, arrays, **MUON_OPTIONS)
    expected = run_torch_optimizer(ExactMuon, arrays, **MUON_OPTIONS)
    # Each of the five iterations multiplies a small singular value, and its error, by 3.4445.
    assert relative_error(actual, expected, arrays[0]) <= get_tolerance(
        dtype, n_in + n_out + 3.4445**5
    )


@given(n_in=strategies.widths, n_out=strategies.widths, std=st.sampled_from([1.0, 1e-4, 0.0]))
def test_whitened_muon_matches_its_definition(dtype, n_in, n_out, std):
    step_count = 25  # past the steps that each fit the preconditioner
    arrays = make_arrays(
        [Normal(n_in, n_out, std=0.1), *[Normal(n_in, n_out, std=std)] * step_count], dtype
    )
    actual = run_minigpt_optimizer(optim.WhitenedMuon, arrays, **MUON_OPTIONS)
    expected = run_torch_optimizer(ExactWhitenedMuon, arrays, **MUON_OPTIONS)
    assert relative_error(actual, expected, arrays[0]) <= get_tolerance(
        dtype, step_count * (n_in + n_out + 3.4445**3)
    )


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (48, 48)], ids=str)
def test_muon_matches_pytorch_within_bfloat16_error(shape):
    arrays = make_arrays([Normal(*shape, std=0.1), *[Normal(*shape)] * STEP_COUNT], np.float32)
    actual = run_minigpt_optimizer(optim.Muon, arrays, **MUON_OPTIONS)
    expected = run_torch_optimizer(torch.optim.Muon, arrays, torch.float32, **MUON_OPTIONS)
    assert relative_error(actual, expected) < 0.05


@given(st.lists(strategies.any_arrays, min_size=1, max_size=4), st.sampled_from([1.0, 0.01, 1e3]))
def test_clip_grad_norm_matches_pytorch(dtype, shapes, max_norm):
    grads = make_arrays(shapes, dtype)
    params = [nn.Parameter(np.zeros_like(grad)) for grad in grads]
    torch_params = [torch.zeros(grad.shape, dtype=torch.float64) for grad in grads]
    for param, torch_param, grad in zip(params, torch_params, grads, strict=True):
        param.grad, torch_param.grad = grad.copy(), torch.tensor(grad).double()
    norm = optim.clip_grad_norm(params, max_norm)
    expected_norm = torch.nn.utils.clip_grad_norm_(torch_params, max_norm).item()
    errors = {"norm": relative_error(norm, expected_norm)}
    for index, (param, torch_param) in enumerate(zip(params, torch_params, strict=True)):
        errors[f"gradient {index}"] = relative_error(param.grad, torch_param.grad.numpy())
    assert_within(errors, get_tolerance(dtype, reduction_length=max(grad.size for grad in grads)))


def test_clip_grad_norm_rounding_error_is_comparable_to_pytorch(backend):
    weight = nn.Parameter(np.zeros((2000, 1000), np.float32))
    (weight.grad,) = make_arrays([Normal(2000, 1000)], np.float32)
    grad = torch.tensor(weight.grad)
    expected = grad.double().norm().item()
    bound = get_reference_error_bound(relative_error(grad.norm().item(), expected))
    assert relative_error(optim.clip_grad_norm([weight], np.inf), expected) <= bound
