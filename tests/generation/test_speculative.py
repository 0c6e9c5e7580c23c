"""Speculative decoding never changes the text, and saves forward passes of the target model."""

import gc
import logging
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import GPT, MinigptError, nn
from minigpt.generation import speculative
from minigpt.generation.speculative import choose_draft_length, estimate_draft_cost, get_int8_draft
from minigpt.models import PRESETS
from minigpt.verify.self_test import perturb_weights
from tests.generation.models import (
    generate_reference,
    get_shapes,
    make_random_lm,
    record_inputs,
)
from tests.generation.strategies import prompt_lists, sampling_options

pytestmark = pytest.mark.usefixtures("low_draft_cost")


def negate_logits(model):
    """Make the least probable tokens the most probable."""
    for weight in model.ln_f.parameters():
        weight.data *= -1


@pytest.mark.parametrize("draft_type", ["shared cache", "similar", "unrelated"])
@given(prompt_lists, sampling_options, st.integers(1, 40), st.booleans(), st.data())
def test_draft_does_not_change_the_text(
    draft_type, prompts, options, context_length, use_cache, data
):
    lm, draft = make_random_lm(context_length), make_random_lm(context_length)
    perturb_weights(draft.model, 0.02, seed=1)
    if draft_type == "shared cache":  # a real int8 copy cannot share a float64 cache
        int8_draft = speculative.DraftModel(draft.model, cost=0.3, is_quantized_copy=True)
        speculative._int8_drafts[lm.model], draft = int8_draft, "int8"
    elif draft_type == "unrelated":
        draft = make_random_lm(data.draw(st.integers(1, 40)), seed=1, n_layer=1)
    options |= {
        "seed": 2,
        "use_cache": use_cache,
        "window_hop": data.draw(st.integers(1, context_length)),
    }
    assert lm.generate(prompts, draft=draft, **options) == lm.generate(prompts, **options)


@pytest.mark.parametrize("prompts", ["abc", ["a", "abc de fg", "a"]], ids=["single", "batch"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "repetition_penalty": 1.5},
        {"top_p": 0.9, "window_hop": 10},
        {"stop": ["ee", "ab"]},
    ],
    ids=str,
)
def test_int8_draft_with_a_shared_cache_does_not_change_the_text(backend, prompts, options):
    lm, options = make_random_lm(32, dtype="float32"), options | {"max_new_tokens": 60, "seed": 4}
    assert lm.generate(prompts, draft="int8", **options) == lm.generate(prompts, **options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"repetition_penalty": 3}], ids=str)
def test_identical_draft_has_every_token_accepted(monkeypatch, options):
    lm = make_random_lm(128)
    inputs = record_inputs(monkeypatch, lm.model)
    lm.generate("abc", max_new_tokens=100, seed=0, draft=make_random_lm(128), **options)
    assert sum(ids.size for ids in inputs) == 3 + 99  # no position is computed twice
    assert len(inputs) < 25


def test_separate_draft_cache_recovers_from_rejected_tokens(monkeypatch):
    lm, draft = make_random_lm(128), make_random_lm(128)
    perturb_weights(draft.model, 0.03, seed=1)
    inputs = record_inputs(monkeypatch, lm.model)
    lm.generate("abc", max_new_tokens=120, seed=0, draft=draft)
    assert sum(ids.size for ids in inputs) > 3 + 119
    assert len(inputs) < 45


def test_int8_draft_reuses_the_target_prefill(monkeypatch):
    lm = make_random_lm(128, dtype="float32")
    inputs = record_inputs(monkeypatch, lm.model)
    draft_inputs = record_inputs(monkeypatch, get_int8_draft(lm.model).model)
    lm.generate("abc de fg", max_new_tokens=100, seed=0, draft="int8")
    assert set(get_shapes(draft_inputs)) == {(1, 1)}
    assert len(inputs) < 30


def test_low_acceptance_rate_reduces_but_does_not_disable_drafting(monkeypatch):
    lm, draft = make_random_lm(256), make_random_lm(256)
    negate_logits(draft.model)
    inputs = record_inputs(monkeypatch, draft.model)
    lm.generate("abc", max_new_tokens=250, temperature=0, draft=draft)
    assert len(inputs) < 40
    assert sum(ids.size for ids in inputs) > 230  # the draft model still ran near the end


def test_draft_length_decreases_when_the_acceptance_rate_drops(monkeypatch):
    lm, draft = make_random_lm(256), make_random_lm(256)
    inputs = record_inputs(monkeypatch, lm.model)
    stream = lm.stream("abc", max_new_tokens=200, temperature=0, draft=draft)
    while stream.tokens < 150:
        next(stream)
    assert inputs[-1].size == 8
    negate_logits(draft.model)
    list(stream)
    assert max(ids.size for ids in inputs[-20:]) <= 3


def test_int8_draft_corrects_the_bias_of_an_outlier_feature(monkeypatch):
    lm = make_random_lm(128, dtype="float32", tie_word_embeddings=False)
    lm.model.ln_f.bias.data[0] = 2000
    lm.model.head.weight.data[:, 0] = 0.01  # so the outlier adds the same value to every logit
    inputs = record_inputs(monkeypatch, lm.model)
    lm.generate("abc", max_new_tokens=100, seed=0, draft="int8")
    assert len(inputs) < 20


@given(st.floats(0, 1), st.floats(0.05, 1.5), st.integers(0, 7))
def test_choose_draft_length_maximizes_expected_throughput(acceptance_rate, cost, max_length):
    throughputs = np.cumsum(acceptance_rate ** np.arange(max_length + 1)) / (
        1 + cost * np.arange(max_length + 1)
    )
    assert throughputs[choose_draft_length(acceptance_rate, cost, max_length)] == pytest.approx(
        throughputs.max()
    )


def test_draft_as_costly_as_the_target_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(speculative, "estimate_draft_cost", estimate_draft_cost)
    lm, draft = make_random_lm(64), make_random_lm(64)
    inputs = record_inputs(monkeypatch, draft.model)
    with caplog.at_level(logging.INFO, "minigpt"):
        assert len(lm.generate("a", max_new_tokens=10, draft=draft)) == 10
    assert not inputs
    assert "not using the draft" in caplog.text


def test_estimate_draft_cost_follows_weight_size():
    with nn.skip_init():
        gpt2, distilled = (
            GPT(PRESETS["gpt2"].create_config("gpt2", 50257, layers=n)) for n in (12, 6)
        )
    assert estimate_draft_cost(distilled, gpt2) == pytest.approx(0.7, abs=0.02)


def test_int8_draft_is_per_model_and_freed_with_it():
    lm, options = make_random_lm(64, dtype="float32"), {"max_new_tokens": 20, "seed": 0}
    reference = weakref.ref(get_int8_draft(lm.model).model)
    lm.model.to("float64")
    assert lm.generate("a", draft="int8", **options) == lm.generate("a", **options)
    lm.model = make_random_lm(32, dtype="float32", n_layer=1).model
    assert lm.generate("a", draft="int8", **options) == lm.generate("a", **options)
    gc.collect()
    assert reference() is None


def test_int8_draft_supports_a_context_length_of_one():
    lm, options = make_random_lm(1, dtype="float32"), {"max_new_tokens": 5, "seed": 0}
    assert np.isfinite(get_int8_draft(lm.model).logit_bias).all()
    assert lm.generate("a", draft="int8", **options) == lm.generate("a", **options)


def test_int8_draft_is_built_once_and_stale_weights_change_no_text(monkeypatch):
    lm, builds, build = make_random_lm(64, dtype="float32"), [], speculative.build_model
    monkeypatch.setattr(speculative, "build_model", lambda *args: builds.append(1) or build(*args))
    options = {"max_new_tokens": 40, "seed": 0}
    original_text = lm.generate("a", draft="int8", **options)
    perturb_weights(lm.model, 0.3, seed=1)
    assert original_text != lm.generate("a", draft="int8", **options) == lm.generate("a", **options)
    assert len(builds) == 1


@pytest.mark.parametrize("alphabet", ["abc", "\n ABCDEFGHI"])
def test_draft_with_a_different_vocabulary_is_rejected(alphabet):
    with pytest.raises(MinigptError, match="different vocabulary"):
        make_random_lm().stream("a", draft=make_random_lm(alphabet=alphabet))


def test_draft_without_a_row_for_every_sampled_id_is_rejected():
    with pytest.raises(MinigptError, match="an embedding row for the same tokens"):
        make_random_lm().stream("a", draft=make_random_lm(vocab_size=5))


def test_draft_with_a_padded_embedding_does_not_change_the_text():
    lm, options = make_random_lm(32), {"max_new_tokens": 30, "seed": 0}
    draft = make_random_lm(32, vocab_size=64)
    assert lm.generate("a", draft=draft, **options) == lm.generate("a", **options)


def test_draft_is_not_used_after_a_hook_is_added_to_an_unstarted_stream():
    lm, options = make_random_lm(32), {"max_new_tokens": 30, "seed": 0}
    stream = lm.stream("a", draft=make_random_lm(32), **options)
    lm.model.register_forward_hook(lambda module, args, logits: logits * -1)
    assert "".join(stream) == generate_reference(lm, "a", **options)
