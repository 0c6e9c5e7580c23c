"""Compares two files of traces or weights, tensor by tensor in execution order."""

import json
import math
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import format_value, validate_bool, validate_float, validate_path
from minigpt.verify.metrics import compute_max_abs, compute_max_abs_diff, safe_divide
from minigpt.verify.tolerance import derive_tolerances
from minigpt.verify.trace_files import ORDER_KEY, open_trace, read_numbers
from minigpt.verify.trace_names import GRADIENT_PREFIX, normalize_names

# An exact gradient can be zero, as that of the key bias is, and both files then hold only rounding
# error. So the scale of each gradient is at least this fraction of the largest gradient.
GRADIENT_SCALE_FLOOR = 0.01

# The components of GPT-2's, TinyGPT's and Llama's tensor names, in execution order.
_NAME_COMPONENTS = (
    *("ids", "transformer", "model", "wte", "tok", "embed_tokens", "wpe", "pos"),
    *("h", "blocks", "layers", "ln_1", "ln1", "input_layernorm", "attn", "self_attn", "c_attn"),
    *("qkv", "q_proj", "q_norm", "k_proj", "k_norm", "v_proj", "o_proj", "proj"),
    *("ln_2", "ln2", "post_attention_layernorm", "mlp", "c_fc", "gate_proj", "up_proj"),
    *("c_proj", "down_proj", "ln_f", "ln", "norm", "lm_head", "head", "logits", "loss"),
    *("weight", "bias"),
)
_INDEX_RANK, _UNKNOWN_RANK, _END_RANK = -1, len(_NAME_COMPONENTS), len(_NAME_COMPONENTS) + 1


class Comparison(NamedTuple):
    name: str
    error: float | None  # None for a name that only one file has
    matches: bool
    note: str


class DiffResult(list[Comparison]):
    """The comparisons of `diff`, and the tolerance of each floating-point tensor among them."""

    def __init__(self, comparisons: Iterable[Comparison], tolerances: dict[str, float]) -> None:
        super().__init__(comparisons)
        self.tolerances = tolerances


class _DiffStats(NamedTuple):
    """The summary of a pair of tensors, so that only one pair is in memory at a time."""

    max_diff: float
    transposed_max_diff: float
    scale: float
    is_integer: bool  # both are, so they must be equal
    is_float: bool  # both are, and they have elements
    note: str


def diff(
    first: str | PathLike[str],
    second: str | PathLike[str],
    tolerance: float | None = None,
    shared_only: bool = False,
) -> DiffResult:
    """Compare the tensors that both files have in execution order, then list the other names.

    Args:
        first, second: Safetensors or `.npz` files, or directories with a file for each tensor.
        tolerance: The largest relative error that matches. By default, each tensor gets a bound
            on its float32 rounding error.
        shared_only: Whether a name that only one file has counts as a match.

    Raises:
        MinigptError: If nothing differs but no floating-point tensor was compared.
    """
    if tolerance is not None:
        tolerance = validate_float("tolerance", tolerance)
    shared_only = validate_bool("shared_only", shared_only)
    a, b = open_trace(validate_path("first", first)), open_trace(validate_path("second", second))
    order = (b.metadata | a.metadata).get(ORDER_KEY)
    # Weights must have exactly the same names and shapes, but a port's trace need not.
    a_names, b_names = (
        normalize_names(file.shapes) if order else {name: name for name in file.shapes}
        for file in (a, b)
    )
    names = sort_by_execution_order(a_names.keys() | b_names.keys(), order)
    stats = {}
    for name in names:
        if name in a_names and name in b_names:
            arrays = read_numbers(a, a_names[name]), read_numbers(b, b_names[name])
            stats[name] = _compute_diff_stats(*(_align_shapes(*arrays) if order else arrays))
    scales = {name: pair.scale for name, pair in stats.items()}
    if tolerance is None:
        shapes = {name: a.shapes[stored_name] for name, stored_name in a_names.items()}
        for name, stored_name in b_names.items():  # a flat buffer does not show the width
            shapes[name] = max(shapes.get(name, ()), b.shapes[stored_name], key=len)
        tolerances = derive_tolerances(shapes, scales)
    else:
        tolerances = dict.fromkeys(stats, tolerance)
    gradient_scales = [scale for name, scale in scales.items() if name.startswith(GRADIENT_PREFIX)]
    gradient_floor = GRADIENT_SCALE_FLOOR * max(gradient_scales, default=0)
    result = DiffResult(
        (
            _compare_to_tolerance(n, pair, gradient_floor, tolerances[n])
            for n, pair in stats.items()
        ),
        {name: tolerances[name] for name, pair in stats.items() if pair.is_float},
    )
    result.extend(
        Comparison(name, None, shared_only, f"only in {first if name in a_names else second}")
        for name in names
        if name not in stats
    )
    if not result.tolerances and first_difference(result) is None:
        unshared = ([f[n] for n in names if n in f and n not in stats] for f in (a_names, b_names))
        examples = " and ".join(format_value(group[0]) for group in unshared if group)
        raise MinigptError(
            f"compared 0 floating-point tensors: {first} and {second} have none in common; "
            f"write them under the same names{examples and f' (unmatched: {examples})'}"
        )
    return result


def first_difference(comparisons: Sequence[Comparison]) -> str | None:
    """Return the name of the first mismatch, which causes the later ones, or None."""
    return next((comparison.name for comparison in comparisons if not comparison.matches), None)


def sort_by_execution_order(names: Iterable[str], recorded_order: str | None) -> list[str]:
    """Sort `names` by `recorded_order`, a JSON list, and the others as a model computes them."""
    forward_order = sorted(names, key=_get_sort_key)
    gradients = [name for name in reversed(forward_order) if name.startswith(GRADIENT_PREFIX)]
    activations = [name for name in forward_order if not name.startswith(GRADIENT_PREFIX)]
    indices = {name: index for index, name in enumerate(_parse_order(recorded_order or "[]"))}
    return sorted(activations + gradients, key=lambda name: indices.get(name, len(indices)))


def _align_shapes(a: Array, b: Array) -> tuple[Array, Array]:
    """Allow for a port that omits the batch axis of size 1, or writes a flat buffer."""
    a, b = (array.squeeze(0) if array.shape[:1] == (1,) else array for array in (a, b))
    if a.size == b.size and min(a.ndim, b.ndim) <= 1:
        shape = max(a.shape, b.shape, key=len)
        return a.reshape(shape), b.reshape(shape)
    return a, b


def _compute_diff_stats(a: Array, b: Array) -> _DiffStats:
    max_diff, transposed_max_diff, note = compute_max_abs_diff(a, b), math.inf, ""
    # The smaller magnitude, so that one outlier cannot raise the floor of all gradients.
    scale = min(compute_max_abs(a), compute_max_abs(b))
    if max_diff and b.ndim >= 2 and a.shape == b.mT.shape:
        transposed_max_diff = compute_max_abs_diff(a, b.mT)
    if a.shape != b.shape:
        note = f"shapes {a.shape} and {b.shape}"
    elif max_diff == math.inf:
        note = "contains NaN" if np.isnan(a).any() or np.isnan(b).any() else "contains infinity"
    are_integers = [array.dtype.kind in "biu" for array in (a, b)]
    if all(are_integers) and not np.array_equal(a, b):
        max_diff = max(max_diff, 1)  # float64 cannot distinguish adjacent integers above 2^53
    is_float = not any(are_integers) and a.size > 0
    return _DiffStats(max_diff, transposed_max_diff, scale, all(are_integers), is_float, note)


def _compare_to_tolerance(
    name: str, stats: _DiffStats, gradient_floor: float, tolerance: float
) -> Comparison:
    scale = max(stats.scale, gradient_floor) if name.startswith(GRADIENT_PREFIX) else stats.scale
    error, max_error = safe_divide(stats.max_diff, scale), 0 if stats.is_integer else tolerance
    notes = [stats.note] if stats.note else []
    if safe_divide(stats.transposed_max_diff, scale) <= max_error < error:
        notes.append("would match transposed")
    return Comparison(name, error, error <= max_error, "; ".join(notes))


def _parse_order(recorded_order: str) -> list[str]:
    try:
        names = json.loads(recorded_order)
    except ValueError, RecursionError:
        names = None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise MinigptError(f"the metadata's {ORDER_KEY!r} must be a JSON list of tensor names")
    return names


def _get_sort_key(name: str) -> list[tuple[int, int, str]]:
    """Sort h.2 before h.10, and a module after its submodules."""
    return [*((_get_rank(part), len(part), part) for part in name.split(".")), (_END_RANK, 0, "")]


def _get_rank(component: str) -> int:
    if component.isdecimal():
        return _INDEX_RANK
    return _NAME_COMPONENTS.index(component) if component in _NAME_COMPONENTS else _UNKNOWN_RANK
