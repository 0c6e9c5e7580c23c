"""Scoring, against one forward pass for each token."""

import logging
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.special import log_softmax
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors

from minigpt import GPT, LanguageModel
from minigpt.generation import scoring
from minigpt.text import Tokenizer
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import compute_logits, make_lm
from tests.text.samples import PROSE


def compute_reference_nats(lm, ids):
    """Each token is scored in the first window that reaches it."""
    context = lm.model.config.n_positions
    starts, total = range(0, len(ids), max(context // 2, 1)), 0.0
    for position in range(1, len(ids)):
        start = next(start for start in starts if position - start <= context)
        logits = compute_logits(lm, ids[start:position])[-1].astype(float)
        total += np.logaddexp.reduce(logits) - logits[ids[position]]
    return total


@given(context=st.integers(1, 9), length=st.integers(2, 40))
@example(context=8, length=9)
@example(context=8, length=10)
@example(context=1, length=2)
def test_score_counts_every_token_but_the_first_once(context, length):
    lm, text = make_lm(n_positions=context), PROSE[:length]
    lm.model.to("float64")
    score = lm.score(text)
    assert score.tokens == length - 1
    expected = compute_reference_nats(lm, lm.tokenizer.encode(text)) / (length - 1)
    assert score.loss == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("tokenizer_type", "first_bytes"), [("char", 4), ("bpe", 1)])
def test_score_computes_perplexity_and_bits_per_byte(tokenizer_type, first_bytes, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_BATCH_TOKENS", 48)  # several batches
    lm = make_lm(tokenizer_type)
    text = "🙂" + PROSE  # the first token of a BPE is part of that character
    ids, score = lm.tokenizer.encode(text), lm.score(text)
    nats = compute_reference_nats(lm, ids)
    assert score.perplexity == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-5)
    bits = nats / math.log(2)
    assert score.bits_per_byte == pytest.approx(bits / (len(text.encode()) - first_bytes), rel=1e-5)


def get_scored_byte_count(score):
    return round(score.loss * score.tokens / math.log(2) / score.bits_per_byte, 6)


@pytest.mark.parametrize(
    ("text", "first_token_text"), [("عَلـى قَدْرِ", "ع"), ("\u200fعلى", "\u200fع"), ("ﻗﺪﺭ", "ﻗ")]
)
def test_bits_per_byte_counts_dropped_and_folded_characters(lm, text, first_token_text):
    expected = len(text.removeprefix(first_token_text).encode())
    assert get_scored_byte_count(lm.score(text)) == expected


@pytest.mark.parametrize(
    ("pre_tokenizer", "first_token_bytes"),
    [(pre_tokenizers.Whitespace(), 2), (pre_tokenizers.Metaspace(), 0)],
    ids=["whitespace", "inserted first token"],
)
def test_bits_per_byte_ignores_spaces_that_decoding_inserts(lm, pre_tokenizer, first_token_bytes):
    backend = Backend(models.BPE({"a": 0, "b": 1, "ab": 2, "▁": 3}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizer
    score = LanguageModel(lm.model, Tokenizer(backend)).score("abab ba")
    assert get_scored_byte_count(score) == 7 - first_token_bytes


def test_score_predicts_first_token_from_start_token():
    lm = make_lm("bpe", unused_row_count=1)
    backend = lm.tokenizer.backend
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    ids = backend.encode("The dog").ids
    score = LanguageModel(lm.model, Tokenizer(backend, 300)).score("The dog")
    assert score.loss == pytest.approx(compute_reference_nats(lm, ids) / (len(ids) - 1), rel=1e-5)
    assert get_scored_byte_count(score) == len("The dog")


def test_score_counts_document_end_as_one_token_and_one_byte(lm):
    text = "The cat<|endoftext|>The dog<|endoftext|>"
    score = LanguageModel(lm.model, Tokenizer.characters(text, end_of_text=True)).score(text)
    assert score.tokens == get_scored_byte_count(score) == 15


class ScaledForwardGPT(GPT):
    def forward(self, ids, cache=None):
        return super().forward(ids, cache) * 0.5


class ScaledLogitsGPT(GPT):
    def logits(self, features):
        return super().logits(features) * 0.5


class RegularizedGPT(GPT):
    def loss(self, ids, targets):
        return super().loss(ids, targets) + 1.0


@pytest.mark.parametrize("model_class", [ScaledForwardGPT, ScaledLogitsGPT, RegularizedGPT])
def test_score_computes_what_forward_computes(lm, model_class):
    model = model_class(lm.model.config)
    model.load_state_dict(lm.model.state_dict())
    lm, ids = LanguageModel(model, lm.tokenizer), lm.tokenizer.encode(PROSE[:40])
    expected = compute_reference_nats(lm, ids) / 39
    assert lm.score(PROSE[:40]).loss == pytest.approx(expected, rel=1e-5)


@given(context=st.integers(1, 9), prompt_length=st.integers(1, 20), length=st.integers(1, 20))
def test_score_with_prompt_predicts_each_token_of_the_text(context, prompt_length, length):
    lm, prompt, text = make_lm(n_positions=context), PROSE[:prompt_length], PROSE[20 : 20 + length]
    lm.model.to("float64")
    score, ids = lm.score(text, prompt=prompt), lm.tokenizer.encode(prompt + text)
    assert score.token_ids.tolist() == lm.tokenizer.encode(text)
    assert score.loss == pytest.approx(-score.token_logprobs.mean())
    assert get_scored_byte_count(score) == len(text.encode())
    for position, logprob in enumerate(score.token_logprobs, prompt_length):
        # If the text fits, the window is its last. Otherwise, at least half of it is context.
        starts = range(max(position - context, 0), max(position - context // 2, 1))
        if length <= context // 2:
            starts = [max(len(ids) - 1 - context, 0)]
        candidates = [log_softmax(compute_logits(lm, ids[start:position])[-1]) for start in starts]
        assert min(abs(each[ids[position]] - logprob) for each in candidates) < 1e-10


def test_score_with_empty_prompt_predicts_the_first_token(lm):
    assert lm.score("The", prompt="") == lm.score("\nThe")


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [("ab", " ab", ["▁", "ab"]), ("ab", "a", ["a"]), ("a", "b", ["b"]), ("a ", "ab", ["ab"])],
)
def test_score_with_prompt_neither_merges_nor_inserts_tokens(lm, prompt, text, expected):
    backend = Backend(models.BPE({"a": 0, "b": 1, "ab": 2, "▁": 3, "\n": 4}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    score = LanguageModel(lm.model, Tokenizer(backend)).score(text, prompt=prompt)
    assert list(map(backend.id_to_token, score.token_ids)) == expected


@pytest.mark.parametrize(
    ("text", "prompt", "message"),
    [
        ("", "T", "at least one token"),
        ("T", ["T"], "prompt must be a string"),
        ("ß", "T", "U+00DF"),
    ],
)
def test_score_with_prompt_rejects_invalid_text(lm, text, prompt, message):
    with raises_minigpt_error(message):
        lm.score(text, prompt=prompt)


def test_score_normalizes_text(lm):
    assert lm.score("cafe\u0301\r\nThe") == lm.score("café\nThe")


def test_score_disables_dropout_without_changing_mode():
    lm = make_lm(dropout=0.5)
    expected = lm.score(PROSE)
    for module in lm.model.h[-1], lm.model:
        lm.model.eval()
        module.train()
        assert lm.score(PROSE) == expected
        assert lm.model.h[-1].mlp.dropout.training


def test_score_logs_progress(lm, monkeypatch, caplog):
    monkeypatch.setattr(scoring, "PROGRESS_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "minigpt"):
        lm.score(PROSE)
    assert caplog.messages[-1] == "scoring: 100%"


@pytest.mark.parametrize(
    ("text", "message"), [("", "got 0"), ("T", "got 1"), ("The ß", "U+00DF"), (["The"], "string")]
)
def test_score_rejects_invalid_text(lm, text, message):
    with raises_minigpt_error(message):
        lm.score(text)


def test_score_rejects_nan_loss(lm):
    lm.model.wpe.weight.data[3] = np.nan
    with raises_minigpt_error("loss is nan", "corrupt"):
        lm.score(PROSE)
