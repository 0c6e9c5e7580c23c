"""`minigpt diff` on any two safetensors files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from minigpt import verify
from minigpt.formats import write_tensors
from minigpt.verify.tensor_diff import sort_by_execution_order

MATRIX = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
TRACE_METADATA = {"order": "[]"}


@pytest.fixture
def run_diff(run_command):
    """Returns the exit status and the output lines, with runs of spaces collapsed."""

    def run(first, second, *options, metadata=None):
        write_tensors("a", first)
        write_tensors("b", second, metadata)
        result = run_command("diff", "a", "b", *options)
        return result.exit_code, [" ".join(line.split()) for line in result.stdout.splitlines()]

    return run


def test_diff_prints_each_error_and_applies_tolerance(run_diff):
    files = {"x": [1.0, 2.0], "y": [4.0]}, {"x": [1.0, 2.0], "y": [4.004]}
    assert run_diff(*files) == (
        1,
        [
            "ok 0.0e+00 x",
            "DIFFERS 1.0e-03 y",
            "compared 2 floating-point tensors, tolerance 2.2e-05",
            "first difference: y",
        ],
    )
    assert run_diff(*files, "--tolerance", "2e-3")[0] == 0


def test_diff_follows_recorded_order(run_diff):
    first, second = dict.fromkeys("xyz", MATRIX), {"x": -MATRIX, "y": MATRIX, "z": -MATRIX}
    _, lines = run_diff(first, second, metadata={"order": json.dumps(list("yzx"))})
    assert [line[-1] for line in lines[:3]] == list("yzx")
    assert lines[-1] == "first difference: z"


def test_sort_by_execution_order_defaults_to_gpt_order(lm):
    names = list(verify.trace(lm.model, [1, 2]))
    assert sort_by_execution_order(sorted(names), None) == names
    weights = ["tok.weight", "blocks.2.qkv.weight", "blocks.2.mlp.0.bias", "blocks.10.ln1.weight"]
    assert sort_by_execution_order(sorted(weights), None) == weights


@pytest.mark.parametrize(
    ("a", "b", "note"),
    [
        (MATRIX, MATRIX.T, "(shapes (2, 3) and (3, 2); would match transposed)"),
        (MATRIX[:, :2], MATRIX[:, :2].T, "(would match transposed)"),
        (MATRIX, MATRIX.reshape(3, 2), "(shapes (2, 3) and (3, 2))"),
        (MATRIX, MATRIX[None], "(shapes (2, 3) and (1, 2, 3))"),
        ([np.nan], [1.0], "(contains NaN)"),
        ([np.nan], [np.nan], "(contains NaN)"),
        ([1.0], [np.inf], "(contains infinity)"),
        ([0.0], [1e-9], ""),
        ([50256, 7], [50256, 8], ""),
        ([2**60], [2**60 + 1], ""),
        ([True], [False], ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_diff_reports_mismatch_with_note(run_diff, a, b, note):
    status, [line, _, last] = run_diff({"x": a}, {"x": b})
    assert (status, last) == (1, "first difference: x")
    assert line.endswith(f"x {note}".strip())


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (MATRIX, MATRIX.astype(ml_dtypes.bfloat16)),
        (MATRIX.astype(np.float16), MATRIX.astype(np.float64)),
        (MATRIX.astype(np.int32), MATRIX.astype(np.int64)),
        ([-np.inf, 0], [-np.inf, 0]),
        (np.zeros((0, 3)), np.zeros((0, 3))),
        (0.0, -0.0),
    ],
)
def test_diff_matches_equal_values(run_diff, a, b):
    status, lines = run_diff({"x": a, "y": 1.0}, {"x": b, "y": 1.0})
    assert (status, lines[0]) == (0, "ok 0.0e+00 x")
    assert lines[-1] == "no difference above float32 rounding"


def test_diff_ignores_batch_axis_of_trace(run_diff):
    first, second = {"x": MATRIX[None], "loss": 2.0}, {"x": MATRIX, "loss": [2.0]}
    assert run_diff(first, second, metadata=TRACE_METADATA)[0] == 0


def test_diff_matches_prefixed_names_and_flat_buffers_only_against_a_trace(run_diff):
    first, second = {"transformer.h.0": MATRIX.ravel()}, {"h.0": MATRIX[None]}
    assert run_diff(first, second, metadata=TRACE_METADATA)[0] == 0
    assert run_diff(first, {"h.0": -MATRIX}, metadata=TRACE_METADATA)[1][-1].endswith(": h.0")
    assert run_diff(first, second)[0] == 1


def test_diff_distinguishes_small_gradient_from_rounding_error(run_diff):
    def make_gradients(bias_grad):
        return {"grad.weight": [1.0], "grad.bias": [bias_grad]}

    assert run_diff(make_gradients(1e-9), make_gradients(-2e-9))[0] == 0
    assert run_diff(make_gradients(1e-5), make_gradients(-2e-5))[0] == 1


def test_diff_lists_unshared_names_last(run_diff):
    first, second = {"p": 1.0, "x": 1.0}, {"q": 1.0, "x": 1.0}
    listed = ["DIFFERS p (only in a)", "DIFFERS q (only in b)"]
    assert run_diff(first, second) == (
        1,
        [
            "ok 0.0e+00 x",
            *listed,
            "compared 1 floating-point tensor, tolerance 2.2e-05",
            "first difference: p",
        ],
    )
    assert run_diff(first, second | {"x": 2.0})[1][-1] == "first difference: x"
    assert run_diff(first, second, "--shared-only")[0] == 0
    assert run_diff(first, {"q": 1.0}, "--shared-only")[0] == 2


def test_diff_escapes_tensor_names(run_diff):
    name = "\x1b[2J[bold]\nx"
    _, [*_, last] = run_diff({name: 1.0}, {name: 2.0})
    assert last == r"first difference: \x1b[2J[bold]\nx"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "no file"),
        (["."], "has no file NAME.npy"),
        (["empty"], "is empty"),
        (["truncated"], "truncated"),
        (["bad order"], "JSON list"),
        (["valid", "--tolerance", "nan"], "tolerance must be"),
        (["valid", "--tolerance", "-1"], "tolerance must be"),
    ],
    ids=str,
)
def test_diff_invalid_input_exits_2_with_one_line(run_command, arguments, message):
    write_tensors("valid", {"x": MATRIX})
    write_tensors("bad order", {"x": MATRIX}, {"order": "x,y"})
    Path("empty").touch()
    Path("truncated").write_bytes(Path("valid").read_bytes()[:-1])
    result = run_command("diff", "valid", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("ids_dtype", [np.int64, np.float32])
def test_diff_fails_if_no_float_tensor_is_compared(run_command, ids_dtype):
    shared = {"ids": np.array([1, 2]), "empty": np.zeros(0)}
    write_tensors("a", shared | {"h.0": MATRIX})
    write_tensors("b", shared | {"ids": shared["ids"].astype(ids_dtype), "gpt.h.0": MATRIX})
    result = run_command("diff", "a", "b", "--shared-only")
    assert result.exit_code == 2
    assert "compared 0 floating-point tensors" in result.stderr
    assert "'h.0' and 'gpt.h.0'" in result.stderr
