"""The differentiable ops. Each computes its result and records its backward function."""

from minigpt.autograd.ops.arithmetic import add, scale
from minigpt.autograd.ops.arithmetic import mul as multiply
from minigpt.autograd.ops.arithmetic import sub as subtract
from minigpt.autograd.ops.contraction import einsum
from minigpt.autograd.ops.joining import cat, pad, stack
from minigpt.autograd.ops.masking import where
from minigpt.autograd.ops.products import matmul
from minigpt.autograd.ops.reductions import mean, sum
from minigpt.autograd.ops.softmax_ops import log_softmax, softmax
from minigpt.autograd.ops.splitting import chunk, narrow
from minigpt.autograd.ops.unary import relu, sigmoid, tanh
from minigpt.autograd.ops.views import reshape, transpose
from minigpt.functional.activations import causal_softmax, gelu, leaky_relu, silu, softplus, swiglu
from minigpt.functional.dot_product_attention import scaled_dot_product_attention
from minigpt.functional.fused_losses import IGNORE_INDEX, head_cross_entropy
from minigpt.functional.fusion import unfused
from minigpt.functional.layers import (
    dropout,
    embedding,
    layer_norm,
    linear,
    normalize,
    one_hot,
    rms_norm,
)
from minigpt.functional.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
    nll_loss,
)
from minigpt.functional.quantized import quantized_embedding, quantized_linear
from minigpt.functional.recurrent import gru
from minigpt.functional.rotary import rope
from minigpt.functional.self_attention import (
    attention,
    attention_weights,
    causal_attention,
    merge_heads,
    split_heads,
)

__all__ = [
    "IGNORE_INDEX",
    "add",
    "attention",
    "attention_weights",
    "binary_cross_entropy_with_logits",
    "cat",
    "causal_attention",
    "causal_softmax",
    "chunk",
    "cross_entropy",
    "dropout",
    "einsum",
    "embedding",
    "gelu",
    "gru",
    "head_cross_entropy",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "matmul",
    "mean",
    "merge_heads",
    "mse_loss",
    "multiply",
    "narrow",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "quantized_embedding",
    "quantized_linear",
    "relu",
    "reshape",
    "rms_norm",
    "rope",
    "scale",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "split_heads",
    "stack",
    "subtract",
    "sum",
    "swiglu",
    "tanh",
    "transpose",
    "unfused",
    "where",
]
