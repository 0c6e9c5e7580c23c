"""Generation with float16 and int8 weights."""

import tracemalloc

import numpy as np
import pytest

from minigpt import GPT, GPTConfig, MinigptError
from minigpt.generation import TextGenerator
from minigpt.models import build_model
from tests.generation.models import make_random_lm

pytestmark = pytest.mark.parametrize("weight_dtype", ["float16", "int8"])


def convert_weights(model, weight_dtype):
    return build_model(model.config, model.state_dict().__getitem__, weight_dtype)


@pytest.mark.parametrize("tied", [True, False])
def test_quantized_model_generates_the_text_of_its_dequantized_weights(
    low_draft_cost, backend, weight_dtype, tied
):
    lm = make_random_lm(24, dtype="float32", n_embd=50, tie_word_embeddings=tied)
    quantized = TextGenerator(convert_weights(lm.model, weight_dtype), lm.tokenizer)
    dequantized = TextGenerator(convert_weights(quantized.model, "float32"), lm.tokenizer)
    prompts, options = ["a", "abc de fg"], {"max_new_tokens": 30, "seed": 0, "temperature": 3}
    expected = dequantized.generate(prompts, **options)
    assert quantized.generate(prompts, **options) == expected
    assert quantized.generate(prompts, draft="int8", **options) == expected


def test_quantized_model_retains_less_memory_after_a_forward_pass(weight_dtype):
    model = GPT(GPTConfig(960, n_positions=8, n_layer=2, n_head=2, n_embd=192))
    convert_weights(model, weight_dtype)([[1]])  # so that loading the kernels is not counted
    weights = model.state_dict()
    tracemalloc.start()
    try:
        quantized = build_model(model.config, weights.__getitem__, weight_dtype)
        quantized([[1]])
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (
        retained_bytes < {"float16": 0.55, "int8": 0.32}[weight_dtype] * 4 * model.num_parameters()
    )


def test_quantized_model_rejects_training(weight_dtype):
    model, ids = convert_weights(make_random_lm().model, weight_dtype), np.array([[1, 2, 3]])
    with pytest.raises(MinigptError, match="cannot be trained"):
        model.loss(ids, ids).backward()
