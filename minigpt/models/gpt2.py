"""GPT-2 (Radford et al., 2019). Training, scoring and generation all run this forward pass.

Dimensions: batch B, positions T, hidden size C, heads H, head size D = C / H.
"""

import math

from numpy.typing import DTypeLike

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.kernels import Array
from minigpt.models.base import CausalLM, EmbeddingModule
from minigpt.models.gpt2_config import GPTConfig
from minigpt.models.kv_cache import KVCache
from minigpt.validation import reject_value


class Attention(nn.Module):
    """Causal multi-head self-attention (Vaswani et al., 2017)."""

    supports_cache = True

    def __init__(self, config: GPTConfig, layer: int) -> None:
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.attend = nn.CausalAttention(config.get_attention_scale(layer))
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, std=_get_projection_std(config))
        self.dropout = nn.Dropout(config.dropout)
        self.n_head = config.n_head

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        heads = F.split_heads(self.c_attn(x), 3 * self.n_head)  # [B, 3H, T, D]
        q, k, v = F.chunk(heads, 3, dim=1)  # [B, H, T, D] each
        attn_output = self.attend(q, k, v, cache)  # [B, H, T, D]
        return self.dropout(self.c_proj(F.merge_heads(attn_output)))  # [B, T, C]


class MLP(nn.Module):
    """Position-wise feed-forward network: Linear(C, 4C), GELU, Linear(4C, C)."""

    supports_cache = True

    def __init__(self, config: GPTConfig) -> None:
        width, inner_width = config.n_embd, config.intermediate_size
        self.c_fc = nn.Linear(width, inner_width)
        self.act = nn.GELU(config.gelu_approximation)
        self.c_proj = nn.Linear(inner_width, width, std=_get_projection_std(config))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.act(self.c_fc(x))  # [B, T, 4C]
        return self.dropout(self.c_proj(hidden))  # [B, T, C]


class Block(nn.Module):
    """A pre-norm transformer block: attention and the MLP each add to the residual stream."""

    supports_cache = True

    def __init__(self, config: GPTConfig, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache)  # [B, T, C]
        return x + self.mlp(self.ln_2(x))  # [B, T, C]


class GPT(CausalLM):
    """`CausalLM` adds the output head, the loss and the KV cache to these layers."""

    config: GPTConfig
    lm_head: nn.Embedding
    supports_cache = True

    def __init__(self, config: GPTConfig, seed: int = 0, dtype: DTypeLike = "float32") -> None:
        if not isinstance(config, GPTConfig):
            reject_value("config", config, "a GPTConfig")
        self.config = config
        with nn.seeded(seed):
            self.wte = nn.Embedding(config.vocab_size, config.n_embd)
            self.wpe = nn.Embedding(config.n_positions, config.n_embd, std=0.01)
            self.dropout = nn.Dropout(config.dropout)
            self.h = [Block(config, layer) for layer in range(config.n_layer)]
            self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
            if not config.tie_word_embeddings:
                self.lm_head = nn.Embedding(config.vocab_size, config.n_embd)
        self.to(dtype)

    @property
    def token_embedding(self) -> EmbeddingModule:
        return self.wte

    def compute_features(self, ids: Array, positions: Array, cache: KVCache | None) -> Tensor:
        x = self.dropout(self.wte(ids) + self.wpe(positions))  # [B, T, C]
        for block in self.h:
            x = block(x, cache)
        return self.ln_f(x)


def _get_projection_std(config: GPTConfig) -> float:
    """Scale by the number of residual additions, so that their sum keeps its variance."""
    return 0.02 / math.sqrt(2 * config.n_layer)
