"""The benchmarked model shapes, and the weights, batch and optimizer settings of every case."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

lazy import minigpt

LR, BETAS, WEIGHT_DECAY = 1e-4, (0.9, 0.99), 0.1


class Shape(NamedTuple):
    """The size fields of `GPTConfig`, and a batch size."""

    vocab_size: int
    n_positions: int
    n_layer: int
    n_head: int
    n_embd: int
    batch_size: int
    is_tied: bool = True  # a tied head and the tanh GELU, or an untied head and the erf GELU

    @property
    def flop_count(self) -> int:
        """The FLOPs of a step's matrix products, without the masked half of attention."""
        weight_count = self.n_embd * (12 * self.n_layer * self.n_embd + self.vocab_size)
        attention_fmas = self.n_layer * self.n_positions * self.n_embd  # per token
        return 6 * self.batch_size * self.n_positions * (weight_count + attention_fmas)

    def create_model(self) -> minigpt.GPT:
        config = minigpt.GPTConfig(
            vocab_size=self.vocab_size,
            n_positions=self.n_positions,
            n_layer=self.n_layer,
            n_head=self.n_head,
            n_embd=self.n_embd,
            tie_word_embeddings=self.is_tied,
            activation_function="gelu_new" if self.is_tied else "gelu",
        )
        return minigpt.GPT(config)

    def create_batch(self) -> np.ndarray:
        """Return random ids [B, T + 1]: the inputs, and one more for the shifted targets."""
        size = self.batch_size, self.n_positions + 1
        return np.random.default_rng(0).integers(0, self.vocab_size, size)

    def save_weights(self, directory: Path) -> str:
        save_file(self.create_model().state_dict(), path := directory / "weights.safetensors")
        return str(path)


MINI = Shape(39, 64, 4, 4, 96, 32)
STANDARD_SHAPES = frozendict(
    {
        "mini": MINI,
        "tinygpt": Shape(64, 128, 5, 4, 128, 32, is_tied=False),
        "mid": Shape(65, 256, 6, 6, 384, 8),
        "GPT-2": Shape(50257, 64, 12, 12, 768, 4),
    }
)
ODD_SHAPES = frozendict(  # the kernels were not tuned on these
    {
        "width 100": MINI._replace(n_embd=100),
        "3 heads": MINI._replace(n_head=3),
        "vocabulary 4,743": MINI._replace(vocab_size=4743),
        "batch 1": MINI._replace(batch_size=1),
        "batch 7": MINI._replace(batch_size=7),
        "context 37": MINI._replace(n_positions=37),
        "context 1,024": MINI._replace(n_positions=1024, batch_size=2),
    }
)
