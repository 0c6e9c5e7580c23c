"""PyTorch programs with only their imports changed, each against itself on PyTorch."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import minigpt.torch
from tests.tolerances import FLOAT64_TOLERANCE, TRAJECTORY_TOLERANCE, assert_within, compute_errors
from tools.bench.implementations.pytorch_source_impl import TINY_GPT_PATH, import_program

VOCAB_SIZE, STEP_COUNT = 11, 8
FLOAT32_TOLERANCE = 2e-5  # that of `minigpt check`
BATCHES = np.random.default_rng(0).integers(VOCAB_SIZE, size=(2, 3, 7))
DIRECTORY = Path(__file__).parent / "programs"


def create_tiny_gpt(program, **options):
    return program.TinyGPT(VOCAB_SIZE, d=16, heads=2, layers=2, ctx=8, **options)


def create_model(program):
    return program.Model(VOCAB_SIZE)


PROGRAMS = {
    "TinyGPT": (TINY_GPT_PATH, create_tiny_gpt),
    "TinyGPT tied": (TINY_GPT_PATH, partial(create_tiny_gpt, tied=True, gelu="tanh")),
    **{path.stem: (path, create_model) for path in sorted(DIRECTORY.glob("*.py"))},
}


@pytest.fixture(params=PROGRAMS.values(), ids=PROGRAMS)
def models(request):
    """For each library, the program's model with the weights that PyTorch gave it."""
    path, create = request.param
    torch.manual_seed(0)
    models = {x: create(import_program(path, x.__name__)) for x in (minigpt.torch, torch)}
    assert list(models[minigpt.torch].state_dict()) == list(models[torch].state_dict())
    models[minigpt.torch].load_state_dict(models[torch].state_dict())
    return models


def run_forward(library, model, step=0):
    batch = library.from_numpy(BATCHES[step % 2])
    return model(batch[:, :-1], batch[:, 1:].contiguous())


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", FLOAT32_TOLERANCE), ("float64", FLOAT64_TOLERANCE)]
)
def test_program_logits_and_gradients_match_pytorch(models, dtype, tolerance):
    def compute_results(library):
        model = models[library].to(getattr(library, dtype))
        logits, loss = run_forward(library, model)
        loss.backward()
        grads = {name: np.asarray(p.grad) for name, p in model.named_parameters()}
        return {"logits": logits.detach().numpy(), "loss": loss.detach().numpy()} | grads

    actual, expected = map(compute_results, models)
    assert {array.dtype.name for array in actual.values()} == {dtype}
    assert_within(compute_errors(actual, expected), tolerance)


def test_program_trains_to_same_losses_and_generates_same_tokens(models):
    def train(library):
        model, losses = models[library].double(), []
        groups = [
            {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        optimizer = library.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
        for step in range(STEP_COUNT):
            _, loss = run_forward(library, model, step)
            optimizer.zero_grad(set_to_none=True)
            loss.backward()
            library.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
        prompt = library.tensor([[1, 2], [3, 4]])
        return {"losses": losses, "tokens": model.eval().generate(prompt, 9, 0).tolist()}

    actual, expected = map(train, models)
    assert actual["losses"][-2] < actual["losses"][0]
    assert_within(compute_errors(actual, expected), TRAJECTORY_TOLERANCE)


def test_program_samples_reproducibly(models):
    def sample(seed):
        minigpt.torch.manual_seed(seed)
        prompt = minigpt.torch.zeros(4, 1, dtype=minigpt.torch.long)
        return models[minigpt.torch].generate(prompt, 3, temperature=5.0).tolist()

    assert sample(1) == sample(1) != sample(2)
