"""The forward and backward pass of a small model, recorded once and then replayed.

Python is serial, so on many cores it would dominate a small training step. Consecutive steps launch
the same kernels, and a replay of them is bit-identical to the eager pass. To autograd it is one op,
as in `torch.cuda.make_graphed_callables`. Whatever a replay could miss makes the pass run eagerly.
"""

import dis
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike

from minigpt import kernels, nn
from minigpt.autograd import SparseRowGradient, Tensor, engine, grad_enabled, record
from minigpt.functional.fusion import fusion_enabled
from minigpt.functional.ids import as_id_array, validate_ids
from minigpt.kernels import Array
from minigpt.models.base import CausalLM, supports_cache

EAGER_PASS_COUNT = 2  # equal passes before one is recorded
# A recording keeps its activations, and a replay copies the gradients. Larger passes gain little.
MAX_HIDDEN_ELEMENTS = 1 << 22  # tokens * hidden size * layers
MAX_PARAMETERS = 1 << 22
# A replay copies each result of NumPy or BLAS. That pays only for a few, such as the embeddings.
MAX_COPY_RATIO = 4  # to the size of the features
DROPOUT_KEY_FIELDS = frozenset({"seed", "step", "index", "call_count", "first_row"})


def compute_loss_features(model: CausalLM, ids: ArrayLike) -> Tensor:
    """Return `model.features(ids)`. Its array is valid only until the backward pass."""
    if not _is_builtin(model):
        return model.features(ids)
    # A pass is absent from its forward to its backward, so no other call overwrites its arrays.
    idle_passes = vars(model).setdefault("_idle_passes", deque(maxlen=1))
    training_pass, ids = None, as_id_array(ids)
    with suppress(IndexError):
        training_pass = idle_passes.pop()
    hidden_elements = ids.size * model.config.hidden_size * model.config.num_hidden_layers
    has_debugger = sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID)
    if not grad_enabled.get() or hidden_elements > MAX_HIDDEN_ELEMENTS or has_debugger:
        return model.features(ids)
    if training_pass is None or not training_pass.matches(model, ids):
        training_pass = _TrainingPass(model, ids)
    return training_pass.run_forward(model, ids, on_idle=idle_passes.append)


class _TrainingPass:
    """Consecutive calls with one shape of ids, on a model whose attributes have not changed."""

    def __init__(self, model: CausalLM, ids: Array) -> None:
        self.model_ref, (_, *self.submodules) = ref(model), model.modules()
        self.settings, self.attributes = self._get_settings(ids), self._get_attributes(model)
        self.call_count = 0
        self.recording: _Recording | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a deep copy or a pickle of the model starts without one

    def matches(self, model: CausalLM, ids: Array) -> bool:
        attributes = self._get_attributes(model)
        return (
            self.model_ref() is model
            and self._get_settings(ids) == self.settings
            and len(attributes) == len(self.attributes)
            and all(map(operator.is_, attributes, self.attributes, strict=True))
        )

    def run_forward(
        self, model: CausalLM, ids: Array, on_idle: Callable[[_TrainingPass], None]
    ) -> Tensor:
        self.call_count += 1
        if self.recording:
            self.recording.replay_forward(validate_ids(ids, model.config.vocab_size))
        elif self.call_count == EAGER_PASS_COUNT + 1 and _can_replay(model):
            self.recording = _Recording(model, validate_ids(ids, model.config.vocab_size))
        else:
            features = model.features(ids)
            on_idle(self)
            return features
        recording, weights = self.recording, self.recording.weights

        def backward(grad: Array) -> list[None]:
            # Singly and in order, so that their sums round as in an eager pass.
            for leaf, leaf_grad in recording.run_backward(grad):
                engine.add_leaf_grad(leaf, leaf_grad, is_owned=False)
            self.recording = recording if recording.is_reusable else None
            on_idle(self)
            return [None] * len(weights)

        return record(recording.forward_graph.output, weights, backward, recording.saved_weights)

    def _get_settings(self, ids: Array) -> tuple[object, ...]:
        first_rows = [x.first_row for x in self.submodules if type(x) is nn.Dropout and x.p]
        return ids.shape, kernels.get_settings(), fusion_enabled.get(), first_rows

    def _get_attributes(self, model: CausalLM) -> list[object]:
        """List all that the modules' code can read, except what a replay reads again."""
        attributes: list[object] = [type(model).features, type(model).compute_features]
        for module in model, *self.submodules:
            attributes += type(module), getattr(type(module), "forward", None)
            is_dropout = type(module) is nn.Dropout
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    attributes += value, value.data, value.requires_grad
                elif type(value) in (list, dict):  # of blocks or hooks
                    attributes += value.values() if type(value) is dict else value
                elif type(value) is not deque and not (name in DROPOUT_KEY_FIELDS and is_dropout):
                    attributes.append(value)
        return attributes


class _Recording:
    """The graphs of `model.features` and of its backward pass. The first call of each records."""

    def __init__(self, model: CausalLM, ids: Array) -> None:
        self.ids = ids.copy()
        self.weights = [tensor for _, tensor in model.named_tensors()]
        self.root: engine.Edge | None = None
        self.leaf_grads: list[tuple[engine.Leaf, engine.Gradient]] = []
        self.is_reusable = False
        self.forward_graph = kernels.Graph(lambda: self._record_forward(model))
        self.backward_graph: kernels.Graph[list[Array]] | None = None
        self.saved_weights = _find_saved_weights(self.root, self.weights)
        self.grad = kernels.empty_like(self.forward_graph.output)

    def replay_forward(self, ids: Array) -> None:
        self.ids[...] = ids
        self.forward_graph.replay()

    def run_backward(self, grad: Array) -> list[tuple[engine.Leaf, engine.Gradient]]:
        """Return the gradients of the weights, in arrays that the next replay overwrites."""
        kernels.copy_(self.grad, grad)
        if self.backward_graph:
            self.backward_graph.replay()
        else:
            self.backward_graph = kernels.Graph(self._record_backward, self.forward_graph)
            inputs = [self.ids, self.grad, *(x.data for x in self.weights)]
            graphs = self.forward_graph, self.backward_graph
            is_exact = all(graph.depends_only_on(inputs) for graph in graphs)
            copied_size = sum(graph.copied_size for graph in graphs)
            self.is_reusable = is_exact and copied_size <= MAX_COPY_RATIO * grad.size
        return self.leaf_grads

    def _record_forward(self, model: CausalLM) -> Array:
        features = model.features(self.ids)
        self.root = features.grad_edge
        return features.data

    def _record_backward(self) -> list[Array]:
        """Collect `leaf_grads`, and return their arrays."""
        if self.root:
            engine.backward(self.root, self.grad, lambda *args: self.leaf_grads.append(args[:2]))
        arrays = []
        for _, grad in self.leaf_grads:
            arrays += [grad.ids] if isinstance(grad, SparseRowGradient) else []
            arrays.append(grad if isinstance(grad, np.ndarray) else grad.values)
        return arrays


def _find_saved_weights(root: engine.Edge | None, weights: list[Tensor]) -> list[Tensor]:
    """Return the `weights` that the backward pass from `root` reads."""
    stack, nodes = [root], set()
    while stack:
        if isinstance(edge := stack.pop(), engine.Edge) and edge.node not in nodes:
            nodes.add(edge.node)
            stack += (x for x in edge.node.next_edges if isinstance(x, engine.Edge))
    counters = {counter for node in nodes for counter, _ in node.saved_versions}
    return [weight for weight in weights if weight.version in counters]


def _is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("minigpt.")


def _can_replay(model: CausalLM) -> bool:
    _, *submodules = model.modules()
    return (
        supports_cache(model)  # so it has no hooks and no patched methods
        and all(map(_is_builtin, submodules))
        and _calls_only_ops(type(model), "compute_features")
        and all(_calls_only_ops(x, "forward") for x in {type(module) for module in submodules})
        and all(tensor.is_leaf for _, tensor in model.named_tensors())
        and model.num_parameters() <= MAX_PARAMETERS
    )


def _calls_only_ops(module_class: type, method_name: str) -> bool:
    """Whether a method can be skipped. In an edited model file, `print` or `random` must run."""
    if not inspect.isfunction(method := getattr(module_class, method_name, None)):
        return False
    code, variables = method.__code__, inspect.getclosurevars(method)
    modules = [inspect.getmodule(value) for value in variables.globals.values()]
    if (
        not all(module and module.__name__.startswith("minigpt.functional") for module in modules)
        or variables.builtins
        or variables.nonlocals
        or dis.opmap["IMPORT_NAME"] in code.co_code[::2]
        or any(map(inspect.iscode, code.co_consts))
    ):
        return False
    if module_class is nn.Dropout:  # a replay advances its key
        return True
    # The class's own names are its other methods, and attributes that `matches` does not see.
    own_names = (vars(module_class).keys() & set(code.co_names)) - {method_name}
    reads_state = not (DROPOUT_KEY_FIELDS | {"data"}).isdisjoint(code.co_names)
    return not reads_state and all(_calls_only_ops(module_class, name) for name in own_names)
