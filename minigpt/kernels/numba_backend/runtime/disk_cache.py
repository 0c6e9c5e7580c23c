"""The cache of compiled kernels. An entry is used only if it is intact and its sources match."""

import hashlib
import logging
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
import numpy as np

from minigpt.kernels.numba_backend.runtime.cpu_features import BOUNDS_CHECK, CPU_NAME, FEATURES
from minigpt.kernels.source_snapshot import SOURCES_AT_IMPORT, stat_sources

logger = logging.getLogger(__name__)

DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True)
class CacheFile:
    """A SHA-256 of the kernel sources, the filename and the payload, followed by the payload."""

    filename: str

    def read(self, directory: Path) -> bytes | None:
        with suppress(OSError):
            contents = (directory / self.filename).read_bytes()
            digest, payload = contents[:DIGEST_SIZE], contents[DIGEST_SIZE:]
            if digest == self._compute_digest(payload):
                return payload
        self.log_miss()
        return None

    def log_miss(self) -> None:
        _log_compilation()

    def write(self, directory: Path, payload: bytes) -> None:
        temp_path = directory / f"{self.filename}.{uuid.uuid4().hex[:8]}.tmp"
        with suppress(OSError):  # a full disk only makes the next run compile again
            try:
                temp_path.write_bytes(self._compute_digest(payload) + payload)
                temp_path.replace(directory / self.filename)
            finally:
                temp_path.unlink(missing_ok=True)

    def _compute_digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(_compute_source_hash() + self.filename.encode() + payload).digest()


def find_entry(function: Callable[..., None]) -> CacheFile | None:
    """Return None if the source hash does not describe the code that this process has loaded."""
    if not function.__module__.startswith("minigpt.kernels."):
        return None
    _compute_source_hash()  # first, so that the comparison also covers the time of hashing
    if stat_sources() != SOURCES_AT_IMPORT:
        _log_compilation()
        return None
    module_name = function.__module__.rpartition(".")[2]
    target = sys.implementation.cache_tag, CPU_NAME, sorted(FEATURES), BOUNDS_CHECK
    return CacheFile(f"{module_name}.{function.__qualname__}.{_hash_repr(target)}.kernel")


def get_unique_name(function: Any) -> str:
    """Return the function's name, with a hash of its origin and closure if a factory made it."""
    if "<locals>" not in function.__code__.co_qualname:
        return str(function.__name__)
    return f"{function.__name__}_{_hash_repr(_describe_value(function))}"


def _describe_value(value: object) -> object:
    """Return something whose `repr` identifies `value`, and is the same in every process."""
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        origin = value.__module__, value.__code__.co_qualname, value.__code__.co_firstlineno
        return origin, _describe_value([cells, value.__defaults__])
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


@cache
def _log_compilation() -> None:
    logger.info("compiling kernels for this processor, which takes some seconds the first time")


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


@cache
def _compute_source_hash() -> bytes:
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    for path in SOURCES_AT_IMPORT:
        with suppress(OSError):  # then `stat_sources` differs too
            digest.update(Path(path).read_bytes())
    return digest.digest()
