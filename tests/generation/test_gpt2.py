"""Generation from the published GPT-2."""

import numpy as np
import pytest
from scipy.special import log_softmax

from minigpt import load, no_grad
from tests.generation.models import record_inputs

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def lm(external_data_directory):
    return load(GPT2)


def test_generate_batch_matches_single_prompts(lm):
    prompts, options = (
        ["", "The dog", "In 1815 the", "The dog"],
        {"max_new_tokens": 12, "top_p": 0.9},
    )
    expected = [lm.generate(prompt, seed=7 + i, **options) for i, prompt in enumerate(prompts)]
    assert lm.generate(prompts, seed=7, **options) == expected


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.9, "seed": 0}], ids=str)
def test_int8_draft_gives_the_same_text_in_a_fifth_of_the_forward_passes(lm, monkeypatch, options):
    options = options | {"max_new_tokens": 60, "stop_at_eos": False}
    expected = lm.generate("The history of the city", **options)
    inputs = record_inputs(monkeypatch, lm.model)
    assert lm.generate("The history of the city", draft="int8", **options) == expected
    assert len(inputs) <= 12


def test_int8_model_has_low_kl_divergence_from_float32(lm, external_data_directory):
    text = (external_data_directory / "corpora/tinyshakespeare.txt").read_text()[:4000]
    ids = [lm.tokenizer.encode(text)[:512]]
    expected = compute_log_probs(lm.model, ids)
    actual = compute_log_probs(load(GPT2, weights="int8").model, ids)
    assert 0 < (np.exp(expected) * (expected - actual)).sum(axis=-1).mean() < 0.015


def compute_log_probs(model, ids):
    with no_grad():
        return log_softmax(model(ids).data[0], axis=-1)
