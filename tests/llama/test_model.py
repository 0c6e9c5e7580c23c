"""Decoding, quantization and the commands, on a Llama."""

import numpy as np
import pytest

from minigpt import GPTConfig, Llama, LlamaConfig, Tensor, load, no_grad, verify
from minigpt import functional as F
from minigpt.models import PRESETS, ReplayedModel, is_unmodified, supports_cache
from minigpt.verify.tensor_diff import sort_by_execution_order
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_logits, compute_logits
from tests.llama.variants import make_lm, make_model, parametrize_variants

PROMPTS = ["The dog", "A", "The river ran past the"]
IDS = np.random.default_rng(0).integers(300, size=(2, 16))


@parametrize_variants
def test_replayed_decoding_matches_uncached_for_rows_of_different_lengths(fields, backend):
    model = make_model(**fields)
    assert supports_cache(model)
    assert is_unmodified(model)
    with no_grad():
        expected = model(IDS).data
    cache, replayed = model.new_cache(batch_size=2), ReplayedModel(model)
    assert_same_logits(model(IDS[:, :5], cache).data, expected[:, :5])
    cache.rewind([5, 2])
    for _ in range(6):
        indices = [0, 1], cache.lengths
        actual = replayed.compute_logits(IDS[indices][:, None], cache)
        assert_same_logits(actual[:, 0], expected[indices])
    assert replayed._passes[2, 1] is not None  # a pass that cannot be replayed is slower


def test_cache_grows_with_the_text_and_keeps_rope_positions():
    model = make_model(max_position_embeddings=32768, num_hidden_layers=1)
    ids = np.random.default_rng(0).integers(300, size=(1, 260))
    cache, replayed = model.new_cache(), ReplayedModel(model)
    model(ids[:, :250], cache)
    assert cache.allocated_length == 256
    logits = [replayed.compute_logits(ids[:, index, None], cache) for index in range(250, 260)]
    assert cache.allocated_length == 512
    assert_same_logits(np.concatenate(logits, axis=1), model(ids).data[:, 250:])


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}],
    ids=["greedy", "sampled"],
)
def test_generate_is_the_same_cached_batched_and_drafted_past_the_context(model_type, options):
    lm, options = make_lm(model_type=model_type), options | {"max_new_tokens": 40, "seed": 0}
    expected = lm.generate(PROMPTS, use_cache=False, **options)
    assert lm.generate(PROMPTS, **options) == expected
    assert lm.generate(PROMPTS[0], **options) == expected[0]
    for draft in "int8", make_lm(num_hidden_layers=1):
        assert lm.generate(PROMPTS[0], draft=draft, **options) == expected[0]


@pytest.mark.parametrize(("weights", "tolerance"), [("float16", 2**-11), ("int8", 1 / 250)])
@pytest.mark.parametrize("fields", [{"tie_word_embeddings": True}, {"model_type": "qwen2"}])
def test_load_quantized_equals_float32_on_the_rounded_weights(tmp_path, weights, tolerance, fields):
    (lm := make_lm(**fields)).save(tmp_path)
    quantized, ids = load(tmp_path, weights), IDS[0].tolist()
    rounded_weights = quantized.model.state_dict()
    for name, weight in lm.model.state_dict().items():  # within half a quantization step
        assert np.abs(rounded_weights[name] - weight).max() <= tolerance * np.abs(weight).max()
    lm.model.load_state_dict(rounded_weights)
    # With int8 weights, each of the 15 products also rounds its activations to 15 bits and a sign.
    logit_tolerance = 15 * 2**-15 if weights == "int8" else 1e-5
    assert_same_logits(compute_logits(quantized, ids), compute_logits(lm, ids), logit_tolerance)
    options = {"max_new_tokens": 10, "temperature": 0}
    assert quantized.generate(PROMPTS, **options) == lm.generate(PROMPTS, **options)


def test_info_counts_parameters_by_component(tmp_path, cli):
    (lm := make_lm(model_type="qwen3")).save(tmp_path / "model")
    lines = [" ".join(line.split()) for line in cli("info", "model").stdout.splitlines()]
    assert "model_type qwen3" in lines
    for prefix in "RMS norms 192 ", "MLP 7,680 ", f"total {lm.model.num_parameters():,} ":
        assert any(line.startswith(prefix) for line in lines), prefix


def test_sort_by_execution_order_defaults_to_llama_order():
    names = list(verify.trace(make_model(), [1, 2]))
    assert sort_by_execution_order(sorted(names), None) == names


def test_llama_rejects_config_of_another_architecture():
    with raises_minigpt_error("a LlamaConfig"):
        Llama(GPTConfig(10))


def test_llama_config_rejects_bias_that_transformers_would_ignore():
    with raises_minigpt_error("mlp_bias", "qwen3"):
        LlamaConfig(10, model_type="qwen3", mlp_bias=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_gives_llama_about_as_many_block_weights_as_gpt(preset):
    gpt, llama = (PRESETS[preset].create_config(name, 64) for name in ("gpt2", "llama"))
    assert 3 * llama.intermediate_size == pytest.approx(2 * gpt.intermediate_size, rel=0.04)
    assert (llama.head_dim, llama.tie_word_embeddings) == (gpt.head_dim, gpt.tie_word_embeddings)


def test_preset_rejects_odd_head_size_for_llama():
    with raises_minigpt_error("width=12", "heads=4", "even"):
        PRESETS["mini"].create_config("llama", 64, width=12)


def test_swiglu_with_frozen_gate_does_not_save_up():
    gate, source = Tensor(np.float32([-1, 2])), Tensor(np.float32([3, 4]), requires_grad=True)
    up = source * 1
    out = F.swiglu(gate, up)
    with no_grad():
        up += 1
    out.backward(np.ones(2, np.float32))
    assert np.allclose(source.grad, gate.data / (1 + np.exp(-gate.data)))
