"""The `tuned` initialization of a Llama, and runs that train, resume and fine-tune one."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from minigpt import Llama, Recipe, load
from minigpt.models import PRESETS
from minigpt.report.attention_maps import compute_attention_maps
from minigpt.text import Tokenizer
from minigpt.training import Evaluation
from tests.llama.variants import LLAMA3_SCALING, make_lm
from tests.training.conftest import workdir  # noqa: F401
from tests.training.helpers import (
    collect_events,
    format_flags,
    interrupt_run,
    read_run_artifacts,
    resume_run,
    train,
)
from tests.training.test_distributed import (
    COMMAND,
    assert_same_losses,
    mpiexec,  # noqa: F401
    wait_for_job,
)

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_key_value_heads": 2, "tie_word_embeddings": False},
        {"hidden_size": 256, "head_dim": 64},
    ],
    ids=str,
)
def test_tuned_initialization_has_uniform_loss_and_previous_token_heads(fields):
    model = Llama(replace(PRESETS["mini"].create_config("llama", 26), **fields)).eval()
    Recipe(start="quick").initialize(model, seed=0)
    ids = np.random.default_rng(0).integers(26, size=25)
    assert model.loss([ids[:-1]], [ids[1:]]).item() == pytest.approx(math.log(26))
    tokenizer = Tokenizer.from_alphabet("abcdefghijklmnopqrstuvwxyz")
    probabilities = compute_attention_maps(model, tokenizer, ids).weights  # [layer, H, T, T]
    by_distance = [probabilities[..., 8:, 8 - d :].diagonal(0, -2, -1).mean(-1) for d in range(8)]
    assert np.argmax(by_distance, axis=0).tolist() == [[1, 2, 3, 4]] * 4


@pytest.mark.parametrize("fields", [{"rope_scaling": LLAMA3_SCALING}, {"model_type": "qwen3"}])
def test_finetuning_resumes_bit_for_bit_and_keeps_the_config(fields):
    (lm := make_lm(**fields)).save("base")
    options = {"init": "base", "dropout": 0.1}
    evaluations = collect_events(Evaluation, out="expected", **options)
    assert evaluations[-1].val_loss < evaluations[0].val_loss
    interrupt_run(6, **options)
    assert resume_run() == 6
    assert read_run_artifacts("run") == read_run_artifacts("expected")
    assert load("run").model.config == replace(lm.model.config, dropout=0.1)
    assert "Attention" in Path("run/report.html").read_text("utf-8")


def test_train_reloads_qwen2_with_its_own_tokenizer():
    def create_qwen2(vocab_size):
        return Llama(PRESETS["mini"].create_config("qwen2", vocab_size, layers=1, width=16))

    lm = train(model=create_qwen2, tokenizer="bpe:280")
    assert load("run").tokenizer.to_json() == lm.tokenizer.to_json()


@pytest.mark.slow
def test_mpi_run_equals_single_process(mpiexec):  # noqa: F811
    options = {"arch": "llama", "batch_size": 5, "dropout": 0.2}
    status, _, stderr = wait_for_job(mpiexec(2, *COMMAND, *format_flags(**options)))
    assert status == 0, stderr
    train("single", **options)
    assert_same_losses("run", "single")
