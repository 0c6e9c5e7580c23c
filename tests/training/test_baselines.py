import math
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import functional as F
from minigpt.training import baselines
from minigpt.training.baselines import MLP, compute_bigram_loss, compute_uniform_loss


def compute_reference_bigram_loss(train, val, vocab_size):
    bigram_counts, unigram_counts = Counter(pairwise(train)), Counter(train[:-1])
    probabilities = [
        (bigram_counts[a, b] + 1) / (unigram_counts[a] + vocab_size) for a, b in pairwise(val)
    ]
    return -sum(map(math.log, probabilities)) / len(probabilities)


@given(st.data(), st.sampled_from([1, 39, 256, 50257, 65536, 200_000]), st.integers(1, 9))
def test_bigram_loss_equals_reference(monkeypatch, data, vocab_size, chunk_size):
    monkeypatch.setattr(baselines, "BIGRAM_CHUNK_SIZE", chunk_size)
    tokens = st.sampled_from([0, vocab_size // 2, vocab_size - 1])
    train, val = (data.draw(st.lists(tokens, min_size=2, max_size=40)) for _ in range(2))
    dtype = np.min_scalar_type(vocab_size - 1)
    loss = compute_bigram_loss(np.array(train, dtype), np.array(val, dtype), vocab_size)
    assert loss == pytest.approx(compute_reference_bigram_loss(train, val, vocab_size))


def test_bigram_loss_needs_no_count_matrix():
    ids = np.random.default_rng(0).integers(0, 50257, 200_000, np.uint16)
    tracemalloc.start()
    try:
        loss = compute_bigram_loss(ids[:180_000], ids[180_000:], 50257)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert loss == pytest.approx(compute_uniform_loss(50257), abs=0.01)  # noise cannot be predicted


def test_counted_baselines_on_mutanabbi(external_data_directory):
    text = (external_data_directory / "corpora/mutanabbi.txt").read_text("utf-8")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    assert compute_uniform_loss(len(alphabet)) == pytest.approx(3.6636, abs=1e-4)
    loss = compute_bigram_loss(ids[:257_193], ids[257_193:], len(alphabet))
    assert loss == pytest.approx(2.6163, abs=1e-4)


def test_mlp_sees_only_previous_eight_tokens():
    model, ids = MLP(5), np.zeros((1, 20), np.uint8)
    changed = ids.copy()
    changed[0, 6] = 3
    differs = (model(ids).data != model(changed).data).any(axis=-1)[0]
    assert np.flatnonzero(differs).tolist() == list(range(6, 14))


def test_mlp_initial_loss_is_uniform_for_uint8_ids():
    ids = np.arange(256, dtype=np.uint8).reshape(4, 64)
    loss = F.cross_entropy(MLP(256)(ids[:, :-1]), ids[:, 1:]).item()
    assert loss == pytest.approx(compute_uniform_loss(256), abs=0.05)
