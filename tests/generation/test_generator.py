"""The options and prompts of `generate` and `stream`."""

import inspect
import logging
from dataclasses import asdict

import numpy as np
import pytest

from minigpt import MinigptError
from minigpt.cli.generate import generate as generate_command
from minigpt.generation import GenerationConfig, TextGenerator
from minigpt.text import Tokenizer
from tests.generation.models import ALPHABET, make_random_lm, make_scripted_lm, record_inputs


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_new_tokens": [-1, 2.5, "3", True],
        "temperature": [-0.1, np.nan, np.inf, "hot", 10**400],
        "top_k": [-1, 0.9],
        "top_p": [-0.1, 1.1, np.nan],
        "min_p": [-0.1, 2],
        "repetition_penalty": [0, -1, np.inf],
        "logits_processor": [3, [abs]],
        "seed": [-1, 1.5],
        "stop": ["", ["a", ""], [1], 3, b"a"],
        "stop_at_eos": ["no"],
        "use_cache": ["no"],
        "window_hop": [0, 9],
        "draft": ["int4", True],
        "max_tokens": [5],
    }.items(),
)
def test_generate_and_stream_reject_invalid_options_by_name_at_call_time(name, values):
    lm = make_random_lm(8)
    for value in values:
        for method in lm.generate, lm.stream:
            with pytest.raises(MinigptError, match=name):
                method("a", **{name: value})


def test_generate_accepts_numpy_numbers_and_none():
    lm = make_random_lm()
    numpy_options = {
        "top_k": np.uint8(3),
        "temperature": np.float32(2),
        "top_p": None,
        "stop": None,
    }
    assert lm.generate("a", seed=np.uint8(1), **numpy_options) == lm.generate(
        "a", seed=1, top_k=3, temperature=2
    )


@pytest.mark.parametrize("prompt", [None, 3, b"a", ["a", 3], [[1, 2]]], ids=repr)
def test_generate_and_stream_reject_a_non_string_prompt(prompt):
    for method in make_random_lm().generate, make_random_lm().stream:
        with pytest.raises(MinigptError, match="must be a string"):
            method(prompt)


def test_generate_returns_the_requested_type_and_length():
    lm = make_random_lm()
    assert len(lm.generate("a")) == 200
    assert lm.generate("a", max_new_tokens=0) == ""
    assert lm.generate(("a",), max_new_tokens=0) == [""]
    assert lm.generate([]) == []
    assert "e" not in lm.generate("a", max_new_tokens=10**30, stop="e", seed=0)


def test_generate_is_reproducible_only_with_a_seed():
    lm = make_random_lm()
    texts = [lm.generate("a", max_new_tokens=40, seed=seed) for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_empty_prompt_becomes_bos_else_newline_else_id_0(monkeypatch, bpe):
    cases = (bpe, bpe.bos_id), (Tokenizer.characters("\t\na"), 1), (Tokenizer.characters("ab"), 0)
    for tokenizer, expected_id in cases:
        lm = TextGenerator(make_random_lm(vocab_size=tokenizer.vocab_size).model, tokenizer)
        inputs = record_inputs(monkeypatch, lm.model)
        lm.generate("", max_new_tokens=1)
        assert inputs[0].tolist() == [[expected_id]]


def test_prompt_drops_unknown_marks_and_rejects_unknown_letters(caplog):
    lm, options = make_random_lm(alphabet="على قدر"), {"max_new_tokens": 10, "seed": 0}
    with caplog.at_level(logging.INFO, "minigpt"):
        assert lm.generate("\u200fعَلى قَـدْرِ", **options) == lm.generate("على قدر", **options)
    assert caplog.records
    with pytest.raises(MinigptError, match=r"U\+0051"):
        lm.stream("على Q")


def test_generate_never_samples_padding_rows_of_the_embedding():
    assert len(make_random_lm(vocab_size=len(ALPHABET) + 50).generate("a", max_new_tokens=30)) == 30


def test_generate_stops_at_the_eos_token(bpe):
    lm = make_scripted_lm(bpe, script := [*bpe.encode("a"), bpe.eos_id, *bpe.encode("b")])
    assert lm.generate("x", max_new_tokens=3) == "a"
    assert lm.generate("x", max_new_tokens=3, stop_at_eos=False) == bpe.decode(script)


def test_stream_reports_its_finish_reason(bpe):
    lm = make_scripted_lm(bpe, [*bpe.encode("ab"), bpe.eos_id])
    for options, expected in [
        ({"max_new_tokens": 3}, "stop"),
        ({"max_new_tokens": 2}, "length"),
        ({"max_new_tokens": 2, "stop": "b"}, "stop"),
    ]:
        stream = lm.stream("x", **options)
        assert (next(stream), stream.finish_reason) == ("a", None)
        list(stream)
        assert stream.finish_reason == expected


@pytest.mark.parametrize("draft", [None, "int8"])
def test_logits_processor_is_called_once_for_each_token(low_draft_cost, draft):
    lm, calls = make_random_lm(32), []

    def record_call(token_ids, logits):
        calls.append((token_ids, logits))
        return logits

    options = {"max_new_tokens": 12, "seed": 0}
    text = lm.generate("ab", logits_processor=record_call, draft=draft, **options)
    assert text == lm.generate("ab", **options)
    ids = lm.tokenizer.encode("ab" + text)
    assert [token_ids for token_ids, _ in calls] == [ids[:length] for length in range(2, 14)]
    np.testing.assert_allclose([logits for _, logits in calls], lm.model([ids]).data[0, 1:-1])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e6}, {"top_k": 1}, {"top_k": 5}, {"top_p": 0.1}],
    ids=str,
)
def test_logits_processor_excludes_tokens_before_sampling(options):
    lm = make_random_lm()
    is_allowed = np.isin(range(len(ALPHABET)), lm.tokenizer.encode("gh"))
    text = lm.generate(
        "a", logits_processor=lambda _, logits: np.where(is_allowed, logits, -np.inf), **options
    )
    assert len(text) == 200
    assert set(text) <= set("gh")


def test_logits_processor_may_modify_its_arguments():
    def exclude_best_token(token_ids, logits):
        token_ids.clear()
        logits[logits.argmax()] = -np.inf
        return logits

    lm, options = make_random_lm(), {"temperature": 0, "logits_processor": exclude_best_token}
    assert lm.generate(["ab"] * 3, **options) == [lm.generate("ab", **options)] * 3


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda _, logits: None, r"an array of shape \(11,\), got None"),
        (lambda _, logits: logits[None], r"got shape \(1, 11\)"),
        (lambda _, logits: logits > 0, "dtype bool"),
        (lambda _, logits: logits - np.inf, "maximum logit of -inf"),
        (lambda _, logits: logits * np.nan, "maximum logit of nan"),
    ],
)
def test_generate_rejects_an_invalid_result_of_logits_processor(processor, message):
    with pytest.raises(MinigptError, match=f"logits_processor .*{message}"):
        make_random_lm().generate("a", logits_processor=processor)


@pytest.mark.parametrize("method", [TextGenerator.generate, TextGenerator.stream])
def test_signature_lists_every_option_with_its_default(method):
    parameters = inspect.signature(method).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    assert defaults == asdict(GenerationConfig()) | {"draft": None}
    assert all(f"{name}:" in TextGenerator.generate.__doc__ for name in defaults)
    command_options = inspect.signature(generate_command).parameters.keys()
    assert defaults.keys() - command_options == {"logits_processor"}
