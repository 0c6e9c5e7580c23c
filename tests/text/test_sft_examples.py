"""Fine-tuning records: parsing, errors with their location, and the split."""

import json

import pytest

from minigpt.text import END_OF_TEXT, Example, create_corpus, read_corpus, split_examples
from tests.assertions import raises_minigpt_error

PAIR = {"prompt": "2+2=", "completion": "4"}
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def format_jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("a.jsonl", format_jsonl({"prompt": "é\n", "completion": " b"})),
        ("a.jsonl", format_jsonl({"id": 1, "text": "x", "prompt": "é\n", "completion": " b"})),
        ("a.jsonl", format_jsonl({"prompt": "e\u0301\r\n", "completion": " b" + END_OF_TEXT})),
        ("a.json", json.dumps({"data": [{"prompt": "é\n", "completion": " b"}]})),
        ("a.csv", '\ufeffPrompt;Completion\r\n"é\r\n"; b\r\n'),
    ],
)
def test_read_corpus_reads_equal_examples_from_each_format(write_file, filename, content):
    corpus = read_corpus(write_file(content, filename), allow_examples=True)
    assert (corpus.examples, corpus.text) == ((Example("é\n", " b"),), "")


def test_read_corpus_ends_conversation_at_last_reply(write_file):
    path = write_file(format_jsonl({"messages": [USER, REPLY, USER, REPLY, USER]}), "a.jsonl")
    [example] = read_corpus(path, allow_examples=True).examples
    assert (list(example.prompt), example.completion) == ([USER, REPLY, USER], "Hello")


def test_read_corpus_prefers_text_field_option_to_examples(write_file):
    path = write_file(format_jsonl(PAIR), "a.jsonl")
    assert read_corpus(path, text_field="prompt", allow_examples=True).text == "2+2=" + END_OF_TEXT


@pytest.mark.parametrize("index", [0, 1, 30])
@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "a"}, "needs 'prompt' and 'completion'"),
        ({"text": "a"}, "it has 'text'"),
        ({}, "no field"),
        ({"prompt": "a", "completion": 4}, "'completion' must be a string, got 4"),
        ({"prompt": None, "completion": "a"}, "'prompt' must be a string"),
        ({"prompt": "a", "completion": " "}, "blank"),
        ({"prompt": "\ud800", "completion": "a"}, "surrogate"),
        ({"messages": "Hi"}, "must be a non-empty list"),
        ({"messages": [USER]}, "role 'assistant'"),
        ({"messages": [REPLY]}, "role 'assistant'"),
        ({"messages": [USER, {"role": "bot", "content": "a"}]}, "'bot'"),
        ({"messages": [USER, {"role": "assistant"}]}, "messages[1]"),
    ],
)
def test_malformed_record_is_rejected_with_its_location(write_file, record, reason, index):
    records = [PAIR] * 40
    records[index] = record
    with raises_minigpt_error(f"a.jsonl, line {index + 1}:", reason):
        read_corpus(write_file(format_jsonl(*records), "a.jsonl"), allow_examples=True)
    with raises_minigpt_error(f"corpus[{index}]:", reason):
        create_corpus(records, "corpus", None, None)


def test_read_corpus_rejects_texts_beside_examples(tmp_path):
    (tmp_path / "a.jsonl").write_text(format_jsonl({"text": "a"}))
    (tmp_path / "b.jsonl").write_text(format_jsonl(PAIR))
    with raises_minigpt_error("both texts and fine-tuning records", "b.jsonl, line 1"):
        read_corpus(tmp_path, allow_examples=True)


@pytest.mark.parametrize("count", [2, 9, 15, 400])
@pytest.mark.parametrize("split", ["interleaved", "tail"])
def test_split_examples_holds_out_tenth_without_its_duplicates(count, split):
    examples = [Example(str(index), "a") for index in range(count)] * 2
    train, val = split_examples(examples, split)
    assert abs(len(val) - count / 10) < 1
    assert len(train) + 2 * len(val) == len(examples)
    assert set(train).isdisjoint(val)


def test_split_examples_represents_every_part_and_phase_of_file():
    indices = [
        int(e.prompt)
        for e in split_examples([Example(str(i), "a") for i in range(1000)], "interleaved").val
    ]
    assert [index // 10 for index in indices] == list(range(100))
    assert len({index % 10 for index in indices}) == 10
