"""`OpSpec`: the record of one op, from which the generic tests run it in minigpt and in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from hypothesis.strategies import SearchStrategy

from minigpt import Tensor
from tests.arrays import Normal, cast_floats, is_float_array, make_arrays, map_arrays
from tests.parity.strategies import seeds
from tests.tolerances import compute_errors, get_tolerance


@dataclass(frozen=True)
class OpSpec:
    """Each float array among the arguments becomes a tensor, and its gradient is compared."""

    function: Callable
    reference: Callable  # the same op in PyTorch, with the same arguments
    strategy: SearchStrategy  # of the arguments
    large_case: tuple  # fixed arguments, on which the rounding error is compared with PyTorch's
    reduction_length: Callable = lambda *_: 0  # from the arguments; it sets the float32 bound
    invalid_inputs: dict = field(default_factory=dict)  # error message substring -> arguments
    has_gradient: bool = True
    variant: str = ""  # distinguishes two specs of one op

    @property
    def name(self):
        return f"{self.function.__name__} {self.variant}".strip()

    def draw_arguments(self, data, dtype):
        return make_arrays(data.draw(self.strategy), dtype, data.draw(seeds))

    def get_tolerance(self, dtype, arguments):
        return get_tolerance(dtype, self.reduction_length(*arguments))

    def run_minigpt(self, arguments, layout=np.asarray, trainable_indices=None):
        """Return the value and the gradients, by name."""
        arguments = as_tensors(map_arrays(layout, arguments))
        leaves = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        for index in leaves.keys() - (trainable_indices or leaves):
            leaves.pop(index).requires_grad = False
        out = self.function(*arguments)
        if not self.has_gradient:
            assert not out.requires_grad
            return {"value": out.data}
        out.backward(layout(make_grad_output(out.shape, out.dtype)))
        return {"value": out.data} | {f"gradient {i}": x.grad for i, x in leaves.items()}

    def run_torch(self, arguments):
        indices = [i for i, x in enumerate(arguments) if is_float_array(x) and self.has_gradient]
        arguments = map_arrays(torch.tensor, arguments)
        leaves = {i: arguments[i].requires_grad_() for i in indices}
        out = self.reference(*arguments)
        value = out.detach().numpy()
        if self.has_gradient:
            out.backward(torch.tensor(make_grad_output(value.shape, value.dtype)))
        return {"value": value} | {f"gradient {i}": x.grad.numpy() for i, x in leaves.items()}

    def compute_errors(self, actual, arguments):
        """Return the error of each result against PyTorch in float64."""
        expected = self.run_torch(cast_floats(arguments))
        grad_output = make_grad_output(expected["value"].shape, np.float64)
        return compute_errors(actual, expected, *filter(is_float_array, arguments), grad_output)

    def compute_large_case_errors(self):
        """Return minigpt's float32 errors and PyTorch's."""
        arguments = make_arrays(self.large_case, np.float32)
        results = self.run_minigpt(arguments), self.run_torch(arguments)
        return tuple(self.compute_errors(actual, arguments) for actual in results)


def as_tensors(arguments):
    return [Tensor(x, requires_grad=True) if is_float_array(x) else x for x in arguments]


def make_grad_output(shape, dtype):
    """Return a random gradient that has the same values in either precision."""
    return Normal(*shape).make_array(np.random.default_rng(1), np.float32).astype(dtype)
