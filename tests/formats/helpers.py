"""Tiny models whose weights are large enough that a mapping error changes the logits."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from minigpt import GPT, GPTConfig, LanguageModel, no_grad
from minigpt.text import Tokenizer
from minigpt.verify.self_test import perturb_weights
from tests.text.samples import PROSE

TINY_CONFIG = frozendict(n_positions=16, n_layer=2, n_head=2, n_embd=16)


def make_lm(tokenizer_type="char", unused_row_count=0, **options):
    tokenizer = (
        Tokenizer.characters(PROSE) if tokenizer_type == "char" else Tokenizer.train_bpe(PROSE, 300)
    )
    model = GPT(GPTConfig(tokenizer.vocab_size + unused_row_count, **TINY_CONFIG | options))
    return LanguageModel(perturb_weights(model), tokenizer)


def compute_logits(lm, ids):
    with no_grad():
        return lm.model([ids]).data[0]


def assert_same_logits(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_model(actual, expected, dtype="float32"):
    """Compare bit for bit, after rounding the expected weights to `dtype`."""
    assert actual.model.config == expected.model.config
    assert actual.tokenizer.to_json() == expected.tokenizer.to_json()
    weights = actual.model.state_dict()
    for name, weight in expected.model.state_dict().items():
        assert weights[name].tobytes() == weight.astype(dtype).astype("float32").tobytes(), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(path, changes):
    """A value of None removes that tensor."""
    tensors = load_file(path) | changes
    save_file({name: array for name, array in tensors.items() if array is not None}, path)
