"""One tiny config for each option of the Llama family, under the keys of config.json."""

import json

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from minigpt import LanguageModel, Llama, LlamaConfig
from minigpt.text import Tokenizer
from minigpt.verify.self_test import perturb_weights
from tests.text.samples import PROSE

TINY_FIELDS = frozendict(
    vocab_size=300,
    max_position_embeddings=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    hidden_size=32,
    intermediate_size=40,
)
# With head_dim=8, one frequency is kept, one is interpolated and two are scaled.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 0.2,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 24,
}
VARIANTS = frozendict(
    llama={},
    tied={"tie_word_embeddings": True},
    multi_head={"num_key_value_heads": 4},
    multi_query={"num_key_value_heads": 1},
    head_dim={"head_dim": 12},
    attention_bias={"attention_bias": True},
    mlp_bias={"mlp_bias": True},
    rms_norm_eps={"rms_norm_eps": 0.1},
    rope_theta={"rope_theta": 50.0},
    linear_scaling={"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    llama3_scaling={"rope_scaling": LLAMA3_SCALING},
    qwen2={"model_type": "qwen2"},
    qwen3={"model_type": "qwen3", "head_dim": 16},
    qwen3_bias={"model_type": "qwen3", "head_dim": 8, "attention_bias": True},
)
parametrize_variants = pytest.mark.parametrize("fields", VARIANTS.values(), ids=list(VARIANTS))


def make_model(**fields):
    """The weights are large enough that any error in the architecture changes the logits."""
    return perturb_weights(Llama(LlamaConfig(**TINY_FIELDS | fields))).eval()


def make_lm(**fields):
    return LanguageModel(make_model(**fields), Tokenizer.train_bpe(PROSE, 300))


def create_sentencepiece_backend():
    """Return a BPE with byte fallback, in the form of Llama 2's tokenizer.json."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=100, show_progress=False)
    trained.train_from_iterator(PROSE.splitlines(), trainer)
    model = json.loads(trained.to_str())["model"]
    special_tokens = ["<unk>", "<s>", "</s>"]
    tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = dict(zip(tokens, range(len(tokens)), strict=True)), map(tuple, model["merges"])
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, list(merges), byte_fallback=True))
    backend.add_special_tokens(special_tokens)
    replace_spaces = normalizers.Replace(" ", "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), replace_spaces])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return backend
