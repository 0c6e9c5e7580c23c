"""The KV cache holds all the state of decoding, and a cached pass equals an uncached one."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigpt import GPT, MinigptError, Tensor
from minigpt.verify.self_test import perturb_weights

pytestmark = pytest.mark.usefixtures("backend")


def assert_logits_close(actual, expected):
    assert_allclose(actual.data, expected, atol=2e-5)


@pytest.fixture
def long_context_model(model):
    return perturb_weights(GPT(replace(model.config, n_positions=600)), std=0.1)


@pytest.fixture
def long_ids():
    return np.random.default_rng(0).integers(11, size=(2, 600))


def test_cached_chunks_equal_uncached_pass_and_leave_model_unchanged(model, ids):
    pickled_model, expected = pickle.dumps(model), model(ids).data
    cache = model.new_cache(batch_size=2)
    for chunk in slice(0, 3), slice(3, 5), slice(5, 6):
        assert_logits_close(model(ids[:, chunk], cache), expected[:, chunk])
        assert_array_equal(model(ids).data, expected)
    assert pickle.dumps(model) == pickled_model


def test_caches_of_one_model_are_independent(model, ids):
    expected, caches = model(ids).data, [model.new_cache(), model.new_cache()]
    for position in range(6):
        for row, cache in enumerate(caches):
            logits = model([[ids[row, position]]], cache)
            assert_logits_close(logits, expected[None, None, row, position])


def test_rewind_sets_length_of_each_row(model, ids):
    expected, cache = model(ids).data, model.new_cache(batch_size=2)
    model(ids, cache)
    cache.rewind([1, 4])
    logits = model([ids[0, 1:3], ids[1, 4:6]], cache)
    assert_logits_close(logits, [expected[0, 1:3], expected[1, 4:6]])
    assert cache.lengths.tolist() == [3, 6]


def test_copy_row_creates_independent_row(model, ids):
    cache = model.new_cache(batch_size=2)
    model(ids[:1, :4], cache.select([0]))
    cache.copy_row(0, 1)
    assert_logits_close(model(ids[:1, 4:], cache.select([1])), model(ids).data[:1, 4:])
    assert cache.lengths.tolist() == [4, 6]


def test_deep_copy_of_cache_is_independent(model, ids):
    cache = model.new_cache()
    model(ids[:1, :4], cache)
    model(ids[1:, 4:], copy.deepcopy(cache))
    assert_logits_close(model(ids[:1, 4:], cache), model(ids).data[:1, 4:])


def test_cache_grows_by_doubling_up_to_capacity(long_context_model, long_ids):
    model, allocated_lengths = long_context_model, []
    expected, cache = model(long_ids).data, model.new_cache(batch_size=2)
    for start, end in (0, 255), (255, 256), (256, 257), (257, 510), (510, 600):
        assert_logits_close(model(long_ids[:, start:end], cache), expected[:, start:end])
        allocated_lengths.append(cache.allocated_length)
    assert allocated_lengths == [256, 256, 512, 512, 600]


def test_cache_growth_through_one_view_keeps_rows_of_another(long_context_model, long_ids):
    model = long_context_model
    cache = model.new_cache(batch_size=2)
    first, second = cache.select([0]), cache.select([1])
    model(long_ids[:1, :9], first)
    model(long_ids[1:, :300], second)
    assert_logits_close(model(long_ids[:1, 9:10], first), model(long_ids[:1, :10]).data[:, 9:])
    assert cache.lengths.tolist() == [10, 300]


def test_cache_capacity_is_read_only(model):
    cache = model.new_cache(capacity=2)
    with pytest.raises(AttributeError):
        cache.capacity = 1024


def test_cache_stores_each_use_of_repeated_block(model, ids):
    model.h = [*model.h, model.h[0]]
    cache = model.new_cache(batch_size=2)
    model(ids[:, :4], cache)
    assert_logits_close(model(ids[:, 4:], cache), model(ids).data[:, 4:])


@pytest.mark.parametrize(("block_indices", "message"), [([0], "did not use"), ([0, 1, 0], "fewer")])
def test_cache_rejects_change_in_layer_count(model, ids, block_indices, message):
    cache = model.new_cache(batch_size=2)
    model(ids[:, :4], cache)
    model.h = [model.h[index] for index in block_indices]
    with pytest.raises(MinigptError, match=message):
        model(ids[:, 4:], cache)
    assert cache.lengths.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("invalid_ids", "message"), [([[0] * 3], "capacity is"), ([[0, 11]], "outside the vocabulary")]
)
def test_cache_rejects_block_called_after_failed_pass(model, invalid_ids, message):
    cache = model.new_cache(capacity=4)
    model([[0, 0]], cache)
    with pytest.raises(MinigptError, match=message):
        model(invalid_ids, cache)
    with pytest.raises(MinigptError, match="only by the layers inside"):
        model.h[0](Tensor(np.zeros((1, 2, 21), np.float32)), cache)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda model, cache: model([[0] * 3], cache), "7 tokens, but .* capacity is 6"),
        (lambda model, cache: model([[0], [0]], cache), "2 rows, but .* batch_size is 1"),
        (lambda model, cache: GPT(model.config, dtype="float64")([[0]], cache), "cannot mix"),
        (lambda model, cache: GPT(replace(model.config, n_head=1))([[0]], cache), "another model"),
        (lambda model, cache: model.h[0](Tensor([[[0] * 21] * 9]), cache), "only by the layers"),
        (lambda model, cache: cache.rewind(5), "lengths must be"),
        (lambda model, cache: cache.rewind(-1), "lengths must be"),
        (lambda model, cache: cache.select([0, 0]), "rows must be"),
        (lambda model, cache: cache.select([0.5]), "rows must be"),
        (lambda model, cache: cache.select([False]), "rows must be"),
        (lambda model, cache: cache.copy_row(0, 1), "got source=0, target=1"),
        (lambda model, cache: model.new_cache(1.5), "batch_size must be an integer"),
    ],
)
def test_cache_is_unchanged_by_rejected_call(model, ids, invalid_call, message):
    cache = model.new_cache()
    model(ids[:1, :4], cache)
    with pytest.raises(MinigptError, match=message):
        invalid_call(model, cache)
    assert_logits_close(model(ids[:1, 4:], cache), model(ids).data[:1, 4:])
