"""Optimizer options, state and invalid input. tests/parity checks their arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigpt import MinigptError, nn, optim
from tests.arrays import LAYOUTS, Normal, make_arrays, make_read_only

pytestmark = pytest.mark.usefixtures("backend")
parametrize_optimizers = pytest.mark.parametrize(
    "optimizer_class", [optim.AdamW, optim.Muon, optim.WhitenedMuon]
)


def make_weight_and_grad():
    return make_arrays([Normal(7, 19)] * 2, np.float32)


def apply_optimizer_step(optimizer_class, weight, grad):
    """Clip `grad`, update `weight` in place, and return it."""
    parameter = nn.Parameter(weight)
    parameter.grad = grad
    optim.clip_grad_norm([parameter], 1.0)
    assert np.linalg.norm(parameter.grad) == pytest.approx(1, abs=1e-5)
    optimizer_class([parameter], lr=0.1).step()
    return weight


@parametrize_optimizers
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout is not make_read_only])
def test_step_updates_weight_in_place_in_any_layout(optimizer_class, layout):
    expected = apply_optimizer_step(optimizer_class, *make_weight_and_grad())
    for layouts in (layout, np.copy), (np.copy, layout), (layout, layout):
        weight, grad = (f(x) for f, x in zip(layouts, make_weight_and_grad(), strict=True))
        assert_allclose(apply_optimizer_step(optimizer_class, weight, grad), expected, atol=1e-5)


@parametrize_optimizers
def test_step_accepts_float64_gradient(optimizer_class):
    weight, grad = make_weight_and_grad()
    expected = apply_optimizer_step(optimizer_class, weight.copy(), grad.copy())
    assert_allclose(
        apply_optimizer_step(optimizer_class, weight, grad.astype(np.float64)), expected, atol=1e-5
    )


@parametrize_optimizers
def test_step_does_not_write_read_only_weight(optimizer_class):
    weight, grad = make_weight_and_grad()
    with pytest.raises(ValueError, match="read-only"):
        apply_optimizer_step(optimizer_class, make_read_only(weight), grad)
    assert_array_equal(weight, make_weight_and_grad()[0])


@parametrize_optimizers
def test_nan_gradient_propagates_to_norm_and_weight(optimizer_class):
    weight, grad = make_weight_and_grad()
    parameter, grad[3, 5] = nn.Parameter(weight), np.nan
    parameter.grad = grad
    assert np.isnan(optim.clip_grad_norm([parameter], 1.0))
    optimizer_class([parameter]).step()
    assert np.isnan(weight).all()


@parametrize_optimizers
def test_step_skips_weight_without_gradient(optimizer_class):
    weight, _ = make_weight_and_grad()
    optimizer_class([nn.Parameter(weight)], weight_decay=0.5).step()
    assert_array_equal(weight, make_weight_and_grad()[0])


@parametrize_optimizers
def test_optimizer_accepts_single_tensor_as_params(optimizer_class):
    weight, grad = make_weight_and_grad()
    parameter = nn.Parameter(weight)
    parameter.grad = grad
    optim.clip_grad_norm(parameter, 1.0)
    optimizer_class([{"params": parameter}], lr=0.1).step()
    assert_array_equal(weight, apply_optimizer_step(optimizer_class, *make_weight_and_grad()))


@parametrize_optimizers
def test_load_state_dict_resumes_bit_exactly(optimizer_class):
    weight, grad = make_weight_and_grad()
    first = nn.Parameter(weight)
    first.grad, uninterrupted = grad, optimizer_class([first])
    uninterrupted.step()
    second = nn.Parameter(weight.copy())
    resumed = optimizer_class([second])
    resumed.load_state_dict(uninterrupted.state_dict())
    first.grad = second.grad = grad**2
    uninterrupted.step()
    resumed.step()
    assert_array_equal(first.data, second.data)


@parametrize_optimizers
def test_state_dict_restores_hyperparameters_of_each_group(optimizer_class):
    def create_optimizer(**options):
        groups = [{"params": nn.Parameter(np.ones((2, 2)))} for _ in range(2)]
        return optimizer_class(groups, **options)

    saved, loaded = create_optimizer(lr=0.5, weight_decay=0.25), create_optimizer()
    saved.param_groups[1]["lr"] = 0.125
    loaded.load_state_dict(saved.state_dict())
    actual = [(group["lr"], group["weight_decay"]) for group in loaded.param_groups]
    assert actual == [(0.5, 0.25), (0.125, 0.25)]


@pytest.mark.parametrize(
    ("optimizer_class", "old_key_by_name"),
    [
        (optim.AdamW, {"step": "steps", "exp_avg": "mean", "exp_avg_sq": "square"}),
        (optim.Muon, {"step": "steps", "momentum_buffer": "momentum"}),
    ],
)
def test_load_state_dict_accepts_keys_of_version_0_1(optimizer_class, old_key_by_name):
    parameter = nn.Parameter(np.ones((2, 2)))
    optimizer = optimizer_class([parameter], lr=0.5)
    expected = {name: array + 3 for name, array in optimizer.state[parameter].items()}
    optimizer.load_state_dict({f"0.{old_key_by_name[name]}": x for name, x in expected.items()})
    np.testing.assert_equal(optimizer.state[parameter], expected)
    assert optimizer.param_groups[0]["lr"] == 0.5


@parametrize_optimizers
def test_maximize_in_group_negates_gradient(optimizer_class):
    weight, grad = make_weight_and_grad()
    maximized, minimized = nn.Parameter(weight), nn.Parameter(weight.copy())
    maximized.grad, minimized.grad = grad, -grad
    optimizer_class([{"params": [maximized], "maximize": True}]).step()
    optimizer_class([minimized]).step()
    assert_array_equal(maximized.data, minimized.data)


def test_adamw_maximizes_scalar_parameter():
    parameter = nn.Parameter(1.0)
    (parameter * 2).backward()
    optim.AdamW([parameter], lr=0.5, weight_decay=0, maximize=True).step()
    assert parameter.item() == pytest.approx(1.5)


def resize_state(optimizer, parameter):
    state = optimizer.state[parameter]
    last_name = list(state)[-1]
    state[last_name] = np.concatenate([state[last_name]] * 2)


def resize_weight(optimizer, parameter):
    parameter.data, parameter.grad = np.ones((2, 70, 190), np.float32)


@parametrize_optimizers
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (resize_state, "of that shape"),
        (resize_weight, "of that shape"),
        (lambda optimizer, _: optimizer.param_groups[1].update(lr=-1e-4), "lr must be"),
        (lambda optimizer, _: optimizer.param_groups[1].update(learning_rate=1), "no option"),
    ],
    ids=["state", "weight", "lr", "key"],
)
def test_step_rejects_later_corruption_before_any_update(optimizer_class, corrupt, message):
    weight, grad = make_weight_and_grad()
    first, second = nn.Parameter(weight.copy()), nn.Parameter(weight.copy())
    first.grad = second.grad = grad
    optimizer = optimizer_class([{"params": [first]}, {"params": [second]}])
    corrupt(optimizer, second)
    with pytest.raises(MinigptError, match=message):
        optimizer.step()
    assert_array_equal(first.data, weight)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda p: optim.AdamW([]), "no parameters"),
        (lambda p: optim.AdamW([p, p]), "listed twice"),
        (lambda p: optim.AdamW([{"params": [p]}, {"params": [p]}]), "listed twice"),
        (lambda p: optim.AdamW(nn.Linear(1, 1)), "must be tensors.* got Linear"),
        (lambda p: optim.AdamW(nn.Linear(1, 1).named_parameters()), "must be tensors.* got tuple"),
        (lambda p: optim.AdamW([p * 0.01]), "not a leaf tensor"),
        (lambda p: optim.AdamW([{"params": []}, p]), "must be tensors.* got dict"),
        (lambda p: optim.AdamW([{"lr": 1}]), "params must be tensors"),
        (lambda p: optim.clip_grad_norm([p.grad], 1), "must be tensors.* got ndarray"),
        (lambda p: optim.AdamW([p], betas=0.9), "betas must be two numbers"),
        (lambda p: optim.AdamW([p], lr="1e-3"), "lr must be a number"),
        (lambda p: optim.AdamW([p], lr=-1), "lr must be"),
        (lambda p: optim.AdamW([p], lr=np.nan), "lr must be"),
        (lambda p: optim.AdamW([p], betas=(0.9, 1)), "betas must be"),
        (lambda p: optim.AdamW([{"params": [p], "weight_decay": -1}]), "weight_decay must be"),
        (lambda p: optim.AdamW([p]).load_state_dict({}), "other parameters"),
        (lambda p: optim.AdamW([p]).step(), r"a weight of \(3,\) has a gradient of \(2,\)"),
        (lambda p: optim.AdamW([p], eps=-1), "eps must be"),
        (lambda p: optim.AdamW([{"params": [p], "amsgrad": True}]), "no option 'amsgrad'"),
        (lambda p: optim.AdamW([{"params": [p], "weight_decy": 0}]), "no option 'weight_decy'"),
        (lambda p: optim.AdamW([{"params": [p], "momentum": 0.9}]), "no option 'momentum'"),
        (lambda p: optim.Muon([p]), "Muon updates matrices"),
        (lambda p: optim.clip_grad_norm([p], -1), "max_norm must be"),
    ],
)
def test_optimizer_rejects_invalid_input(invalid_call, message):
    parameter = nn.Parameter([1, 2, 3])
    parameter.grad = np.ones(2, np.float32)
    with pytest.raises(MinigptError, match=message):
        invalid_call(parameter)
