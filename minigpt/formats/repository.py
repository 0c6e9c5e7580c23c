"""The location of a model's files: a local directory, or a repository on the Hugging Face hub."""

import json
import logging
import re
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

lazy import httpx2
lazy import huggingface_hub as hub
lazy import huggingface_hub.constants as hub_constants
lazy import huggingface_hub.errors as hub_errors
lazy from huggingface_hub.utils.tqdm import disable_progress_bars

from minigpt.errors import MinigptError
from minigpt.formats.safetensors_io import PICKLE_SUFFIXES
from minigpt.validation import validate_path

logger = logging.getLogger(__name__)

CONFIG_FILENAME = "config.json"
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
MODEL_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", *PICKLE_SUFFIXES)
MAX_TIMEOUT_SECONDS = 2**31 // 1000  # `poll` takes milliseconds as a C int


class LocalRepository:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def find_file(self, *filenames: str) -> Path | None:
        """Return the path of the first of `filenames` that exists."""
        paths = (self.path / filename for filename in filenames)
        return next((path for path in paths if path.is_file()), None)

    def find_optional_file(self, filename: str) -> Path | None:
        """Like `find_file`, for a file without which the model can still load."""
        return self.find_file(filename)

    def has_file(self, filename: str) -> bool:
        return (self.path / filename).is_file()

    def require_file(self, filename: str) -> Path:
        if (path := self.find_file(filename)) is None:
            raise MinigptError(f"{self} has no {filename}; is it a complete model directory?")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """Return the JSON object in a file, or an empty one if the file does not exist."""
        if (path := self.find_optional_file(filename)) is None:
            return {}
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise MinigptError(f"{path} is not valid JSON ({error}); copy it again") from None
        if not isinstance(fields, dict):
            raise MinigptError(f"{path} is not a JSON object; copy it again")
        return fields


class HubUnreachableError(MinigptError):
    """The network is down, or HF_HUB_OFFLINE is set."""


class HubRepository(LocalRepository):
    """One commit's snapshot in the hub cache, into which each file is downloaded on first use.

    `huggingface_hub` does the cache lookups, retries and timeouts. The commit's file list is cached
    before any file but the config, so an absent file is not requested: mirrors differ in how they
    report one.
    """

    def __init__(self, repo_id: str) -> None:
        # A huge HF_HUB_ETAG_TIMEOUT means "no timeout", but httpx2 raises OverflowError for it.
        timeout = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        hub.constants.HF_HUB_ETAG_TIMEOUT = timeout
        self.repo_id = repo_id
        self._connection_error: HubUnreachableError | None = None
        self._has_requested_file_list = False
        try:
            cached_path = hub.try_to_load_from_cache(repo_id, CONFIG_FILENAME)
        except hub_errors.HFValidationError as error:
            raise self._translate_hub_error(error) from error
        config_path = Path(cached_path) if isinstance(cached_path, str) else None
        if (config_path := config_path or self._download_file(CONFIG_FILENAME, "main")) is None:
            raise MinigptError(f"{repo_id} on the hub has no {CONFIG_FILENAME}; is it a model?")
        super().__init__(config_path.parent)
        self.commit = self.path.name
        self._file_list = self._read_file_list()

    def __str__(self) -> str:
        return self.repo_id

    def find_file(self, *filenames: str) -> Path | None:
        if cached_path := super().find_file(*filenames):
            return cached_path
        for filename in filenames:
            if self._may_have_file(filename) and (
                path := self._download_file(filename, self.commit)
            ):
                return path
        return None

    def find_optional_file(self, filename: str) -> Path | None:
        """Without a network, a file that is not cached counts as absent, as in transformers."""
        if self._is_minimal_snapshot():
            return super().find_file(filename)
        is_first_error = self._connection_error is None
        try:
            return self.find_file(filename)
        except HubUnreachableError:
            if is_first_error:
                logger.warning("the hub cannot be reached; using the cached files of %s", self)
            return None

    def has_file(self, filename: str) -> bool:
        """Return whether the repository has a file, without downloading it."""
        if super().has_file(filename):
            return True
        try:
            return self._may_have_file(filename) and hub.HfApi().file_exists(
                self.repo_id, filename, revision=self.commit
            )
        except (httpx2.HTTPError, ConnectionError) as error:
            raise self._translate_hub_error(error) from error

    def _is_minimal_snapshot(self) -> bool:
        """Whether this is a GPT-2 as minigpt 0.1 cached it: a vocabulary, but no file list."""
        if self._has_requested_file_list or self._file_list is not None:
            return False
        local = LocalRepository(self.path)
        is_gpt2 = local.read_json(CONFIG_FILENAME).get("model_type", "gpt2") == "gpt2"
        return is_gpt2 and local.find_file("tokenizer.json", "merges.txt") is not None

    def _may_have_file(self, filename: str) -> bool:
        """Return False if the cache records a 404 for the file, or the file list lacks it."""
        if hub.try_to_load_from_cache(self.repo_id, filename, revision=self.commit) is not None:
            return False
        if self._file_list is None and not self._has_requested_file_list:
            self._has_requested_file_list = True
            # This is the only call that caches the list. If it fails, each file is requested.
            with suppress(httpx2.HTTPError, OSError), disable_progress_bars():
                hub.snapshot_download(
                    self.repo_id, revision=self.commit, allow_patterns=CONFIG_FILENAME
                )
            self._file_list = self._read_file_list()
        return self._file_list is None or filename in self._file_list

    def _read_file_list(self) -> set[str] | None:
        try:
            files = hub.get_cached_repo_tree(self.repo_id, revision=self.commit)
        except hub_errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}

    def _download_file(self, filename: str, revision: str) -> Path | None:
        if self._connection_error:  # do not repeat the retries for each remaining file
            raise self._connection_error
        try:
            return Path(hub.hf_hub_download(self.repo_id, filename, revision=revision))
        except Exception as error:  # the Xet client raises builtin types such as RuntimeError
            if revision == "main":  # here a 404 may also mean that the repository does not exist
                if isinstance(error, hub_errors.RemoteEntryNotFoundError):
                    return None
            elif self._file_list is None and _is_404(error):
                return None
            translated_error = self._translate_hub_error(error)
            if isinstance(translated_error, HubUnreachableError):
                self._connection_error = translated_error
            raise translated_error from error

    def _translate_hub_error(self, error: BaseException) -> MinigptError:
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        reason = " ".join(str(error).split()) or type(error).__name__
        error_class, hint = MinigptError, "try again"
        match error:
            case hub_errors.GatedRepoError():
                reason = "the repository is gated"
                hint = "request access on its hub page, then run `hf auth login`"
            case hub_errors.RepositoryNotFoundError():
                reason = f"the hub answered {error.response.status_code}"
                hint = "check the name, or run `hf auth login` if the repository is private"
            case hub_errors.HfHubHTTPError():
                response = error.response
                message = " ".join((error.server_message or response.reason_phrase).split())
                reason = f"the hub answered {response.status_code} ({message})"
                hint = "check HF_TOKEN" if response.status_code in (401, 403) else "try again later"
            case hub_errors.HFValidationError():
                hint = "check the name"
            case hub_errors.OfflineModeIsEnabled():
                reason, hint = "the hub cannot be reached in offline mode", "unset HF_HUB_OFFLINE"
                error_class = HubUnreachableError
            case httpx2.TransportError():
                reason, hint = f"the hub cannot be reached ({reason})", "check the network"
                error_class = HubUnreachableError
        return error_class(
            f"no complete model {self.repo_id!r} in {Path.cwd()} or in the cache "
            f"{hub_constants.HF_HUB_CACHE}, and the download failed: {reason.rstrip('.')}; {hint}"
        )


def _is_404(error: Exception) -> bool:
    """A mirror may report an absent file with another error code than the hub's, or with none."""
    return any(
        isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404
        for cause in (error, error.__cause__)
    )


class ModelPath(NamedTuple):
    repository: LocalRepository
    file_path: Path | None = None  # set if the user named one file in the repository


def resolve_model_path(model: str | PathLike[str]) -> ModelPath:
    """Resolve a directory, a file or a hub id. A mistyped local path is never sent to the hub."""
    path = validate_path("model", model)
    if path.is_dir():
        return ModelPath(LocalRepository(path))
    if path.is_file():
        return ModelPath(LocalRepository(path.parent), path)
    is_hub_id = isinstance(model, str) and HUB_ID_PATTERN.fullmatch(model)
    if is_hub_id and path.suffix not in MODEL_FILE_SUFFIXES and not Path(path.parts[0]).exists():
        return ModelPath(HubRepository(str(model)))
    raise MinigptError(
        f"no model at {path.absolute()}; give a model directory, a .safetensors file or a hub id"
    )
