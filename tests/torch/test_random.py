"""Random tensors and initial weights have PyTorch's distributions, though not its numbers."""

import pytest
import torch
from scipy.stats import ks_2samp

import minigpt.torch
from minigpt import nn

SAMPLERS = [
    "torch.rand(50, 100)",
    "torch.randn(50, 100, dtype=torch.float64)",
    "torch.randint(3, 7, (5000,))",
    "torch.randint(4, size=(5000,))",
    "torch.randperm(5000)[:1000]",
    "torch.bernoulli(torch.full((5000,), 0.2))",
    "torch.multinomial(torch.tensor([1.0, 0.0, 6.0, 3.0]), 5000, replacement=True)",
    "torch.multinomial(torch.tensor([1.0, 0.0, 6.0, 3.0]).repeat(2000, 1), 1)",
    "torch.multinomial(torch.tensor([1.0, 0.0, 6.0, 3.0]).repeat(5000, 1), 2)[:, 1]",
    "torch.zeros(5000).normal_(2, 3)",
    "torch.zeros(5000).uniform_(2, 5)",
    "nn.functional.dropout(torch.ones(50, 100), 0.75)",
    "nn.Linear(20, 200).weight",
    "nn.Linear(20, 2000).bias",
    "nn.Embedding(20, 200).weight",
    "nn.GRUCell(100, 20).weight_ih",
    "nn.init.xavier_normal_(torch.zeros(200, 20), nn.init.calculate_gain('tanh'))",
    "nn.init.xavier_uniform_(torch.zeros(50, 20, 4))",
    "nn.init.kaiming_normal_(torch.zeros(200, 20), nonlinearity='relu')",
    "nn.init.kaiming_uniform_(torch.zeros(200, 20), a=2, mode='fan_out')",
    "nn.init.normal_(nn.Linear(20, 200).weight.data, std=3)",
]


def draw_sample(library, source, seed=0):
    library.manual_seed(seed)
    return eval(source, {"torch": library, "nn": library.nn}).detach().numpy()


@pytest.mark.parametrize("source", SAMPLERS)
def test_sampler_is_reproducible_and_has_distribution_of_pytorch(source):
    actual, expected = draw_sample(minigpt.torch, source), draw_sample(torch, source)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert ks_2samp(actual.ravel(), expected.ravel(), method="asymp").pvalue > 1e-3
    assert (actual == draw_sample(minigpt.torch, source)).all()
    assert (actual != draw_sample(minigpt.torch, source, seed=1)).any()


def test_generator_is_independent_of_default_generator():
    def draw(seed):
        minigpt.torch.manual_seed(seed)
        return minigpt.torch.randn(3, generator=minigpt.torch.Generator().manual_seed(5)).tolist()

    assert draw(1) == draw(2)


def test_native_kaiming_reads_fan_in_from_first_dimension():
    weight = nn.init.kaiming_normal_(nn.Linear(8, 1000).weight)
    assert weight.data.std() == pytest.approx(0.5, rel=0.05)
