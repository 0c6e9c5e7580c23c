"""Low-rank adaptation (LoRA; Hu et al., 2021): train a small update of each frozen matrix."""

from collections.abc import Callable
from copy import deepcopy

from minigpt import functional as F
from minigpt import kernels
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.nn.init import create_parameter, meta_parameters
from minigpt.nn.layers import Linear
from minigpt.nn.module import Module, Parameter
from minigpt.validation import validate_float, validate_int


class LoRALinear(Module):
    """x @ (weight + scale * lora_A @ lora_B) + bias, where only lora_A and lora_B are trained."""

    supports_cache = True

    def __init__(self, base: Linear, rank: int, alpha: float | None = None) -> None:
        """Share the memory of `base`. `scale` is `alpha / rank`, and `alpha` defaults to `rank`."""
        (n_in, n_out), rank = base.weight.shape, validate_int("rank", rank, 1)
        self.alpha = rank if alpha is None else validate_float("alpha", alpha, interval="()")
        self.rank, self.scale = rank, self.alpha / rank
        self.weight = Parameter(base.weight.data, requires_grad=False)
        self.bias = None if base.bias is None else Parameter(base.bias.data, requires_grad=False)
        self.lora_A = create_parameter((n_in, rank), std=(3 * n_in) ** -0.5)  # PEFT's variance
        self.lora_B = create_parameter((rank, n_out))  # zero, so training starts from `base`
        self.to(base.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(x, self.lora_A)  # [..., rank]
        if self.scale != 1:
            low_rank = F.scale(low_rank, self.scale)
        return F.linear(x, self.weight, self.bias) + F.linear(low_rank, self.lora_B)

    def merge(self) -> Linear:
        """Return a `Linear` that computes the same function."""
        weight = kernels.zeros_like(self.weight.data)
        weight[...] = self.weight.data
        add_lora_update_(weight, self.lora_A.data, self.lora_B.data, self.scale)
        with meta_parameters():
            linear = Linear(weight.shape[0], weight.shape[1]).train(self.training)
        linear.weight = Parameter(weight)
        linear.bias = None if self.bias is None else Parameter(self.bias.data)
        return linear


def add_lora_update_(weight: Array, lora_a: Array, lora_b: Array, scale: float) -> None:
    """weight [in, out] += scale * lora_a [in, rank] @ lora_b [rank, out]."""
    kernels.matmul(kernels.copy(lora_a * scale), kernels.copy(lora_b), accumulate_into=weight)


def add_lora[Model: Module](model: Model, rank: int, alpha: float | None = None) -> Model:
    """Return a frozen copy of `model` in which each `Linear` is a `LoRALinear`.

    The copy shares the memory of the frozen weights, and `model` is unchanged.
    """
    if not any(type(module) is Linear for _, module in model.named_modules()):
        raise MinigptError("model has no nn.Linear to adapt; a quantized one must be float32")
    return _replace_modules(model, Linear, lambda m: LoRALinear(m, rank, alpha), False)


def merge_lora[Model: Module](model: Model) -> Model:
    """Return a trainable copy of `model` with each update merged. It shares the other weights."""
    return _replace_modules(model, LoRALinear, LoRALinear.merge, True)


def _replace_modules[Model: Module, Old: Module](
    model: Model, old_type: type[Old], convert: Callable[[Old], Module], requires_grad: bool
) -> Model:
    # `deepcopy` substitutes what its memo holds, in whichever attribute, list or dict it occurs.
    memo: dict[int, object] = {id(p): Parameter(p.data, requires_grad) for p in model.parameters()}
    for _, module in model.named_modules():
        if type(module) is old_type:
            memo[id(module)] = convert(module)
    return deepcopy(model, memo)
