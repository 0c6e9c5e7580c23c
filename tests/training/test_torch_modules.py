"""`train` and `load` on a module that is written with `minigpt.torch`."""

import numpy as np
import pytest

import minigpt
from minigpt.torch import nn
from tests.training.helpers import interrupt_run, resume_run, train

pytestmark = pytest.mark.usefixtures("workdir")


class TiedModel(nn.Module):
    def __init__(self, vocab_size):
        self.embedding, self.dropout = nn.Embedding(vocab_size, 8), nn.Dropout(0.3)
        self.native_linear = minigpt.nn.Linear(8, 8)  # square, so a transpose raises no error
        self.head = nn.Linear(8, vocab_size, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.native_linear(self.dropout(self.embedding(ids))))


def compute_logits(lm):
    return lm.model([[0, 1, 2]]).data


def test_load_restores_tied_and_native_weights():
    trained = train(model=TiedModel)
    loaded = minigpt.load("run", module=TiedModel)
    np.testing.assert_array_equal(compute_logits(loaded), compute_logits(trained))


def test_resume_with_torch_dropout_is_bit_identical():
    expected = train("expected", model=TiedModel)
    interrupt_run(3, model=TiedModel)
    resume_run(model=TiedModel)
    actual = minigpt.load("run", module=TiedModel)
    np.testing.assert_array_equal(compute_logits(actual), compute_logits(expected))


@pytest.mark.parametrize(("dropout", "expected"), [(None, 0.3), (0.1, 0.1), (0, 0)])
def test_train_applies_dropout_option_to_torch_dropout(dropout, expected):
    assert train(model=TiedModel, dropout=dropout).model.dropout.p == expected
