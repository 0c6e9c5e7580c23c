"""Ops on float16 and int8 weights, which are constants to autograd."""

from numpy.typing import ArrayLike

from minigpt import kernels
from minigpt.autograd import Tensor, record, wrap_array
from minigpt.functional.ids import validate_ids
from minigpt.kernels import Array, QuantizedMatrix


def quantized_linear(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None = None) -> Tensor:
    """x [..., K] @ weight [K, N] + bias [N]."""

    def backward(grad: Array) -> tuple[Array, ...]:
        matrix = weight.dequantize().astype(grad.dtype, copy=False)
        grad_x = kernels.matmul(grad, matrix if weight.transposed else matrix.T)
        return (grad_x,) if bias is None else (grad_x, kernels.sum_columns(grad))

    out = kernels.quantized_matmul(x.data, weight, None if bias is None else bias.data)
    return record(out, (x,) if bias is None else (x, bias), backward, saved=(), owns_grads=True)


def quantized_embedding(ids: ArrayLike, weight: QuantizedMatrix) -> Tensor:
    """Return the float32 rows `ids` [...] of an embedding weight [V, C], as [..., C]."""
    return wrap_array(kernels.quantized_embedding(weight, validate_ids(ids, weight.n)))
