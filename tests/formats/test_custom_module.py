"""Saving and loading a module that no architecture describes."""

import numpy as np
import pytest

import minigpt
from minigpt import GPT, LanguageModel, nn
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_model
from tests.text.samples import PROSE


class Bigram(nn.Module):
    def __init__(self, vocab_size, width=4):
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)

    def forward(self, ids):
        return self.head(self.embedding(ids))


@pytest.fixture
def bigram_lm(lm, directory):
    """It replaces the GPT in `directory`."""
    bigram_lm = LanguageModel(Bigram(lm.tokenizer.vocab_size), lm.tokenizer, context=5)
    with raises_minigpt_error("exists"):
        bigram_lm.save(directory)
    bigram_lm.save(directory, overwrite=True)
    return bigram_lm


def test_load_restores_custom_module_from_class_or_instance(bigram_lm, directory):
    for module in Bigram, Bigram(bigram_lm.tokenizer.vocab_size):
        loaded = minigpt.load(directory, module=module)
        assert loaded.score(PROSE) == bigram_lm.score(PROSE)
        assert (loaded.context, loaded.model.training) == (5, False)
    assert not (directory / "generation_config.json").exists()


def test_load_rejects_custom_module_without_its_code(bigram_lm, directory):
    with raises_minigpt_error("'Bigram'", "module="):
        minigpt.load(directory)
    with raises_minigpt_error("does not match the 'Bigram'", "shape"):
        minigpt.load(directory, module=lambda size: Bigram(size, width=3))
    with raises_minigpt_error("module must be an nn.Module"):
        minigpt.load(directory, module="Bigram")
    with raises_minigpt_error("cannot be combined"):
        minigpt.load(directory, "int8", module=Bigram)


def test_load_rejects_module_for_standard_model(directory):
    with raises_minigpt_error("no custom module"):
        minigpt.load(directory, module=Bigram)


def test_save_keeps_subclass_from_loading_as_its_base_class(lm, tmp_path):
    class NegatedGPT(GPT):
        def features(self, ids, cache=None):
            return -super().features(ids, cache)

    model = NegatedGPT(lm.model.config, seed=1)
    LanguageModel(model, lm.tokenizer).save(tmp_path / "out")
    with raises_minigpt_error("'NegatedGPT'"):
        minigpt.load(tmp_path / "out")
    loaded = minigpt.load(tmp_path / "out", module=NegatedGPT(lm.model.config))
    np.testing.assert_equal(loaded.model.state_dict(), model.state_dict())


def test_save_merges_lora_layers(lm, tmp_path):
    adapted = nn.add_lora(lm.model, rank=2)
    adapted.h[0].mlp.c_fc.lora_B.data += 1
    LanguageModel(adapted, lm.tokenizer).save(tmp_path / "out")
    expected = LanguageModel(nn.merge_lora(adapted), lm.tokenizer)
    assert_same_model(minigpt.load(tmp_path / "out"), expected)
