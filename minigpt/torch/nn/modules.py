"""`Module` with PyTorch's conventions, and minigpt's modules without weights on that base."""

from collections.abc import Iterator, Mapping
from typing import Any

from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.autograd.dtypes import Operand
from minigpt.nn.module import join_names
from minigpt.nn.state_dict import IncompatibleKeys
from minigpt.torch.nn import functional as F


class Module(nn.Module):
    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:  # type: ignore[override]
        """An iterator, as in `next(model.parameters())`."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """Return tensors that share the memory of the weights. A tied one has all its names."""
        return self._get_torch_weights()

    def load_state_dict(
        self, state_dict: Mapping[str, Operand], strict: bool = True
    ) -> IncompatibleKeys:
        return self.load_torch_state_dict(state_dict, strict)

    def _find_members(self, prefix: str, member_type: Any) -> list[tuple[str, Any]]:
        """As in PyTorch, the contents of a plain list or dict do not belong to the module."""
        members = vars(self).items()
        return [(join_names(prefix, name), x) for name, x in members if isinstance(x, member_type)]


class Sequential(Module, nn.Sequential): ...


class ModuleList(Module, nn.ModuleList): ...


class ModuleDict(Module, nn.ModuleDict): ...


class GELU(Module, nn.GELU): ...


class Sigmoid(Module, nn.Sigmoid): ...


class Tanh(Module, nn.Tanh): ...


class Softmax(Module, nn.Softmax): ...


class LogSoftmax(Module, nn.LogSoftmax): ...


class Identity(Module, nn.Identity): ...


class Flatten(Module, nn.Flatten): ...


class MSELoss(Module, nn.MSELoss): ...


class L1Loss(Module, nn.L1Loss): ...


class BCEWithLogitsLoss(Module, nn.BCEWithLogitsLoss): ...


class CrossEntropyLoss(Module, nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Any) -> Tensor:
        return super().forward(*F.move_classes_last(input, target))


class NLLLoss(Module, nn.NLLLoss):
    def forward(self, input: Tensor, target: Any) -> Tensor:
        return super().forward(*F.move_classes_last(input, target))


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class SiLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)
