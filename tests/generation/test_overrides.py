"""Generation computes what `model(ids)` computes, however the model has been modified."""

import numpy as np
import pytest

from minigpt import GPT, GPTConfig, LanguageModel, Tensor, nn, no_grad
from minigpt import functional as F
from minigpt.text import Tokenizer

TOKENIZER = Tokenizer.characters("\n abcdefghi")
PROMPTS = ["a", "abc de", "hig fe", "abc de", "bad cafe big"]
CONTEXT_LENGTH, MAX_NEW_TOKENS = 16, 20


class NegatedForwardGPT(GPT):
    def forward(self, ids):
        return super().forward(ids) * -1


class ReversedInputGPT(GPT):
    """It is not causal, so padding or draft tokens would change the logits of earlier positions."""

    def forward(self, ids, cache=None):
        return super().forward(np.asarray(ids)[:, ::-1].copy(), cache)


class CumulativeLogitsGPT(GPT):
    """Its head needs the features of every position."""

    def logits(self, features):
        return super().logits(Tensor(np.cumsum(features.data, axis=1)))


class UncachedAttention(nn.Module):
    def __init__(self, attention):
        self.c_attn, self.c_proj = attention.c_attn, attention.c_proj

    def forward(self, x, cache=None):
        return self.c_proj(F.causal_attention(self.c_attn(x), n_head=2))


def make_model(model_class=GPT, n_layer=2, **overrides):
    """An untied head and zero biases keep greedy decoding from repeating one token."""
    shape = {"n_layer": n_layer, "n_head": 2, "n_embd": 16, "tie_word_embeddings": False}
    config = GPTConfig(TOKENIZER.vocab_size, CONTEXT_LENGTH, **shape, **overrides)
    model, rng = model_class(config, dtype="float64"), np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.data.ndim == 2:
            parameter.data += 0.25 * rng.standard_normal(parameter.shape)
    return model.eval()


def make_model_with_uncached_attention():
    model = make_model()
    model.h[0].attn = UncachedAttention(model.h[0].attn)
    return model


def make_model_with_patched_forward():
    model = make_model()
    forward = model.forward
    model.forward = lambda ids: forward(ids) * -1
    return model


def make_model_with_added_block():
    model = make_model()
    model.h.append(make_model(n_layer=3).h[2])
    return model


def make_model_with_repeated_block():
    model = make_model()
    model.h.append(model.h[0])
    return model


def make_model_with_shared_blocks():
    model = make_model()
    model.h[1] = model.h[0]
    return model


MODEL_FACTORIES = {
    "forward": lambda: make_model(NegatedForwardGPT),
    "non-causal forward": lambda: make_model(ReversedInputGPT),
    "logits": lambda: make_model(CumulativeLogitsGPT),
    "uncached attention": make_model_with_uncached_attention,
    "patched forward": make_model_with_patched_forward,
    "added block": make_model_with_added_block,
    "repeated block": make_model_with_repeated_block,
    "shared blocks": make_model_with_shared_blocks,
}


def generate_greedy_reference(model, prompt):
    ids = TOKENIZER.encode(prompt)
    for _ in range(MAX_NEW_TOKENS):
        with no_grad():
            ids.append(int(model([ids[-CONTEXT_LENGTH:]]).data[0, -1].argmax()))
    return TOKENIZER.decode(ids[-MAX_NEW_TOKENS:])


def generate_greedy(model, **options):
    lm = LanguageModel(model, TOKENIZER)
    return lm.generate(PROMPTS, max_new_tokens=MAX_NEW_TOKENS, temperature=0, **options)


@pytest.mark.parametrize("modification", MODEL_FACTORIES)
def test_generate_matches_forward_of_a_modified_model(modification):
    model = MODEL_FACTORIES[modification]()
    expected = [generate_greedy_reference(model, prompt) for prompt in PROMPTS]
    assert generate_greedy(model) == expected
    assert generate_greedy(model, use_cache=False) == expected


@pytest.mark.parametrize("modification", MODEL_FACTORIES)
def test_draft_does_not_change_the_text_of_a_modified_model(low_draft_cost, modification):
    unmodified = LanguageModel(make_model(), TOKENIZER)
    modified = LanguageModel(MODEL_FACTORIES[modification](), TOKENIZER)
    for target, draft in (modified, unmodified), (modified, "int8"), (unmodified, modified):
        actual = target.generate("a", max_new_tokens=MAX_NEW_TOKENS, temperature=0, draft=draft)
        assert actual == generate_greedy_reference(target.model, "a")


def test_generate_disables_dropout_in_a_training_submodule():
    model = make_model(dropout=0.5)
    expected = generate_greedy(model)
    model.h[-1].train()
    assert generate_greedy(model) == expected
    assert model.h[-1].training
