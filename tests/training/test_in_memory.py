"""`train` from a notebook: texts and models in memory, and modules without a loss."""

import tomllib
from pathlib import Path

import pytest

import minigpt
from minigpt import LanguageModel, nn
from minigpt.training import Sample
from tests.conftest import ROOT
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    assert_raises_minigpt_error,
    assert_same_weights,
    collect_events,
    create_base_lm,
    interrupt_run,
    make_corpus,
    make_records,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_records,
)

pytestmark = pytest.mark.usefixtures("workdir")

SENTENCES = make_corpus().splitlines()


class Bigram(nn.Module):
    def __init__(self, vocab_size):
        self.logits = nn.Embedding(vocab_size, vocab_size)

    def forward(self, ids):
        return self.logits(ids)


@pytest.mark.parametrize("items", [SENTENCES, [{"text": s} for s in SENTENCES], make_records()])
def test_train_on_iterable_equals_file(items):
    train("expected", write_records("items.jsonl", items), context=12)
    train(None, iter(items), context=12)
    assert read_run_artifacts("runs/corpus") == read_run_artifacts("expected")
    assert "minigpt.train(corpus, layers=1" in Path("runs/corpus/report.html").read_text("utf-8")


@pytest.mark.parametrize("corpus_format", [None, "lines"])
def test_train_on_single_text_equals_text_file(corpus_format):
    train("expected", corpus_format=corpus_format)
    train(corpus=[make_corpus().replace("\n", "\r\n")], corpus_format=corpus_format)
    assert read_run_artifacts("run") == read_run_artifacts("expected")


def test_resume_needs_val_from_memory_again():
    interrupt_run(3, val=SENTENCES[:5])
    assert_raises_minigpt_error("was in memory; give val again", resume_run)
    assert resume_run(val=SENTENCES[:5]) == 3


def test_init_from_memory_equals_directory_and_is_unchanged():
    (lm := create_base_lm()).save("base")
    train("expected", init="base", dropout=0.1)
    interrupt_run(5, init=lm, dropout=0.1)
    assert resume_run() == 5
    assert read_run_artifacts("run") == read_run_artifacts("expected")
    assert_same_weights(lm, minigpt.load("base"))
    assert (lm.model.training, lm.model.config.dropout) == (False, 0)
    assert_raises_minigpt_error("int8 weights", train, "other", init=minigpt.load("base", "int8"))


def test_module_without_loss_is_trained_sampled_saved_and_fine_tuned():
    options = {"steps": 60, "eval_every": 60, "recipe": HIGH_LR_RECIPE}
    samples = collect_events(Sample, model=Bigram, **options)
    assert len(samples) == 4
    lm = minigpt.load("run", module=Bigram)
    assert lm.score(make_corpus()).loss < read_val_losses("run")[0] - 0.3

    interrupt_run(9, out="tuned", init=lm, context=None, **options)
    assert_raises_minigpt_error("resume it from Python, with init=", resume_run, "tuned")
    tuned = minigpt.train("story.txt", "tuned", init=lm, resume=True)
    assert tuned.context == 8
    assert tuned.score(make_corpus()).loss < lm.score(make_corpus()).loss - 0.3


def test_module_whose_forward_needs_targets_trains_without_samples(caplog):
    class LossOnlyBigram(Bigram):
        def forward(self, ids, targets):
            return minigpt.functional.cross_entropy(self.logits(ids), targets)

        loss = forward

    assert not collect_events(Sample, model=LossOnlyBigram)
    assert "no sample at step 12" in caplog.text


def test_train_rejects_module_without_trainable_parameter():
    lm = create_base_lm()
    module = Bigram(lm.tokenizer.vocab_size)
    module.logits.weight.requires_grad = False
    assert_raises_minigpt_error("no trainable", train, init=LanguageModel(module, lm.tokenizer))


def test_version_is_that_of_package():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    source = (ROOT / config["tool"]["hatch"]["version"]["path"]).read_text()
    assert f'__version__ = "{minigpt.__version__}"' in source
