"""A replayed decode step is bit-identical to the eager pass."""

import operator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import GPT, MinigptError, Tensor, kernels
from minigpt import functional as F
from minigpt.models import ReplayedModel, build_model, gpt2
from minigpt.verify.self_test import perturb_weights


class DecoderPair:
    """Runs each step both replayed and eagerly, on separate caches, and compares the logits."""

    def __init__(self, model, batch_size=1):
        self.model, self.replayed_model = model, ReplayedModel(model)
        self.caches = [model.new_cache(batch_size) for _ in range(2)]
        self.rng = np.random.default_rng(0)

    def run_steps(self, *seq_lens):
        replay_cache, eager_cache = self.caches
        results = []
        for seq_len in seq_lens:
            shape = len(eager_cache.lengths), seq_len
            ids = self.rng.integers(self.model.config.vocab_size, size=shape)
            actual = self.replayed_model.compute_logits(ids, replay_cache)
            results.append((actual, self.model(ids, eager_cache).data))
        for actual, expected in results:  # at the end, since no later step may overwrite one
            assert_array_equal(actual, expected, strict=True)
        assert_array_equal(replay_cache.lengths, eager_cache.lengths)


@pytest.fixture
def model(model):
    return perturb_weights(GPT(replace(model.config, n_positions=300))).eval()


@pytest.mark.parametrize("batch_size", [1, 3, 12])
@pytest.mark.parametrize("weight_dtype", ["float32", "float64", "float16", "int8"])
def test_replay_equals_eager_pass(model, weight_dtype, batch_size, backend, replays):
    if weight_dtype == "float64":
        model.to("float64")
    else:
        model = build_model(model.config, model.state_dict().get, weight_dtype)
    DecoderPair(model, batch_size).run_steps(1, 1, 3, 1, 3, 70, 1)
    assert len(replays) == 4


def test_replay_equals_eager_pass_across_cache_growth(model, backend, replays):
    DecoderPair(model, batch_size=2).run_steps(253, *[1] * 6)
    assert (len(replays), len(set(replays))) == (4, 2)


def test_replay_equals_eager_pass_across_thread_counts(model, replays, restore_thread_count):
    large_model = perturb_weights(GPT(replace(model.config, n_layer=1, n_embd=384)), std=0.05)
    decoders = DecoderPair(large_model.eval(), batch_size=2)
    for thread_count in 1, 3, 2, 2, 8, 1:
        kernels.set_num_threads(thread_count)
        decoders.run_steps(1, 1, 20, 20)
    assert len(replays) == 14


def test_replay_equals_eager_pass_across_backend_and_precision(model):
    decoders = DecoderPair(model)
    for mode in nullcontext(), kernels.autocast("bfloat16"), kernels.use_backend("numpy"):
        with mode:
            decoders.run_steps(1, 1)
        decoders.run_steps(1, 1)


def test_replay_equals_eager_pass_after_cache_edits(model, backend, replays):
    decoders = DecoderPair(model, batch_size=3)
    decoders.run_steps(9, 1)
    for cache in decoders.caches:
        cache.rewind([2, 7, 0])
        cache.copy_row(1, 2)
    decoders.run_steps(1, 1)
    for rows in [2, 0], [0, 1]:
        view_decoders = DecoderPair(model)
        view_decoders.replayed_model = decoders.replayed_model
        view_decoders.caches = [cache.select(rows) for cache in decoders.caches]
        view_decoders.run_steps(1, 1)
    assert len(replays) == 4


def test_replay_sees_weights_modified_in_place(model, backend, replays):
    decoders = DecoderPair(model)
    decoders.run_steps(1)
    model.load_state_dict(perturb_weights(GPT(model.config), seed=1).state_dict())
    decoders.run_steps(1)
    assert len(replays) == 1


def test_replay_rejects_invalid_id_and_full_cache(model):
    replayed_model, cache = ReplayedModel(model), model.new_cache(capacity=2)
    replayed_model.compute_logits([[0]], cache)
    with pytest.raises(MinigptError, match="outside the vocabulary"):
        replayed_model.compute_logits([[-1]], cache)
    replayed_model.compute_logits([[0]], cache)
    with pytest.raises(MinigptError, match=r"3 tokens, but .* capacity is 2"):
        replayed_model.compute_logits([[0]], cache)


def assign_to_columns(x):
    x[..., [0, 2]] = x[..., 4:6]
    return x


@pytest.mark.parametrize(
    ("activation", "expected_replay_count"),
    [
        (F.relu, 0),
        (lambda x: F.gelu(x) * 2, 0),
        (lambda x: Tensor(np.sin(x.data)), 0),
        (lambda x: operator.iadd(x, F.gelu(x)), 3),
        (lambda x: F.silu(x) * x.softmax(-1) / (x - x[..., :1].expand_as(x) * x), 3),
        (lambda x: x.masked_fill_(x > 0, 0), 0),
        (lambda x: x[..., :2].copy_(x[..., 2:4]).base, 3),
        (assign_to_columns, 0),
        (lambda x: F.cat([x[..., 1:], x[..., :1]], -1), 0),
        (lambda x: F.gelu(x) if x[0, 0, 0] else x, 0),
    ],
    ids=[
        *("relu", "multiply", "NumPy", "in-place add", "tensor ops", "masked_fill_"),
        *("write to a view", "advanced write", "cat", "branch"),
    ],
)
def test_replay_equals_eager_pass_for_edited_source(
    model, activation, expected_replay_count, backend, replays, monkeypatch
):
    monkeypatch.setattr(gpt2.MLP, "forward", lambda mlp, x: mlp.c_proj(activation(mlp.c_fc(x))))
    DecoderPair(model).run_steps(1, 1, 1, 1)
    assert len(replays) == expected_replay_count


def test_replay_equals_eager_pass_when_unfused(model, backend):
    with F.unfused():
        DecoderPair(model).run_steps(1, 1, 1)


@pytest.mark.parametrize(("seq_len", "replay_count"), [(64, 2), (65, 0)])
def test_compute_window_logits_equals_the_eager_pass(model, replays, seq_len, replay_count):
    replayed_model = ReplayedModel(model)
    windows = np.random.default_rng(0).integers(model.config.vocab_size, size=(3, 1, seq_len))
    results = [replayed_model.compute_window_logits(ids) for ids in windows]
    for ids, actual in zip(windows, results, strict=True):
        assert_array_equal(actual, model.logits(Tensor(model.features(ids).data[:, -1:])).data)
    assert len(replays) == replay_count
