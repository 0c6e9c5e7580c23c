"""`minigpt.functional.gru` with PyTorch's parameter names, layouts and signatures."""

from typing import Any

from minigpt import functional as native
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.torch.nn import functional as F
from minigpt.torch.nn.layers import create_uniform_parameter
from minigpt.torch.nn.modules import Module
from minigpt.validation import validate_int


class _GRUBase(Module):
    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = validate_int("input_size", input_size, 1)
        self.hidden_size, self.bias = validate_int("hidden_size", hidden_size, 1), bias

    def _add_layer(self, suffix: str, input_size: int, **options: Any) -> None:
        size = self.hidden_size
        shapes = {"weight_ih": [3 * size, input_size], "weight_hh": [3 * size, size]}
        shapes |= {"bias_ih": [3 * size], "bias_hh": [3 * size]} if self.bias else {}
        for name, shape in shapes.items():
            setattr(self, name + suffix, create_uniform_parameter(shape, size, **options))

    def _run_layer(self, suffix: str, x: Tensor, hidden: Tensor) -> Tensor:
        weights = [getattr(self, name + suffix).T for name in ("weight_ih", "weight_hh")]
        biases = [getattr(self, name + suffix, None) for name in ("bias_ih", "bias_hh")]
        return native.gru(x, hidden, *weights, *biases)

    def _get_initial_state(self, hx: Tensor | None, x: Tensor, *leading_sizes: int) -> Tensor:
        shape = (*leading_sizes, self.hidden_size)
        if hx is not None and hx.shape != shape:
            raise MinigptError(f"hx must have shape {shape}, got {hx.shape}")
        return x.new_zeros(shape) if hx is None else hx

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class GRUCell(_GRUBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, **options: Any
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_layer("", input_size, **options)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        hidden = self._get_initial_state(hx, input, *input.shape[:-1])
        return self._run_layer("", input[None], hidden)[0]


class GRU(_GRUBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self.num_layers = validate_int("num_layers", num_layers, 1)
        self.batch_first, self.dropout = batch_first, dropout
        for layer in range(num_layers):
            self._add_layer(f"_l{layer}", hidden_size if layer else input_size, **options)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        """Return the last layer's state at each position, and each layer's final state."""
        time_dim = 1 if self.batch_first and input.ndim == 3 else 0
        x, final_states = input.transpose(0, time_dim), []
        hidden = self._get_initial_state(hx, x, self.num_layers, *x.shape[1:-1])
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training and layer > 0)
            x = self._run_layer(f"_l{layer}", x, hidden[layer])
            final_states.append(x[-1])
        return x.transpose(0, time_dim), native.stack(final_states)
