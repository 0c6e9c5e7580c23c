"""Llama (Touvron et al., 2023) and Qwen. Training, scoring and generation all run this pass.

Dimensions: batch B, positions T, hidden size C, heads H, KV heads G, head size D, MLP size I.
"""

import math

from numpy.typing import DTypeLike

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.functional.rotary import RopeTables, compute_rope_tables
from minigpt.kernels import Array
from minigpt.models.base import CausalLM, EmbeddingModule
from minigpt.models.kv_cache import KVCache
from minigpt.models.llama_config import LlamaConfig
from minigpt.validation import reject_value


class Attention(nn.Module):
    """Grouped-query attention (Ainslie et al., 2023) with rotary positions (Su et al., 2021)."""

    supports_cache = True

    def __init__(self, config: LlamaConfig) -> None:
        width, self.head_dim = config.hidden_size, config.head_dim
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(width, q_width, config.has_qkv_bias)
        self.k_proj = nn.Linear(width, kv_width, config.has_qkv_bias)
        self.v_proj = nn.Linear(width, kv_width, config.has_qkv_bias)
        self.q_norm = self.k_norm = None
        if config.has_qk_norm:
            self.q_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
            self.k_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.q_rope, self.k_rope = nn.RoPE(), nn.RoPE()
        self.attend = nn.CausalAttention(1 / math.sqrt(config.head_dim))
        self.o_proj = nn.Linear(q_width, width, config.attention_bias, _get_projection_std(config))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: RopeTables, cache: KVCache | None = None) -> Tensor:
        q = self._split_heads(self.q_proj(x), self.q_norm)  # [B, H, T, D]
        k = self._split_heads(self.k_proj(x), self.k_norm)  # [B, G, T, D]
        v = self._split_heads(self.v_proj(x))  # [B, G, T, D]
        q, k = self.q_rope(q, rope), self.k_rope(k, rope)
        attn_output = self.attend(q, k, v, cache)  # [B, H, T, D]
        return self.dropout(self.o_proj(F.merge_heads(attn_output)))  # [B, T, C]

    def _split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        heads = F.reshape(x, (*x.shape[:2], -1, self.head_dim))  # [B, T, heads, D]
        return F.transpose(heads if norm is None else norm(heads), 1, 2)


class MLP(nn.Module):
    """The SwiGLU feed-forward network (Shazeer, 2020): down(silu(gate(x)) * up(x))."""

    supports_cache = True

    def __init__(self, config: LlamaConfig) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(width, inner_width, config.mlp_bias)
        self.up_proj = nn.Linear(width, inner_width, config.mlp_bias)
        self.act = nn.SwiGLU()
        self.down_proj = nn.Linear(inner_width, width, config.mlp_bias, _get_projection_std(config))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.act(self.gate_proj(x), self.up_proj(x))  # [B, T, I]
        return self.dropout(self.down_proj(hidden))  # [B, T, C]


class Block(nn.Module):
    """A pre-norm transformer block: attention and the MLP each add to the residual stream."""

    supports_cache = True

    def __init__(self, config: LlamaConfig) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rope: RopeTables, cache: KVCache | None = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, cache)  # [B, T, C]
        return x + self.mlp(self.post_attention_layernorm(x))  # [B, T, C]


class Llama(CausalLM):
    """`CausalLM` adds the output head, the loss and the KV cache to these layers."""

    config: LlamaConfig
    lm_head: nn.Embedding
    supports_cache = True

    def __init__(self, config: LlamaConfig, seed: int = 0, dtype: DTypeLike = "float32") -> None:
        if not isinstance(config, LlamaConfig):
            reject_value("config", config, "a LlamaConfig")
        self.config = config
        with nn.seeded(seed):
            self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
            self.dropout = nn.Dropout(config.dropout)
            self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
            self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
            if not config.tie_word_embeddings:
                self.lm_head = nn.Embedding(config.vocab_size, config.hidden_size)
        self.to(dtype)

    @property
    def token_embedding(self) -> EmbeddingModule:
        return self.embed_tokens

    def compute_features(self, ids: Array, positions: Array, cache: KVCache | None) -> Tensor:
        x = self.dropout(self.embed_tokens(ids))  # [B, T, C]
        rope = compute_rope_tables(positions, self.config.compute_rope_frequencies(), x.dtype)
        for block in self.layers:
            x = block(x, rope, cache)
        return self.norm(x)


def _get_projection_std(config: LlamaConfig) -> float:
    """Scale by the number of residual additions, so that their sum keeps its variance."""
    return 0.02 / math.sqrt(2 * config.num_hidden_layers)
