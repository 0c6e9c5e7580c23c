"""Attention with a module for each step. Dimensions as in `functional/self_attention.py`."""

import numpy as np

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.kernels import Array
from minigpt.models import KVCache

MASKED_SCORE = -1e30  # finite, so that a row without a visible key is not NaN


class AttentionScores(nn.Module):
    """Passes on the scaled scores [B, H, T, keys]. No trace has them: ports mask them variously."""

    def forward(self, scores: Tensor) -> Tensor:
        return scores


class AttentionProbabilities(nn.Module):
    """Passes on the softmax of the masked scores [B, H, T, keys]."""

    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities


class UnfusedAttention(nn.Module):
    """`nn.CausalAttention` for one sequence, with steps that can be observed or replaced."""

    def __init__(self, scale: float) -> None:
        self.scale, self.scores, self.probs = scale, AttentionScores(), AttentionProbabilities()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache | None = None) -> Tensor:
        past_length, new_length = 0 if cache is None else int(cache.lengths[0]), q.shape[2]
        if cache is not None:
            keys, values, _ = cache.update(k, v)
            k, v = (F.narrow(x, 2, 0, past_length + new_length) for x in (keys, values))
        k, v = self.repeat_heads(k, q.shape[1]), self.repeat_heads(v, q.shape[1])
        key_positions = np.arange(past_length + new_length)
        mask = self.is_visible(key_positions[past_length:, None], key_positions)  # [T, keys]
        scores = self.scores(F.matmul(q, k, transpose_b=True) * self.scale)
        return self.probs(self.apply_softmax(scores, mask)) @ v

    def repeat_heads(self, x: Tensor, head_count: int) -> Tensor:
        """[B, G, T, D] -> [B, H, T, D], with each KV head in H / G consecutive copies."""
        batch_size, kv_head_count, *head_shape = x.shape
        groups = F.reshape(x, (batch_size, kv_head_count, 1, *head_shape))
        copies = groups * np.ones((head_count // kv_head_count, 1, 1))
        return F.reshape(copies, (batch_size, head_count, *head_shape))

    def is_visible(self, query_positions: Array, key_positions: Array) -> Array:
        return key_positions <= query_positions

    def apply_softmax(self, scores: Tensor, mask: Array) -> Tensor:
        return F.softmax(scores * mask + np.where(mask, 0, MASKED_SCORE))


# Their outputs are [B, heads, T, D] in the model, and [B, T, heads * D] in a trace.
PER_HEAD_MODULES = nn.RoPE, nn.CausalAttention, UnfusedAttention
INTERNAL_MODULES = *PER_HEAD_MODULES, AttentionProbabilities, nn.GELU, nn.SwiGLU


def unfuse_attention(model: nn.Module) -> None:
    """Replace each `nn.CausalAttention` of `model` with an `UnfusedAttention`, in place."""
    for _, parent in list(model.named_modules()):
        for name, child in list(vars(parent).items()):
            if type(child) is nn.CausalAttention:
                setattr(parent, name, UnfusedAttention(child.scale))
