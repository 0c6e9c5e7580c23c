"""Atomic writes by rename: after any failure, a reader finds the complete old or new file."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from minigpt.errors import MinigptError

TEMP_PREFIX, TEMP_SUFFIX = ".minigpt-", ".partial"


@contextmanager
def write_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if no exception is raised."""
    path = Path(path)
    _check_replaceable(path)
    with _create_temp_directory(path.parent, path) as temp_directory:
        temp_path = temp_directory / path.name
        temp_path.touch()
        default_mode = temp_path.stat().st_mode  # from the umask; safetensors would set 0600
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())  # otherwise a power failure could persist only the rename
        temp_path.chmod(default_mode)
        _replace_file(temp_path, path)


@contextmanager
def write_directory_atomically(directory: str | PathLike[str]) -> Iterator[Path]:
    """Yield an empty directory to fill, then move its files into `directory`. Other files stay."""
    directory = Path(directory)
    exists = directory.exists()
    if exists and not directory.is_dir():
        raise MinigptError(f"{directory} is a file, not a directory; choose another name")
    parent = directory if exists else directory.parent
    with _create_temp_directory(parent, directory) as temp_directory:
        staging_directory = temp_directory / "files"  # unlike its parent, it follows the umask
        staging_directory.mkdir()
        yield staging_directory
        if not exists:
            staging_directory.rename(directory)
            return
        filenames = sorted(path.name for path in staging_directory.iterdir())
        for filename in filenames:
            _check_replaceable(directory / filename)
        for filename in filenames:
            _replace_file(staging_directory / filename, directory / filename)


def remove_temp_files(directory: str | PathLike[str]) -> None:
    """Remove what a killed writer left in `directory`, to which no other process may be writing."""
    for temp_directory in Path(directory).glob(f"{TEMP_PREFIX}*{TEMP_SUFFIX}"):
        shutil.rmtree(temp_directory, ignore_errors=True)


@contextmanager
def _create_temp_directory(parent: Path, target: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`. On failure, also remove any ancestors created here."""
    new_ancestors = [path for path in (parent, *parent.parents) if not path.exists()]
    try:
        if new_ancestors:
            parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(TEMP_SUFFIX, TEMP_PREFIX, parent) as temp_directory:
            yield Path(temp_directory)
    except OSError as error:  # report the target's path, not the temporary one
        raise OSError(
            error.errno or errno.EIO, error.strerror or str(error), str(target)
        ) from error
    finally:
        for ancestor in new_ancestors:
            with suppress(OSError):  # it is empty only after a failure
                ancestor.rmdir()


def _replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and keep the permissions of an existing `target`."""
    if target.exists():
        shutil.copymode(target, source)
    source.replace(target)


def _check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise MinigptError(f"{path} exists and is not a regular file; choose another name")
