"""Baselines that put a validation loss in context: uniform, bigram and MLP."""

import math

import numpy as np
from numpy.typing import ArrayLike

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.kernels import Array
from minigpt.training.recipes import Recipe

BIGRAM_CHUNK_SIZE = 1 << 20

MLP_STEPS = 6000
MLP_BATCH_SIZE = 2
MLP_CONTEXT = 64
MLP_EVALUATION_COUNT = 12  # the best one counts, because the MLP overfits a short corpus
MLP_RECIPE = Recipe(windows="even", lr=3e-3, schedule="linear", floor=0.0)


def compute_uniform_loss(vocab_size: int) -> float:
    """Return the cross-entropy of the uniform distribution."""
    return math.log(vocab_size)


def compute_bigram_loss(train_ids: Array, val_ids: Array, vocab_size: int) -> float:
    """Return the cross-entropy on `val_ids` of a bigram model with add-one smoothing.

    A count matrix would take 20 GB for GPT-2's vocabulary, so only the bigrams of `val_ids` count.
    """
    bigrams, val_counts = np.unique(_encode_bigrams(val_ids, vocab_size), return_counts=True)
    bigram_counts, unigram_counts = np.zeros(len(bigrams), np.int64), np.zeros(vocab_size, np.int64)
    for start in range(0, len(train_ids) - 1, BIGRAM_CHUNK_SIZE):
        ids = train_ids[start : start + BIGRAM_CHUNK_SIZE + 1]
        chunk = np.sort(_encode_bigrams(ids, vocab_size))
        bigram_counts += chunk.searchsorted(bigrams, "right") - chunk.searchsorted(bigrams, "left")
        unigram_counts += np.bincount(ids[:-1], minlength=vocab_size)
    probabilities = (bigram_counts + 1) / (unigram_counts[bigrams // vocab_size] + vocab_size)
    return float(np.average(-np.log(probabilities), weights=val_counts))


class MLP(nn.Module):
    """A feed-forward language model with one hidden layer (Bengio et al., 2003)."""

    def __init__(
        self,
        vocab_size: int,
        seed: int = 0,
        context_length: int = 8,
        embedding_size: int = 24,
        hidden_size: int = 256,
    ) -> None:
        self.context_length, self.pad_id = context_length, vocab_size
        input_size = context_length * embedding_size
        with nn.seeded(seed):
            self.embedding = nn.Embedding(vocab_size + 1, embedding_size, std=1.0)
            self.hidden = nn.Linear(input_size, hidden_size, std=input_size**-0.5)
            self.head = nn.Linear(hidden_size, vocab_size, std=0.01)

    def forward(self, ids: ArrayLike) -> Tensor:
        """ids [B, T] -> logits [B, T, V] of the next token."""
        padding = (0, 0), (self.context_length - 1, 0)
        padded_ids = np.pad(np.asarray(ids, np.int64), padding, constant_values=self.pad_id)
        contexts = np.lib.stride_tricks.sliding_window_view(padded_ids, self.context_length, 1)
        x = F.reshape(self.embedding(contexts), (*contexts.shape[:2], -1))  # [B, T, input_size]
        return self.head(F.gelu(self.hidden(x)))


def _encode_bigrams(ids: Array, vocab_size: int) -> Array:
    """Encode each pair of adjacent ids as one integer. uint32 sorts faster than int64."""
    ids = ids.astype(np.uint32 if vocab_size <= 1 << 16 else np.int64)
    bigrams: Array = np.add(ids[:-1] * vocab_size, ids[1:])
    return bigrams
