"""The logits processors, compared with those of transformers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from minigpt.generation import GenerationConfig
from minigpt.generation.sampling import apply_repetition_penalty, compute_unnormalized_probs

PROCESSORS = {  # in the order that transformers applies them
    "repetition_penalty": (logits_process.RepetitionPenaltyLogitsProcessor, st.floats(0.2, 5)),
    "temperature": (logits_process.TemperatureLogitsWarper, st.floats(0.1, 10)),
    "top_k": (logits_process.TopKLogitsWarper, st.integers(1, 400)),
    "top_p": (logits_process.TopPLogitsWarper, st.floats(0, 1)),
    "min_p": (logits_process.MinPLogitsWarper, st.floats(0, 1)),
}


@st.composite
def draw_logits_and_seen_ids(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([1, 2, 7, 39, 300, 5000]))
    logits = rng.standard_normal(size) * draw(st.sampled_from([0.1, 1, 4]))
    return logits, rng.integers(size, size=draw(st.integers(1, 20))).tolist()


def compute_actual_probs(logits, seen_ids=(), **options):
    config = GenerationConfig(**options)
    logits = apply_repetition_penalty(np.asarray(logits), seen_ids, config.repetition_penalty)
    weights = compute_unnormalized_probs(logits, float(logits.max()), config)
    return weights / weights.sum()


def compute_expected_probs(logits, seen_ids, **options):
    scores = torch.tensor(logits)[None]
    for name, (processor, _) in PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([seen_ids]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("names", [*([name] for name in PROCESSORS), list(PROCESSORS)], ids=str)
@given(case=draw_logits_and_seen_ids(), data=st.data())
def test_logits_processors_match_transformers(names, case, data):
    options = {name: data.draw(PROCESSORS[name][1], label=name) for name in names}
    original_logits = case[0].copy()
    actual = compute_actual_probs(*case, **options)
    np.testing.assert_allclose(
        actual, compute_expected_probs(*case, **options), rtol=1e-9, atol=1e-15
    )
    np.testing.assert_array_equal(case[0], original_logits)


@pytest.mark.parametrize("top_p", [0.1, 0.5, 0.9, 0.99])
def test_top_p_matches_transformers_on_50257_float32_logits(top_p):
    logits = (3 * np.random.default_rng(0).standard_normal(50257) - 100).astype(np.float32)
    expected = compute_expected_probs(logits.astype(np.float64), [0], top_p=top_p)
    np.testing.assert_allclose(compute_actual_probs(logits, top_p=top_p), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("probabilities", "options", "expected_ids"),
    [
        ([0.6, 0.3, 0.1], {"top_p": 0.7}, [0, 1]),
        ([0.1, 0.3, 0.6], {"top_p": 1e-8}, [2]),
        ([0.1, 0.3, 0.6], {"top_p": 0}, [2]),
        ([0.5, 0.25, 0.25], {"top_p": 1}, [0, 1, 2]),
        ([0.5, 0.25, 0.25], {"top_p": 0.75}, [0, 1]),
        ([0.25, 0.25, 0.25, 0.25], {"top_p": 1e-9}, [0]),
        ([0.5, 0.25, 0.25], {"top_k": 2}, [0, 1, 2]),
        ([0.6, 0.3, 0.1], {"top_k": 1000}, [0, 1, 2]),
        ([0.1, 0.3, 0.6], {"top_k": 2, "temperature": 1e300}, [1, 2]),
        ([0.1, 0.3, 0.6], {"min_p": 1}, [2]),
    ],
)
def test_logits_processors_handle_boundary_values_and_ties(probabilities, options, expected_ids):
    logits = np.log(np.float32(probabilities))
    assert compute_actual_probs(logits, **options).nonzero()[0].tolist() == expected_ids
