"""Softmax, log-softmax and logsumexp. Each subtracts the maximum, so that exp cannot overflow."""

from numpy.typing import DTypeLike

from minigpt import kernels
from minigpt.autograd.dtypes import promote_to_float, require_float
from minigpt.autograd.ops.common import Dims, accept_numpy_keywords, call_numpy, normalize_dim
from minigpt.autograd.recording import record
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor


@accept_numpy_keywords
def softmax(x: Tensor, dim: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    require_float("softmax", x := x.to(dtype=dtype))
    dim = normalize_dim(x, dim)
    if not (x.ndim and x.data.size):  # the kernel needs a row
        return log_softmax(x, dim).exp()
    if dim != x.ndim - 1:
        return softmax(x.transpose(dim, -1)).transpose(dim, -1).contiguous()
    return record_softmax(call_numpy(kernels.softmax, x.data), x)


def record_softmax(probabilities: Array, x: Tensor) -> Tensor:
    def backward(grad: Array) -> tuple[Array]:
        return (kernels.softmax_backward(grad, probabilities),)

    return record(probabilities, (x,), backward, saved=(), saves_output=True, owns_grads=True)


@accept_numpy_keywords
def log_softmax(x: Tensor, dim: int = -1, dtype: DTypeLike | None = None) -> Tensor:
    require_float("log_softmax", x := x.to(dtype=dtype))
    shifted = x - _get_shift(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@accept_numpy_keywords
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x = promote_to_float(x)
    shift = _get_shift(x, dim)
    shift = shift.masked_fill(shift.isinf(), 0)  # since inf - inf is NaN
    out = (x - shift).exp().sum(dim, keepdim).log()
    return out + shift.reshape(out.shape)


def _get_shift(x: Tensor, dim: Dims) -> Tensor:
    """Return the maximum, as a constant: it cancels in the result, so it needs no gradient."""
    constant = x.detach()
    return constant.amax(dim, keepdim=True) if x.data.size else constant.sum(dim, keepdim=True)
