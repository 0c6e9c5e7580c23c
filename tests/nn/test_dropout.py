"""Dropout masks. The parity tests pass them to PyTorch, so they cannot check their statistics."""

from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import GPT, Tensor, kernels, nn
from minigpt import functional as F

SHAPE = 300, 331

pytestmark = pytest.mark.usefixtures("backend")


def get_keep_mask(p=0.5, key=(1, 2, 3), shape=SHAPE, first_row=0, dtype=np.float32):
    return F.dropout(Tensor(np.ones(shape, dtype)), p, key, first_row).data != 0


def draw_keep_mask(module):
    return module(Tensor(np.ones(SHAPE, np.float32))).data != 0


def assert_frequency(flags, probability):
    """The bound is five standard deviations."""
    std = np.sqrt(probability * (1 - probability) / flags.size)
    assert abs(flags.mean() - probability) < 5 * std


def assert_independent(masks):
    for first, second in combinations(masks, 2):
        assert_frequency(first == second, 0.5)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_zeroes_fraction_p(p):
    assert_frequency(~get_keep_mask(p), p)


def test_mask_has_independent_adjacent_elements():
    mask = get_keep_mask()
    assert_independent([mask[1:, 1:], mask[:-1, 1:], mask[1:, :-1]])


@pytest.mark.parametrize("key", [(0, 2, 3), (1, 3, 3), (1, 2, 4), (1, 3, 2)], ids=str)
def test_mask_is_independent_for_other_key(key):
    assert_independent([get_keep_mask(), get_keep_mask(key=key)])


def test_mask_is_same_for_each_backend_and_dtype():
    with kernels.use_backend("numpy"):
        expected = get_keep_mask(dtype=np.float64)
    assert_array_equal(get_keep_mask(), expected)


def test_mask_is_same_for_any_split_of_batch():
    parts = [get_keep_mask(shape=(2, 5, 7)), get_keep_mask(shape=(3, 5, 7), first_row=2)]
    assert_array_equal(np.concatenate(parts), get_keep_mask(shape=(5, 5, 7)))


def test_new_dropout_module_is_in_training_mode():
    with nn.seeded(1):
        assert_frequency(draw_keep_mask(nn.Dropout(0.5)), 0.5)


def test_gpt_applies_new_masks_in_each_training_pass_and_none_in_eval_mode(model, ids):
    dropout_model = GPT(replace(model.config, dropout=0.5))
    dropout_model.load_state_dict(model.state_dict())
    nn.seed_dropout(nn.find_dropout_modules(dropout_model), seed=0, step=1)
    first, second = dropout_model(ids).data, dropout_model(ids).data
    assert not np.allclose(first, second)
    nn.seed_dropout(nn.find_dropout_modules(dropout_model), seed=0, step=1)
    assert_array_equal(dropout_model(ids).data, first)
    assert_array_equal(dropout_model.eval()(ids).data, model(ids).data)


def test_dropout_called_several_times_per_step_has_independent_masks():
    module, masks = nn.Dropout(0.5).train(), []
    for step in range(3):
        nn.seed_dropout([module], seed=0, step=step)
        masks += [draw_keep_mask(module) for _ in range(3)]
    assert_independent(masks)


def test_seeded_determines_masks():
    def draw_masks(seed):
        with nn.seeded(seed):
            modules = nn.Dropout(0.5), nn.Dropout(0.5)
        return [draw_keep_mask(module) for module in modules]

    assert_array_equal(draw_masks(1), draw_masks(1))
    assert_independent(draw_masks(1) + draw_masks(2))


def test_dropout_module_does_not_change_seeded_weights():
    with nn.seeded(1):
        expected = nn.Linear(2, 2)
    with nn.seeded(1):
        _, actual = nn.Dropout(0.5), nn.Linear(2, 2)
    assert_array_equal(actual.weight.data, expected.weight.data)


def test_deep_copies_of_dropout_have_independent_masks():
    with nn.seeded(1):
        module = nn.Dropout(0.5)
    modules = [module, *(deepcopy(module) for _ in range(3))]
    assert_independent([draw_keep_mask(module) for module in modules])
