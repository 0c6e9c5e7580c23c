"""The built-in corpora, and their pinned downloads from a local server."""

from dataclasses import replace
from hashlib import sha256

import pytest

from minigpt.text import datasets, read_corpus
from minigpt.text.datasets import Download
from tests.assertions import raises_minigpt_error
from tests.text.server import reserve_closed_port, run_file_server

BODY = b"To be, or not to be\n" * 100


@pytest.fixture
def server():
    with run_file_server() as server:
        yield server


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIGPT_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "data"


@pytest.fixture
def download(server):
    server.files["/play.txt"] = BODY
    return Download("play.txt", f"{server.url}/play.txt", sha256(BODY).hexdigest())


def test_fetch_file_downloads_once(download, server, data_directory):
    assert download.fetch_file() == download.fetch_file() == data_directory / "play.txt"
    assert (data_directory / "play.txt").read_bytes() == BODY
    assert server.requests == [("GET", "/play.txt")]


def test_fetch_file_uses_existing_file_in_read_only_directory(download, server, data_directory):
    data_directory.mkdir()
    (data_directory / "play.txt").write_bytes(BODY)
    data_directory.chmod(0o555)
    mtime = data_directory.stat().st_mtime_ns  # the mode does not restrict root
    assert download.fetch_file().read_bytes() == BODY
    assert (server.requests, data_directory.stat().st_mtime_ns) == ([], mtime)


def test_fetch_file_does_not_replace_file_with_wrong_checksum(download, data_directory):
    data_directory.mkdir()
    (data_directory / "play.txt").write_text("mine")
    with raises_minigpt_error(data_directory / "play.txt", "wrong checksum"):
        download.fetch_file()
    assert (data_directory / "play.txt").read_text() == "mine"


def test_fetch_file_discards_download_with_wrong_checksum(download, server, data_directory):
    server.files["/play.txt"] += b"!"
    with raises_minigpt_error(download.url, "wrong checksum"):
        download.fetch_file()
    assert not any(data_directory.iterdir())


@pytest.mark.parametrize("failure", ["missing", "truncated", "no network"])
def test_fetch_file_failure_names_the_remedies(download, server, data_directory, failure):
    with reserve_closed_port() as closed_port_url:
        url = {"missing": f"{server.url}/gone", "no network": closed_port_url}.get(
            failure, download.url
        )
        server.max_body_bytes = 10
        with raises_minigpt_error(url, data_directory / "play.txt", "python-docs"):
            replace(download, url=url).fetch_file()
    assert not any(data_directory.iterdir())


@pytest.mark.parametrize(
    ("name", "clean"), [("mutanabbi", "mutanabbi.txt"), ("shakespeare", "tinyshakespeare.txt")]
)
def test_read_corpus_builds_builtin_corpus_from_pinned_source(
    name, clean, server, external_data_directory, monkeypatch
):
    pinned, corpora = getattr(datasets, name.upper()), external_data_directory / "corpora"
    server.files["/source"] = (corpora / pinned.filename).read_bytes()
    monkeypatch.setattr(datasets, name.upper(), replace(pinned, url=f"{server.url}/source"))
    corpus = read_corpus(name)
    assert corpus.text.encode() == (corpora / clean).read_bytes()
    assert (corpus.name, corpus.is_builtin) == (name, True)
    assert "public domain" in corpus.attribution


def test_clean_poems_joins_hemistichs_and_removes_duplicates():
    source = "وقال أيضا\n a  b\u0651 \nc\nd\ne\nleft over\n\n \na b\nc\n"
    assert datasets.clean_poems(source) == "a b * c\nd * e\n"


def test_load_python_docs_needs_no_download_and_has_no_duplicate_paragraph(data_directory):
    text = read_corpus("python-docs").text
    paragraphs = text.strip("\n").split("\n\n")
    assert len(text) > 200_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert not data_directory.exists()
