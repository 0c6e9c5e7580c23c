"""The training and validation split."""

import re
from collections import Counter
from itertools import groupby, pairwise, product
from string import ascii_lowercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.text import END_OF_TEXT, SPLITS, shuffle_sorted_lists, split_corpus, split_corpus_v1
from tests.assertions import raises_minigpt_error
from tests.text.samples import ARABIC, join_documents

SORTED_NAMES = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
FRAGMENTS = st.sampled_from(["a", "word ", "\n", END_OF_TEXT, "قَ", "x" * 90, "line of text\n" * 9])


@given(st.lists(FRAGMENTS, max_size=60).map("".join), st.sampled_from(SPLITS))
def test_split_corpus_keeps_every_character_and_marker(text, split):
    train_text, val_text = split_corpus(text, split)
    assert Counter(train_text + val_text) == Counter(text)
    assert train_text.count(END_OF_TEXT) + val_text.count(END_OF_TEXT) == text.count(END_OF_TEXT)


@pytest.mark.parametrize("separator", ["\n", END_OF_TEXT, "\n" + END_OF_TEXT])
def test_split_corpus_interleaved_covers_sorted_list_evenly(separator):
    parts = split_corpus(separator.join([*SORTED_NAMES, ""]), "interleaved")
    train_names, val_names = (part.split(separator)[:-1] for part in parts)
    assert sorted(train_names + val_names) == SORTED_NAMES
    assert len(val_names) == pytest.approx(len(SORTED_NAMES) / 10, abs=1)
    train_counts = Counter(name[0] for name in train_names)
    assert min(train_counts[letter] for letter in ascii_lowercase) > 0.8 * 26**2
    assert len({name[0] for name in val_names}) >= 20


@pytest.mark.parametrize("document_count", [1, 2, 7, 500])
def test_split_corpus_interleaved_gives_both_parts_both_languages(document_count):
    english, arabic = "To be, or not to be\n" * 10_000, ARABIC * 350
    length = len(english) // document_count
    documents = [english[start : start + length] for start in range(0, len(english), length)]
    text = join_documents(*documents, arabic)
    for part in split_corpus(text, "interleaved"):
        assert part.count("ع") / len(part) == pytest.approx(text.count("ع") / len(text), rel=0.3)


def test_split_corpus_interleaved_keeps_short_documents_whole():
    documents = [f"title {index}\n" + "line\n" * (index % 40) for index in range(300)]
    train_text, val_text = split_corpus(join_documents(*documents), "interleaved")
    assert sorted((train_text + val_text).split(END_OF_TEXT)[:-1]) == sorted(documents)
    assert train_text.endswith(END_OF_TEXT)


@pytest.mark.parametrize(
    ("unit", "count"),
    [(" word", 100_000), ("قَ", 100_000), ("a long line " * 30 + "\n", 20), ("ab\n", 20), ("a", 40)],
    ids=["one-line", "no-spaces", "long-lines", "short-lines", "tiny"],
)
def test_split_corpus_interleaved_cuts_at_coarsest_boundary(unit, count):
    train_text, val_text = split_corpus(unit * count, "interleaved")
    assert val_text == unit * (count // 10)
    assert train_text == unit * (count - count // 10)


def test_split_corpus_interleaved_spreads_blocks_over_one_line():
    _, val_text = split_corpus(" ".join(map(str, range(100_000, 200_000))), "interleaved")
    assert {word[1] for word in val_text.split()} == set("0123456789")
    assert re.fullmatch(r"( \d{6})+", val_text)


def test_split_corpus_tail_cuts_at_nine_tenths():
    text = ARABIC * 3
    assert split_corpus(text, "tail") == split_corpus_v1(text) == (text[:162], text[162:])


def test_split_corpus_tail_moves_cut_past_marker():
    text = "a" * 85 + END_OF_TEXT + "bc"
    assert split_corpus(text, "tail") == (text[:-2], "bc")
    assert split_corpus_v1(text) == (text[:90], text[90:])


def test_split_corpus_rejects_unknown_split():
    with raises_minigpt_error("split must be one of interleaved, tail"):
        split_corpus("text", "random")


def test_split_corpus_interleaved_trains_on_every_prefix_of_sorted_documents():
    train_text, _ = split_corpus(join_documents(*SORTED_NAMES), "interleaved")
    prefix_counts = Counter(name[:2] for name in train_text.split(END_OF_TEXT)[:-1])
    assert len(prefix_counts) == 26**2
    assert min(prefix_counts.values()) >= 22


def test_split_corpus_interleaved_shuffles_documents():
    for part in split_corpus(join_documents(*SORTED_NAMES), "interleaved"):
        names = part.split(END_OF_TEXT)[:-1]
        same_initial_count = sum(a[0] == b[0] for a, b in pairwise(names))
        assert same_initial_count / len(names) == pytest.approx(1 / 26, abs=0.02)


def test_split_corpus_interleaved_keeps_order_within_document():
    documents = ["".join(f"{letter}{index:05}\n" for index in range(5000)) for letter in "abc"]
    for part in split_corpus(join_documents(*documents), "interleaved"):
        lines = part.replace(END_OF_TEXT, "").split()
        groups = [list(group) for _, group in groupby(lines, key=lambda line: line[0])]
        assert len(groups) == 3
        assert all(group == sorted(group) for group in groups)


def join_lines(lines):
    return "".join(f"{line}\n" for line in lines)


NAMES = SORTED_NAMES[::40]
ARABIC_NAMES = ["".join(letters) for letters in product("ابتسعلمن", repeat=3)]
MIXED_CASE_NAMES = [
    (name, name.title(), name.replace("a", "á"))[i % 3] for i, name in enumerate(NAMES)
]


@pytest.mark.parametrize(
    "text",
    [
        join_lines(NAMES),
        join_lines(NAMES).strip(),
        join_lines(reversed(NAMES)),
        join_lines(MIXED_CASE_NAMES),
        join_lines(ARABIC_NAMES),
        join_lines(["Names", *NAMES[::2], "More names", *NAMES[1::2]]),
        join_lines(sorted(NAMES * 3)),
        join_lines(f"{name},{index % 7}" for index, name in enumerate(NAMES)),
        "\n\n".join(NAMES),
    ],
    ids=range(9),
)
def test_shuffle_sorted_lists_permutes_lines_of_sorted_list(text, caplog):
    with caplog.at_level("INFO"):
        lines = shuffle_sorted_lists(text, "names").split()
    assert sorted(lines) == sorted(text.split())
    assert 0.4 < sum(a < b for a, b in pairwise(lines)) / len(lines) < 0.6
    assert re.search("names: shuffling .* lines", caplog.text)


@pytest.mark.parametrize(
    "text",
    [
        join_lines(NAMES[:30]),
        join_lines(name[::-1] for name in SORTED_NAMES[::41]),
        join_lines(f"{index:03}. {name}" for index, name in enumerate(NAMES)),
        join_lines(f"Verse {index}: {name}" for index, name in enumerate(NAMES)),
        join_lines(f"({'٠١٢٣٤٥٦٧٨٩'[i // 10]}{'٠١٢٣٤٥٦٧٨٩'[i % 10]}) {ARABIC}" for i in range(99)),
        join_lines(f"Jan 08 10:{i // 60:02}:{i % 60:02} host started" for i in range(500)),
        join_lines(ascii_lowercase) * 40,
        "the same line\n" * 500,
        join_lines(f"{name} {'word ' * 60}" for name in NAMES),
        join_lines(NAMES[:100]) + "Now some prose.\nIt goes on,\nand on.\n" * 20,
    ],
    ids=range(10),
)
def test_shuffle_sorted_lists_keeps_other_text(text, caplog):
    with caplog.at_level("INFO"):
        assert shuffle_sorted_lists(text, "names") == text
    assert not caplog.text


def test_shuffle_sorted_lists_keeps_lines_in_their_document():
    documents = ["b\na\n", join_lines(NAMES), "d\nc\n", join_lines(ARABIC_NAMES)]
    shuffled = shuffle_sorted_lists(join_documents(*documents), "names").split(END_OF_TEXT)[:-1]
    assert [a == b for a, b in zip(shuffled, documents, strict=True)] == [True, False, True, False]
    assert [sorted(text.split()) for text in shuffled] == [sorted(t.split()) for t in documents]
