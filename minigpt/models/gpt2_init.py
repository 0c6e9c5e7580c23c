"""The `tuned` recipe's initialization of a GPT. The architecture stays GPT-2's.

From a random initialization, a GPT spends hundreds of steps learning which positions are adjacent,
and until then predicts little better than a bigram. This one starts with previous-token heads.
"""

import math

import numpy as np

from minigpt.models.gpt2 import GPT

EMBEDDING_STD = 0.3  # large, so that the blocks' first updates do not dominate the embeddings
POSITION_VARIANCE_FRACTION = 1 / 3  # of the squared norm of token plus position embedding
PEAK_SCORE = 20.0  # the initial attention score of the position that a head selects


def init_gpt2_weights(model: GPT, seed: int) -> None:
    """Overwrite the weights of a newly created GPT."""
    generator = np.random.default_rng([seed, 1])
    linear_std = 0.7 / math.sqrt(model.config.n_embd)

    def fill_normal(weight: np.ndarray, std: float) -> None:
        weight[...] = generator.normal(0, std, weight.shape)

    fill_normal(model.wte.weight.data, EMBEDDING_STD)
    for block in model.h:
        fill_normal(block.attn.c_attn.weight.data, linear_std)
        fill_normal(block.mlp.c_fc.weight.data, linear_std)
        if (bias := block.mlp.c_fc.bias) is not None:
            bias.data[...] = -1  # sparse activations, so that the units specialize
        block.attn.c_proj.weight.data[...] = 0  # each block starts as the identity
        block.mlp.c_proj.weight.data[...] = 0
    if not model.config.tie_word_embeddings:
        fill_normal(model.lm_head.weight.data, EMBEDDING_STD)
    model.ln_f.weight.data[...] = 0  # the initial prediction is exactly uniform
    _init_previous_token_heads(model)


def _init_previous_token_heads(model: GPT) -> None:
    """Make head h of the first block attend to the token h + 1 positions earlier."""
    config = model.config
    width, head_dim, fraction = config.n_embd, config.head_dim, POSITION_VARIANCE_FRACTION
    frequency_count = min(head_dim // 2, width // 8)  # uses up to a quarter of the channels
    if not frequency_count:
        return
    channels = 2 * frequency_count
    frequencies = np.geomspace(2, 3 / config.n_positions, frequency_count)  # radians a position

    # The first channels hold only a sinusoidal position encoding.
    phases = np.exp(1j * np.outer(np.arange(config.n_positions), frequencies))
    variance = (width - channels) * fraction / (1 - fraction) / frequency_count
    model.wte.weight.data[:, :channels] = 0
    model.wpe.weight.data[...] = 0
    model.wpe.weight.data[:, :channels] = EMBEDDING_STD * math.sqrt(variance) * phases.view(float)

    # A key is its position's encoding. A query is its own, rotated back by h + 1 positions.
    weight, identity = model.h[0].attn.c_attn.weight.data, np.eye(channels)
    gain = math.sqrt(PEAK_SCORE / (fraction * width * config.get_attention_scale(0)))
    for head in range(config.n_head):
        rotation = (identity.view(complex) * np.exp(-1j * frequencies * (head + 1))).view(float)
        query_offset, key_offset = head * head_dim, width + head * head_dim
        weight[:channels, query_offset : query_offset + channels] = gain * rotation
        weight[:channels, key_offset : key_offset + channels] = gain * identity
