"""The formats, names and shapes in which a port may write its tensors, and invalid files."""

import io
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from minigpt import MinigptError, verify
from minigpt.formats import write_tensors
from tests.verify.injected_mistakes import IDS, create_model

MODEL = create_model("llama")
MATRIX = np.ones((len(IDS), 13), np.float32)  # the shape of the logits


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tensors():
    return verify.trace(MODEL, IDS, internals=True)


def write_npz(tensors, save=np.savez):
    with Path("port").open("wb") as file:
        save(file, **tensors)


def write_directory(tensors, suffix=".npy"):
    Path("port").mkdir()
    Path("port/._ids.npy").write_bytes(b"\0\5\26\7")  # as macOS leaves
    Path("port/notes.txt").write_text("not a tensor")
    for name, array in tensors.items():
        if suffix == ".npy":
            np.save(f"port/{name}.npy", array)
        elif name == "ids":
            array.astype(np.int32).tofile("port/ids.bin")
        else:
            array.astype(np.float64 if suffix == ".f64" else np.float32).tofile(
                f"port/{name}{suffix}"
            )


def map_arrays(function):
    return lambda tensors: write_npz({name: function(x) for name, x in tensors.items()})


def map_names(function):
    return lambda tensors: write_npz({function(name): x for name, x in tensors.items()})


def add_prefix(name):
    return {"ids": "input_ids", "logits": "lm_head"}.get(name) or (
        name.replace("grad.", "grad._orig_mod.model.") if "grad." in name else f"model.{name}"
    )


WRITERS = {
    "npz": write_npz,
    "compressed npz": lambda tensors: write_npz(tensors, np.savez_compressed),
    "npy files": write_directory,
    "raw float32": lambda tensors: write_directory(tensors, ".bin"),
    "raw float64": lambda tensors: write_directory(tensors, ".f64"),
    "flat": map_arrays(np.ravel),
    "Fortran order": map_arrays(np.asfortranarray),
    "big-endian floats": map_arrays(lambda x: x.astype(">f8")),
    "prefixes": map_names(add_prefix),
    "slashes": map_names(lambda name: name.replace(".", "/")),
    "grad suffix": map_names(lambda name: f"{name[5:]}.grad" if "grad." in name else name),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_diagnose_and_diff_read_every_form(tensors, write):
    write(tensors)
    diagnosis = verify.diagnose(MODEL, "port")
    assert (diagnosis.faults, diagnosis.ignored_names) == ([], [])
    assert set(diagnosis.compared_names) == tensors.keys() - {"ids"}
    verify.write_trace("expected.npz", tensors)
    assert [(c.name, c.error) for c in verify.diff("expected.npz", "port")] == [
        (name, 0) for name in tensors
    ]


def test_diagnose_reads_bfloat16_saved_by_numpy(tensors):
    write_npz({"ids": IDS, "logits": tensors["logits"].astype(ml_dtypes.bfloat16), "text": "abc"})
    diagnosis = verify.diagnose(MODEL, "port")
    assert (diagnosis.faults, diagnosis.precision) == ([], "bfloat16")


@pytest.mark.parametrize("is_flat", [False, True])
def test_diagnose_reads_out_in_gradients(tensors, is_flat):
    port = {k: x.T if k.endswith("proj.weight") else x for k, x in tensors.items()}
    write_npz({name: x.ravel() if is_flat else x for name, x in port.items()})
    assert verify.diagnose(MODEL, "port").faults == []


def test_diagnose_reads_last_position_alone(tensors):
    write_npz(
        {"ids": IDS, "layers.0": tensors["layers.0"][0, -1], "logits": tensors["logits"][:, -1]}
    )
    assert verify.diagnose(MODEL, "port").faults == []
    write_npz({"ids": IDS, "embed_tokens": tensors["embed_tokens"][0, 0]})
    assert "at position 10," in verify.diagnose(MODEL, "port").faults[0].description


def encode_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def write_archive(content):
    with zipfile.ZipFile("port", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ids.npy", encode_npy(IDS))
        archive.writestr("logits.npy", content)


def write_raw(content, filename="logits.bin"):
    write_directory({"ids": IDS, "norm": np.ones((len(IDS), 24))})
    Path("port", filename).write_bytes(content)


def corrupt_archive(edit):
    write_npz({"ids": IDS, "logits": MATRIX})
    Path("port").write_bytes(edit(Path("port").read_bytes()))


HUGE_SHAPE = encode_npy(MATRIX).replace(b"(11, 13), }" + b" " * 12, b"(11, 13000000000000), }")
INVALID_FILES = {
    "pickle": (lambda: Path("port").write_bytes(pickle.dumps({"ids": IDS})), "is a pickle"),
    "torch.save": (lambda: torch.save({"ids": torch.tensor(IDS)}, "port"), "is a pickle"),
    "object array": (lambda: write_npz({"arr_0": {"ids": IDS}}), "arr_0.npy in port is a pickle"),
    "zip as raw": (lambda: write_raw(b"PK\3\4" + bytes(100)), "an archive or a pickle"),
    "one array": (lambda: Path("port").write_bytes(encode_npy(MATRIX)), "give its directory"),
    "text": (lambda: Path("port").write_text("ids: 1, 2, 3"), "unknown format"),
    "huge header": (
        lambda: write_archive(b"\x93NUMPY\2\0\xff\xff\xff\x7f" + bytes(20_000)),
        "corrupt",
    ),
    "huge shape": (lambda: write_archive(HUGE_SHAPE), "has 700 bytes, expected 572,"),
    "invalid header": (lambda: write_archive(encode_npy(MATRIX).replace(b"}", b"(")), "corrupt"),
    "truncated npy": (lambda: write_archive(encode_npy(MATRIX)[:-1]), "699 bytes, expected 700"),
    "truncated npz": (lambda: corrupt_archive(lambda data: data[:-30]), "truncated"),
    "flipped bit": (
        lambda: corrupt_archive(lambda data: data.replace(b"\x80?", b"\x81?", 1)),
        "CRC",
    ),
    "odd raw size": (lambda: write_raw(bytes(7)), "7 bytes, expected 8"),
    "wrong raw size": (lambda: write_raw(bytes(8)), r"shape \[2\], expected \[11, 13\]"),
    "raw as npy": (lambda: write_raw(bytes(8), "logits.npy"), "no .npy header"),
    "two files": (lambda: write_raw(bytes(8), "norm.bin"), "norm.bin and norm.npy; remove one"),
    "empty directory": (lambda: Path("port").mkdir(), "has no file NAME.npy"),
}


@pytest.mark.parametrize(("write", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_diagnose_rejects_invalid_file_in_one_line(write, message):
    write()
    with pytest.raises(MinigptError, match=message) as error:
        verify.diagnose(MODEL, "port")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("port", "message"),
    [
        ({"ids": None, "logits": MATRIX}, "no tensor 'ids'"),
        ({"ids": [IDS, IDS], "logits": MATRIX}, "one sequence of 1 to 16 tokens"),
        ({"ids": IDS * 2, "logits": MATRIX}, "one sequence of 1 to 16 tokens"),
        ({"ids": [1, 13], "logits": MATRIX}, r"integers in \[0, 13\), got 13"),
        ({"ids": [1, 0.5], "logits": MATRIX}, "got 0.5"),
        ({"blocks.0": MATRIX}, "no tensor of this model.*'blocks.0'"),
        ({"logits": MATRIX.T}, r"\[13, 11\], expected \[11, 13\]"),
        ({"logits": MATRIX.astype(str)}, "convert it to float32"),
        ({"loss": [1.0, 2.0]}, "expected one number"),
        ({"grad.norm.weight": MATRIX}, r"expected \[24\]"),
        ({"layers.0.self_attn.attend.probs": MATRIX}, r"expected \[4, 11, 11\]"),
        ({"decode.11.logits": MATRIX[0]}, "only 11 ids"),
        ({"norm": MATRIX, "model.norm": MATRIX}, "both name the tensor 'norm'"),
        ({"ids": IDS[:4], "layers.0.self_attn.q_rope": np.ones((4, 4, 6))}, "either axis"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_diagnose_rejects_invalid_tensor(port, message):
    write_npz({name: x for name, x in ({"ids": IDS} | port).items() if x is not None})
    with pytest.raises(MinigptError, match=message):
        verify.diagnose(MODEL, "port")


def test_write_trace_overwrites_only_its_own_npz(tensors):
    np.savez("port.npz", **tensors)
    with pytest.raises(MinigptError, match="exists and is not a trace"):
        verify.write_trace("port.npz", tensors)
    write_tensors("trace.npz", {"x": MATRIX}, {"order": "[]"})
    for _ in range(2):
        verify.write_trace("trace.npz", tensors)
    with np.load("trace.npz") as archive:
        np.testing.assert_equal(dict(archive), tensors)
