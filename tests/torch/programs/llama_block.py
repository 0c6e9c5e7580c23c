"""A Llama block with RMSNorm, RoPE, grouped-query attention and SwiGLU, and top-p sampling."""

import torch
from torch import nn
from torch.nn import functional as F


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).type_as(
            x
        )


def apply_rope(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Block(nn.Module):
    def __init__(self, width, head_count, kv_head_count):
        super().__init__()
        self.head_dim, self.group_size = width // head_count, head_count // kv_head_count
        self.attn_norm, self.mlp_norm = RMSNorm(width), nn.RMSNorm(width, eps=1e-5)
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, kv_head_count * self.head_dim, bias=False)
        self.v_proj = nn.Linear(width, kv_head_count * self.head_dim, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.gate_proj = nn.Linear(width, 3 * width, bias=False)
        self.up_proj = nn.Linear(width, 3 * width, bias=False)
        self.down_proj = nn.Linear(3 * width, width, bias=False)
        inv_freq = 1.0 / 10000 ** (torch.arange(0, self.head_dim, 2).double() / self.head_dim)
        self.register_buffer("inv_freq", inv_freq, persistent=False)

    def attend(self, x):
        batch_size, seq_len, _ = x.shape
        q, k, v = (
            projection(x).reshape(batch_size, seq_len, -1, self.head_dim).permute(0, 2, 1, 3)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        angles = torch.outer(torch.arange(seq_len), self.inv_freq).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        k = k.repeat_interleave(self.group_size, dim=1)
        v = v[:, :, None].expand(-1, -1, self.group_size, -1, -1).flatten(1, 2)
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / self.head_dim**0.5
        scores += torch.full((seq_len, seq_len), float("-inf")).triu(diagonal=1)
        out = torch.matmul(scores.softmax(dim=-1), v)
        return self.o_proj(out.transpose(1, 2).reshape(batch_size, seq_len, -1))

    def forward(self, x):
        x = x + self.attend(self.attn_norm(x))
        hidden = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class Model(nn.Module):
    def __init__(self, vocab_size, width=16, head_count=4, kv_head_count=2):
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, width)
        self.block = Block(width, head_count, kv_head_count)
        self.lm_head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, ids, targets=None):
        logits = self.lm_head(self.block(self.embed_tokens(ids)))
        return logits, None if targets is None else F.cross_entropy(logits.transpose(1, 2), targets)

    @torch.inference_mode()
    def generate(self, ids, token_count, temperature=1.0):
        top_p = 0.9 if temperature else 0.0
        for _ in range(token_count):
            probs = torch.softmax(self(ids)[0][:, -1] / (temperature or 1), dim=-1)
            probs, order = torch.sort(probs, dim=-1, descending=True)
            probs[torch.cumsum(probs, dim=-1) - probs > top_p] = 0.0
            probs.div_(probs.sum(dim=-1, keepdim=True))
            ids = torch.cat([ids, torch.gather(order, -1, torch.multinomial(probs, 1))], dim=1)
        return ids
