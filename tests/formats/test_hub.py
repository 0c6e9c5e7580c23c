"""Loading by hub id, from a mock hub."""

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from minigpt import load
from minigpt.formats import load_tokenizer
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_model, make_lm
from tests.formats.mock_hub import REPO_ID, Response, run_mock_hub
from tests.text.samples import PROSE

OUTAGE = [Response(None)] * 100


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    send = httpx2.Client.send

    def send_to_loopback_only(client, request, **options):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"a request bypassed the mock: {request.url}")
        return send(client, request, **options)

    monkeypatch.setattr(httpx2.Client, "send", send_to_loopback_only)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's backoff
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for feature in "TELEMETRY", "IMPLICIT_TOKEN", "XET":
        monkeypatch.setattr(constants, f"HF_HUB_DISABLE_{feature}", True)
    with run_mock_hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        yield server


def publish_directory(hub, directory):
    hub.files = {path.name: path.read_bytes() for path in directory.iterdir()}


def list_downloads(hub):
    paths = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    return {path.rpartition("/")[2] for path in paths}


def test_load_downloads_only_required_files_and_only_once(hub, lm, directory):
    (directory / "pytorch_model.bin").write_text("gigabytes")
    publish_directory(hub, directory)
    load_tokenizer(REPO_ID)
    assert list_downloads(hub) == {path.name for path in directory.glob("*.json")}
    hub.requests.clear()
    assert_same_model(load(REPO_ID), lm)
    assert list_downloads(hub) == {"model.safetensors"}
    hub.requests.clear()
    assert_same_model(load(REPO_ID), lm)
    assert hub.requests == []


@pytest.mark.parametrize(
    "response", [Response(404), Response(404, "RepoNotFound"), Response(403), Response(503)]
)
def test_load_does_not_depend_on_response_for_absent_file(hub, lm, directory, response):
    publish_directory(hub, directory)
    hub.absent_file_response = response
    assert_same_model(load(REPO_ID), lm)
    hub.requests.clear()
    assert_same_model(load(REPO_ID), lm)
    assert hub.requests == []


@pytest.mark.parametrize("error_code", ["EntryNotFound", "", "RepoNotFound", "RevisionNotFound"])
def test_load_from_mirror_without_file_list(hub, lm, directory, error_code):
    publish_directory(hub, directory)
    hub.absent_file_response, hub.has_file_list = Response(404, error_code), False
    assert_same_model(load(REPO_ID), lm)
    assert list_downloads(hub) == set(hub.files)
    hub.requests.clear()
    assert_same_model(load(REPO_ID), lm)
    assert hub.requests == []


def test_load_rejects_404_for_listed_file(hub, directory):
    publish_directory(hub, directory)
    huggingface_hub.snapshot_download(REPO_ID, ignore_patterns="generation_*", endpoint=hub.url)
    hub.failures = [Response(404)]
    with raises_minigpt_error("answered 404"):
        load(REPO_ID)


def test_load_of_model_cached_by_first_release_makes_no_request(hub, lm, directory, caplog):
    publish_directory(hub, directory)
    for name in "config.json", "tokenizer.json", "model.safetensors":
        huggingface_hub.hf_hub_download(REPO_ID, name)
    hub.requests.clear()
    assert_same_model(load(REPO_ID), lm)
    assert hub.requests == []
    assert caplog.text == ""


def test_load_completes_snapshot_that_has_only_vocabulary(hub, directory):
    publish_directory(hub, directory)
    for name in "config.json", "tokenizer.json":
        huggingface_hub.hf_hub_download(REPO_ID, name)
    load(REPO_ID)
    assert list_downloads(hub) == set(hub.files)


@pytest.mark.parametrize("is_offline", [True, False])
def test_load_from_complete_snapshot_makes_no_request(hub, tmp_path, monkeypatch, is_offline):
    lm, directory = make_lm("bpe"), tmp_path / "model"
    lm.save(directory)
    for name in "tokenizer.json", "tokenizer_config.json":
        (directory / name).unlink()
    lm.tokenizer.backend.model.save(str(directory))
    publish_directory(hub, directory)
    huggingface_hub.snapshot_download(REPO_ID, endpoint=hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    hub.requests.clear()
    assert load(REPO_ID).tokenizer.encode(PROSE) == lm.tokenizer.encode(PROSE)
    assert hub.requests == []


def test_load_uses_cache_without_optional_files_during_outage(hub, lm, directory, caplog):
    publish_directory(hub, directory)
    huggingface_hub.snapshot_download(REPO_ID, ignore_patterns="*_config.json", endpoint=hub.url)
    hub.failures, hub.requests = list(OUTAGE), []
    assert_same_model(load(REPO_ID), lm)
    assert caplog.text.count("using the cached files") == 1
    assert len(set(hub.requests)) == 1  # only one file is retried


def test_load_never_downloads_pickle(hub, directory):
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    publish_directory(hub, directory)
    with raises_minigpt_error(REPO_ID, "pickle"):
        load(REPO_ID)
    assert list_downloads(hub) == {"config.json"}


def test_load_of_unknown_id_names_searched_locations(hub, tmp_path):
    with raises_minigpt_error(
        "'poets/tyni'", f"in {tmp_path} ", tmp_path / "cache", "answered 404"
    ):
        load("poets/tyni")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("status", [429, 503, None])
def test_load_retries_transient_failure(hub, lm, directory, status):
    publish_directory(hub, directory)
    hub.failures = [Response(status)]
    assert_same_model(load(REPO_ID), lm)
    assert hub.failures == []


@pytest.mark.parametrize(
    ("response", "phrases"),
    [
        (Response(403, "GatedRepo"), ["gated", "request access"]),
        (Response(401, "GatedRepo"), ["gated", "hf auth login"]),
        (Response(503), ["answered 503", "try again later"]),
        (Response(None), ["cannot be reached", "check the network"]),
    ],
)
@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_load_reports_persistent_failure(hub, directory, response, phrases, is_partly_cached):
    publish_directory(hub, directory)
    if is_partly_cached:
        load_tokenizer(REPO_ID)
    hub.failures = [response] * 100
    with raises_minigpt_error(repr(REPO_ID), *phrases):
        load(REPO_ID)


def test_load_reports_transfer_error_in_one_line(hub, directory, monkeypatch):
    def fail_transfer(*args, **kwargs):
        raise RuntimeError("Data processing error:\nCAS service error")  # as the Xet client does

    publish_directory(hub, directory)
    monkeypatch.setattr(file_download, "_download_to_tmp_and_move", fail_transfer)
    with raises_minigpt_error("Data processing error: CAS service error"):
        load(REPO_ID)


def test_load_applies_etag_timeout(hub, directory, monkeypatch):
    publish_directory(hub, directory)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.failures = [Response(404, "RepoNotFound", delay_seconds=2)]  # seen only by waiting
    assert load_tokenizer(REPO_ID).kind == "characters"


def test_load_accepts_etag_timeout_beyond_range_of_poll(hub, directory, monkeypatch):
    publish_directory(hub, directory)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    assert load_tokenizer(REPO_ID).kind == "characters"


def test_load_in_offline_mode_makes_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with raises_minigpt_error("cannot be reached", "HF_HUB_OFFLINE"):
        load(REPO_ID)
    assert hub.requests == []


@pytest.mark.parametrize(
    "name", ["runs/typo", "./typo", "a/b/c", "typo.safetensors", "نموذج", "~no-such-user", ""]
)
def test_load_never_sends_mistyped_path_to_hub(hub, tmp_path, name):
    (tmp_path / "runs").mkdir()
    with raises_minigpt_error(
        f"no model at {tmp_path / name};" if name else "must be a name or a path"
    ):
        load(name)
    assert hub.requests == []
