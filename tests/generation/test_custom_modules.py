"""Any module that maps ids to logits can be generated from and scored."""

import numpy as np
import pytest

from minigpt import LanguageModel, MinigptError, Tensor, nn
from minigpt.text import Tokenizer
from tests.generation.models import ALPHABET, make_random_lm

TOKENIZER = Tokenizer.characters(ALPHABET)
PROMPTS = ["a", "abc de", "hig fe", "bad cafe big"]


class Wrapper(nn.Module):
    """It hides a GPT's config and cache, and records the length of each input."""

    def __init__(self, model, transform=lambda logits: logits):
        self.model, self.transform = model, transform
        self.dropout = nn.Dropout(0.5)
        self.record_length = set().add

    def forward(self, ids):
        self.record_length(ids.shape[1])
        return self.transform(self.dropout(self.model(ids)))


def test_custom_module_generates_and_scores_like_the_gpt_that_it_wraps():
    model = make_random_lm(8).model
    gpt, custom = LanguageModel(model, TOKENIZER), LanguageModel(Wrapper(model), TOKENIZER, 8)
    options = {"max_new_tokens": 20, "seed": 0, "repetition_penalty": 1.2}
    expected = gpt.generate(PROMPTS, **options)
    assert custom.generate(PROMPTS, **options) == expected
    assert custom.generate(PROMPTS, draft="int8", **options) == expected
    assert gpt.generate(PROMPTS, draft=custom, **options) == expected
    for prompt in None, "abc":
        scores = [lm.score(ALPHABET * 3, prompt=prompt) for lm in (custom, gpt)]
        np.testing.assert_allclose(*(score.token_logprobs for score in scores))
    assert custom.model.training


def test_module_with_logits_for_only_the_last_position_generates_but_does_not_score():
    gpt = make_random_lm(8)
    lm = LanguageModel(Wrapper(gpt.model, lambda x: Tensor(x.data[:, -1:])), TOKENIZER, context=8)
    assert lm.generate("abc", max_new_tokens=9, seed=0) == gpt.generate(
        "abc", max_new_tokens=9, seed=0
    )
    with pytest.raises(MinigptError, match=r"got shape \(1, 1, 11\)"):
        lm.score("abc")


@pytest.mark.parametrize(("context", "expected"), [(None, 64), (5, 5), (100, 100)])
def test_context_bounds_the_input_of_a_custom_module(context, expected):
    model, lengths = Wrapper(nn.Embedding(len(ALPHABET), len(ALPHABET))).eval(), set()
    model.record_length = lengths.add
    lm = LanguageModel(model, TOKENIZER, context=context)
    lm.generate(ALPHABET * 20, max_new_tokens=3)
    lm.score(ALPHABET * 20)
    assert max(lengths) == lm.context == expected


@pytest.mark.parametrize("context", [0, 9, 1.5, True])
def test_language_model_rejects_a_context_that_the_model_lacks(context):
    with pytest.raises(MinigptError, match=r"context must be an integer in \[1, 8\]"):
        LanguageModel(make_random_lm(8).model, TOKENIZER, context=context)


@pytest.mark.parametrize("method", ["generate", "score"])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Module(), "Module has no forward"),
        (Wrapper(nn.Embedding(11, 11), lambda logits: (logits, None)), "got tuple"),
        (Wrapper(nn.Embedding(11, 11), lambda x: Tensor(x.data[0])), "got shape"),
        (nn.Embedding(11, 4), "returns 4 logits for a position"),
    ],
)
def test_language_model_rejects_a_module_without_logits(model, message, method):
    with pytest.raises(MinigptError, match=message):
        getattr(LanguageModel(model, TOKENIZER), method)("ghi")
