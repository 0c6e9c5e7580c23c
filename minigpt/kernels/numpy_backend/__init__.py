"""The kernels in NumPy. They define what the compiled ones compute, and they serve float64.

`api` documents each signature. Importing this package registers them all.
"""

from minigpt.kernels.numpy_backend import (  # noqa: F401
    attention,
    broadcasting,
    elementwise,
    embedding,
    layer_norm,
    matmul,
    optimizers,
    rotary,
    softmax,
)
