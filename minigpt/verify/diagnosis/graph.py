"""A model in float64 and its dataflow. Dimensions: positions T, heads H, head size D."""

import math
import re
from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor, grad_enabled, record
from minigpt.autograd.engine import Edge, Node
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
from minigpt.models import CausalLM, create_meta_model, get_array, is_unmodified
from minigpt.verify.trace import shift_targets
from minigpt.verify.unfused_attention import (
    PER_HEAD_MODULES,
    AttentionProbabilities,
    AttentionScores,
    unfuse_attention,
)

_LAYER_INDEX = re.compile(r"(?<=\.)[0-9]+")


class Loss(nn.Module):
    """The loss of a trace, optionally with a relative error in each softmax's denominator.

    That error is absolute in the loss and in p - 1, so it dominates where a token is predictable.
    """

    denominator_errors: Array | None = None  # [T, 1]

    def forward(self, logits: Tensor, ids: Array) -> Tensor:
        loss = F.cross_entropy(logits, targets := self.get_targets(ids))
        if self.denominator_errors is None:
            return loss
        is_counted = targets.T != F.IGNORE_INDEX
        errors = self.denominator_errors * is_counted / is_counted.sum()
        gradient_term = F.sum(logits * (F.softmax(logits.detach()).data * errors))
        return loss + gradient_term + float(errors.sum() - gradient_term.item())

    def get_targets(self, ids: Array) -> Array:
        return shift_targets(ids)


@dataclass(eq=False)
class CallSite:
    """One call of a module in the forward pass, under the name of its output in a trace."""

    name: str
    module: Any  # an `nn.Module`
    method_name: str  # `forward`, or `as_linear` for the embedding that computes `logits`
    index: int  # in the order in which the calls return
    token_shape: Shape  # of the output for one token
    inputs: list[CallSite]  # the calls whose outputs this one's is computed from
    is_alias: bool  # whether it returns a submodule's output unchanged
    ancestors: list[CallSite] = field(default_factory=list)  # the enclosing calls, outermost first
    children: list[CallSite] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"CallSite({self.name!r})"

    @cached_property
    def role(self) -> str:
        """The name without its layer index, as `h.N.attn`."""
        return _LAYER_INDEX.sub("N", self.name)

    @cached_property
    def layer(self) -> int | None:
        return int(match[0]) if (match := _LAYER_INDEX.search(self.name)) else None

    @property
    def is_traced(self) -> bool:
        return not isinstance(self.module, AttentionScores)

    @cached_property
    def is_per_head(self) -> bool:
        """Whether the module returns [1, H, T, X] instead of [1, T, ...]."""
        return isinstance(self.module, (*PER_HEAD_MODULES, AttentionProbabilities))

    @property
    def width(self) -> int:
        return math.prod(self.token_shape)

    def to_rows(self, output: Array) -> Array:
        """Return the module's output as [T, width]. The loss is one row."""
        by_position = output.swapaxes(1, 2) if self.is_per_head else output
        row_count = by_position.shape[1] if self.is_per_head else output.size // self.width
        return by_position.reshape(row_count, -1)

    def from_rows(self, rows: Array) -> Array:
        if self.is_per_head:
            return rows.reshape(1, len(rows), self.token_shape[1], -1).swapaxes(1, 2)
        return rows.reshape(1, len(rows), *self.token_shape[2:] or [-1])


class ModuleGraph:
    """A private float64 copy of a model, with attention unfused, and its sites in order."""

    def __init__(self, model: CausalLM) -> None:
        if not is_unmodified(model):
            raise MinigptError(
                "diagnose needs a model that its config describes; for a modified one, "
                "use trace and diff"
            )
        self.model, self.loss = create_meta_model(model.config).eval(), Loss()
        self.parameters = dict(self.model.named_parameters())
        tensors = self.parameters | dict(self.model.named_buffers())
        for name, weight in (dict(model.named_weights()) | dict(model.named_buffers())).items():
            array = get_array(weight)
            tensors[name].data = array.astype(np.float64) if array.dtype.kind == "f" else array
        unfuse_attention(self.model)
        self.sites = self._discover_sites()

    def close(self) -> None:
        """Free the weights now. The sites form reference cycles, which are collected late."""
        for parameter in self.parameters.values():
            parameter.data = np.empty(0)

    def find_owner(self, parameter_name: str) -> CallSite:
        """Return the first call that reads a parameter."""
        return self.sites.get(parameter_name.rpartition(".")[0], self.sites["logits"])

    def find_segment(self, site: CallSite, known_sites: Container[CallSite]) -> list[CallSite]:
        """Return, in order, the calls between the outputs of `known_sites` and that of `site`."""
        segment, stack = {site}, [site]
        while stack:
            new_sites = [s for s in stack.pop().inputs if s not in segment and s not in known_sites]
            segment.update(new_sites)
            stack += new_sites
        return sorted(segment, key=lambda member: member.index)

    def _discover_sites(self) -> dict[str, CallSite]:
        """Run one token, and read the dataflow between the modules from the autograd graph."""
        sites: dict[str, CallSite] = {}
        site_by_node: dict[Node, CallSite] = {}

        def add_site(name: str, module: nn.Module, args: object, output: Tensor) -> Tensor:
            assert output.grad_edge
            node, method_name = (
                output.grad_edge.node,
                "as_linear" if name == "logits" else "forward",
            )
            inputs, is_alias = _find_inputs(node, site_by_node), node in site_by_node
            site = CallSite(name, module, method_name, len(sites), output.shape, inputs, is_alias)
            marked = record(output.data, (output,), lambda grad: (grad,), saved=())
            assert marked.grad_edge
            sites[name] = site_by_node[marked.grad_edge.node] = site
            return marked

        ids = np.zeros((1, 1), np.int64)
        with ExitStack() as handles, grad_enabled.set(True):
            for name, module in self.model.named_modules():
                if name and not isinstance(module, nn.Dropout):
                    handles.enter_context(module.register_forward_hook(partial(add_site, name)))
            logits = add_site("logits", self.model.head, (), self.model(ids))
            add_site("loss", self.loss, (), self.loss(logits, ids))
        for name, site in sites.items():
            prefixes = (name[:index] for index, char in enumerate(name) if char == ".")
            site.ancestors = [sites[prefix] for prefix in prefixes if prefix in sites]
            if site.ancestors:
                site.ancestors[-1].children.append(site)
        return sites


def _find_inputs(root: Node, site_by_node: dict[Node, CallSite]) -> list[CallSite]:
    inputs, visited, stack = [], {root}, [root]
    while stack:
        if (node := stack.pop()) in site_by_node:
            inputs.append(site_by_node[node])
            continue
        for edge in node.next_edges:
            if isinstance(edge, Edge) and edge.node not in visited:
                visited.add(edge.node)
                stack.append(edge.node)
    return inputs
