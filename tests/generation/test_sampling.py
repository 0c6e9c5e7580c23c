"""The Gumbel-max sampler: its distribution and its reproducibility."""

import numpy as np
import pytest
from scipy import stats

from minigpt import MinigptError
from minigpt.generation import GenerationConfig
from minigpt.generation.sampling import BUCKET_COUNT, Sampler, compute_unnormalized_probs


def sample_tokens(logits, positions, seed=0, **options):
    sampler = Sampler(GenerationConfig(**options), seed, [])
    return np.array([sampler.sample_token(logits, position) for position in positions])


def make_random_logits(vocab_size, std=1.0):
    return (std * np.random.default_rng(vocab_size).standard_normal(vocab_size)).astype(np.float32)


def assert_matches_distribution(tokens, weights):
    """Run a chi-squared test, with the rare tokens merged into one bin."""
    counts = np.bincount(tokens, minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = weights / weights.sum(dtype=np.float64) * len(tokens)
    bins = np.where(expected < 5, expected.argmin(), np.arange(len(weights)))
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("vocab_size", [12, 2 * BUCKET_COUNT + 500])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "top_k": 8}, {"top_p": 0.8}, {"min_p": 0.1}], ids=str
)
def test_sampler_matches_the_processed_distribution(vocab_size, options):
    logits = make_random_logits(vocab_size, 1 if vocab_size < BUCKET_COUNT else 2)
    weights = compute_unnormalized_probs(logits, float(logits.max()), GenerationConfig(**options))
    assert_matches_distribution(sample_tokens(logits, range(5000), **options), weights)


@pytest.mark.parametrize(
    "vocab_size", [BUCKET_COUNT + 1, BUCKET_COUNT + 3, 2 * BUCKET_COUNT, 3 * BUCKET_COUNT - 1]
)
def test_sampler_is_unbiased_within_a_bucket_and_for_the_last_token(vocab_size):
    weights = np.zeros(vocab_size)
    weights[[0, 1, BUCKET_COUNT, vocab_size - 1 - BUCKET_COUNT, vocab_size - 1]] = 1, 2, 3, 4, 5
    logits = np.log(weights, where=weights > 0, out=np.full(vocab_size, -np.inf))
    assert_matches_distribution(sample_tokens(logits, range(2000)), weights)


def test_sampler_is_independent_across_adjacent_seeds_and_positions():
    tokens = np.array([sample_tokens(np.zeros(4), range(100), seed) for seed in range(40)])
    for first, second in (tokens[1:], tokens[:-1]), (tokens[:, :32], tokens[:, 32:64]):
        assert_matches_distribution((4 * first + second).ravel(), np.ones(16))


@pytest.mark.parametrize("vocab_size", [39, 5000])
def test_sampler_depends_on_position_and_not_on_call_order(vocab_size):
    logits, order = make_random_logits(vocab_size), np.random.default_rng(0).permutation(100)
    np.testing.assert_array_equal(
        sample_tokens(logits, order), sample_tokens(logits, range(100))[order]
    )


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}], ids=str)
def test_sampler_returns_the_same_tokens_for_close_logits(options):
    logits = make_random_logits(50257, 4)
    error = np.random.default_rng(1).standard_normal(len(logits), np.float32)
    expected = sample_tokens(logits, range(300), **options)
    np.testing.assert_array_equal(
        sample_tokens(logits + 1e-5 * error, range(300), **options), expected
    )
    assert (sample_tokens(logits + 0.1 * error, range(300), **options) == expected).mean() > 0.88


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-9])
@pytest.mark.filterwarnings("error")
def test_sampler_is_greedy_at_a_tiny_temperature(temperature):
    logits = make_random_logits(39, 1e4)
    assert set(sample_tokens(logits, range(20), temperature=temperature)) == {logits.argmax()}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_sampler_rejects_non_finite_logits(value, temperature):
    with pytest.raises(MinigptError, match=f"logit of {value}"):
        sample_tokens(np.array([1, value, 2]), [0], temperature=temperature)
