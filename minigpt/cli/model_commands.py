"""`minigpt score`, `export` and `info`: the commands that take a trained model."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

from minigpt.cli import options
from minigpt.cli.console import escape_control_chars, print_status
from minigpt.errors import MinigptError
lazy from minigpt.formats import count_parameters_by_component, open_model
lazy from minigpt.language_model import load
lazy from minigpt.report import RunSummary
lazy from minigpt.text import read_corpus
lazy from minigpt.training.run_summary import has_checkpoint, read_run_summary

commands = typer.Typer()

MAX_PRINTED_ALPHABET_LENGTH = 200


@commands.command()
def score(
    model: options.Model,
    file: Annotated[str, typer.Argument(help="A corpus: a file, a directory or a built-in name.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, if not UTF-8.")] = None,
    corpus_format: Annotated[
        str | None,
        typer.Option(help="text, lines, jsonl, json, csv or tsv. Default: by the file's suffix."),
    ] = None,
    text_field: Annotated[
        str | None, typer.Option(help="The field of a record that holds its text.")
    ] = None,
    weights: options.Weights = "float32",
) -> None:
    """Measure how well a model predicts a text."""
    corpus = read_corpus(file, encoding, corpus_format=corpus_format, text_field=text_field)
    result = load(model, weights).score(corpus.text)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"loss           {result.loss:.4f} nats per token")
    print(f"perplexity     {result.perplexity:.2f}")
    print(f"bits per byte  {result.bits_per_byte:.4f}")
    print(f"tokens         {result.tokens:,}")


@commands.command()
def export(
    model: options.Model,
    out: Annotated[str, typer.Argument(help="A directory for hf, or a file for torch and gguf.")],
    format: Annotated[
        str | None,
        typer.Option(
            help="hf, torch or gguf. Default: torch for .safetensors, gguf for .gguf, else hf."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "float32",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model at OUT.")] = False,
    n_head: Annotated[
        int | None,
        typer.Option("--heads", help="The attention heads of a state dict saved from PyTorch."),
    ] = None,
    alphabet: Annotated[
        str | None, typer.Option(help="That state dict's characters, in id order.")
    ] = None,
    gelu: Annotated[
        str | None, typer.Option(help="tanh, if your TinyGPT class has that form and not erf.")
    ] = None,
) -> None:
    """Write a model for transformers, PyTorch or llama.cpp."""
    lm = load(model, n_head=n_head, alphabet=alphabet, gelu=gelu)
    lm.export(out, format, dtype, overwrite=overwrite, gelu=gelu)
    print_status(f"wrote {out}")


@commands.command()
def info(model: options.Model) -> None:
    """Show a model's config, tokenizer and parameters, and the results of the run that saved it."""
    if summary := _find_run_summary(model):
        names = "corpus", "val", "init", "lora_rank"
        settings = {name: summary.settings[name] for name in names if summary.settings[name]}
        _print_fields("Run", settings | summary.format_results())
        if summary.is_custom:
            return
        print()
    weights, tokenizer = open_model(model)
    _print_fields("Config", asdict(weights.config) | {"stored as": ", ".join(weights.dtypes)})

    fields: dict[str, object] = {"kind": tokenizer.kind, "tokens": f"{tokenizer.vocab_size:,}"}
    bos_ids = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    for role, ids in ("start token", bos_ids), ("end token", tokenizer.eos_ids):
        if ids:
            fields[role] = "; ".join(f"{tokenizer.decode([id_])!r}, id {id_}" for id_ in ids)
    if tokenizer.alphabet and len(tokenizer.alphabet) <= MAX_PRINTED_ALPHABET_LENGTH:
        fields["alphabet"] = repr(tokenizer.alphabet)
    _print_fields("\nTokenizer", fields)

    counts = count_parameters_by_component(weights.config)
    total = counts["total"] = sum(counts.values())
    width = len(f"{total:,}")
    rows = {name: f"{count:>{width},}  {count / total:6.1%}" for name, count in counts.items()}
    _print_fields("\nParameters", rows)


def _find_run_summary(model: str) -> RunSummary | None:
    """The model of a run opens even if its checkpoint is corrupt or from a later version."""
    try:
        return read_run_summary(model) if model and has_checkpoint(model) else None
    except MinigptError as error:
        print_status(f"cannot show the run: {error}")
        return None


def _print_fields(title: str, fields: Mapping[str, object]) -> None:
    print(title)
    for name, value in fields.items():
        print(escape_control_chars(f"  {name:<33}{value}"))
