"""Einstein summation, as a sequence of batched matrix products."""

import re
from collections import Counter
from math import prod
from typing import Any

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import promote
from minigpt.errors import MinigptError
from minigpt.validation import reject_value
lazy from minigpt.autograd.tensor import Tensor

type Labels = list[str]  # one for each dimension

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


def einsum(equation: str, *operands: Any) -> Tensor:
    """As in "bij,bjk->bik": multiply the operands, and sum over labels that the output lacks."""
    is_list = len(operands) == 1 and isinstance(operands[0], (tuple, list))
    tensors = promote(*(operands[0] if is_list else operands))
    input_labels, output_labels = _parse_equation(equation, tensors)
    summed_labels = sorted(set().union(*input_labels) - set(output_labels))
    all_labels = output_labels + summed_labels
    factors = [
        _align_dims(x, labels, all_labels) for x, labels in zip(tensors, input_labels, strict=True)
    ]
    kernels.broadcast_shapes(*[factor.shape for factor in factors])

    summed_dims, result = range(len(output_labels), len(all_labels)), factors.pop(0)
    while factors:
        factor = factors.pop(0)
        finished_dims = [dim for dim in summed_dims if all(x.shape[dim] == 1 for x in factors)]
        result = _contract_pair(result, factor, finished_dims)
    return result.sum(tuple(summed_dims), dtype=result.dtype) if summed_dims else result


def _parse_equation(equation: str, tensors: list[Tensor]) -> tuple[list[Labels], Labels]:
    """The dimensions of an ellipsis get the labels "-1", "-2" and so on, from the right."""
    if not (isinstance(equation, str) and _EQUATION.fullmatch(equation.replace(" ", ""))):
        reject_value("equation", equation, 'letters and ellipses, as in "...ij,jk->...ik"')
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    pairs = list(zip(terms, tensors, strict=False))
    ellipsis_sizes = [x.ndim - len(term.replace("...", "")) for term, x in pairs]
    input_labels = list(map(_expand_term, terms, ellipsis_sizes, strict=False))
    output_labels = _expand_term(output, max(ellipsis_sizes, default=0))
    if len(terms) != len(tensors) or [*map(len, input_labels)] != [x.ndim for x in tensors]:
        raise MinigptError(f"{equation!r} does not match shapes {[x.shape for x in tensors]}")
    if len(set().union(*input_labels) & set(output_labels)) < len(output_labels):
        raise MinigptError(f"each output label of {equation!r} must occur once, and in an input")
    return input_labels, output_labels


def _expand_term(term: str, ellipsis_size: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(-ellipsis_size if ellipsis else 0, 0)), *after]


def _align_dims(x: Tensor, labels: Labels, all_labels: Labels) -> Tensor:
    """Give `x` a dimension for each of `all_labels`, with size 1 where it lacks that label."""
    sizes = dict(zip(labels, x.shape, strict=True))
    if x.shape != tuple(sizes[label] for label in labels):
        raise MinigptError(f"a repeated label of {''.join(labels)} has two sizes in {x.shape}")
    ordered = [label for label in all_labels if label in sizes]
    if len(ordered) == len(labels):
        x = x.permute([labels.index(label) for label in ordered])
    else:  # a repeated label selects a diagonal
        positions = np.indices([sizes[label] for label in ordered], sparse=True)
        x = x[tuple(positions[ordered.index(label)] for label in labels)]
    return x.reshape([sizes.get(label, 1) for label in all_labels])


def _contract_pair(a: Tensor, b: Tensor, dims: list[int]) -> Tensor:
    """Return (a * b).sum(dims, keepdim=True), without forming a * b."""
    inner = [dim for dim in dims if a.shape[dim] != 1 and b.shape[dim] != 1]
    if not inner:
        return a * b
    outer = [dim for dim in range(a.ndim) if dim not in inner]
    batch = [dim for dim in outer if a.shape[dim] == b.shape[dim]]
    rows = [dim for dim in outer if dim not in batch and b.shape[dim] == 1]
    cols = [dim for dim in outer if dim not in batch + rows]

    def merge_dims(x: Tensor, *groups: list[int]) -> Tensor:
        x_order = [dim for group in groups for dim in group]
        merged_shape = [prod(x.shape[dim] for dim in group) for group in groups]
        return x.permute(x_order).reshape(merged_shape)

    product = merge_dims(a, batch, rows, inner + cols) @ merge_dims(b, batch, inner + rows, cols)
    shape = [a.shape[dim] for dim in batch + rows] + [b.shape[dim] for dim in cols]
    order = batch + rows + cols + inner
    return product.reshape(shape + [1] * len(inner)).permute(np.argsort(order).tolist())
