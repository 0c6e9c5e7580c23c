"""Llama and Qwen in plain PyTorch, with attention written out, under transformers' weight names.

Dimensions: batch B, positions T, hidden size C, heads H, KV heads G, head size D, vocabulary V.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class LlamaArgs:
    """The keys of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    model_type: str = "llama"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


def compute_frequency(pair_index: int, args: LlamaArgs) -> float:
    """Return the radians per position by which a pair of channels rotates."""
    frequency: float = args.rope_theta ** (-2 * pair_index / args.head_dim)
    if (scaling := args.rope_scaling) is None:
        return frequency
    scaled_frequency: float = frequency / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return scaled_frequency
    rotation_count = scaling["original_max_position_embeddings"] * frequency / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    if rotation_count <= low:
        return scaled_frequency
    if rotation_count >= high:
        return frequency
    weight: float = (rotation_count - low) / (high - low)
    return weight * frequency + (1 - weight) * scaled_frequency


def apply_rope(x: Tensor, args: LlamaArgs) -> Tensor:
    """Treat channels i and i + D / 2 of x [B, H, T, D] as a complex number, and rotate it."""
    frequencies = [compute_frequency(index, args) for index in range(args.head_dim // 2)]
    angles = torch.arange(x.shape[2])[:, None] * torch.tensor(frequencies, dtype=torch.float64)
    pairs = torch.complex(*x.chunk(2, dim=-1))
    rotated = pairs * torch.exp(1j * angles).to(pairs)
    return torch.cat([rotated.real, rotated.imag], dim=-1)


class Attention(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.args = args
        width, head_dim = args.hidden_size, args.head_dim
        has_bias = args.attention_bias or args.model_type == "qwen2"
        self.q_proj = nn.Linear(width, args.num_attention_heads * head_dim, has_bias)
        self.k_proj = nn.Linear(width, args.num_key_value_heads * head_dim, has_bias)
        self.v_proj = nn.Linear(width, args.num_key_value_heads * head_dim, has_bias)
        self.o_proj = nn.Linear(args.num_attention_heads * head_dim, width, args.attention_bias)
        norm_class = nn.RMSNorm if args.model_type == "qwen3" else nn.Identity
        self.q_norm = norm_class(head_dim, args.rms_norm_eps)
        self.k_norm = norm_class(head_dim, args.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        args, seq_len = self.args, x.shape[1]
        q, k, v = (
            projection(x).unflatten(-1, (-1, args.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )  # [B, H, T, D], and twice [B, G, T, D]
        q, k = apply_rope(self.q_norm(q), args), apply_rope(self.k_norm(k), args)
        group_size = args.num_attention_heads // args.num_key_value_heads
        k, v = k.repeat_interleave(group_size, dim=1), v.repeat_interleave(group_size, dim=1)
        scores = q @ k.mT / math.sqrt(args.head_dim)  # [B, H, T, T]
        is_future = torch.ones(seq_len, seq_len, dtype=torch.bool, device=x.device).triu(1)
        probabilities = scores.masked_fill(is_future, -torch.inf).softmax(dim=-1)
        out: Tensor = self.o_proj((probabilities @ v).transpose(1, 2).flatten(2))
        return out


class MLP(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(args.hidden_size, args.intermediate_size, args.mlp_bias)
        self.up_proj = nn.Linear(args.hidden_size, args.intermediate_size, args.mlp_bias)
        self.down_proj = nn.Linear(args.intermediate_size, args.hidden_size, args.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.mlp = MLP(args)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Llama(nn.Module):
    """It loads a state dict of transformers, once the prefix `model.` is removed."""

    def __init__(self, args: LlamaArgs) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = nn.ModuleList(Block(args) for _ in range(args.num_hidden_layers))
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        if args.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """ids [B, T] -> the logits [B, T, V], and the mean loss if there are targets."""
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x)
        logits = self.lm_head(self.norm(x))
        if targets is None:
            return logits, None
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
