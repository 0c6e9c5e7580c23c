"""`minigpt train`."""

import logging
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from minigpt.cli.console import exit_with_error
from minigpt.errors import MinigptError
lazy from minigpt import training
lazy from minigpt.cli.progress import ProgressReporter

commands = typer.Typer()


@commands.command()
def train(
    ctx: typer.Context,
    corpus: Annotated[
        str, Argument(help="A file, a directory, python-docs, mutanabbi or shakespeare.")
    ],
    out: Annotated[str | None, Option(help="The output directory. Default: runs/NAME.")] = None,
    arch: Annotated[
        str | None, Option(help="gpt2 or llama. Default: gpt2; for --preset small, llama.")
    ] = None,
    preset: Annotated[str | None, Option(help="mini (default), small, tinygpt or gpt2.")] = None,
    recipe: Annotated[str | None, Option(help="tuned (default) or classic.")] = None,
    steps: Annotated[
        int | None,
        Option(
            help="Optimizer steps. Default: 2500; for --preset small, 1600; with --init, 250, or "
            "by the number of records. With --resume, a larger total extends the run."
        ),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="Choose the steps that fill this time, instead of --steps.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Sequences in a micro-batch, over all ranks.")
    ] = None,
    grad_accum: Annotated[int | None, Option(help="Micro-batches in a step. Default: 1.")] = None,
    lr: Annotated[
        float | None, Option(help="The peak learning rate. Default: the recipe's.")
    ] = None,
    dropout: Annotated[
        float | None, Option(help="The dropout probability. Default: the recipe's.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same model.")] = None,
    eval_every: Annotated[
        int | None, Option(help="Steps between evaluations. Default: --steps / 10, at most 250.")
    ] = None,
    layers: Annotated[int | None, Option(help="Layers. Default: the preset's.")] = None,
    heads: Annotated[int | None, Option(help="Attention heads. Default: the preset's.")] = None,
    width: Annotated[int | None, Option(help="The hidden size. Default: the preset's.")] = None,
    context: Annotated[
        int | None, Option(help="The sequence length in tokens. Default: the preset's.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="char (default), bpe:SIZE, or a model whose tokenizer to use.")
    ] = None,
    init: Annotated[str | None, Option(help="Fine-tune this directory, file or hub id.")] = None,
    lora_rank: Annotated[
        int | None, Option(help="Freeze --init, and train LoRA adapters of this rank, such as 8.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(help="auto (default), int16, bfloat16, or float32 (default for classic)."),
    ] = None,
    corpus_format: Annotated[
        str | None, Option(help="text, lines, jsonl, json, csv or tsv. Default: by suffix.")
    ] = None,
    text_field: Annotated[
        str | None, Option(help="The field with a record's text. Default: text, or the only one.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The corpus's encoding. Default: UTF-8.")] = None,
    split: Annotated[
        str | None,
        Option(
            help="The tenth to validate on: interleaved (default), or tail (default for built-in "
            "corpora)."
        ),
    ] = None,
    val: Annotated[str | None, Option(help="A validation corpus, instead of --split.")] = None,
    baselines: Annotated[
        bool | None, Option("--baselines", help="Also train the MLP baseline.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Train a model on a corpus, and save it with its losses and a report.

    On records with prompt and completion, or messages, the model learns only the answers.
    """
    if training.get_mpi_rank():
        _train_worker_rank(ctx.params)
        return
    try:
        with ProgressReporter() as reporter:
            training.train(**ctx.params, on_event=reporter)
    except training.Interrupted as interrupt:
        exit_with_error(interrupt, 128 + interrupt.signal)


def _train_worker_rank(parameters: dict[str, Any]) -> None:
    """Train without output: rank 0 prints the messages that all ranks share."""
    logging.getLogger("minigpt").setLevel(logging.ERROR)
    try:
        training.train(**parameters)
    except training.Interrupted as interrupt:
        sys.exit(128 + interrupt.signal)
    except MinigptError:
        sys.exit(1)
