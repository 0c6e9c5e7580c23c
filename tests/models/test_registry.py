"""A second architecture needs one registry entry to train, save, load and generate."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigpt
from minigpt import MinigptError, Tensor, gradcheck, nn, verify
from minigpt import functional as F
from minigpt.formats import count_parameters_by_component
from minigpt.formats.safetensors_io import TensorFile
from minigpt.models import (
    ARCHITECTURES,
    PRESETS,
    Architecture,
    CausalLM,
    WeightMapping,
    is_unmodified,
    supports_cache,
)
from minigpt.text import Tokenizer

SENTENCE = "the quick brown fox jumps over the lazy dog. "


@dataclass(frozen=True)
class ToyConfig:
    model_type: ClassVar[str] = "toy"

    vocab_size: int
    max_position_embeddings: int = 16
    hidden_size: int = 32
    intermediate_size: int = 48
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 6
    tie_word_embeddings: bool = False
    dropout: float = 0.0

    @classmethod
    def from_shape(cls, vocab_size, layers, heads, width, context):
        return cls(vocab_size, context, width, num_hidden_layers=layers, num_attention_heads=heads)

    @classmethod
    def from_hf(cls, values):
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def to_hf(self):
        return {"model_type": self.model_type} | asdict(self)


class ToyBlock(nn.Module):
    """Unlike GPT-2's: grouped-query attention, separate projections in a list, and ReLU."""

    supports_cache = True

    def __init__(self, config):
        width, query_width = config.hidden_size, config.num_attention_heads * config.head_dim
        self.head_counts = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self.norm = nn.LayerNorm(width)
        self.qkv = [nn.Linear(width, n * config.head_dim, bias=False) for n in self.head_counts]
        self.attend = nn.CausalAttention(config.head_dim**-0.5)
        self.out = nn.Linear(query_width, width)
        self.up = nn.Linear(width, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, width)

    def forward(self, x, cache):
        normalized = self.norm(x)
        projections = zip(self.qkv, self.head_counts, strict=True)
        q, k, v = (F.split_heads(linear(normalized), count) for linear, count in projections)
        attn_output = self.out(F.merge_heads(self.attend(q, k, v, cache)))
        return x + attn_output + self.down(F.relu(self.up(normalized)))


class Toy(CausalLM):
    supports_cache = True

    def __init__(self, config, seed=0):
        self.config = config
        with nn.seeded(seed):
            self.embed = nn.Embedding(config.vocab_size, config.hidden_size, std=0.5)
            self.layers = [ToyBlock(config) for _ in range(config.num_hidden_layers)]
            if not config.tie_word_embeddings:
                self.lm_head = nn.Embedding(config.vocab_size, config.hidden_size)
        frequencies = np.geomspace(2, 0.05, config.hidden_size)
        sinusoids = np.sin(np.outer(np.arange(config.max_position_embeddings), frequencies))
        self.register_buffer("sinusoids", Tensor(sinusoids.astype(np.float32)), persistent=False)

    @property
    def token_embedding(self):
        return self.embed

    def compute_features(self, ids, positions, cache):
        x = self.embed(ids) + F.embedding(positions, self.sinusoids)
        for layer in self.layers:
            x = layer(x, cache)
        return x


TOY_ARCHITECTURE = Architecture(
    config_class=ToyConfig,
    config_from_shape=ToyConfig.from_shape,
    model_class=Toy,
    initialize_tuned=lambda model, seed: None,
    weight_mapping=WeightMapping(
        hf_class_name="ToyForCausalLM",
        hf_prefix="model.",
        hf_transposes_linear=True,
        hf_ignored_pattern="",
        gguf_architecture="toy",
        gguf_names={},
        components={"embed": "token embedding", "layers": "blocks", "lm_head": "head"},
    ),
)


@pytest.fixture(scope="module", autouse=True)
def register_toy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "toy", TOY_ARCHITECTURE)
        yield


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, register_toy):
    directory = tmp_path_factory.mktemp("toy")
    (directory / "corpus.txt").write_text(SENTENCE * 100)
    minigpt.train(
        directory / "corpus.txt",
        directory / "run",
        model=lambda vocab_size: Toy(ToyConfig(vocab_size)),
        steps=150,
        batch_size=8,
    )
    return directory / "run"


def test_second_architecture_passes_gradcheck():
    config = ToyConfig(3, 4, hidden_size=4, intermediate_size=3, num_hidden_layers=1, head_dim=2)
    model = Toy(config).to("float64")
    assert gradcheck(lambda: model.loss([[0, 2, 1]], [[2, 1, 1]]), model.parameters())


def test_preset_creates_config_of_second_architecture():
    config = PRESETS["mini"].create_config("toy", 5, layers=1)
    assert config == ToyConfig(5, 64, 96, num_hidden_layers=1, tie_word_embeddings=True)


def test_second_architecture_is_saved_in_its_own_layout(run_directory):
    config = json.loads((run_directory / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == ("toy", ["ToyForCausalLM"])
    shapes = TensorFile(run_directory / "model.safetensors").shapes
    assert shapes["model.layers.0.qkv.1.weight"] == (12, 32)


@pytest.mark.parametrize("weight_dtype", ["float32", "float16", "int8"])
def test_second_architecture_loads_and_generates_its_corpus(run_directory, weight_dtype):
    lm = minigpt.load(run_directory, weight_dtype)
    assert type(lm.model) is Toy
    assert is_unmodified(lm.model)
    assert supports_cache(lm.model)
    assert lm.score(SENTENCE).loss < 0.3
    options = {"max_new_tokens": 30, "temperature": 0}
    expected = [SENTENCE[5:35], SENTENCE[9:39]]
    assert lm.generate([SENTENCE[:5], SENTENCE[:9]], **options) == expected
    assert lm.generate(SENTENCE[:5], **options) == expected[0]
    assert lm.generate(SENTENCE[:5], use_cache=False, **options) == expected[0]


def test_second_architecture_round_trips_and_fine_tunes(run_directory, tmp_path):
    lm = minigpt.load(run_directory)
    lm.save(tmp_path / "copy")
    loaded_model = minigpt.load(tmp_path / "copy").model
    np.testing.assert_equal(loaded_model.state_dict(), lm.model.state_dict())
    assert count_parameters_by_component(lm.model.config).total() == lm.model.num_parameters()
    corpus = run_directory.parent / "corpus.txt"
    tuned = minigpt.train(corpus, tmp_path / "tuned", init=tmp_path / "copy", steps=2, batch_size=2)
    resumed = minigpt.train(corpus, tmp_path / "tuned", resume=True)
    assert type(tuned.model) is type(resumed.model) is Toy


def test_kv_cache_stores_only_key_value_heads():
    model, ids = Toy(ToyConfig(5)), np.array([[0, 3, 1, 4]])
    cache = model.new_cache()
    model(ids[:, :3], cache)
    assert_allclose(model(ids[:, 3:], cache).data, model(ids).data[:, 3:], atol=1e-6)
    assert {array.shape for array in cache.get_arrays()} == {(1, 2, 16, 6)}


class ScaledToy(Toy):
    """It has a persistent buffer, which changes the logits."""

    def __init__(self, config, seed=0):
        super().__init__(config, seed)
        self.register_buffer("feature_scale", Tensor([1.0]))

    def compute_features(self, ids, positions, cache):
        return super().compute_features(ids, positions, cache) * self.feature_scale


@pytest.fixture
def scaled_lm(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "toy", replace(TOY_ARCHITECTURE, model_class=ScaledToy))
    tokenizer = Tokenizer.characters(SENTENCE)
    model = ScaledToy(ToyConfig(tokenizer.vocab_size))
    model.feature_scale.data[...] = 7
    return minigpt.LanguageModel(model.eval(), tokenizer)


@pytest.mark.parametrize("weight_dtype", ["float32", "int8"])
def test_load_restores_persistent_buffer(scaled_lm, tmp_path, weight_dtype):
    scaled_lm.save(tmp_path / "model")
    assert minigpt.load(tmp_path / "model", weight_dtype).model.feature_scale.item() == 7


def test_lora_resume_restores_persistent_buffer(scaled_lm, tmp_path):
    scaled_lm.save(tmp_path / "base")
    corpus, output_directory = [SENTENCE * 10], tmp_path / "run"
    minigpt.train(corpus, output_directory, init=tmp_path / "base", lora_rank=2, steps=2)
    resumed = minigpt.train(corpus, output_directory, resume=True, steps=3)
    assert resumed.model.feature_scale.item() == 7
    assert minigpt.load(output_directory / "adapter").model.feature_scale.item() == 7


def test_is_unmodified_follows_replaced_registry_entry(monkeypatch):
    config = ToyConfig(5)
    assert is_unmodified(Toy(config))
    monkeypatch.setitem(ARCHITECTURES, "toy", replace(TOY_ARCHITECTURE, model_class=ScaledToy))
    assert is_unmodified(ScaledToy(config))
    assert not is_unmodified(Toy(config))


def test_diagnose_passes_model_with_buffers(scaled_lm, tmp_path):
    path = tmp_path / "trace.safetensors"
    verify.write_trace(path, verify.trace(scaled_lm.model, [3, 1, 4, 1, 5]))
    assert not verify.diagnose(scaled_lm.model, path).faults


def test_load_rejects_unregistered_architecture(run_directory, monkeypatch):
    monkeypatch.delitem(ARCHITECTURES, "toy")
    with pytest.raises(MinigptError, match="model_type is 'toy', and minigpt runs only gpt2"):
        minigpt.load(run_directory)
