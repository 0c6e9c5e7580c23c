"""Runs the samples of PyTorch's own operator tests, OpInfo, on `minigpt.torch`.

`python -m tests.torch.opinfo [OP...]` prints the counts, and exits with 1 if a sample differs. It
has its own process, because importing `torch.testing._internal` changes PyTorch's global settings.
"""

import sys
import warnings
from collections import Counter, defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import minigpt.torch
from minigpt import MinigptError, Tensor
from minigpt.verify import relative_error
from tests.tolerances import get_reference_error_bound

DTYPES = torch.float32, torch.float64, torch.int64, torch.bool
# PyTorch's defaults in `assert_close`. They apply to each element.
TOLERANCES = {"float32": {"rtol": 1.3e-6, "atol": 1e-5}, "float64": {"rtol": 1e-7, "atol": 1e-7}}
UNSPECIFIED_VALUES = {  # only the shapes and dtypes are compared
    *("empty", "empty_like", "bernoulli", "multinomial", "normal", "uniform"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like"),
}
OPERATOR_NAMES = {"__rdiv__": "__rtruediv__"}


class Variant(NamedTuple):
    """One way to call an op, in each library."""

    name: str
    function: object
    reference: object


def resolve_name(root, dotted_name):
    return reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), root)


def list_variants(op):
    """Return those that minigpt has of: the function or else the method; the in-place method."""
    variants, name = [], OPERATOR_NAMES.get(op.name, op.name)
    if not name.startswith("_") and callable(function := resolve_name(minigpt.torch, name)):
        if name not in ("bool", "long", "float", "double", "normal"):
            variants.append(Variant(op.full_name, function, resolve_name(torch, name)))
    elif isinstance(method := getattr(Tensor, name, None), property):
        variants.append(Variant(op.full_name, method.fget, op.op))
    elif method is not None:
        variants.append(Variant(op.full_name, method, getattr(torch.Tensor, name)))
    if op.inplace_variant and (method := getattr(Tensor, f"{name}_", None)):
        reference = getattr(torch.Tensor, f"{name}_")
        variants.append(Variant(f"{op.full_name} in place", *map(on_clone, (method, reference))))
    return variants


def on_clone(method):
    return lambda x, *args, **kwargs: method(x.clone(), *args, **kwargs)


def convert_argument(value):
    """Return minigpt's equivalent. A tensor is copied with its strides, and is a new leaf."""
    if isinstance(value, torch.dtype):
        return getattr(minigpt.torch, str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if not isinstance(value, torch.Tensor):
        return value
    convert_argument(value.dtype)  # raises for a dtype that minigpt lacks
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().clone())
    array = storage.as_strided(value.shape, value.stride(), value.storage_offset()).numpy()
    return minigpt.torch.from_numpy(array).requires_grad_(value.requires_grad)


def make_leaf(value, dtype=None):
    if not isinstance(value, torch.Tensor):
        return value
    is_cast = dtype is not None and value.is_floating_point()
    return value.detach().to(dtype if is_cast else None).requires_grad_(value.requires_grad)


def run_function(function, arguments, as_tensor):
    """Return the outputs and then the gradients under a random output gradient, as arrays."""
    args, kwargs = arguments
    outputs = tree_leaves(function(*args, **kwargs))
    results = {f"output {index}": to_array(out) for index, out in enumerate(outputs)}
    differentiable = [out for out in outputs if getattr(out, "requires_grad", False)]
    if differentiable:
        rng = np.random.default_rng(0)
        weights = [np.asarray(rng.standard_normal(out.shape, np.float32)) for out in differentiable]
        terms = zip(differentiable, map(as_tensor, weights), strict=True)
        sum((out * weight).sum() for out, weight in terms).backward()
        for index, x in enumerate(tree_leaves(arguments)):
            if getattr(x, "requires_grad", False) and x.grad is not None:
                results[f"gradient {index}"] = to_array(x.grad)
    return results


def to_array(value):
    return np.array(value.detach().numpy() if hasattr(value, "detach") else value)


def find_difference(actual, expected, has_values, run_float64):
    if actual.keys() != expected.keys():
        return f"results {list(actual)}, expected {list(expected)}"
    for name, array in actual.items():
        reference = expected[name]
        if (array.shape, array.dtype) != (reference.shape, reference.dtype):
            return f"{name} is {array.dtype}{array.shape}, not {reference.dtype}{reference.shape}"
        tolerance = TOLERANCES.get(array.dtype.name, {"rtol": 0, "atol": 0})
        if not has_values or np.allclose(array, reference, equal_nan=True, **tolerance):
            continue
        if array.dtype != np.float32 or not is_as_accurate(array, reference, run_float64()[name]):
            return f"{name} is {array.ravel()[:6]}, expected {reference.ravel()[:6]}"
    return None


def is_as_accurate(actual, expected, exact):
    """Where terms cancel, PyTorch itself misses those tolerances. Use the parity tests' bound."""
    error, torch_error = (relative_error(x, exact, 1.0) for x in (actual, expected))
    return np.isfinite(error) and error <= get_reference_error_bound(torch_error)


def check_sample(op, variant, sample):
    """Return "match", "tie", "raise" or "differ" with a reason; None if PyTorch rejects it."""
    arguments = (sample.input, *sample.args), sample.kwargs

    def run_torch(dtype=None):
        leaves = tree_map(lambda value: make_leaf(value, dtype), arguments)
        return run_function(variant.reference, leaves, torch.from_numpy)

    try:
        expected = run_torch()
    except RuntimeError, TypeError:  # such as an in-place op that would broadcast its target
        return None
    try:
        converted = tree_map(convert_argument, arguments)
        actual = run_function(variant.function, converted, minigpt.torch.from_numpy)
    except (MinigptError, TypeError, AttributeError) as error:
        is_named = any(text in str(error) for text in ("argument", "not implemented in minigpt"))
        outcome = "raise" if is_named or isinstance(error, MinigptError) else "differ"
        return outcome, f"{type(error).__name__}: {error}"
    has_values = op.name not in UNSPECIFIED_VALUES and not uses_dropout(op, sample)
    difference = find_difference(actual, expected, has_values, lambda: run_torch(torch.float64))
    if difference and is_other_tie_order(op, sample, actual, expected):
        return "tie", "equal elements are in another order, which PyTorch leaves unspecified"
    return ("differ", f"{difference}; {sample.summary()}") if difference else ("match", "")


def is_other_tie_order(op, sample, actual, expected):
    """Whether both results are distinct indices, and select the same values."""
    if op.name not in ("argsort", "sort", "topk") or sample.kwargs.get("stable"):
        return False
    dim_args = sample.args[op.name == "topk" :]
    dim = dim_args[0] if dim_args else sample.kwargs.get("dim", -1)
    *value_names, index_name = expected
    selections = [
        np.take_along_axis(to_array(sample.input), results[index_name], dim)
        for results in (actual, expected)
    ]
    are_distinct = np.diff(np.sort(actual[index_name], dim), axis=dim).all()
    are_values_equal = all(np.array_equal(actual[name], expected[name]) for name in value_names)
    return are_distinct and are_values_equal and np.array_equal(*selections)


def uses_dropout(op, sample):
    if op.name == "nn.functional.dropout":
        return sample.kwargs.get("training", True) and 0 < sample.kwargs.get("p", 0.5) < 1
    return bool(sample.kwargs.get("dropout_p"))


def main(selected_names):
    warnings.simplefilter("ignore")
    counts, reasons, op_names = Counter(), defaultdict(Counter), set()
    for op in op_db:
        if selected_names and op.name not in selected_names:
            continue
        for variant in list_variants(op):
            for dtype in (dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")):
                torch.manual_seed(0)
                requires_grad = op.supports_autograd and dtype.is_floating_point
                for sample in op.sample_inputs("cpu", dtype, requires_grad=requires_grad):
                    if result := check_sample(op, variant, sample):
                        outcome, reason = result
                        counts[outcome] += 1
                        reasons[outcome, variant.name][reason] += 1
                        op_names.add(op.name)
    for (outcome, name), messages in sorted(reasons.items(), reverse=True):
        if outcome != "match":
            print(f"{outcome} {messages.total():4} {name}: {messages.most_common(1)[0][0]}")
    print(
        f"{len(op_names)} ops, {counts.total()} samples: {counts['match']} match, "
        f"{counts['tie']} order ties otherwise, {counts['raise']} raise, {counts['differ']} differ"
    )
    return int(counts["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
