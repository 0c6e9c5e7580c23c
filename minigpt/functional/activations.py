"""Activation functions that are not methods of `Tensor`."""

from minigpt import kernels
from minigpt.autograd import Tensor, record
from minigpt.autograd.dtypes import require_float
from minigpt.autograd.ops.softmax_ops import record_softmax
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import validate_choice


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return x.where(x > 0, x * negative_slope)


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """log(1 + exp(beta * x)) / beta, which is taken to be x once beta * x exceeds `threshold`."""
    is_linear = x * beta > threshold
    return x.where(is_linear, (x * beta).masked_fill(is_linear, 0).exp().log1p() / beta)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """The exact form, with erf, or GPT-2's with `approximate="tanh"`."""
    require_float("gelu", x)
    data, is_tanh = x.data, validate_choice("approximate", approximate, ("none", "tanh")) == "tanh"

    def backward(grad: Array) -> tuple[Array]:
        return (kernels.gelu_backward(grad, data, is_tanh),)

    return record(kernels.gelu(data, is_tanh), (x,), backward, saved=(x,), owns_grads=True)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    require_float("silu", x)
    data = x.data

    def backward(grad: Array) -> tuple[Array]:
        return (kernels.silu_backward(grad, data),)

    return record(kernels.silu(data), (x,), backward, saved=(x,), owns_grads=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, the gated activation of Shazeer (2020). The two have the same shape."""
    require_float("swiglu", gate)
    gate_data = gate.data
    saved_up = up.data if gate.requires_grad else None  # only the gate's gradient reads it

    def backward(grad: Array) -> tuple[Array | None, Array]:
        if saved_up is None:
            return None, kernels.swiglu(gate_data, grad)
        return kernels.swiglu_backward(grad, gate_data, saved_up)

    saved = (gate, up) if gate.requires_grad else (gate,)
    return record(kernels.swiglu(gate_data, up.data), (gate, up), backward, saved, owns_grads=True)


def causal_softmax(scores: Tensor) -> Tensor:
    """Softmax of scores [..., T, T], with zero probability above the diagonal."""
    if len(scores.shape) < 2 or scores.shape[-2] != scores.shape[-1]:
        raise MinigptError(f"causal_softmax needs square scores, got shape {scores.shape}")
    return record_softmax(kernels.causal_softmax(scores.data), scores)
