"""The decode loop: batching and the KV cache change no text, and no position is computed twice."""

import tracemalloc
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import nn
from minigpt.autograd import grad_enabled
from minigpt.generation import GenerationConfig, decode, model_runner
from minigpt.generation.sequence import SequenceState, SlidingWindow
from minigpt.models import CausalLM
from tests.generation.models import (
    ALPHABET,
    generate_reference,
    get_shapes,
    make_random_lm,
    record_inputs,
)
from tests.generation.strategies import prompt_lists, sampling_options


@given(prompt_lists, sampling_options, st.integers(1, 24), st.booleans(), st.data())
def test_generate_batch_matches_the_reference_loop(
    prompts, options, context_length, use_cache, data
):
    lm, window_hop = make_random_lm(context_length), data.draw(st.integers(1, context_length))
    texts = lm.generate(prompts, seed=5, use_cache=use_cache, window_hop=window_hop, **options)
    assert texts == [
        generate_reference(lm, p, window_hop, seed=5 + i, **options) for i, p in enumerate(prompts)
    ]


@pytest.mark.parametrize("window_hop", [1, 3, 8])
@pytest.mark.parametrize("length", [7, 8, 9])
def test_generate_matches_the_reference_for_prompts_near_the_context_length(
    backend, length, window_hop
):
    lm, prompt = make_random_lm(8, dtype="float32"), ALPHABET[:length]
    options = {"max_new_tokens": 20, "seed": 1}
    expected = generate_reference(lm, prompt, window_hop, **options)
    for use_cache in True, False:
        assert (
            lm.generate(prompt, use_cache=use_cache, window_hop=window_hop, **options) == expected
        )


@pytest.mark.parametrize("window_hop", [1, 16])
def test_generate_batch_of_short_and_long_prompts_matches_past_the_context(backend, window_hop):
    lm, prompts = make_random_lm(64, dtype="float32"), ["a", "abc de" * 10]
    options = {"max_new_tokens": 70, "window_hop": window_hop}
    expected = [lm.generate(prompt, seed=3 + i, **options) for i, prompt in enumerate(prompts)]
    assert lm.generate(prompts, seed=3, **options) == expected


def test_sliding_window_default_stride_depends_on_context_length():
    windows = map(SlidingWindow.from_context_length, [8, 256, 257, 1024])
    assert [window.stride for window in windows] == [1, 1, 64, 256]


def test_model_runner_decodes_one_position_until_the_window_advances(monkeypatch):
    lm = make_random_lm(8)
    inputs = record_inputs(monkeypatch, lm.model)
    lm.generate("abcdef", max_new_tokens=8, window_hop=3)
    assert [seq_len for _, seq_len in get_shapes(inputs)] == [6, 1, 1, 6, 1, 1, 6, 1]


def test_model_runner_deduplicates_prompts_and_batches_similar_lengths(monkeypatch):
    lm = make_random_lm(64)
    inputs = record_inputs(monkeypatch, lm.model)
    texts = lm.generate(["abc", "a", "abc", "b" * 40, "abc"], max_new_tokens=9, seed=0)
    assert get_shapes(inputs) == [(1, 40), (2, 3)] + [(5, 1)] * 8
    assert len(set(texts)) == 5


def test_decode_loop_removes_finished_sequences_from_the_batch(monkeypatch):
    lm, prompts = make_random_lm(64), list("abcdef")
    inputs = record_inputs(monkeypatch, lm.model)
    texts = lm.generate(prompts, max_new_tokens=50, seed=0, stop="e")
    assert len({len(text) for text in texts}) > 2
    assert sum(ids.size for ids in inputs) == sum(min(len(text) + 1, 50) for text in texts)
    assert texts == [
        generate_reference(lm, p, max_new_tokens=50, seed=i).split("e")[0]
        for i, p in enumerate(prompts)
    ]


def test_decode_loop_bounds_batch_size_and_batch_tokens(monkeypatch):
    lm, rng = make_random_lm(64), np.random.default_rng(0)
    prompts = ["".join(rng.choice(list(ALPHABET), rng.integers(1, 60))) for _ in range(200)]
    expected = [generate_reference(lm, p, max_new_tokens=2, seed=i) for i, p in enumerate(prompts)]
    inputs = record_inputs(monkeypatch, lm.model)
    assert lm.generate(prompts, max_new_tokens=2, seed=0) == expected
    assert max(len(ids) for ids in inputs) == decode.MAX_BATCH_SIZE
    assert max(ids.size for ids in inputs) <= model_runner.MAX_BATCH_TOKENS


def test_decode_loop_frees_the_noise_of_finished_sequences():
    lm = make_random_lm(alphabet="".join(map(chr, range(0x4E00, 0x4E00 + 1000))))
    lm.generate(max_new_tokens=1)  # so that imports are not counted
    tracemalloc.start()
    try:
        lm.generate([""] * 100, max_new_tokens=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5e6  # the noise of each unfinished sequence takes 256 kB


def test_model_runner_allocates_one_cache_of_the_required_capacity(monkeypatch):
    lm, caches = make_random_lm(64), []
    new_cache = CausalLM.new_cache
    monkeypatch.setattr(
        CausalLM, "new_cache", lambda *args: caches.append(new_cache(*args)) or caches[-1]
    )
    lm.generate(["abc", "a"], max_new_tokens=10)
    lm.generate("abc", max_new_tokens=100, window_hop=16)
    assert [(len(cache.lengths), cache.capacity) for cache in caches] == [(2, 12), (1, 64)]


def test_model_runner_checks_the_model_for_replay_only_if_enough_steps_remain(monkeypatch):
    lm, checked_models = make_random_lm(64), []
    monkeypatch.setattr(model_runner, "is_unmodified", checked_models.append)
    lm.generate("abc", max_new_tokens=5)
    assert not checked_models
    lm.generate("abc", max_new_tokens=9)
    assert checked_models == [lm.model]


def test_stream_disables_dropout_and_preserves_training_mode():
    lm, options = make_random_lm(dropout=0.5), {"max_new_tokens": 30, "seed": 0}
    expected = lm.generate("a", **options)
    stream = lm.stream("a", **options)
    start = "".join(islice(stream, 3))
    lm.model.h[-1].train()
    middle = "".join(islice(stream, 12))
    lm.model.train()
    assert start + middle + "".join(stream) == lm.generate("a", **options) == expected
    assert all(module.training for _, module in lm.model.named_modules())


def test_suspended_stream_leaves_grad_mode_and_other_streams_unchanged():
    lm = make_random_lm()
    streams = [lm.stream("ab", max_new_tokens=12, seed=seed) for seed in (0, 1)]
    pairs = []
    for pair in zip(*streams, strict=True):
        assert grad_enabled.get()
        pairs.append(pair)
    texts = ["".join(deltas) for deltas in zip(*pairs, strict=True)]
    assert texts == lm.generate(["ab", "ab"], max_new_tokens=12, seed=0)


def test_stopping_criteria_see_every_token_and_end_only_their_sequence():
    lm, config, calls = make_random_lm(32), GenerationConfig(max_new_tokens=5, seed=0), []
    sequences = [SequenceState([2], index, config, len(ALPHABET)) for index in range(2)]
    criteria = [
        lambda sequence: sequence.index == 0 and len(sequence) == 3,
        lambda sequence: bool(calls.append(sequence.tokens[-1])),
    ]
    tokens = list(decode.generate_tokens(lm.model, sequences, SlidingWindow(32, 1), criteria))
    assert calls == [token.token_id for token in tokens]
    assert [token.is_last for token in tokens if token.sequence_index == 0] == [False, True]
    assert [token.is_last for token in tokens if token.sequence_index == 1] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("prompt_length", "expected_lengths"), [(8, [8]), (9, [8, 1]), (16, [8, 8]), (19, [8, 8, 3])]
)
def test_model_runner_prefills_a_long_prompt_in_chunks(
    monkeypatch, prompt_length, expected_lengths
):
    lm, prompt = make_random_lm(32), (ALPHABET * 2)[:prompt_length]
    expected = generate_reference(lm, prompt, max_new_tokens=10, seed=0)
    monkeypatch.setattr(model_runner, "MAX_BATCH_TOKENS", 8)
    inputs = record_inputs(monkeypatch, lm.model)
    assert lm.generate(prompt, max_new_tokens=10, seed=0) == expected
    assert [ids.size for ids in inputs] == expected_lengths + [1] * 9


def test_model_runner_reads_the_cached_length_from_the_cache(monkeypatch):
    lm, config = make_random_lm(32), GenerationConfig()
    sequences = {0: SequenceState([2, 3, 4, 5, 6], 0, config, len(ALPHABET))}
    runner = model_runner.ModelRunner(lm.model, SlidingWindow(32, 1), batch_size=1, capacity=32)
    expected = runner.compute_logits(sequences)[0]
    runner.cache.rewind(2)
    inputs = record_inputs(monkeypatch, lm.model)
    np.testing.assert_allclose(runner.compute_logits(sequences)[0], expected, rtol=1e-10)
    assert [ids.tolist() for ids in inputs] == [[[4, 5, 6]]]


@pytest.mark.parametrize(("kv_head_count", "expected"), [(2, 32), (4, 16), (16, 8)])
def test_choose_batch_size_depends_on_the_kv_head_count(kv_head_count, expected):
    model = CausalLM()
    model.config = SimpleNamespace(
        num_hidden_layers=8,
        num_key_value_heads=kv_head_count,
        head_dim=64,
        tie_word_embeddings=False,
    )
    model.lm_head = nn.Embedding(1, 1)
    assert decode.choose_batch_size(model, max_length=1024) == expected
