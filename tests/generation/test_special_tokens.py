"""Generation follows the tokenizer: its stop ids, its BOS template and its normalization."""

import numpy as np
import pytest
import tokenizers

from minigpt import GPT, GPTConfig, LanguageModel, MinigptError
from minigpt.text import Tokenizer
from tests.generation.models import record_inputs

OPTIONS = {"max_new_tokens": 40, "seed": 0}


def make_lm(tokenizer, vocab_size=None):
    config = GPTConfig(vocab_size or tokenizer.vocab_size, 64, n_layer=1, n_head=2, n_embd=16)
    model, rng = GPT(config, dtype="float64"), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.data += 0.3 * rng.standard_normal(parameter.shape)
    return LanguageModel(model, tokenizer)


def make_byte_backend(*special_tokens):
    """Ids 0 to 255 are bytes, and the special tokens follow them."""
    backend = Tokenizer.train_bpe("a", 256).backend
    backend.add_special_tokens(list(special_tokens))
    return backend


def make_bos_tokenizer():
    backend = make_byte_backend("<s>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    return Tokenizer(backend, bos_id=256)


def test_generate_stops_at_every_eos_id():
    lm = make_lm(Tokenizer(Tokenizer.from_alphabet("abcd.!").backend, eos_id=[4, 5]))
    unstopped = lm.generate(["a"] * 20, stop_at_eos=False, **OPTIONS)
    expected = [text.replace("!", ".").split(".")[0] for text in unstopped]
    assert {text[len(start)] for text, start in zip(unstopped, expected, strict=True)} == {".", "!"}
    assert lm.generate(["a"] * 20, **OPTIONS) == expected


@pytest.mark.parametrize("prompt", ["abc", "d", "<s>a"])
def test_prompt_starts_with_the_bos_token_of_the_template(prompt):
    lm = make_lm(make_bos_tokenizer())
    lm_without_template = make_lm(Tokenizer(make_byte_backend("<s>"), bos_id=256))
    expected = lm_without_template.generate("<s>" + prompt, **OPTIONS)
    assert lm.generate(prompt, **OPTIONS) == expected
    assert lm.generate("", **OPTIONS) == lm_without_template.generate("<s>", **OPTIONS)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"draft": "int8"}], ids=str)
@pytest.mark.parametrize("window_hop", [1, 3, 7, 8])
@pytest.mark.parametrize("prompt", ["ab", "abcdefg", "abcdefghijk"])
def test_bos_token_stays_first_in_a_full_context(low_draft_cost, prompt, window_hop, options):
    lm = make_lm(make_bos_tokenizer())
    lm = LanguageModel(lm.model, lm.tokenizer, context=8)
    window, expected = lm.tokenizer.encode(prompt)[-7:], []
    for _ in range(20):
        expected.append(int(lm.model([[256, *window]]).data[0, -1].argmax()))
        window = [*(window[window_hop:] if len(window) == 7 else window), expected[-1]]
    actual = []

    def record_tokens(token_ids, logits):
        actual.append(int(logits.argmax()))
        return logits

    options = options | {"window_hop": window_hop, "logits_processor": record_tokens}
    lm.generate(prompt, max_new_tokens=20, temperature=0, **options)
    assert actual == expected


def test_score_starts_every_window_with_the_bos_token(monkeypatch):
    lm = make_lm(make_bos_tokenizer())
    inputs = record_inputs(monkeypatch, lm.model.eval())
    LanguageModel(lm.model, lm.tokenizer, context=4).score("abcdefgh")
    assert [lm.tokenizer.decode(ids) for ids in inputs[0]] == ["<s>abc", "<s>cde", "<s>efg"]


@pytest.mark.parametrize("stop", ["قَ", "\u200fقـ", "\N{ARABIC LETTER QAF INITIAL FORM}"])
def test_stop_string_is_normalized_like_the_prompt(stop):
    lm = make_lm(Tokenizer.characters("على قدر"))
    expected, separator, _ = lm.generate("على", **OPTIONS).partition("ق")
    assert separator
    assert lm.generate("على", stop=stop, **OPTIONS) == expected


@pytest.mark.parametrize("stop", ["\N{ARABIC FATHA}", "Q"])
def test_stop_string_outside_the_vocabulary_never_matches(stop):
    lm = make_lm(Tokenizer.characters("على قدر"))
    assert lm.generate("على", stop=stop, **OPTIONS) == lm.generate("على", **OPTIONS)


def test_tokenizer_larger_than_the_embedding_rejects_only_an_id_without_a_row():
    lm = make_lm(Tokenizer(make_byte_backend("<pad>")), vocab_size=256)
    expected = make_lm(Tokenizer(make_byte_backend())).generate("abc", **OPTIONS)
    assert lm.generate("abc", **OPTIONS) == expected
    with pytest.raises(MinigptError, match=r"'<pad>' has id 256, but .* only 256 rows"):
        lm.stream("ab<pad>")
