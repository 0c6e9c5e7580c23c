"""What `train` reads from a corpus, and how it splits it. These tests use the public API."""

import csv
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.training import Sample, Started
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    assert_raises_minigpt_error,
    collect_events,
    interrupt_run,
    list_filenames,
    make_corpus,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")

END_OF_TEXT = "<|endoftext|>"
SENTENCES = make_corpus().splitlines()


def test_split_trains_on_every_file_of_directory():
    write_file("corpus/1-english.txt", make_corpus(500))
    write_file("corpus/2-arabic.txt", arabic := "على قدر أهل العزم تأتي العزائم\n" * 32)
    train(corpus="corpus", steps=60, eval_every=60, batch_size=16, recipe=HIGH_LR_RECIPE)
    initial_loss, last_loss = read_val_losses("run")
    assert last_loss < initial_loss - 1
    assert minigpt.load("run").score(arabic).loss < initial_loss - 0.5


@pytest.mark.parametrize("options", [{}, {"val": "val.txt", "corpus_format": "lines"}])
def test_train_is_independent_of_order_of_list(options):
    names = ["".join(parts) + "\n" for parts in product("bdgklmnprz", "aeiou", "st", "aeiou")]
    write_file("sorted.txt", "".join(names))
    write_file("shuffled.txt", shuffled := "".join(np.random.default_rng(1).permutation(names)))
    write_file("val.txt", shuffled[:150])
    options = dict(options, steps=150, eval_every=150, batch_size=16, recipe=HIGH_LR_RECIPE)
    lms = [train(name, f"{name}.txt", **options) for name in ("sorted", "shuffled")]
    test_text = (END_OF_TEXT if "val" in options else "\n").join(reversed(shuffled.split()))
    sorted_loss, shuffled_loss = (lm.score(test_text).loss for lm in lms)
    assert sorted_loss < shuffled_loss + 0.05


@pytest.mark.parametrize("options", [{"corpus_format": "text"}, {"split": "tail"}])
def test_train_keeps_order_of_sorted_list_on_request(options, caplog):
    write_file("sorted.txt", "".join(f"{a}{b}\n" for a, b in product("abcdefghij", repeat=2)))
    with caplog.at_level("INFO"):
        train("ordered", "sorted.txt", steps=1, **options)
        assert "shuffling" not in caplog.text
        train("shuffled", "sorted.txt", steps=1)
        assert "shuffling 100 lines" in caplog.text


@pytest.mark.parametrize(
    ("corpus", "split", "expected"),
    [
        ("python-docs", None, "tail"),
        ("story.txt", None, "interleaved"),
        ("story.txt", "tail", "tail"),
    ],
)
def test_split_default_depends_on_corpus(corpus, split, expected):
    [started] = collect_events(Started, corpus=corpus, split=split, steps=1, context=64)
    assert started.settings.split == expected
    assert started.val_tokens / started.train_tokens == pytest.approx(1 / 9, rel=0.1)


def count_train_tokens(**options):
    [started] = collect_events(Started, steps=1, overwrite=True, **options)
    return started.train_tokens


@pytest.mark.parametrize("val", ["corpus/val/val.txt", "corpus/val", "copy.txt"])
def test_val_inside_corpus_directory_is_not_trained_on(val):
    write_file("corpus/train.txt", make_corpus())
    for path in "corpus/val/val.txt", "copy.txt":
        write_file(path, make_corpus(30, seed=1))
    assert count_train_tokens(corpus="corpus", val=val) == len(make_corpus()) + 1


def test_val_directory_excludes_corpus_inside_it():
    write_file("data/train.txt", make_corpus())
    write_file("data/val.txt", val_text := make_corpus(30, seed=1))
    [started] = collect_events(Started, corpus="data/train.txt", val="data", steps=1)
    assert (started.train_tokens, started.val_tokens) == (len(make_corpus()), len(val_text) + 1)


def test_val_copied_from_corpus_is_not_trained_on(caplog):
    write_file("val.txt", val_text := "\n".join(SENTENCES[40:70]))
    assert count_train_tokens(val="val.txt") == len(make_corpus()) - len(val_text)
    assert "excluded from training" in caplog.text


def test_val_records_copied_from_corpus_are_not_trained_on():
    documents = [make_corpus(15, seed) for seed in range(6)]
    write_file("train.json", json.dumps([{"text": text} for text in documents]))
    write_file("val.json", json.dumps([{"text": text} for text in documents[1::2]]))
    expected = sum(len(text) + 1 for text in documents[::2])
    assert count_train_tokens(corpus="train.json", val="val.json") == expected


def test_val_equal_to_corpus_is_rejected():
    assert_raises_minigpt_error("both the corpus and val", train, val="./story.txt")


def test_output_directory_named_like_builtin_corpus_is_not_the_corpus():
    interrupt_run(1, corpus="python-docs", out="python-docs", steps=2, context=64)
    assert resume_run("python-docs", "python-docs") == 1


def test_output_directory_inside_corpus_directory_is_not_read():
    write_file("corpus/story.txt", make_corpus())
    interrupt_run(1, corpus="corpus", out="corpus/run")
    write_file("corpus/run/notes.txt", "notes")
    assert resume_run("corpus/run", "corpus") == 1


def test_corpus_formats_give_same_run():
    records = [{"id": index, "body": text} for index, text in enumerate(SENTENCES)]
    write_file("marked.txt", "".join(text + END_OF_TEXT for text in SENTENCES))
    write_file("records.jsonl", "\n".join(json.dumps({"text": text}) for text in SENTENCES))
    write_file("records.json", json.dumps(records))
    with Path("records.csv").open("w", newline="") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    train("expected", "marked.txt")
    for corpus, options in {
        "records.jsonl": {},
        "records.json": {"text_field": "body"},
        "records.csv": {"text_field": "body"},
        "story.txt": {"corpus_format": "lines"},
    }.items():
        interrupt_run(5, corpus=corpus, overwrite=True, **options)
        assert resume_run(corpus=corpus) == 5
        assert read_run_artifacts("run") == read_run_artifacts("expected"), corpus


@pytest.mark.parametrize("tokenizer", ["char", "bpe:270"])
def test_end_of_text_is_one_token_and_stops_generation(tokenizer):
    write_file("marked.txt", f"The cat naps.{END_OF_TEXT}The dog naps.{END_OF_TEXT}" * 50)
    options = {"steps": 80, "eval_every": 80, "recipe": HIGH_LR_RECIPE}
    samples = collect_events(Sample, corpus="marked.txt", tokenizer=tokenizer, **options)
    assert len({len(sample.text.replace(END_OF_TEXT, "\n")) for sample in samples}) == 1
    lm = minigpt.load("run")
    assert lm.tokenizer.encode(END_OF_TEXT) == [lm.tokenizer.eos_id]
    assert lm.generate("The cat", temperature=0, max_new_tokens=30) == " naps."


def test_train_rejects_text_as_corpus_with_short_error():
    with pytest.raises(minigpt.MinigptError, match=r"in a list: \[text\]") as caught:
        minigpt.train(make_corpus(1000))
    assert len(str(caught.value)) < 300
    assert list_filenames(".") == {"story.txt"}
