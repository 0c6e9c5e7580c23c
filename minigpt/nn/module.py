"""The base class of all modules: parameters, buffers, state dicts, hooks and the training flag."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from reprlib import recursive_repr
from textwrap import indent
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minigpt.autograd import Tensor
from minigpt.autograd.devices import move_array, parse_target
from minigpt.autograd.dtypes import FLOAT32, FLOAT64, Operand, is_float
from minigpt.autograd.engine import clear_grads
from minigpt.errors import MinigptError
from minigpt.kernels import Array, QuantizedMatrix
from minigpt.nn.state_dict import IncompatibleKeys, load_weights
from minigpt.validation import reject_value

type Hook = Callable[..., Any]

_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})


class Parameter(Tensor):
    """A tensor that a module owns and an optimizer updates."""

    __slots__ = ()

    def __init__(self, data: Operand, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


@dataclass(eq=False)
class RemovableHandle:
    """A registered hook. `remove()`, or leaving a `with` block, unregisters it."""

    hook: Hook
    handles: list[RemovableHandle] = field(repr=False)

    def remove(self) -> None:
        if self in self.handles:
            self.handles.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Module:
    """Parameters and submodules are found among its attributes, and in lists and dicts there."""

    forward: Callable[..., Tensor]
    training = True

    # A class sets this if `forward` gives the same result for a sequence split into chunks: it
    # treats each position alone, or reads earlier ones through the KV cache. See `models/base.py`.
    supports_cache = False

    transposed_weights: tuple[str, ...] = ()  # the attributes that are [out, in] in PyTorch

    # Class-level defaults, so that a subclass need not call `super().__init__()`.
    _buffer_persistence: Mapping[str, bool] = frozendict()
    _forward_pre_hooks: list[RemovableHandle] | tuple[()] = ()
    _forward_hooks: list[RemovableHandle] | tuple[()] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not (self._forward_pre_hooks or self._forward_hooks):
            return self.forward(*args, **kwargs)
        for handle in tuple(self._forward_pre_hooks):
            if (new_args := handle.hook(self, args)) is not None:
                args = new_args if isinstance(new_args, tuple) else (new_args,)
        output = self.forward(*args, **kwargs)
        for handle in tuple(self._forward_hooks):
            if (new_output := handle.hook(self, args, output)) is not None:
                output = new_output
        return output

    def register_forward_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. A result other than None replaces `args`."""
        return self._register_hook("_forward_pre_hooks", hook)

    def register_forward_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. A result replaces `output`."""
        return self._register_hook("_forward_hooks", hook)

    def _register_hook(self, attribute: str, hook: Hook) -> RemovableHandle:
        handles = vars(self).setdefault(attribute, [])
        handles.append(handle := RemovableHandle(hook, handles))
        return handle

    def has_hooks(self) -> bool:
        return bool(self._forward_pre_hooks or self._forward_hooks)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not trained. A persistent buffer is part of the state dict."""
        if not (tensor is None or isinstance(tensor, Tensor)):
            reject_value("tensor", tensor, "a Tensor or None")
        self._buffer_persistence = {**self._buffer_persistence, name: persistent}
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if not (param is None or isinstance(param, Parameter)):
            reject_value("param", param, "a Parameter or None")
        setattr(self, name, param)

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            reject_value("module", module, "a Module")
        setattr(self, name, module)

    # Traversal

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yield this module and its descendants, each once, under names such as `h.0.attn`."""
        stack: list[tuple[str, Module]] = [(prefix, self)]
        visited = set()
        while stack:
            name, module = stack.pop()
            if id(module) not in visited:
                visited.add(id(module))
                yield name, module
                stack += module._find_members(name, Module)[::-1]

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _iter_distinct(self._find_members("", Module))

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def get_submodule(self, target: str) -> Module:
        if (module := dict(self._iter_module_paths("")).get(target)) is None:
            reject_value("target", target, "the name of a submodule")
        return module

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on each module, children before their parent."""
        for _, child in self.named_children():
            child.apply(fn)
        fn(self)
        return self

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Yield each parameter once, under its first name."""
        if recurse:
            return self._iter_members_of_type(Parameter)
        return _iter_distinct(self._find_members("", Parameter))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._iter_buffers(persistent_only=False)

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters, the buffers and any other tensor among the attributes."""
        return self._iter_members_of_type(Tensor)

    def named_weights(self) -> Iterator[tuple[str, Tensor | QuantizedMatrix]]:
        """Yield the live entries of `state_dict`: parameters, quantized matrices and buffers."""
        yield from self._iter_members_of_type(Parameter | QuantizedMatrix)
        yield from self._iter_buffers(persistent_only=True)

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def num_parameters(self) -> int:
        """Count the elements of all parameters and quantized matrices."""
        weights = self._iter_members_of_type(Parameter | QuantizedMatrix)
        return sum(prod(weight.shape) for _, weight in weights)

    # State

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_grads(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of every weight. Quantized matrices are converted to float32."""
        return {
            name: weight.data.copy() if isinstance(weight, Tensor) else weight.dequantize()
            for name, weight in self.named_weights()
        }

    def load_state_dict(
        self, arrays: Mapping[str, Operand], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy `arrays` into the weights. Nothing changes unless all names and shapes match.

        Without `strict`, a missing or unexpected name is returned, and is not an error.
        """
        self._check_not_quantized()
        weights = {name: x for name, x in self.named_weights() if isinstance(x, Tensor)}
        return load_weights(weights, arrays, strict)

    def load_torch_state_dict(
        self, state_dict: Mapping[str, Operand], strict: bool = True
    ) -> IncompatibleKeys:
        """Load the state dict of a PyTorch module with the same structure.

        The type of a module decides which of its weights are transposed, since the shape of a
        square one cannot. As in PyTorch, a tied weight has each of its names.
        """
        self._check_not_quantized()
        return load_weights(self._get_torch_weights(), state_dict, strict)

    def to(self, *args: object, device: object = None, dtype: DTypeLike | None = None) -> Self:
        """Move the parameters and buffers to a device, or convert floats to a dtype, in place."""
        target = parse_target(*args, device=device, dtype=dtype)
        if target.dtype is not None and target.dtype != FLOAT32:
            if target.dtype != FLOAT64:
                reject_value("dtype", target.dtype.name, "float32 or float64")
            self._check_not_quantized()
        for _, tensor in (*self.named_parameters(), *self.named_buffers()):
            data = move_array(tensor.data, target.device or tensor.device)
            if target.dtype is not None and is_float(data.dtype):
                data = data.astype(target.dtype, copy=False)
            if data is not tensor.data:
                tensor.data, tensor.grad = data, None
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def float(self) -> Self:
        return self.to(FLOAT32)

    def double(self) -> Self:
        return self.to(FLOAT64)

    def train(self, mode: bool = True) -> Self:
        """Set training mode, in which dropout is active. A new module starts in this mode."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def extra_repr(self) -> str:
        """Return the text that `repr` shows between the parentheses, before the children."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._find_members("", Module)]
        body = "\n".join(filter(None, [self.extra_repr(), *children]))
        body = f"\n{indent(body, '  ')}\n" if children else body
        return f"{type(self).__name__}({body})"

    def _find_members(self, prefix: str, member_type: Any) -> list[tuple[str, Any]]:
        return _find_nested(vars(self), prefix, member_type)

    def _iter_members_of_type(self, member_type: Any) -> Iterator[tuple[str, Any]]:
        members = [module._find_members(name, member_type) for name, module in self.named_modules()]
        return _iter_distinct(chain.from_iterable(members))

    def _iter_buffers(self, persistent_only: bool) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self.named_modules():
            yield from module._iter_own_buffers(prefix, persistent_only)

    def _iter_own_buffers(self, prefix: str, persistent_only: bool) -> Iterator[tuple[str, Tensor]]:
        for name, is_persistent in self._buffer_persistence.items():
            buffer = getattr(self, name, None)
            if buffer is not None and (is_persistent or not persistent_only):
                yield join_names(prefix, name), buffer

    def _iter_module_paths(self, prefix: str, *ancestors: Module) -> Iterator[tuple[str, Module]]:
        """Like `named_modules`, but a shared module comes under each of its names."""
        yield prefix, self
        for name, child in self._find_members(prefix, Module):
            if child not in (self, *ancestors):
                yield from child._iter_module_paths(name, self, *ancestors)

    def _get_torch_weights(self) -> dict[str, Tensor]:
        """Return detached views of the weights, with the names and layouts of PyTorch's."""
        weights: dict[str, Tensor] = {}
        for prefix, module in self._iter_module_paths(""):
            transposed_names = {join_names(prefix, name) for name in module.transposed_weights}
            parameters = module._find_members(prefix, Parameter)
            for name, weight in (*parameters, *module._iter_own_buffers(prefix, True)):
                weights[name] = weight.detach().T if name in transposed_names else weight.detach()
        return weights

    def _check_not_quantized(self) -> None:
        if any(self._iter_members_of_type(QuantizedMatrix)):
            raise MinigptError("float16 and int8 weights are read-only; load the model in float32")


def get_eval_model[Model: Module](model: Model) -> Model:
    """Return `model` in eval mode. If needed, that is a copy with the same weights and hooks."""
    if not any(module.training for _, module in model.named_modules()):
        return model
    shared_types = Tensor | QuantizedMatrix | np.ndarray | RemovableHandle
    shared = {id(member): member for _, member in model._iter_members_of_type(shared_types)}
    return deepcopy(model, shared).eval()


def _iter_distinct(members: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    visited = set()
    for name, member in members:
        if id(member) not in visited:
            visited.add(id(member))
            yield name, member


def join_names(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def _find_nested(container: Any, prefix: str, member_type: Any) -> list[tuple[str, Any]]:
    """Return each `member_type` in nested dicts, lists and tuples, with its dotted name."""
    found = []
    for key, member in container.items() if isinstance(container, dict) else enumerate(container):
        if type(member) in _SCALAR_TYPES:  # most attributes, and faster than the checks below
            continue
        if isinstance(member, member_type):
            found.append((join_names(prefix, key), member))
        elif isinstance(member, (dict, list, tuple)):
            found += _find_nested(member, join_names(prefix, key), member_type)
    return found
