"""Text files, directories and built-in names as corpora."""

import gzip
import logging
import os
import unicodedata
import zipfile
from pathlib import PurePath

import pytest

import minigpt
from minigpt.text import corpus, read_corpus, read_corpus_v1
from tests.assertions import raises_minigpt_error
from tests.text.samples import ARABIC, FRENCH, join_documents

SHADDA, FATHA = "\N{ARABIC SHADDA}", "\N{ARABIC FATHA}"
NORMALIZED = f"{ARABIC}{FRENCH}رب{FATHA}{SHADDA}\n"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\ufeff" + NORMALIZED, id="bom"),
        pytest.param(NORMALIZED.replace("\n", "\r\n"), id="crlf"),
        pytest.param(NORMALIZED.replace("\n", "\r"), id="cr"),
        pytest.param(unicodedata.normalize("NFD", NORMALIZED), id="nfd"),
        pytest.param(NORMALIZED.replace(FATHA + SHADDA, SHADDA + FATHA), id="shadda-first"),
    ],
)
def test_read_corpus_normalizes_bom_newlines_and_unicode(write_file, content):
    assert content != NORMALIZED
    path = write_file(content)
    assert read_corpus(path).text == NORMALIZED
    assert read_corpus(path.parent).text == join_documents(NORMALIZED)
    assert read_corpus(path, corpus_format="lines").text == join_documents(*NORMALIZED.splitlines())


@pytest.mark.parametrize(
    ("text", "encoding", "offset"),
    [
        (ARABIC, "utf-16", 0),
        (ARABIC, "utf-16-le", 7),  # without a BOM, this is valid UTF-8 except for its NULs
        (ARABIC, "cp1256", 0),
        (FRENCH, "cp1252", 6),
    ],
)
def test_read_corpus_requires_encoding_unless_utf8(write_file, text, encoding, offset):
    path = write_file(text.replace("\n", "\r\n").encode(encoding))
    with raises_minigpt_error(path, f"byte offset {offset};", "set encoding"):
        read_corpus(path)
    assert read_corpus(path, encoding).text == text


def test_read_corpus_error_offset_includes_bom(write_file):
    with raises_minigpt_error("byte 0xff at byte offset 5;"):
        read_corpus(write_file(b"\xef\xbb\xbfab\xff"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("encoding", "klingon"),
        ("encoding", "hex"),
        ("encoding", "undefined"),
        ("corpus_format", "xml"),
        ("text_field", 3),
    ],
)
def test_read_corpus_rejects_invalid_argument(write_file, name, value):
    with raises_minigpt_error(f"{name} must be", value):
        read_corpus(write_file("abc"), **{name: value})


@pytest.mark.parametrize("content", ['{"body": "a"}', '[\n {"body": "a"}]', "id,body\n1,a\n"])
def test_read_corpus_rejects_text_field_of_records_read_as_plain_text(write_file, content):
    with raises_minigpt_error("text.txt", "'body'", "corpus_format"):
        read_corpus(write_file(content), text_field="body")


def test_read_corpus_ignores_text_field_for_plain_text(write_file):
    text = 'A body, and a "body": both are prose.\n'
    assert read_corpus(write_file(text), text_field="body").text == text
    assert read_corpus("python-docs", text_field="body").is_builtin


@pytest.mark.parametrize("encoding", [None, "cp1256"])  # cp1256 decodes any bytes
def test_read_corpus_rejects_binary_files(write_file, tmp_path, encoding):
    with zipfile.ZipFile(tmp_path / "poems.docx", "w") as archive:
        archive.writestr("word/document.xml", ARABIC)
    causes = {
        tmp_path / "poems.docx": ".docx",
        write_file(b"%PDF-1.7\n1 0 obj\n", "poems.pdf"): "PDF",
        write_file(rb"{\rtf1\ansi hello}", "poems.rtf"): "RTF",
        write_file(gzip.compress(b"{}"), "poems.jsonl.gz"): "gzip",
        write_file(b"abc\0def"): "NUL at byte offset 3",
    }
    for path, cause in causes.items():
        with raises_minigpt_error(path, "not text", cause):
            read_corpus(path, encoding)


def test_read_corpus_keeps_diacritics_emoji_and_markup(write_file):
    text = f"\u200fق{FATHA}ـال\u200e 👩\u200d🔬 ﻻ 漢字 </script> [bold] \x1b[2J\t\u2028\n"
    assert read_corpus(write_file(text)).text == text


@pytest.mark.parametrize("ending", ["", "<|endoftext|>", "<|endoftext|>\n", "<|endoftext|>" * 2])
def test_read_corpus_ends_each_marked_document_with_one_marker(write_file, ending):
    path = write_file(f"<|endoftext|>The cat naps.<|endoftext|>The dog naps.{ending}")
    assert read_corpus(path).text == "The cat naps.<|endoftext|>The dog naps.<|endoftext|>"


def test_read_corpus_lines_format_splits_only_at_newlines(write_file):
    path = write_file("anna\n\n \nma\u2028ria\x0c\n zoe")
    expected = join_documents("anna", "ma\u2028ria\x0c", " zoe")
    assert read_corpus(path, corpus_format="lines").text == expected
    assert read_corpus(path.parent, corpus_format="lines").text == expected


def test_read_corpus_directory_has_one_document_per_text_file(write_file, tmp_path, caplog):
    write_file("\ufeffthird\r\n", "c/deep/x.TXT")
    write_file("second", "b.md")
    write_file("first\n", "a.txt")
    write_file("", "b2.txt")
    for name in "cover.png", "metadata.csv", ".git/notes.txt", "._a.txt":
        write_file(b"\0\xff", name)
    with caplog.at_level(logging.INFO, "minigpt"):
        assert read_corpus(tmp_path).text == join_documents("first\n", "second", "third\n")
    assert "reading 4 files (.md, .txt), skipping 2" in caplog.text


def test_read_corpus_directory_order_is_platform_independent(write_file, tmp_path, monkeypatch):
    names = ["Banana", "a/z", "apple", "zebra", "e\u0301clair"]
    for name in names:
        write_file(name, f"{name}.txt")
    # Windows compares paths case-insensitively.
    monkeypatch.setattr(PurePath, "__lt__", lambda a, b: str(a).lower() < str(b).lower())
    assert read_corpus(tmp_path).text == join_documents(*names[:-1], "\u00e9clair")


def test_read_corpus_directory_of_record_files_skips_readme(write_file, tmp_path):
    write_file("# A dataset card\n" * 10, "README.md")
    write_file('{"text": "first"}\n', "data/0.jsonl")
    write_file("id,text\n1,second\n", "data/1.csv")
    assert read_corpus(tmp_path).text == join_documents("first", "second")


def test_read_corpus_directory_of_text_and_larger_record_files_needs_format(write_file, tmp_path):
    write_file("notes", "notes.txt")
    write_file('{"text": "record"}\n', "data.jsonl")
    with raises_minigpt_error("notes.txt", "data.jsonl", "corpus_format='jsonl'"):
        read_corpus(tmp_path)
    assert read_corpus(tmp_path, corpus_format="jsonl").text == join_documents("record")
    assert read_corpus(tmp_path, corpus_format="text").text == join_documents("notes")


def test_read_corpus_directory_error_names_the_file(write_file, tmp_path):
    write_file("valid", "a.txt")
    path = write_file(ARABIC.encode("cp1256"), "b.txt")
    with raises_minigpt_error(path, "set encoding"):
        read_corpus(tmp_path)


def test_read_corpus_rejects_directory_without_corpus_files(write_file, tmp_path):
    write_file("a", "cover.png")
    with raises_minigpt_error(tmp_path, "no .txt, .md", ".csv"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("excluded", ["c/val.txt", "./c/../c/val.txt", "hard.txt", "soft.txt"])
def test_read_corpus_excludes_file_by_identity(write_file, tmp_path, monkeypatch, excluded):
    monkeypatch.chdir(tmp_path)
    write_file("training", "c/train.txt")
    val_path = write_file("validation", "c/val.txt")
    (tmp_path / "hard.txt").hardlink_to(val_path)
    for name in "soft.txt", "c/link.txt":
        (tmp_path / name).symlink_to(val_path)
    assert read_corpus("c", exclude=[excluded]).text == join_documents("training")


def test_read_corpus_excludes_directories_and_runs(write_file, tmp_path):
    write_file("training", "c/train.txt")
    (tmp_path / "c/link.txt").symlink_to(write_file("validation", "val/a.txt"))
    for name in "out/notes.txt", "runs/old/merges.txt", "runs/old/state.safetensors":
        write_file("not text", f"c/{name}")
    exclude = [tmp_path / name for name in ("val", "c/out", "missing", ".")]
    assert read_corpus(tmp_path / "c", exclude=exclude).text == join_documents("training")


def test_read_corpus_rejects_excluded_corpus(write_file, tmp_path):
    for path in write_file("text"), tmp_path:
        with raises_minigpt_error(path, "both the corpus and val or out"):
            read_corpus(path, exclude=[path])


def test_read_corpus_rejects_run_directory_but_reads_file_in_it(write_file, tmp_path):
    path = write_file("story")
    write_file("", "state.safetensors")
    with raises_minigpt_error(tmp_path, "training run"):
        read_corpus(tmp_path)
    assert read_corpus(path, exclude=[tmp_path]).text == "story"


@pytest.mark.parametrize(
    "filenames",
    [[], [".minigpt.lock"], ["state.safetensors", "loss.csv"], ["first/state.safetensors"]],
)
def test_read_corpus_prefers_builtin_to_run_directory(write_file, tmp_path, monkeypatch, filenames):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python-docs").mkdir()
    for name in filenames:
        write_file("step\n", f"python-docs/{name}")
    assert read_corpus("python-docs", exclude=["python-docs"]).is_builtin


@pytest.mark.parametrize("filename", ["python-docs", "python-docs/a.txt"])
def test_read_corpus_prefers_user_path_to_builtin(write_file, tmp_path, monkeypatch, filename):
    monkeypatch.chdir(tmp_path)
    write_file("mine<|endoftext|>", filename)
    assert read_corpus("python-docs") == corpus.Corpus("python-docs", "mine<|endoftext|>")


@pytest.mark.parametrize("sizes", [[10**9 + 1], [6 * 10**8] * 2], ids=["file", "directory"])
def test_read_corpus_checks_size_limit_before_reading(write_file, tmp_path, monkeypatch, sizes):
    paths = [write_file("", f"{index}.txt") for index in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        os.truncate(path, size)  # a sparse file
    monkeypatch.setattr(corpus, "decode_file", lambda *_: pytest.fail("the file was read"))
    with raises_minigpt_error(f"{sum(sizes):,} bytes", "limit of 1 GB"):
        read_corpus(paths[0] if len(paths) == 1 else tmp_path)


def test_read_corpus_reads_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "wb") as file:
            file.write(ARABIC.encode())
        assert read_corpus(f"/dev/fd/{reader}").text == ARABIC


def test_read_corpus_missing_path_error_names_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with raises_minigpt_error("'poems.txt'", tmp_path, "python-docs, mutanabbi, shakespeare"):
        read_corpus("poems.txt")
    with raises_minigpt_error("corpus must be a name or a path, got ''"):
        read_corpus("")


@pytest.mark.parametrize("text", [ARABIC * 300, "to be / " * 2000, "two\nlines"], ids=len)
@pytest.mark.parametrize("function", [minigpt.train, read_corpus])
def test_corpus_given_as_text_raises_short_error(tmp_path, monkeypatch, function, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(minigpt.MinigptError, match=r"in a list: \[text\]") as error:
        function(text)
    assert len(str(error.value)) < 250
    assert not any(tmp_path.iterdir())


def test_read_corpus_name_is_file_stem_or_directory_name(write_file, tmp_path, monkeypatch):
    assert read_corpus(write_file("text", "diwan/poems.txt")).name == "poems"
    monkeypatch.chdir(tmp_path / "diwan")
    assert read_corpus(".").name == "diwan"


def test_read_corpus_v1_reads_every_file_as_plain_text(write_file, tmp_path):
    content = '{"text": "a"}<|endoftext|>\n'
    assert read_corpus_v1(write_file(content, "records.jsonl")).text == content
    for name, text in {"c/x.TXT": "third\r\n", "b.md": "second", "a.txt": "first\n"}.items():
        write_file(text, name)
    for name in "b2.txt", "state.safetensors":
        write_file("", name)
    write_file("hidden", ".git/notes.txt")
    assert read_corpus_v1(tmp_path).text == "first\nsecond\nthird\n"
    assert read_corpus_v1("python-docs") == read_corpus("python-docs")
