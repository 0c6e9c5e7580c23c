"""The attention probabilities of each head on a short text."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from minigpt import nn
from minigpt.autograd import Tensor, no_grad
from minigpt.functional.self_attention import compute_attention_probabilities
from minigpt.kernels import Array
from minigpt.models import CausalLM
from minigpt.text import Tokenizer

MAX_TOKEN_COUNT = 24


@dataclass(frozen=True)
class AttentionMaps:
    text: str
    tokens: list[str]
    weights: Array  # [layer, head, query position, key position]


def compute_attention_maps(model: CausalLM, tokenizer: Tokenizer, ids: Array) -> AttentionMaps:
    """Return the maps for the first few of `ids`. The model must be in eval mode."""
    token_ids = ids[: min(MAX_TOKEN_COUNT, model.config.max_position_embeddings)].tolist()
    layer_maps: list[Array] = []

    def record_probabilities(module: nn.CausalAttention, args: tuple[Tensor, ...]) -> None:
        layer_maps.append(compute_attention_probabilities(args[0], args[1], module.scale).data[0])

    with ExitStack() as hooks, no_grad():
        for _, module in model.named_modules():
            if isinstance(module, nn.CausalAttention):
                hooks.enter_context(module.register_forward_pre_hook(record_probabilities))
        model.features([token_ids])
    tokens = [tokenizer.decode([token_id]) for token_id in token_ids]
    return AttentionMaps(tokenizer.decode(token_ids), tokens, np.stack(layer_maps))
