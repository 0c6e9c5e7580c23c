"""Llama against the PyTorch reference, on random configs: logits, every gradient and the cache."""

import copy
from contextlib import nullcontext
from dataclasses import fields

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from minigpt import Llama, LlamaConfig
from minigpt import functional as F
from minigpt.models import PRESETS, ReplayedModel
from minigpt.verify.self_test import perturb_weights
from tests.arrays import Ids, make_arrays
from tests.llama.variants import LLAMA3_SCALING
from tests.parity import strategies
from tests.parity.model_pair import ModelPair
from tests.parity.test_model import assert_parity
from tests.tolerances import (
    assert_within,
    assert_within_reference_bound,
    compute_errors,
    get_tolerance,
)


class LlamaPair(ModelPair):
    def __init__(self, config, dtype, seed=0, std=0.3):
        self.model = perturb_weights(Llama(config, seed, dtype), std, seed)
        args = {field.name: getattr(config, field.name) for field in fields(reference.LlamaArgs)}
        self.reference = reference.Llama(reference.LlamaArgs(**args)).double()
        weights, parameters = self.model.state_dict(), dict(self.reference.named_parameters())
        assert weights.keys() == parameters.keys()
        for name, parameter in parameters.items():
            view_as_in_out(name, parameter)[...] = weights[name]

    def run_torch(self, ids, targets, torch_dtype=torch.float64):
        model = copy.deepcopy(self.reference).to(torch_dtype)
        logits, loss = model(torch.tensor(ids), torch.tensor(targets))
        loss.backward()
        grads = {f"grad.{k}": view_as_in_out(k, p.grad) for k, p in model.named_parameters()}
        return {"logits": logits.detach().double().numpy(), "loss": loss.item()} | grads

    def get_tolerance(self, ids):
        """Add the reduction lengths of each block, then those of the head and the gradients."""
        config, seq_len = self.model.config, ids.shape[1]
        attention_terms = (config.num_attention_heads + 2) * config.head_dim + 2 * seq_len
        block_terms = 4 * config.hidden_size + attention_terms + config.intermediate_size
        head_terms = 2 * config.hidden_size + config.vocab_size + ids.size
        return get_tolerance(self.model.dtype, config.num_hidden_layers * block_terms + head_terms)


def view_as_in_out(name, tensor):
    array = tensor.detach().numpy()
    return array.T if "_proj." in name else array


@st.composite
def llama_configs(draw, min_size):
    """A norm over fewer than `min_size` elements amplifies float32 rounding without bound."""
    model_type = draw(st.sampled_from(["llama", "qwen2", "qwen3"]))
    kv_head_count = draw(st.integers(1, 3))
    head_count = kv_head_count * draw(st.integers(1, 3))
    scalings = [None, {"rope_type": "linear", "factor": 2.5}, LLAMA3_SCALING]
    return LlamaConfig(
        model_type=model_type,
        vocab_size=draw(strategies.widths),
        max_position_embeddings=draw(strategies.seq_lens),
        num_hidden_layers=draw(st.integers(1, 3)),
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        head_dim=2 * draw(st.integers(-(-min_size // 2), 10)),
        hidden_size=head_count * draw(st.integers(-(-min_size // head_count), 7)),
        intermediate_size=draw(st.none() | strategies.widths),
        rms_norm_eps=draw(st.sampled_from([1e-6, 1e-2])),
        rope_theta=draw(st.sampled_from([1e4, 30.0])),
        rope_scaling=draw(st.sampled_from(scalings)),
        attention_bias=model_type != "qwen2" and draw(st.booleans()),
        mlp_bias=model_type == "llama" and draw(st.booleans()),
        tie_word_embeddings=draw(st.booleans()),
    )


def draw_llama_case(data, dtype):
    config = data.draw(llama_configs(min_size=1 if dtype == "float64" else 5))
    context, seed = config.max_position_embeddings, data.draw(strategies.seeds)
    shape = data.draw(strategies.small_counts), context - data.draw(st.integers(0, context - 1))
    ignored_fraction = data.draw(strategies.ignored_fractions)
    batch = Ids(shape, config.vocab_size), Ids(shape, config.vocab_size, ignored_fraction)
    return LlamaPair(config, dtype, seed), *make_arrays(batch, dtype, seed)


@pytest.mark.parametrize("mode", [nullcontext, F.unfused], ids=["fused", "unfused"])
@given(data=st.data())
def test_llama_logits_loss_and_gradients_match_pytorch(dtype, mode, data):
    with mode():
        assert_parity(*draw_llama_case(data, dtype))


@given(data=st.data())
def test_llama_cached_and_replayed_decoding_match_pytorch(dtype, data):
    pair, ids, targets = draw_llama_case(data, dtype)
    model, replayed = pair.model.eval(), ReplayedModel(pair.model)
    chunks = np.split(ids, data.draw(strategies.split_points(ids.shape[1])), axis=1)
    cache, replay_cache = model.new_cache(len(ids)), model.new_cache(len(ids))
    logits = {
        "cached": [model(chunk, cache).data for chunk in chunks],
        "replayed": [replayed.compute_logits(column[:, None], replay_cache) for column in ids.T],
    }
    actual = {name: np.concatenate(parts, axis=1) for name, parts in logits.items()}
    expected = dict.fromkeys(actual, pair.run_torch(ids, targets)["logits"])
    assert_within(compute_errors(actual, expected, model.head.weight.data), pair.get_tolerance(ids))


def test_llama_rounding_error_is_comparable_to_pytorch(backend):
    pair = LlamaPair(PRESETS["mini"].create_config("llama", 64), np.float32, std=0.05)
    ids, targets = make_arrays([Ids((8, 64), 64)] * 2, np.float32)
    assert_within_reference_bound(*pair.compute_large_case_errors(ids, targets))
