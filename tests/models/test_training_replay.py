"""A replayed training pass is bit-identical to the eager one, whatever the program changes."""

import copy
import gc
import pickle
import random
import sys
import weakref
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigpt import MinigptError, Tensor, kernels, nn, no_grad, optim
from minigpt import functional as F
from minigpt.models import PRESETS, create_model, gpt2, training_replay
from minigpt.verify.self_test import perturb_weights

VOCAB_SIZE = 23
SHAPE = 4, 48  # large enough for the allocator's pool, whose blocks a graph reuses


def build_model(arch="gpt2", **fields):
    config = PRESETS["mini"].create_config(arch, VOCAB_SIZE, layers=2, heads=2, width=32)
    return perturb_weights(create_model(replace(config, **fields)), std=0.1)


def compute_eager_loss(model, ids, targets):
    return F.head_cross_entropy(model.features(ids), model.head.weight, targets)


class TrainerPair:
    """Trains two equal models, one with `loss` and one eagerly, and compares their gradients."""

    def __init__(self, model):
        self.models = model, deepcopy(model)
        self.optimizers = [optim.AdamW(each.parameters(), 0.01) for each in self.models]
        self.rng, self.step = np.random.default_rng(0), 0

    def run_steps(self, count, shape=SHAPE, micro_batch_count=1):
        for _ in range(count):
            batches = self.rng.integers(VOCAB_SIZE, size=(micro_batch_count, 2, *shape))
            batches[:, 1, 0, : self.step % 3] = -100
            losses = []
            for model, loss_fn in zip(
                self.models, (type(self.models[0]).loss, compute_eager_loss), strict=True
            ):
                random.seed(self.step)
                nn.seed_dropout(nn.find_dropout_modules(model), 0, self.step)
                for ids, targets in batches:
                    (loss := loss_fn(model, ids, targets)).backward(0.5)
                losses.append(loss.item())
            assert losses[0] == losses[1]
            self.assert_equal_gradients()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.step += 1

    def assert_equal_gradients(self):
        for actual, expected in zip(*(model.parameters() for model in self.models), strict=True):
            assert_array_equal(actual.grad, expected.grad, strict=True)


@pytest.fixture
def batch():
    return np.random.default_rng(1).integers(VOCAB_SIZE, size=(2, *SHAPE))


def warm_up(model, batch):
    for _ in range(training_replay.EAGER_PASS_COUNT + 2):
        model.loss(*batch).backward()
    model.zero_grad()
    return model


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
@pytest.mark.parametrize("fields", [{}, {"dropout": 0.2, "tie_word_embeddings": False}], ids=str)
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_replay_equals_eager_pass(arch, fields, precision, backend, replays):
    with kernels.autocast(precision):
        TrainerPair(build_model(arch, **fields)).run_steps(6)
        is_compiled = backend == "numba" and precision in kernels.list_native_precisions()
    assert len(replays) == (6 if is_compiled else 0)


def test_replay_equals_eager_pass_with_gradient_accumulation(replays):
    TrainerPair(build_model(dropout=0.1)).run_steps(2, micro_batch_count=3)
    assert len(replays) == 6


def test_replay_equals_eager_pass_with_lora(replays):
    TrainerPair(nn.add_lora(build_model(), rank=2)).run_steps(5)
    assert len(replays) == 4


def test_replay_equals_eager_pass_across_shapes_and_settings(replays, restore_thread_count):
    trainers = TrainerPair(build_model())
    for thread_count, shape in (1, SHAPE), (3, SHAPE), (3, (3, 1)), (2, (8, 64)):
        kernels.set_num_threads(thread_count)
        trainers.run_steps(4, shape)
    for mode in kernels.autocast("int16"), kernels.use_backend("numpy"):
        with mode:
            trainers.run_steps(4, shape)
    assert len(replays) == 8 + 2 * ("int16" in kernels.list_native_precisions())
    with F.unfused():
        trainers.run_steps(5, shape)


def set_attribute(path, value):
    module_name, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(module_name), name, deepcopy(value))


MODEL_EDITS = {
    "scalar": set_attribute("h.0.attn.attend.scale", 3.0),
    "dropout": set_attribute("h.1.mlp.dropout.p", 0.5),
    "eval": lambda model: model.eval(),
    "module": set_attribute("h.0.mlp.act", nn.ReLU()),
    "no bias": set_attribute("h.0.mlp.c_fc.bias", None),
    "fewer blocks": lambda model: model.h.pop(),
    "container": lambda model: setattr(model, "h", nn.ModuleList(model.h)),
    "block order": lambda model: model.h.reverse(),
    "shared block": lambda model: model.h.append(model.h[0]),
    "new array": lambda model: setattr(model.wpe.weight, "data", model.wpe.weight.data * 2),
    "frozen weight": lambda model: model.h[0].ln_1.weight.requires_grad_(False),
    "dtype": lambda model: model.to("float64"),
    "hook": lambda model: model.h[0].register_forward_hook(lambda *args: args[2] * random.random()),
    "patched method": lambda model: setattr(model.h[1].mlp, "forward", F.silu),
}


@pytest.mark.parametrize("edit", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_replay_notices_edited_model(edit, replays):
    trainers = TrainerPair(build_model(dropout=0.1))
    trainers.run_steps(4)
    assert len(replays) == 2
    for model in trainers.models:
        edit(model)
    trainers.run_steps(5)


def test_replay_notices_first_row_of_dropout(batch):
    model = warm_up(build_model(dropout=0.3), batch)
    losses = []
    for loss_fn in type(model).loss, compute_eager_loss:
        nn.seed_dropout(nn.find_dropout_modules(model), 0, 0, first_row=4)
        losses.append(loss_fn(model, *batch).item())
    assert losses[0] == losses[1]


def run_mlp(mlp, x):
    return mlp.c_proj(F.silu(mlp.c_fc(x)))


@pytest.mark.parametrize(
    ("forward", "is_replayed"),
    [
        (run_mlp, True),
        (lambda mlp, x: F.relu(mlp.c_proj(mlp.c_fc(x))), False),
        (lambda mlp, x: mlp.c_proj(mlp.c_fc(x)) if random.random() < 0.5 else x, False),
        (lambda mlp, x: mlp.c_proj(mlp.c_fc(x)) if x.data[0, 0, 0] < 0 else x, False),
        (lambda mlp, x: mlp.c_proj(mlp.c_fc(x)) if x[0, 0, 0] < 0 else x, False),
        (lambda mlp, x: x * x.detach().numpy(), False),
        (lambda mlp, x: x * x.mean().item(), False),
    ],
    ids=[
        "ops",
        "op without a kernel",
        "random",
        "branch on data",
        "branch on a tensor",
        "NumPy",
        "item",
    ],
)
def test_replay_equals_eager_pass_for_edited_source(forward, is_replayed, replays, monkeypatch):
    trainers = TrainerPair(build_model())
    trainers.run_steps(4)
    monkeypatch.setattr(gpt2.MLP, "forward", forward)
    replays.clear()
    trainers.run_steps(6)
    assert bool(replays) == is_replayed


def branch_on_local_import(mlp, x):
    import random as local_random

    return mlp.c_proj(mlp.c_fc(x)) if local_random.random() < 0.5 else x


@pytest.mark.parametrize(
    "members",
    [
        {"forward": branch_on_local_import},
        {"forward": lambda mlp, x: mlp.act(x) if mlp.dropout.step % 2 else x},
        {"forward": lambda mlp, x: mlp.act(x) if mlp.is_enabled else x, "is_enabled": True},
        {"forward": lambda mlp, x: mlp.helper(x), "helper": lambda _, x: random.choice([x, x + x])},
    ],
    ids=["local import", "dropout step", "class attribute", "helper method"],
)
def test_edited_class_with_python_state_is_not_replayed(members, replays, monkeypatch):
    for name, member in members.items():
        monkeypatch.setattr(gpt2.MLP, name, member, raising=False)
    TrainerPair(build_model()).run_steps(5)
    assert not replays


def test_replay_includes_edited_features_method(monkeypatch):
    trainers, features = TrainerPair(build_model()), gpt2.GPT.features
    trainers.run_steps(4)
    monkeypatch.setattr(gpt2.GPT, "features", lambda *args: F.silu(features(*args)))
    trainers.run_steps(5)


def test_subclass_receives_its_own_ids(batch):
    class ClampingGPT(gpt2.GPT):
        __hash__ = None

        def features(self, ids, cache=None):
            return super().features(ids.clamp(max=5), cache)

    model, ids = ClampingGPT(build_model().config), Tensor(batch[0]).long()
    assert model.loss(ids, batch[1]).item() == compute_eager_loss(model, ids, batch[1]).item()


@pytest.mark.parametrize("clone", [copy.copy, deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_of_model_does_not_use_the_recording(clone, batch, replays):
    model = clone(warm_up(build_model(), batch))
    replays.clear()
    assert model.loss(*batch).item() == compute_eager_loss(model, *batch).item()
    assert not replays


def test_print_in_edited_source_runs_at_every_step(batch, monkeypatch, capsys):
    monkeypatch.setattr(gpt2.MLP, "forward", lambda mlp, x: print("mlp") or mlp.act(x))
    warm_up(build_model(), batch)
    assert capsys.readouterr().out.count("mlp") == 2 * (training_replay.EAGER_PASS_COUNT + 2)


def test_debugger_prevents_replay(batch, replays):
    sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "test")
    try:
        warm_up(build_model(), batch)
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)
    assert not replays


def test_second_forward_pass_keeps_activations_of_the_first(batch, replays):
    trainers = TrainerPair(build_model())
    trainers.run_steps(4)
    for _ in range(4):
        for model, loss_fn in zip(
            trainers.models, (gpt2.GPT.loss, compute_eager_loss), strict=True
        ):
            sum(loss_fn(model, *np.roll(batch, shift)) for shift in range(5)).backward()
        trainers.assert_equal_gradients()
    assert len(replays) > 2


def test_replay_leaves_earlier_gradients_and_ids_unchanged(batch):
    model = warm_up(build_model(), batch)
    compute_eager_loss(model, *batch).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    results = []
    for ids in batch[0].copy(), batch[1].copy():
        model.zero_grad()
        loss = model.loss(ids, batch[1])
        ids[...] = 0
        loss.backward()
        results.append([parameter.grad for parameter in model.parameters()])
    for actual_grad, expected_grad in zip(results[0], expected, strict=True):
        assert_array_equal(actual_grad, expected_grad)


@pytest.mark.parametrize(
    ("ids", "message"),
    [(np.full(SHAPE, VOCAB_SIZE), "outside the vocabulary"), (np.ones(SHAPE), "must be integers")],
)
def test_replay_rejects_invalid_ids(batch, ids, message):
    with pytest.raises(MinigptError, match=message):
        warm_up(build_model(), batch).loss(ids, batch[1])


def test_replay_rejects_second_backward_and_modified_weight(batch):
    model = warm_up(build_model(), batch)
    (loss := model.loss(*batch)).backward()
    with pytest.raises(MinigptError, match="already freed"):
        loss.backward()
    loss = model.loss(*batch)
    with no_grad():
        model.wpe.weight.mul_(0.5)  # the backward pass does not read it
    loss.backward()
    loss = model.loss(*batch)
    optim.AdamW(model.h[0].parameters()).step()
    with pytest.raises(MinigptError, match="modified in place"):
        loss.backward()


def test_recording_is_freed_with_its_model(batch):
    gc.disable()
    try:
        model = warm_up(build_model(), batch)
        graph = weakref.ref(model._idle_passes[0].recording.backward_graph)
        del model
        assert graph() is None
    finally:
        gc.enable()


def test_model_whose_hook_refers_to_it_is_collected(batch):
    model = warm_up(build_model(), batch)
    model.h[0].register_forward_hook(lambda *args, owner=model: None)
    model_ref = weakref.ref(model)
    del model
    gc.collect()
    assert model_ref() is None


@pytest.mark.parametrize("limit", ["MAX_PARAMETERS", "MAX_HIDDEN_ELEMENTS"])
def test_large_pass_is_not_replayed(limit, batch, replays, monkeypatch):
    monkeypatch.setattr(training_replay, limit, 1000)
    warm_up(build_model(), batch)
    assert not replays
