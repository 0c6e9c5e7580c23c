"""Architecture variants that `GPTConfig` cannot express. Each replaces one module."""

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.models import GPT, GPTConfig, KVCache
from minigpt.models.gpt2 import Attention, Block


class UnmaskedAttention(Attention):
    """Bidirectional attention: each position can attend to its own target token."""

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        q, k, v = F.chunk(F.split_heads(self.c_attn(x), 3 * self.n_head), 3, dim=1)  # [B, H, T, D]
        probs = F.softmax(F.matmul(q, k, transpose_b=True) * self.attend.scale)  # [B, H, T, T]
        return self.dropout(self.c_proj(F.merge_heads(probs @ v)))


class ZeroEmbedding(nn.Embedding):
    """A position embedding that is frozen at zero."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config.n_positions, config.n_embd, std=0)
        self.weight.requires_grad = False


class PostNormBlock(Block):
    """Post-LN: LayerNorm follows each residual addition (Vaswani et al., 2017)."""

    supports_cache = True

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = self.ln_1(x + self.attn(x, cache))
        return self.ln_2(x + self.mlp(x))


class NoResidualBlock(Block):
    """A block without residual connections."""

    supports_cache = True

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        return self.mlp(self.ln_2(self.attn(self.ln_1(x), cache)))


def remove_causal_mask(model: GPT) -> None:
    for layer, block in enumerate(model.h):
        block.attn = _copy_weights(block.attn, UnmaskedAttention(model.config, layer))


def remove_position_embedding(model: GPT) -> None:
    model.wpe = ZeroEmbedding(model.config)


def convert_to_post_norm(model: GPT) -> None:
    _replace_blocks(model, PostNormBlock)


def remove_residual_connections(model: GPT) -> None:
    _replace_blocks(model, NoResidualBlock)


def _replace_blocks(model: GPT, block_class: type[Block]) -> None:
    for layer, block in enumerate(model.h):
        model.h[layer] = _copy_weights(block, block_class(model.config, layer))


def _copy_weights[M: nn.Module](source: nn.Module, target: M) -> M:
    """Give the variant the baseline's initial weights, so that only the architecture differs."""
    target.load_state_dict(source.state_dict())
    return target
