"""The whole model against TinyGPT: logits, loss and every named gradient, and cached decoding."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt import GPTConfig, kernels, nn
from minigpt import functional as F
from reference import TinyGPT
from tests.arrays import Ids, make_arrays
from tests.parity import strategies, torch_ops
from tests.parity.model_pair import ModelPair, draw_model_case, make_large_case
from tests.tolerances import assert_within, assert_within_reference_bound, compute_errors

SMALL_CONFIG = GPTConfig(vocab_size=11, n_positions=6, n_layer=2, n_head=2, n_embd=10)


def assert_parity(pair, ids, targets):
    actual = pair.run_minigpt(ids, targets)
    assert_within(
        pair.compute_errors(actual, pair.run_torch(ids, targets)), pair.get_tolerance(ids)
    )
    assert {array.dtype for array in actual.values()} == {pair.model.dtype}


@pytest.mark.parametrize("mode", [nullcontext, F.unfused], ids=["fused", "unfused"])
@given(data=st.data())
def test_gpt_logits_loss_and_gradients_match_pytorch(dtype, mode, data):
    with mode():
        assert_parity(*draw_model_case(data, dtype))


def test_gpt_config_defaults_match_pytorch(dtype):
    """The other tests build the reference from the config, so it would copy a wrong default."""
    pair, reference = (
        ModelPair(SMALL_CONFIG, dtype),
        TinyGPT(11, 10, 2, 2, 6, tied=True, gelu="tanh").double(),
    )
    reference.load_state_dict(pair.reference.state_dict())
    pair.reference = reference
    assert_parity(pair, *make_arrays([Ids((3, 6), 11)] * 2, dtype))


@given(data=st.data())
def test_cached_decoding_matches_pytorch_and_uncached_pass(dtype, data):
    pair, ids, targets = draw_model_case(data, dtype)
    cache = pair.model.new_cache(len(ids))
    chunks = np.split(ids, data.draw(strategies.split_points(ids.shape[1])), axis=1)
    cached = np.concatenate([pair.model(chunk, cache).data for chunk in chunks], axis=1)
    expected = {"PyTorch": pair.run_torch(ids, targets)["logits"], "uncached": pair.model(ids).data}
    errors = compute_errors(dict.fromkeys(expected, cached), expected, pair.model.head.weight.data)
    assert_within(errors, pair.get_tolerance(ids))


@pytest.mark.parametrize("preset", ["mini", "tinygpt"])
def test_preset_rounding_error_is_comparable_to_pytorch(preset, backend):
    pair, ids, targets = make_large_case(preset)
    assert_within_reference_bound(*pair.compute_large_case_errors(ids, targets))


@pytest.mark.parametrize("precision", ["bfloat16", "int16"])
def test_autocast_rounding_error_is_comparable_to_pytorch_bfloat16(backend, precision):
    pair, ids, targets = make_large_case("mini")
    expected = pair.run_torch(ids, targets)
    with kernels.autocast(precision):
        errors = pair.compute_errors(pair.run_minigpt(ids, targets), expected)
    autocast_results = pair.run_torch(ids, targets, torch.float32, autocast=True)
    del errors["loss"]  # a scalar, in which the errors of the logits may cancel by chance
    assert_within_reference_bound(errors, pair.compute_errors(autocast_results, expected))


def test_dropout_matches_pytorch_given_the_same_masks(dtype):
    pair = ModelPair(replace(SMALL_CONFIG, dropout=0.3), dtype)
    ids, targets = make_arrays([Ids((3, 6), 11)] * 2, dtype)

    def apply_dropout(x, index):
        return torch_ops.dropout(x, 0.3, key=(5, 7, index))

    pair.reference.blocks[0].register_forward_pre_hook(
        lambda _, inputs: apply_dropout(inputs[0], index=0)
    )
    branches = [branch for block in pair.reference.blocks for branch in (block.proj, block.mlp)]
    for index, branch in enumerate(branches, start=1):
        branch.register_forward_hook(lambda _, __, out, index=index: apply_dropout(out, index))

    nn.seed_dropout(nn.find_dropout_modules(pair.model.train()), seed=5, step=7)
    actual, expected = pair.run_minigpt(ids, targets), pair.run_torch(ids, targets)
    del actual["logits"], expected["logits"]  # minigpt's second pass has new masks
    assert_within(pair.compute_errors(actual, expected), pair.get_tolerance(ids))


def test_reference_defaults_equal_tinygpt_preset():
    pair, ids, _ = make_large_case("tinygpt")
    default = TinyGPT(64).double()
    default.load_state_dict(pair.reference.state_dict())
    logits, loss = default(torch.tensor(ids[:1]))
    assert loss is None
    assert torch.equal(logits, pair.reference(torch.tensor(ids[:1]))[0])


def test_reference_generate_uses_sliding_window():
    pair, ids = ModelPair(SMALL_CONFIG, "float64"), [1, 2, 3]
    generated = pair.reference.generate(torch.tensor([ids]), 9, temperature=0)
    for _ in range(9):
        ids.append(int(pair.model([ids[-6:]]).data[0, -1].argmax()))
    assert generated.tolist() == [ids]
    assert pair.reference.generate(torch.tensor([ids[:3]]), 9, temperature=1e-9).tolist() == [ids]
