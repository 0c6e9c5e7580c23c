"""The `tuned` recipe's initialization of a Llama. The architecture does not change.

As in `gpt2_init.py`, heads start by attending to the previous tokens. With RoPE, a constant query
and a constant key give a score that depends only on the distance between their positions.
"""

import math

import numpy as np

from minigpt.models.gpt2_init import EMBEDDING_STD
from minigpt.models.llama import Llama

CONSTANT_VARIANCE_FRACTION = 0.15  # of an embedding's squared norm, held by its channel 0
PEAK_SCORE = 10.0  # the initial attention score of the position that a head selects


def init_llama_weights(model: Llama, seed: int) -> None:
    """Overwrite the weights of a newly created Llama."""
    generator = np.random.default_rng([seed, 1])
    width, fraction = model.config.hidden_size, CONSTANT_VARIANCE_FRACTION

    def fill_normal(weight: np.ndarray, std: float) -> None:
        weight[...] = generator.normal(0, std, weight.shape)

    # Channel 0 is nearly constant, and acts as the bias that the layers lack. Were it exactly so,
    # its gradient through a tied head would be pure rounding error, which Adam would amplify.
    embeddings = model.embed_tokens.weight.data
    fill_normal(embeddings, EMBEDDING_STD)
    constant = EMBEDDING_STD * math.sqrt(max(width - 1, 1) * fraction / (1 - fraction))
    embeddings[:, 0] = constant + 0.1 * embeddings[:, 0]
    for block in model.layers:
        attn, mlp = block.self_attn, block.mlp
        for linear in attn.q_proj, attn.k_proj, attn.v_proj, mlp.gate_proj, mlp.up_proj:
            fill_normal(linear.weight.data, 0.7 / math.sqrt(width))
            linear.weight.data[0] = 0
        attn.o_proj.weight.data[...] = 0  # each block starts as the identity
        mlp.down_proj.weight.data[...] = 0
    if not model.config.tie_word_embeddings:
        fill_normal(model.lm_head.weight.data, EMBEDDING_STD)
    model.norm.weight.data[...] = 0  # the initial prediction is exactly uniform
    _init_previous_token_heads(model)


def _init_previous_token_heads(model: Llama) -> None:
    """Make head h of every block attend to the token h + 1 positions earlier."""
    config = model.config
    pair_count = math.ceil(config.head_dim / 4)  # the faster half of RoPE's pairs
    distances = np.arange(1, config.num_attention_heads + 1)
    angles = np.outer(distances, config.compute_rope_frequencies()[:pair_count])  # [H, pairs]
    constant = math.sqrt(CONSTANT_VARIANCE_FRACTION * config.hidden_size)  # after RMSNorm
    gain = math.sqrt(PEAK_SCORE * math.sqrt(config.head_dim) / pair_count) / constant

    # A key is the unit vector of each pair. A query is the same, rotated back by its distance.
    for block in model.layers:
        q_bias, k_bias = (
            linear.weight.data[0].reshape(-1, 2, config.head_dim // 2)[..., :pair_count]
            for linear in (block.self_attn.q_proj, block.self_attn.k_proj)
        )  # [heads, 2, pairs]
        q_bias[:, 0], q_bias[:, 1] = gain * np.cos(angles), -gain * np.sin(angles)
        k_bias[:, 0] = gain
