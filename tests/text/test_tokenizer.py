"""Character and BPE tokenizers, compared with a single call of the `tokenizers` library."""

import csv
import json
import logging
import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from minigpt.formats import load_tokenizer
from minigpt.text import Tokenizer, bpe, normalize, read_corpus
from minigpt.text.normalization import CHUNK_SIZE, iter_word_aligned_chunks
from minigpt.text.tokenizer import END_OF_TEXT
from tests.assertions import raises_minigpt_error
from tests.text.samples import ARABIC, PROSE

boundary_text = st.text(" \t\r\n\x1c\x85\xa0'sae1.\u0301\u0316\u064e\u0651\u0654ا🙂", max_size=40)
any_text = st.text(min_size=1) | boundary_text.filter(bool)


@pytest.fixture(scope="module")
def trained_bpe():
    return Tokenizer.train_bpe(PROSE * 3, 340)


@given(boundary_text, st.integers(1, 5))
def test_word_aligned_chunks_preserve_normalization_and_words(text, size):
    normalized = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    assert "".join(map(normalize, iter_word_aligned_chunks(text, size))) == normalized
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    words = [
        word for chunk in iter_word_aligned_chunks(normalized, size) for word, _ in split(chunk)
    ]
    assert words == [word for word, _ in split(normalized)]


@given(any_text)
def test_character_lookup_table_matches_library(text):
    tokenizer = Tokenizer.characters(text)
    ids = tokenizer.encode(text)
    assert tokenizer.alphabet == "".join(sorted(set(normalize(text))))
    assert ids == tokenizer.backend.encode(text).ids
    assert tokenizer.decode(ids) == normalize(text)


def test_characters_covers_all_texts():
    assert Tokenizer.characters("ca", "b").alphabet == "abc"


@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (257, "uint16"), (70_000, "uint32")])
def test_encode_array_uses_smallest_dtype(size, dtype):
    text = "".join(map(chr, range(0x30000, 0x30000 + size)))
    ids = Tokenizer.characters(text).encode_array(text)
    assert ids.dtype == dtype
    assert np.array_equal(ids, np.arange(size))


@given(any_text)
def test_bpe_round_trips_any_text(trained_bpe, text):
    ids = trained_bpe.encode_array(text)
    assert trained_bpe.decode(ids) == normalize(text)


def test_train_bpe_is_deterministic_and_compresses(trained_bpe):
    assert (trained_bpe.kind, trained_bpe.vocab_size) == ("byte-level BPE", 340)
    assert Tokenizer.train_bpe(PROSE * 3, 340).to_json() == trained_bpe.to_json()
    assert len(trained_bpe.encode(PROSE)) < 0.6 * len(PROSE.encode())


def test_train_bpe_warns_about_smaller_vocabulary(caplog):
    assert Tokenizer.train_bpe("abc", 1000).vocab_size == 258
    assert "258 tokens, not 1000" in caplog.text


@pytest.mark.parametrize("size", [255, 10**9, 300.0])
def test_train_bpe_rejects_invalid_size(size):
    with raises_minigpt_error("size must be", size):
        Tokenizer.train_bpe(PROSE, size)


def test_train_bpe_splits_long_run_without_whitespace():
    """Otherwise the training time is quadratic in the length of the run."""
    tokenizer = Tokenizer.train_bpe("a" * 50_000, 300)
    assert max(map(len, tokenizer.backend.get_vocab())) == 4 * bpe.TRAINING_CHUNK_SIZE


def test_chunked_encoding_matches_single_call_and_logs_progress(trained_bpe, monkeypatch, caplog):
    text = PROSE * (3 * CHUNK_SIZE // len(PROSE))
    monkeypatch.setattr(bpe, "PROGRESS_INTERVAL", CHUNK_SIZE)
    with caplog.at_level(logging.INFO, "minigpt"):
        assert trained_bpe.encode(text) == trained_bpe.backend.encode(text).ids
    assert "tokenizing: 33%" in caplog.text


@pytest.mark.parametrize(
    "create_tokenizer", [Tokenizer.characters, lambda t: Tokenizer.train_bpe(t, 300)]
)
def test_tokenizer_json_records_normalization(create_tokenizer):
    tokenizer = create_tokenizer(PROSE)
    denormalized = unicodedata.normalize("NFD", PROSE).replace("\n", "\r\n")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    assert (
        backend.encode(denormalized).ids
        == tokenizer.encode(denormalized)
        == tokenizer.encode(PROSE)
    )
    assert Tokenizer.from_json(tokenizer.to_json()).to_json() == tokenizer.to_json()


def test_encode_drops_oov_marks_and_folds_presentation_forms(caplog):
    tokenizer = Tokenizer.characters(ARABIC)
    assert tokenizer.encode("\u200fعَلـى ﻗﺪﺭ") == tokenizer.encode("على قدر")
    assert "dropped marks" in caplog.text
    assert "U+0640" in caplog.text
    assert "folded presentation forms" in caplog.text


def test_encode_keeps_marks_in_vocabulary(external_data_directory, caplog):
    text = read_corpus(external_data_directory / "corpora/mutanabbi-diacritised-sample.txt").text
    tokenizer = Tokenizer.characters(text)
    assert "\N{ARABIC FATHA}" in tokenizer.alphabet
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("على é", "'é' (U+00E9)"),
        ("\x1b[2J", r"'\x1b' (U+001B)"),
        ("ﭖ", "U+FB56"),  # a presentation form of an out-of-vocabulary letter
        ("abcdefg", "and 2 more"),
        ("\udc80", "U+DC80"),  # from a command line that is not UTF-8
    ],
)
def test_encode_rejects_other_oov_characters(text, message):
    with raises_minigpt_error(message):
        Tokenizer.characters(ARABIC).encode(text)


def test_encode_rejects_character_that_backend_would_drop():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    assert Tokenizer(backend).encode("aba") == [2, 0]
    with raises_minigpt_error("'c' (U+0063)"):
        Tokenizer(backend).encode("abc")


VOCAB = frozendict({"<unk>": 0, "a": 1, "b": 2, "ab": 3, "▁": 4})
SCORES = tuple((token, -1.0) for token in VOCAB)


@pytest.mark.parametrize(
    "model",
    [
        tokenizers.models.BPE(dict(VOCAB), [("a", "b")]),
        tokenizers.models.BPE(dict(VOCAB), [("a", "b")], unk_token="<unk>"),
        tokenizers.models.Unigram(list(SCORES)),
        tokenizers.models.Unigram(list(SCORES), unk_id=0),
    ],
    ids=["bpe", "bpe-unk", "unigram", "unigram-unk"],
)
@pytest.mark.parametrize("has_metaspace", [False, True])
def test_encode_never_skips_character_or_emits_unknown_token(model, has_metaspace):
    backend = tokenizers.Tokenizer(model)
    if has_metaspace:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = Tokenizer(backend)
    assert tokenizer.encode("ab\u200fa") == [4] * has_metaspace + [3, 1]
    for character in "c", "\t", "中":
        with raises_minigpt_error(repr(character)):
            tokenizer.encode(f"a{character}b")


def test_encode_accepts_discarded_whitespace_and_added_characters():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(VOCAB), unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_tokens(["中"])
    assert Tokenizer(backend).encode("ab\ta 中\n") == [3, 1, 5]
    with raises_minigpt_error("'c' (U+0063)"):
        Tokenizer(backend).encode("a c")


DOCUMENTS = f"The cat naps.{END_OF_TEXT}The dog naps.\n{END_OF_TEXT}"


@pytest.fixture(params=["characters", "bpe"])
def document_tokenizer(request):
    if request.param == "characters":
        return Tokenizer.characters(DOCUMENTS, end_of_text=True)
    return Tokenizer.train_bpe(DOCUMENTS, 262, end_of_text=True)


def test_end_of_text_is_one_token_and_the_last(document_tokenizer):
    tokenizer = Tokenizer.from_json(document_tokenizer.to_json())
    eos_id = tokenizer.vocab_size - 1
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.eos_ids) == (eos_id, eos_id, (eos_id,))
    assert [token for token in tokenizer.backend.get_vocab() if "|" in token and token != "|"] == [
        END_OF_TEXT
    ]
    first, second = tokenizer.encode("The cat naps."), tokenizer.encode("The dog naps.\n")
    expected = [*first, eos_id, *second, eos_id]
    assert tokenizer.encode_documents(DOCUMENTS).tolist() == tokenizer.encode(DOCUMENTS) == expected
    assert tokenizer.decode(expected) == DOCUMENTS


def test_encode_never_splits_a_marker_between_chunks(document_tokenizer):
    text = "." * 5 + f"cat{END_OF_TEXT}" * (CHUNK_SIZE // 3)  # no whitespace
    expected = document_tokenizer.backend.encode(text).ids
    assert document_tokenizer.encode(text) == expected
    assert document_tokenizer.encode_documents(text).tolist() == expected


def test_encode_documents_uses_start_and_end_tokens_of_tokenizer():
    backend = Tokenizer.from_alphabet("ab").backend
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 2)]
    )
    tokenizer = Tokenizer(backend, bos_id=2, eos_id=[3, 1])
    ids = tokenizer.encode_documents(f"ab{END_OF_TEXT}b{END_OF_TEXT}a")
    assert (ids.tolist(), ids.dtype) == ([2, 0, 1, 3, 2, 1, 3, 2, 0], "uint8")
    assert tokenizer.encode_prompt("a</s>") == [2, 0, 3]
    assert tokenizer.encode("a</s>") == [0, 3]


def test_encode_documents_ends_documents_with_a_newline_without_an_end_token(caplog):
    tokenizer = Tokenizer.from_alphabet("\nab")
    assert tokenizer.decode(tokenizer.encode_documents("ab")) == "ab"
    assert not caplog.text
    ids = tokenizer.encode_documents(f"a{END_OF_TEXT}b\n{END_OF_TEXT}")
    assert tokenizer.decode(ids) == "a\nb\n"
    assert "no end token" in caplog.text


@pytest.mark.parametrize("variant", ["prefix space", "rstrip token", "prepended marker"])
def test_chunked_encoding_matches_single_call_for_other_backends(trained_bpe, variant):
    backend = tokenizers.Tokenizer.from_str(trained_bpe.backend.to_str())
    if variant == "prefix space":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif variant == "rstrip token":
        backend.add_tokens([tokenizers.AddedToken("dog", rstrip=True)])
    else:
        backend.normalizer = tokenizers.normalizers.Prepend("_")
    text = "dog\n" * (CHUNK_SIZE // 2 + 9)
    assert Tokenizer(backend).encode(text) == backend.encode(text).ids


def test_encode_prompt_applies_only_normalizer_of_backend(trained_bpe):
    text, backend = "cafe\u0301\r\n", tokenizers.Tokenizer.from_str(trained_bpe.backend.to_str())
    assert trained_bpe.encode_prompt(text) == trained_bpe.encode("café\n")
    backend.normalizer = None
    tokenizer = Tokenizer(backend)
    assert tokenizer.decode(tokenizer.encode_prompt(text)) == tokenizer.normalize_text(text) == text
    assert tokenizer.decode(tokenizer.encode(text)) == "café\n"


@pytest.mark.parametrize(("eos_id", "expected"), [(None, ()), (1, (1,))])
def test_from_json_reads_fields_of_first_release(eos_id, expected):
    backend = Tokenizer.from_alphabet("ab").backend.to_str()
    tokenizer = Tokenizer.from_json(json.dumps({"backend": backend, "bos_id": 0, "eos_id": eos_id}))
    assert (tokenizer.alphabet, tokenizer.bos_id, tokenizer.eos_ids) == ("ab", 0, expected)


def test_normalize_text_drops_oov_marks_and_keeps_other_oov_characters():
    assert Tokenizer.characters(ARABIC).normalize_text("عَلـى ﻗﺪﺭ\r\ne\u0301") == "على قدر\né"


def test_tokenizer_rejects_invalid_arguments(trained_bpe):
    with raises_minigpt_error("text must be a string"):
        trained_bpe.encode(b"text")
    for ids in [-1], [0.5], "ab":
        with raises_minigpt_error("non-negative integers"):
            trained_bpe.decode(ids)
    with raises_minigpt_error("'a' 2 times"):
        Tokenizer.from_alphabet("aba")
    with raises_minigpt_error("empty"):
        Tokenizer.characters("")
    with raises_minigpt_error("corrupt"):
        Tokenizer.from_json("{}")


def test_gpt2_tokenizer_matches_all_469_vectors(external_data_directory):
    directory = external_data_directory / "bpe-vectors"
    texts = (directory / "ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    lines = (directory / "ggml-vocab-gpt-2.gguf.out").read_text().splitlines()
    vectors = [
        (text, list(map(int, line.split())))
        for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True)
    ]
    with (directory / "r50k_base_encodings.csv").open(encoding="utf-8", newline="") as file:
        vectors += [(row["input"], json.loads(row["output"])) for row in csv.DictReader(file)]
    tokenizer = load_tokenizer("openai-community/gpt2")
    assert len(vectors) == 469
    assert [text for text, ids in vectors if tokenizer.encode(text) != ids] == []
