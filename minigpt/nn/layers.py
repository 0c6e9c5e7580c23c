"""The layers that have parameters."""

from minigpt import functional as F
from minigpt.autograd import Tensor
from minigpt.functional.ids import Ids
from minigpt.nn.init import create_parameter
from minigpt.nn.module import Module
from minigpt.validation import validate_float, validate_int


class Linear(Module):
    """x @ weight + bias. The weight is [in, out], the transpose of PyTorch's."""

    supports_cache = True
    transposed_weights = ("weight",)

    def __init__(self, n_in: int, n_out: int, bias: bool = True, std: float = 0.02) -> None:
        shape = validate_int("n_in", n_in, 1), validate_int("n_out", n_out, 1)
        self.weight = create_parameter(shape, std=std)
        self.bias = create_parameter(shape[1:]) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}, bias={self.bias is not None}"


class Embedding(Module):
    """A lookup of one learned vector for each id."""

    supports_cache = True

    def __init__(self, n_rows: int, width: int, std: float = 0.02) -> None:
        shape = validate_int("n_rows", n_rows, 1), validate_int("width", width, 1)
        self.weight = create_parameter(shape, std=std)

    def forward(self, ids: Ids) -> Tensor:
        return F.embedding(ids, self.weight)

    def as_linear(self, x: Tensor) -> Tensor:
        """Return x [..., C] @ weight.T [C, V], as an output head does."""
        return F.linear(x, self.weight, transpose_weight=True)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}"


class LayerNorm(Module):
    """Layer normalization over the last axis (Ba, Kiros and Hinton, 2016)."""

    supports_cache = True

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        shape = (validate_int("width", width, 1),)
        self.weight, self.bias = create_parameter(shape, mean=1), create_parameter(shape)
        self.eps = validate_float("eps", eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"


class RMSNorm(Module):
    """Root-mean-square normalization over the last axis (Zhang and Sennrich, 2019)."""

    supports_cache = True

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight = create_parameter((validate_int("width", width, 1),), mean=1)
        self.eps = validate_float("eps", eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"
