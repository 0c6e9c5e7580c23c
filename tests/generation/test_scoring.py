"""Batching and prefix sharing change no score, and a shared prefix is computed once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from minigpt.generation import scoring
from minigpt.generation.scoring import Continuation, score_continuations
from tests.generation.models import make_random_lm, record_inputs

ids = st.lists(st.integers(0, 1), min_size=1, max_size=6)
contexts = st.tuples(st.sampled_from([[], [2] * 3, [2] * 5]), ids).map(
    lambda pair: [*pair[0], *pair[1]]
)


def assert_matches_reference(model, continuations):
    scores = score_continuations(model, continuations)
    for (context_ids, target_ids), score in zip(continuations, scores, strict=True):
        logits = model([context_ids + target_ids[:-1]]).data[0, -len(target_ids) :]
        expected = log_softmax(logits, axis=1)[range(len(logits)), target_ids].sum()
        assert score.logprob == pytest.approx(expected, abs=1e-4)
        assert score.is_greedy == (logits.argmax(axis=1).tolist() == target_ids)


@given(
    continuations=st.lists(st.builds(Continuation, contexts, ids), max_size=20),
    group_size=st.integers(1, 8),
    min_shared_length=st.integers(1, 4),
    has_hook=st.booleans(),
)
def test_score_continuations_matches_one_forward_pass_each(
    backend, monkeypatch, continuations, group_size, min_shared_length, has_hook
):
    model = make_random_lm(16, dtype="float32", alphabet="abc").model
    if has_hook:  # it mixes positions, so padding or a cache would change the result
        model.ln_f.register_forward_hook(lambda _, args, x: x * float(x.shape[1] % 3 + 1))
    monkeypatch.setattr(scoring, "MIN_SHARED_LENGTH", min_shared_length)
    monkeypatch.setattr(scoring, "MAX_LOGITS_PER_BLOCK", 3 * 5)
    monkeypatch.setattr(scoring, "choose_batch_size", lambda *_: group_size)
    assert_matches_reference(model, continuations)


def test_score_continuations_computes_each_shared_prefix_once(monkeypatch):
    model, examples = make_random_lm(128).model, [1, 2] * 30
    questions = [[first_id] * 20 for first_id in range(10)]
    continuations = [
        Continuation(examples + question, [choice_id] * 3)
        for choice_id in range(9)
        for question in questions
    ]
    assert_matches_reference(model, continuations)
    monkeypatch.setattr(scoring, "MAX_PADDING", 0)
    inputs = record_inputs(monkeypatch, model)
    score_continuations(model, continuations)
    # Each choice has three inputs: the last token of its question, and two of its own.
    assert sum(ids.size for ids in inputs) == 60 + 10 * 19 + 90 * 3
    assert len(inputs) < 10


def test_score_continuations_batches_similar_lengths(monkeypatch):
    model = make_random_lm(64).model
    inputs = record_inputs(monkeypatch, model)
    lengths = [3, 50, 4, 48, 5]
    score_continuations(model, [Continuation([i] * n, [0]) for i, n in enumerate(lengths)])
    assert [ids.shape for ids in inputs] == [(2, 50), (3, 5)]
