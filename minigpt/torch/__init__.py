"""PyTorch's interface to minigpt: `import minigpt.torch as torch`. See docs/pytorch.md.

This package re-exports the engine. It adds only adapters, where minigpt's conventions differ from
PyTorch's, and has no arithmetic of its own.
"""

from math import e, inf, nan, pi
from typing import Any

from numpy import dtype

from minigpt.autograd import Tensor, dtypes
from minigpt.autograd.devices import parse_device as device
from minigpt.autograd.grad_mode import enable_grad, is_grad_enabled, no_grad
from minigpt.autograd.ops import contraction, creation, joining, masking, random
from minigpt.autograd.ops.creation import as_tensor, from_numpy, tensor
from minigpt.autograd.ops.random import Generator, manual_seed
from minigpt.torch import cuda, nn, optim
from minigpt.torch._exports import create_module_getattr, export_functions

__all__ = [
    "Generator", "Tensor", "as_tensor", "cuda", "device", "dtype", "e", "enable_grad", "from_numpy",
    "inf", "is_grad_enabled", "manual_seed", "nan", "nn", "no_grad", "optim", "pi", "tensor",
]  # fmt: skip

bool, int64, float32, float64 = dtypes.DTYPES
long, float, double = int64, float32, float64
Size: Any = tuple
inference_mode = no_grad

# torch.exp(x) is x.exp().
METHOD_NAMES = """
    abs add addcdiv addcmul all allclose amax amin any argmax argmin argsort bernoulli bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm ceil chunk clamp clip clone cos cumsum detach div dot eq
    equal erf exp expm1 flatten flip floor floor_divide gather ge gt index_select is_floating_point
    isclose isfinite isinf isnan le lerp log log10 log1p log2 log_softmax logical_and logical_not
    logical_or logical_xor logsumexp lt masked_fill masked_select matmul max maximum mean min
    minimum mm movedim mul multinomial narrow ne neg nonzero norm numel outer permute pow reciprocal
    relu remainder repeat_interleave reshape roll round rsqrt scatter select sigmoid sign sin
    softmax sort split sqrt square squeeze std sub sum t tanh topk transpose tril triu unbind
    unflatten unsqueeze var
"""
globals().update(
    export_functions(Tensor, METHOD_NAMES)
    | export_functions(creation, "arange eye linspace empty full ones zeros")
    | export_functions(creation, "empty_like full_like ones_like zeros_like")
    | export_functions(random, "rand randint randn randperm rand_like randint_like randn_like")
    | export_functions(joining, "cat stack")
    | export_functions(masking, "where")
    | export_functions(contraction, "einsum")
)
del contraction, creation, joining, masking, random

__getattr__ = create_module_getattr(__name__)


def is_tensor(obj: object) -> Any:
    return isinstance(obj, Tensor)
