"""Traces: the activations and gradients of a model for one sequence, in execution order."""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor, grad_enabled
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.models import CausalLM, supports_cache
from minigpt.validation import format_option, validate_bool, validate_int
from minigpt.verify.trace_names import GRADIENT_PREFIX, format_decode_prefix
from minigpt.verify.unfused_attention import (
    INTERNAL_MODULES,
    PER_HEAD_MODULES,
    AttentionScores,
    unfuse_attention,
)


def trace(
    model: CausalLM,
    ids: Sequence[int] | Array,
    *,
    grad: bool = True,
    internals: bool = False,
    decode_steps: int = 0,
) -> dict[str, Array]:
    """Return `ids` [1, T], each module's output, `logits`, `loss` and each `grad.NAME`.

    The loss is the mean cross-entropy of each token after the first. Gradients are in the order
    of the backward pass, last layer first. `model` is not modified.

    Args:
        grad: Whether to compute the loss and its gradients.
        internals: Whether to add the inside of attention and of the MLP.
        decode_steps: The number of final tokens to run one at a time, through a KV cache. Their
            tensors are named `decode.POSITION.NAME`, and there is no loss or gradient.
    """
    grad = validate_bool("grad", grad) and not decode_steps
    minimum_length = "2 tokens" if grad else "1 token"
    if np.ndim(ids) != 1 or len(ids) < 1 + grad:
        raise MinigptError(
            f"a trace needs one sequence of at least {minimum_length}, got shape {np.shape(ids)}"
        )
    if validate_int("decode_steps", decode_steps, 0, len(ids)) and not supports_cache(model):
        raise MinigptError(f"{format_option('decode_steps')} needs a model that supports a cache")
    input_ids = np.asarray(ids)[None]
    outputs: dict[str, Array] = {}
    model = _copy_with_hooks(model, outputs, validate_bool("internals", internals))
    tensors: dict[str, Array] = {"ids": input_ids.astype(np.int64)}
    with F.unfused(), grad_enabled.set(grad):
        if decode_steps:
            return tensors | _trace_decoding(model, input_ids, len(ids) - decode_steps, outputs)
        logits = model(input_ids)
        tensors |= outputs | {"logits": logits.data}
        if not grad:
            return tensors
        loss = F.cross_entropy(logits, shift_targets(input_ids))
        loss.backward()
    parameters = reversed(list(model.named_parameters()))
    grads = {GRADIENT_PREFIX + name: p.grad for name, p in parameters if p.grad is not None}
    return tensors | {"loss": loss.data} | grads


def shift_targets(ids: Array) -> Array:
    """Return the next token for each of ids [1, T]. The last position has no target."""
    return np.array([[*ids[0, 1:].tolist(), F.IGNORE_INDEX]])


def _copy_with_hooks(model: CausalLM, outputs: dict[str, Array], internals: bool) -> CausalLM:
    """Return a copy of `model` whose modules store their results in `outputs`."""

    def record_output(name: str, module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Tensor):
            is_per_head = isinstance(module, PER_HEAD_MODULES)
            outputs[name] = (F.merge_heads(output) if is_per_head else output).data

    # The copy shares the weight arrays, but has its own gradients, hooks and training mode.
    model = copy.deepcopy(model, {id(p): nn.Parameter(p.data) for p in model.parameters()}).eval()
    if internals:
        unfuse_attention(model)
    skipped_types = nn.Dropout, AttentionScores, *(() if internals else INTERNAL_MODULES)
    for name, module in model.named_modules():
        if name and not isinstance(module, skipped_types):
            module.register_forward_hook(partial(record_output, name))
    return model


def _trace_decoding(
    model: CausalLM, ids: Array, prefill_length: int, outputs: dict[str, Array]
) -> dict[str, Array]:
    chunks = {"": ids[:, :prefill_length]} if prefill_length else {}
    for position in range(prefill_length, ids.shape[1]):
        chunks[format_decode_prefix(position)] = ids[:, position : position + 1]
    cache = model.new_cache()
    tensors: dict[str, Array] = {}
    for prefix, chunk in chunks.items():
        logits = model(chunk, cache).data
        tensors |= {prefix + name: x for name, x in (outputs | {"logits": logits}).items()}
    return tensors
