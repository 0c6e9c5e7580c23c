"""Matrix products. All of them reduce to one batched product."""

from math import prod

from minigpt import kernels
from minigpt.autograd.dtypes import Operand, as_operand
from minigpt.autograd.ops.common import unbroadcast
from minigpt.autograd.recording import record
from minigpt.errors import MinigptError
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor


def _multiply_matrices(x: Tensor, other: Tensor) -> Tensor:
    """[..., M, K] @ [..., K, N], with the leading dimensions broadcast."""
    left, right = _make_dense(x.data), _make_dense(other.data)
    out, a_shape, b_shape = kernels.batched_matmul(left, right), x.shape, other.shape
    is_b_transposed = not right.flags.c_contiguous
    # Each operand is kept only for the gradient of the other.
    a, b = left if other.requires_grad else None, right if x.requires_grad else None

    def backward(grad: Array) -> tuple[Array | None, Array | None]:
        grad = _make_dense(grad)
        grad_a = None if b is None else unbroadcast(kernels.batched_matmul(grad, b.mT), a_shape)
        if a is None:
            return grad_a, None
        if is_b_transposed:  # the gradient gets the layout of its tensor, as in q @ k.mT
            return grad_a, unbroadcast(kernels.batched_matmul(grad.mT, a).mT, b_shape)
        return grad_a, unbroadcast(kernels.batched_matmul(a.mT, grad), b_shape)

    return record(out, (x, other), backward, [other] * x.requires_grad + [x] * other.requires_grad)


def _make_dense(matrices: Array) -> Array:
    """Copy a strided stack once, for both passes. Transposed matrices stay transposed."""
    if matrices.flags.c_contiguous or matrices.mT.flags.c_contiguous:
        return matrices
    is_transposed = matrices.strides[-2] == matrices.itemsize
    return kernels.copy(matrices.mT).mT if is_transposed else kernels.copy(matrices)


def matmul(x: Operand, other: Operand, transpose_b: bool = False) -> Tensor:
    """x @ other. A vector is a row on the left, and a column on the right."""
    if not isinstance(x, Tensor):
        assert isinstance(other, Tensor)
        x = as_operand(x, other.dtype, other)
    other = other if isinstance(other, Tensor) else as_operand(other, x.dtype, x)
    other = other.mT if transpose_b else other
    if not (x.ndim and other.ndim) or x.shape[-1] != other.shape[-min(other.ndim, 2)]:
        raise MinigptError(f"cannot multiply shapes {x.shape} and {other.shape}")
    if other.ndim == 1:
        return matmul(x, other.unsqueeze(1)).squeeze(-1)
    if x.ndim == 1:
        return matmul(x.unsqueeze(0), other).squeeze(-2)
    if x.ndim > other.ndim == 2:  # one large product, and no sum over the batch in the gradient
        rows = x.reshape(prod(x.shape[:-1]), x.shape[-1])
        return _multiply_matrices(rows, other).reshape(*x.shape[:-1], other.shape[1])
    return _multiply_matrices(x, other)


def mm(x: Tensor, mat2: Tensor) -> Tensor:
    return _multiply_with_dims("mm", 2, x, mat2)


def bmm(x: Tensor, mat2: Tensor) -> Tensor:
    return _multiply_with_dims("bmm", 3, x, mat2)


def dot(x: Tensor, tensor: Tensor) -> Tensor:
    return _multiply_with_dims("dot", 1, x, tensor)


def outer(x: Tensor, vec2: Tensor) -> Tensor:
    if not x.ndim == vec2.ndim == 1:
        raise MinigptError(f"outer needs two vectors, got shapes {x.shape} and {vec2.shape}")
    return x[:, None] * vec2


def _multiply_with_dims(op_name: str, dim_count: int, a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim == b.ndim == dim_count or a.shape[:-2] != b.shape[:-2]:
        raise MinigptError(
            f"{op_name} needs two {dim_count}-d tensors and does not broadcast, "
            f"got shapes {a.shape} and {b.shape}"
        )
    return matmul(a, b)
