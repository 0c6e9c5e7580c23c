"""Trace files: safetensors, `.npz`, or a directory with one `.npy` or raw file for each tensor."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath
from tokenize import TokenError
from typing import IO, Literal, NamedTuple

import numpy as np

from minigpt.errors import MinigptError
from minigpt.formats import TensorFile, write_atomically, write_tensors
from minigpt.formats.safetensors_io import LENGTH_BYTES, get_numpy_dtype
from minigpt.kernels import Array, Shape
from minigpt.validation import validate_path

ORDER_KEY = "order"  # in a trace's metadata: the names of its tensors, as a JSON list
NPZ_COMMENT = b"minigpt trace"  # marks an archive whose members are in execution order
MAX_NPY_HEADER_BYTES = 10_000  # NumPy's own limit; a plain array's header has 128
ZIP_SIGNATURE, PICKLE_SIGNATURE, NPY_SIGNATURE = b"PK\x03\x04", b"\x80", b"\x93NUMPY"

# A raw file has no header, so its suffix gives the dtype. `ids.bin` is int32.
RAW_DTYPES = frozendict(
    {".bin": "float32", ".bf16": "bfloat16", ".i32": "int32", ".i64": "int64"}
    | {f".f{bits}": f"float{bits}" for bits in (16, 32, 64)}
)
_FORMAT_REMEDY = "write the tensors as .safetensors, as .npz, or as a directory of .npy files"
_PICKLE_ERROR = "is a pickle, which could run code, so minigpt never opens it"

type TraceFile = TensorFile | ArrayFiles


class _Member(NamedTuple):
    """A file in a directory or in an archive."""

    filename: str
    size: int
    open: Callable[[], IO[bytes]]


class _Header(NamedTuple):
    shape: Shape
    dtype: np.dtype
    order: Literal["C", "F"]
    data_offset: int


class ArrayFiles:
    """One file for each tensor, with `TensorFile`'s interface. Tensors are read on demand."""

    def __init__(self, path: Path, members: list[_Member], is_ordered: bool = False) -> None:
        self.path = path
        self._members: dict[str, _Member] = {}
        self._headers: dict[str, _Header] = {}
        for member in members:
            filename = PurePosixPath(member.filename)
            # macOS puts a hidden `._NAME` beside each file that it copies or archives.
            if filename.name.startswith(".") or filename.suffix not in {".npy", *RAW_DTYPES}:
                continue
            name = member.filename.removesuffix(filename.suffix)
            if other := self._members.get(name):
                raise MinigptError(f"{path} has {other.filename} and {filename}; remove one")
            with self._open_member(member) as stream:
                self._members[name], self._headers[name] = member, _read_header(stream, member)
        if not self._members:
            raise MinigptError(f"{path} has no file NAME.npy or NAME.bin; {_FORMAT_REMEDY}")
        self.shapes = {name: header.shape for name, header in self._headers.items()}
        self.metadata = {ORDER_KEY: json.dumps(list(self.shapes))} if is_ordered else {}

    def read(self, name: str) -> Array:
        header = self._headers[name]
        with self._open_member(self._members[name]) as stream:
            stream.read(header.data_offset)
            flat = np.frombuffer(stream.read(), header.dtype)
            return flat.reshape(header.shape, order=header.order)

    @contextmanager
    def _open_member(self, member: _Member) -> Iterator[IO[bytes]]:
        location = f"{member.filename} in {self.path}"
        try:
            with member.open() as stream:
                yield stream
        except MinigptError as error:
            raise MinigptError(f"{location} {error}") from None
        except _CORRUPTION_ERRORS as error:
            reason = str(error).partition("\n")[0][:100]
            raise MinigptError(f"{location} is corrupt ({reason}); write it again") from None


# What zipfile raises for a damaged or encrypted member, and NumPy for an invalid header.
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, TokenError),
)


def open_trace(path: Path) -> TraceFile:
    """Open tensors in any of the formats, which a file's first bytes identify."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file())
        members = [_Member(f.name, f.stat().st_size, partial(_open_binary, f)) for f in files]
        return ArrayFiles(path, members)
    if not path.is_file():
        raise MinigptError(f"no file or directory {path.absolute()}")
    with path.open("rb") as file:
        signature = file.read(LENGTH_BYTES + 1)
    if signature.startswith(ZIP_SIGNATURE):
        return _open_archive(path)
    if signature[LENGTH_BYTES:] in (b"{", b""):  # `TensorFile` explains an empty or truncated one
        return TensorFile(path)
    if signature.startswith(NPY_SIGNATURE):
        raise MinigptError(f"{path} is a single array; give its directory, with a file per tensor")
    reason = _PICKLE_ERROR if signature.startswith(PICKLE_SIGNATURE) else "has an unknown format"
    raise MinigptError(f"{path} {reason}; {_FORMAT_REMEDY}")


def write_trace(path: str | PathLike[str], tensors: Mapping[str, Array]) -> None:
    """Write `tensors` in order, as safetensors or `.npz`. Only an existing trace is overwritten."""
    path = validate_path("path", path)
    if path.exists() and not _is_trace(path):
        raise MinigptError(f"{path} exists and is not a trace; choose another file")
    if path.suffix != ".npz":
        write_tensors(path, tensors, {ORDER_KEY: json.dumps(list(tensors))})
        return
    with write_atomically(path) as temp_path:
        np.savez(temp_path, allow_pickle=False, **tensors)
        with zipfile.ZipFile(temp_path, "a") as archive:
            archive.comment = NPZ_COMMENT


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _is_trace(path: Path) -> bool:
    try:
        return ORDER_KEY in open_trace(path).metadata
    except MinigptError:
        return False


def _open_archive(path: Path) -> ArrayFiles:
    try:
        archive = zipfile.ZipFile(path)
    except _CORRUPTION_ERRORS as error:
        raise MinigptError(f"{path} is truncated or corrupt ({error}); write it again") from None
    if any(filename.endswith("/data.pkl") for filename in archive.namelist()):  # `torch.save`
        raise MinigptError(f"{path} {_PICKLE_ERROR}; {_FORMAT_REMEDY}")
    members = [
        _Member(entry.filename, entry.file_size, partial(archive.open, entry))
        for entry in archive.infolist()
    ]
    return ArrayFiles(path, members, is_ordered=archive.comment == NPZ_COMMENT)


def _read_header(stream: IO[bytes], member: _Member) -> _Header:
    """Parse the start of a `.npy` file, or infer a raw file's length. Errors omit the subject."""
    start, filename = stream.read(MAX_NPY_HEADER_BYTES), PurePosixPath(member.filename)
    if start.startswith(ZIP_SIGNATURE):
        raise MinigptError(f"is an archive or a pickle, not one array; {_FORMAT_REMEDY}")
    if filename.suffix == ".npy" or start.startswith(NPY_SIGNATURE):
        header = _parse_npy_header(start)
    else:
        is_ids = filename.suffix == ".bin" and filename.stem in ("ids", "input_ids")
        dtype = get_numpy_dtype("int32" if is_ids else RAW_DTYPES[filename.suffix])
        header = _Header((-(-member.size // dtype.itemsize),), dtype, "C", 0)
    expected_size = header.data_offset + math.prod(header.shape) * header.dtype.itemsize
    if member.size != expected_size:
        raise MinigptError(
            f"has {member.size:,} bytes, expected {expected_size:,} for {header.dtype.name} of "
            f"shape {header.shape}; write it again, as one array in a file opened in binary mode"
        )
    return header


def _parse_npy_header(start: bytes) -> _Header:
    if not start.startswith(NPY_SIGNATURE):
        reason = _PICKLE_ERROR if start.startswith(PICKLE_SIGNATURE) else "has no .npy header"
        raise MinigptError(f"{reason}; use numpy.save, or the suffix .bin for raw float32")
    stream, npy = io.BytesIO(start), np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_fields = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_fields(stream)  # raises if it is longer than `start`
    if dtype.hasobject:
        raise MinigptError(f"{_PICKLE_ERROR}; save each tensor as its own numeric array")
    if dtype == np.dtype("V2"):  # what `numpy.save` records for the bfloat16 of JAX and ml_dtypes
        dtype = get_numpy_dtype("bfloat16")
    return _Header(shape, dtype, "F" if is_fortran_order else "C", stream.tell())


def read_numbers(file: TraceFile, name: str) -> Array:
    """Read a numeric tensor. A `.npy` file can also hold strings or records."""
    array = file.read(name)
    if not np.can_cast(array.dtype, np.complex128, "same_kind"):
        raise MinigptError(f"{file.path}: tensor {name!r} is {array.dtype}; convert it to float32")
    return array
