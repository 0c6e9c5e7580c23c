"""Safetensors files: the header's length in 8 bytes, a JSON header, then the tensors' data."""

import json
import weakref
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
lazy import ml_dtypes

from minigpt.errors import MinigptError
from minigpt.formats.atomic_write import write_atomically
from minigpt.kernels import Array, Shape, zeros

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOAT_DTYPES = frozendict(F64="float64", F32="float32", F16="float16", BF16="bfloat16")
NUMPY_DTYPES = FLOAT_DTYPES | {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's limit
METADATA_KEY = "__metadata__"


class TensorFile:
    """A safetensors file whose header is read on opening, and each tensor on demand.

    The library validates the file. This class reads it, directly into aligned memory.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise MinigptError(f"no file {self.path.absolute()}; give a .safetensors file")
        # Kept open, so that all tensors come from one file even if a training run replaces it.
        self._file = self.path.open("rb")
        weakref.finalize(self, self._file.close)
        try:
            safe_open(self.path, "numpy", backend="pread")
        except SafetensorError as error:
            raise MinigptError(f"{self.path} {self._describe_invalid_file(error)}") from None
        header = _read_header(self._file)
        self.metadata: dict[str, str] = header.pop(METADATA_KEY, None) or {}
        data_start = self._file.tell()
        self._offsets = {name: data_start + header[name]["data_offsets"][0] for name in header}
        names = sorted(header, key=self._offsets.__getitem__)
        self.shapes: dict[str, Shape] = {name: tuple(header[name]["shape"]) for name in names}
        self.dtypes: dict[str, str] = {name: header[name]["dtype"] for name in names}  # "F32"

    def read(self, name: str) -> Array:
        """Return a new array that holds the tensor in its stored dtype."""
        dtype = self._get_dtype(name)
        array = zeros(self.shapes[name], dtype)
        self.read_into(name, array)
        return array

    def read_into(self, name: str, out: Array) -> None:
        """Fill `out`, without an intermediate copy if it is contiguous and has the stored dtype."""
        if out.dtype != self._get_dtype(name) or not out.flags.c_contiguous:
            out[...] = self.read(name)
            return
        self._file.seek(self._offsets[name])
        if self._file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
            raise MinigptError(f"{self.path} was truncated while it was read; try again")

    def _get_dtype(self, name: str) -> np.dtype:
        if name not in self.dtypes:
            raise MinigptError(f"{self.path}: tensor {name!r} is missing")
        if (dtype := self.dtypes[name]) not in NUMPY_DTYPES:
            raise MinigptError(f"{self.path}: tensor {name!r} is {dtype}; convert it to float32")
        return get_numpy_dtype(NUMPY_DTYPES[dtype])

    def _describe_invalid_file(self, error: SafetensorError) -> str:
        signature, size = self._file.read(64), self.path.stat().st_size
        if not signature:
            return "is empty; copy or download it again"
        if signature.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
        if size <= LENGTH_BYTES or signature[LENGTH_BYTES:].startswith(b"{"):
            if size >= (expected_size := _get_expected_size(self._file, size)):
                return f"is corrupt ({error}); copy or download it again"
            return (
                f"is truncated: it has {size:,} bytes, expected at least {expected_size:,}; "
                "copy or download it again"
            )
        if signature.startswith(b"GGUF"):
            return "is a GGUF file, which minigpt only writes; use the model that it was made from"
        if signature.startswith((b"PK", b"\x80")) or self.path.suffix in PICKLE_SUFFIXES:
            return format_pickle_error(self.path)
        return "is not a safetensors file; give a model directory or its .safetensors file"


def write_tensors(
    path: str | PathLike[str],
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file atomically. Equal arguments give equal bytes."""
    # safetensors writes an array's raw memory, which is wrong for a transposed or sliced one.
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temp_path:
        try:
            save_file(contiguous_arrays, temp_path, dict(metadata) if metadata else None)
        except SafetensorError as error:  # such as a full disk
            raise OSError(str(error)) from error
        if metadata:
            _sort_metadata(temp_path)


def get_numpy_dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def format_pickle_error(path: Path) -> str:
    """Return the text that follows a pickle's name in an error, with code that converts it.

    The code also unwraps a training checkpoint, and keeps nanoGPT's `model_args` as metadata.
    """
    output_path = path.with_name("model.safetensors")
    while output_path.exists():
        output_path = output_path.with_stem(output_path.stem + "-converted")
    return (
        "is a pickle, which could run code, so minigpt never opens it; convert it with: "
        "import json, torch, safetensors.torch; "
        f"c = torch.load({str(path)!r}, map_location='cpu', weights_only=True); "
        "safetensors.torch.save_file({k: v.contiguous().clone() "
        "for k, v in c.get('model', c.get('model_state_dict', c)).items()}, "
        f"{str(output_path)!r}, {{'format': 'pt', 'model_args': json.dumps(c.get('model_args'))}})"
    )


def _read_header_length(file: BinaryIO) -> int:
    file.seek(0)
    return int.from_bytes(file.read(LENGTH_BYTES), "little")


def _read_header(file: BinaryIO) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(file.read(_read_header_length(file)))
    return header


def _get_expected_size(file: BinaryIO, size: int) -> int:
    """Return the least size in bytes that the header implies, or 0 if the header is corrupt."""
    header_end = LENGTH_BYTES + _read_header_length(file)
    if header_end > size:
        return header_end if header_end <= MAX_HEADER_BYTES else 0
    try:
        entries = [entry for name, entry in _read_header(file).items() if name != METADATA_KEY]
        return header_end + max(int(entry["data_offsets"][1]) for entry in entries)
    except ValueError, LookupError, TypeError, RecursionError:
        return 0


def _sort_metadata(path: Path) -> None:
    """Rewrite the header in place, since safetensors writes metadata keys in random order."""
    with path.open("rb+") as file:
        header = _read_header(file)
        header_length = file.tell() - LENGTH_BYTES
        header[METADATA_KEY] = dict(sorted(header[METADATA_KEY].items()))
        file.seek(LENGTH_BYTES)
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":"))
        file.write(text.encode().ljust(header_length))
