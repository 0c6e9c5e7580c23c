"""`minigpt.train`: locks the output directory, sets up the run and runs the training loop."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats import ModuleFactory
from minigpt.language_model import LanguageModel
from minigpt.training import baselines
from minigpt.training.arguments import validate_arguments
from minigpt.training.callbacks import CheckpointCallback, EventHandler, TrainerCallback
from minigpt.training.checkpoint import create_checkpoint, restore_state
from minigpt.training.data import Dataset
from minigpt.training.distributed import ProcessGroup, init_process_group
from minigpt.training.events import Baseline, Diverged, Interrupted
from minigpt.training.initialization import bind_frozen_weights, get_frozen_weights
from minigpt.training.output_directory import OutputDirectory, lock_output_directory
from minigpt.training.recipes import Recipe
from minigpt.training.setup import Run, set_up_run
from minigpt.training.state import TrainState
from minigpt.training.trainer import fit
from minigpt.validation import validate_path

logger = logging.getLogger(__name__)


def train(
    corpus: str | PathLike[str] | Iterable[str | Mapping[str, Any]],
    out: str | PathLike[str] | None = None,
    *,
    arch: str | None = None,
    preset: str | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    context: int | None = None,
    tokenizer: str | PathLike[str] | None = None,
    init: str | PathLike[str] | LanguageModel | None = None,
    lora_rank: int | None = None,
    model: ModuleFactory | None = None,
    recipe: str | Recipe | None = None,
    lr: float | None = None,
    dropout: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    grad_accum: int | None = None,
    seed: int | None = None,
    precision: str | None = None,
    eval_every: int | None = None,
    val: str | PathLike[str] | Iterable[str | Mapping[str, Any]] | None = None,
    split: str | None = None,
    corpus_format: str | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    baselines: bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_event: EventHandler | None = None,
) -> LanguageModel:
    """Train a model, save the run in `out`, and return the model that was saved.

    An option that is None takes its default or, with `resume`, the value that the run has.

    Args:
        corpus: A file, a directory, the name of a built-in corpus, or a list of texts or records.
            On records with `prompt` and `completion`, or `messages`, only the answers count.
        out: The output directory. Default: runs/NAME, after the corpus.
        arch: The architecture: gpt2 or llama. Default: the preset's, which is llama only for small.
        preset: The model's shape: mini (default), small, tinygpt or gpt2.
        layers: The number of layers, instead of the preset's.
        heads: The number of attention heads, instead of the preset's.
        width: The hidden size, instead of the preset's.
        context: The sequence length in tokens, instead of the preset's.
        tokenizer: char (default), bpe:SIZE, or a model whose tokenizer to use.
        init: A model to fine-tune: a directory, a file, a hub id or a loaded model.
        lora_rank: Freeze `init`, and train LoRA adapters of this rank, such as 8.
        model: A function from the vocabulary size to a module that maps ids to logits.
        recipe: tuned (default), classic or a `Recipe`.
        lr: The peak learning rate, instead of the recipe's.
        dropout: The dropout probability, instead of the recipe's.
        steps: The number of optimizer steps. Default: the preset's; with `init`, 250, or by the
            number of records. With `resume`, a larger total extends the run.
        minutes: The time from which to choose the steps, instead of `steps`.
        batch_size: The sequences in a micro-batch, over all ranks. Default: the preset's.
        grad_accum: The micro-batches in a step. Default: 1.
        seed: The seed of the initial weights, the batches and the dropout masks. Default: 0.
        precision: That of matrix products: float32, int16, bfloat16, or auto for the processor's
            fastest. Default: auto for a GPT or a Llama with the tuned recipe, otherwise float32.
        eval_every: The steps between evaluations. Default: a tenth of `steps`, at most 250.
        val: A validation corpus, instead of a split of `corpus`.
        split: interleaved or tail. Default: tail for a built-in corpus, otherwise interleaved.
        corpus_format: text, lines, jsonl, json, csv or tsv. Default: by suffix.
        text_field: The field that holds a record's text. Default: `text`, or the only one.
        encoding: The encoding of `corpus` and `val`. Default: UTF-8.
        baselines: Whether to train the MLP baseline too.
        resume: Whether to continue from the checkpoint in `out`, if there is one.
        overwrite: Whether to replace a run or a model in `out`.
        on_event: A function that is called with each `Event` of the run. To print the progress,
            pass `minigpt.ProgressReporter()`.

    Raises:
        MinigptError: An argument is invalid. Its subclass `Diverged`: the loss is not finite.
        Interrupted: A signal or a closed pipe stopped the run, which has been saved.
    """
    parameters, start_time = locals(), time.perf_counter()
    group = init_process_group()
    with group.abort_on_error():
        if group.rank == 0:
            arguments = validate_arguments(parameters)
            path = validate_path("out", arguments.out or Path("runs", arguments.corpus_name))
            with lock_output_directory(path, resume, overwrite) as directory:
                run = set_up_run(arguments, directory, group, start_time)
                state = _run_main_rank(run, directory, group, on_event)
        else:
            state = _run_worker_rank(parameters, group)
    if state.select_evaluation().step != state.metrics.step:
        state.restore_best_weights()
    trained_model = nn.merge_lora(state.model) if state.config.lora_rank else state.model
    return state.create_language_model(trained_model.eval())


def _run_main_rank(
    run: Run, directory: OutputDirectory, group: ProcessGroup, on_event: EventHandler | None
) -> TrainState:
    state, splits, dataset = run
    if group.world_size > 1:
        base_weights = get_frozen_weights(state.model) if state.config.lora_rank else None
        group.broadcast((create_checkpoint(state), base_weights, dataset))

    callback = CheckpointCallback(directory, state, splits, dataset, group, on_event)
    callback.on_train_begin(state)
    try:
        with group.signal_handler:
            fit(state, dataset, group, callback)
            if state.config.baselines and "MLP" not in state.metrics.baselines:
                loss = _train_mlp_baseline(state, dataset, ProcessGroup(group.signal_handler))
                state.metrics.baselines["MLP"] = loss
                directory.save(state)
                callback.emit(Baseline("MLP", loss))
    except Diverged:
        with suppress(MinigptError):  # the divergence is the error to report
            callback.on_divergence(state)
        raise
    except Interrupted:
        with suppress(MinigptError):
            callback.write_report(state, state.select_evaluation())
        raise
    callback.on_train_end(state)
    return state


def _run_worker_rank(parameters: Mapping[str, Any], group: ProcessGroup) -> TrainState:
    """Train from the checkpoint and the dataset that rank 0 sends. Workers access no files."""
    checkpoint, base_weights, dataset = group.broadcast()  # raises if an argument is invalid
    state = restore_state(checkpoint, validate_arguments(parameters))
    if base_weights:
        bind_frozen_weights(state.model, base_weights)
    with group.signal_handler:
        fit(state, dataset, group, TrainerCallback())
    return state


def _train_mlp_baseline(state: TrainState, dataset: Dataset, group: ProcessGroup) -> float:
    """Train the MLP baseline on `dataset`, and return its best validation loss."""
    logger.info("training the MLP baseline for %s steps", f"{baselines.MLP_STEPS:,}")
    config = replace(
        state.config,
        steps=baselines.MLP_STEPS,
        eval_every=max(baselines.MLP_STEPS // baselines.MLP_EVALUATION_COUNT, 1),
        intermediate_val_tokens=None,
        batch_size=baselines.MLP_BATCH_SIZE,
        grad_accum=1,
        context=min(baselines.MLP_CONTEXT, len(dataset.train) - 1, len(dataset.val) - 1),
        precision="float32",
        lora_rank=None,
        extended_at=None,
    )
    mlp = baselines.MLP(state.tokenizer.vocab_size, config.seed)
    mlp_state = TrainState(config, baselines.MLP_RECIPE, state.tokenizer, mlp)
    fit(mlp_state, dataset, group, TrainerCallback())
    return mlp_state.metrics.best.val_loss
