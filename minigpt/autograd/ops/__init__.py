"""The ops that are methods of `Tensor`, with PyTorch's names, keywords and results.

A few are primitives: they compute on arrays, and each has its backward function directly under its
forward pass. The others are compositions of those, and need no backward function.
"""

from minigpt.autograd.ops.products import matmul
from minigpt.autograd.ops.splitting import chunk
from minigpt.autograd.ops.views import reshape

__all__ = ["chunk", "matmul", "reshape"]
