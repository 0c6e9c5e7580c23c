"""A GPT in plain PyTorch, with attention written out.

Dimensions: batch B, positions T, width C, heads H, head size D = C / H, vocabulary V.
"""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    mask: Tensor

    def __init__(self, d: int, heads: int, ctx: int, gelu: str) -> None:
        super().__init__()
        self.heads, self.scale = heads, (d // heads) ** -0.5
        self.ln1 = nn.LayerNorm(d)
        self.qkv = nn.Linear(d, 3 * d)
        self.proj = nn.Linear(d, d)
        self.ln2 = nn.LayerNorm(d)
        activation = nn.GELU("none" if gelu == "erf" else gelu)
        self.mlp = nn.Sequential(nn.Linear(d, 4 * d), activation, nn.Linear(4 * d, d))
        self.register_buffer("mask", torch.ones(ctx, ctx, dtype=torch.bool).tril())

    def attend(self, x: Tensor) -> Tensor:
        seq_len = x.shape[1]
        parts = self.qkv(x).chunk(3, dim=-1)  # [B, T, C] each
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        scores = q @ k.mT * self.scale  # [B, H, T, T]
        weights = scores.masked_fill(~self.mask[:seq_len, :seq_len], -torch.inf).softmax(dim=-1)
        attn_output: Tensor = (weights @ v).transpose(1, 2).flatten(2)  # [B, T, C]
        return attn_output

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.proj(self.attend(self.ln1(x)))
        out: Tensor = x + self.mlp(self.ln2(x))
        return out


class TinyGPT(nn.Module):
    """`tied=True` shares the head with the token embedding. `gelu` is `erf` or `tanh`."""

    def __init__(
        self,
        vocab: int,
        d: int = 128,
        heads: int = 4,
        layers: int = 5,
        ctx: int = 128,
        *,
        tied: bool = False,
        gelu: str = "erf",
    ) -> None:
        super().__init__()
        self.ctx = ctx
        self.tok = nn.Embedding(vocab, d)
        self.pos = nn.Embedding(ctx, d)
        self.blocks = nn.ModuleList(Block(d, heads, ctx, gelu) for _ in range(layers))
        self.ln = nn.LayerNorm(d)
        self.head = nn.Linear(d, vocab, bias=False)
        if tied:
            self.tok.weight = self.head.weight

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """idx [B, T] -> the logits [B, T, V], and the mean loss if there are targets."""
        x = self.tok(idx) + self.pos(torch.arange(idx.shape[1], device=idx.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.ln(x))
        if targets is None:
            return logits, None
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, idx: Tensor, n: int, temperature: float = 1.0) -> Tensor:
        """idx [B, T] -> [B, T + n], with no cache. A temperature of 0 is greedy."""
        for _ in range(n):
            logits = self(idx[:, -self.ctx :])[0][:, -1]
            if temperature == 0:
                token = logits.argmax(dim=-1, keepdim=True)
            else:
                token = torch.multinomial((logits / temperature).softmax(dim=-1), 1)
            idx = torch.cat([idx, token], dim=1)
        return idx
