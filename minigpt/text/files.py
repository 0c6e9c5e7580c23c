"""File access for corpora: strict decoding, and a directory listing in a portable order."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from minigpt.errors import MinigptError
from minigpt.validation import format_option, reject_value

type FileId = tuple[int, int]  # device and inode: equal for every link to a file

MAX_CORPUS_BYTES = 10**9
BINARY_SIGNATURES = frozendict(
    {
        b"%PDF-": "a PDF",
        b"PK\x03\x04": "a .docx, .xlsx or another zip archive",
        b"{\\rtf": "an RTF file",
        b"\x1f\x8b\x08": "a gzip archive",
        b"PAR1\x15": "a Parquet file",
    }
)


def decode_file(path: Path, encoding: str | None) -> str:
    """Return the content of `path` without its BOM. `encoding` is UTF-8 by default, not guessed."""
    encoding = encoding or "UTF-8"
    with path.open("rb") as file:
        data = file.read(path.stat().st_size or MAX_CORPUS_BYTES + 1)  # a pipe has no size
    check_corpus_size(path, len(data))
    for signature, file_type in BINARY_SIGNATURES.items():
        if data.startswith(signature):
            raise MinigptError(f"{path} is not text but {file_type}; convert it to text first")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        _reject_encoding(path, encoding, f"byte 0x{data[error.start]:02x}", error.start)
    except LookupError, ValueError, TypeError:
        reject_value("encoding", encoding, "a text encoding such as utf-16 or cp1256")
    del data
    if (index := text.find("\0")) >= 0:
        _reject_encoding(path, encoding, "a NUL", len(text[:index].encode(encoding)))
    return text.removeprefix("\N{BYTE ORDER MARK}")


def check_corpus_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_CORPUS_BYTES:
        raise MinigptError(
            f"{path} has {byte_count:,} bytes, over the limit of {MAX_CORPUS_BYTES / 1e9:g} GB; "
            "use part of it"
        )


def count_bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def list_files(directory: Path, exclude: Collection[Path] = ()) -> list[Path]:
    """Return the files under `directory`, sorted by code point on every platform.

    Hidden entries, links to directories, run directories and `exclude` are skipped.
    """
    excluded_ids = set(map(get_file_id, _expand_exclusions(exclude, directory)))
    files = [
        file
        for file in _walk_files(directory)
        if not excluded_ids or get_file_id(file) not in excluded_ids
    ]
    # Path objects compare case-insensitively on Windows, and macOS may decompose file names.
    return sorted(files, key=lambda file: (_normalize_parts(file), file.parts))


def is_run_directory(path: Path) -> bool:
    """Return whether `path` holds a training checkpoint or a saved model."""
    has_model = (path / "model.safetensors").exists() and (path / "config.json").exists()
    return has_model or (path / "state.safetensors").exists()


def get_file_id(path: Path) -> FileId:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MinigptError(f"cannot read {error.filename or path}: {error.strerror}") from None


def raise_error(error: OSError) -> NoReturn:
    """The `on_error` of `Path.walk`, which by default skips an unreadable directory silently."""
    raise error


def _walk_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, filenames in directory.walk(on_error=raise_error):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and not is_run_directory(parent / name)
        ]
        files = (parent / name for name in filenames if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _expand_exclusions(exclude: Collection[Path], directory: Path) -> Iterator[Path]:
    """Yield the files in `exclude`. A parent of `directory` does not exclude its content."""
    for path in exclude:
        if path.is_file():
            yield path
        elif path.is_dir() and not directory.resolve().is_relative_to(path.resolve()):
            yield from _walk_files(path)


def _normalize_parts(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _reject_encoding(path: Path, encoding: str, cause: str, offset: int) -> NoReturn:
    raise MinigptError(
        f"{path} is not text in {encoding}: it has {cause} at byte offset {offset}; "
        f"set {format_option('encoding')} to its encoding (utf-16, cp1256, cp1252...)"
    ) from None
