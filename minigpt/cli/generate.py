"""`minigpt generate`."""

from time import perf_counter
from typing import Annotated, Any

import typer
from typer import Argument, Option

from minigpt.cli import options
from minigpt.cli.console import escape_control_chars, format_count, print_status
from minigpt.validation import validate_int
lazy from minigpt.generation import Stream
lazy from minigpt.generation.decode import MAX_BATCH_SIZE
lazy from minigpt.language_model import LanguageModel, load

commands = typer.Typer()

SAMPLE_SEPARATOR = "---"


@commands.command()
def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue. Default: piped input. - reads stdin.")
    ] = None,
    num_samples: Annotated[int, Option(help="The number of continuations to generate.")] = 1,
    max_new_tokens: options.MaxNewTokens = 200,
    temperature: options.Temperature = 1.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    stop_at_eos: Annotated[bool, Option(help="Stop at an end-of-text token.")] = True,
    use_cache: options.UseCache = True,
    window_hop: Annotated[
        int | None, Option(help="Tokens by which the context window advances when it is full.")
    ] = None,
    weights: options.Weights = "float32",
    draft: options.Draft = None,
) -> None:
    """Continue a prompt, and stream the text to stdout."""
    validate_int("num_samples", num_samples, 1)
    lm = load(model, weights=weights)
    generation_options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "stop_at_eos": stop_at_eos,
        "use_cache": use_cache,
        "window_hop": window_hop,
        "draft": options.load_draft(draft, weights),
    }
    if prompt is None or prompt == "-":
        stdin = options.configure_stdin()
        prompt = "" if prompt is None and stdin.isatty() else stdin.read().removesuffix("\n")
    if num_samples == 1:
        _print_stream(prompt, lm.stream(prompt, seed=seed, **generation_options))
    else:
        _print_samples(lm, prompt, num_samples, seed, generation_options)


def _print_samples(
    lm: LanguageModel,
    prompt: str,
    sample_count: int,
    seed: int | None,
    generation_options: dict[str, Any],
) -> None:
    """Print each batch of samples once it is complete. Sample i has the seed `seed + i`."""
    start_time = perf_counter()
    for start in range(0, sample_count, MAX_BATCH_SIZE):
        prompts = [prompt] * min(MAX_BATCH_SIZE, sample_count - start)
        texts = lm.generate(
            prompts, seed=None if seed is None else seed + start, **generation_options
        )
        for index, text in enumerate(texts, start):
            if index:
                print(SAMPLE_SEPARATOR)
            print(escape_control_chars(prompt + text), flush=True)
    print_status(f"{sample_count:,} samples in {perf_counter() - start_time:.2f} s")


def _print_stream(prompt: str, stream: Stream) -> None:
    """Print the text, then the decode rate, which excludes kernel loading and the prefill."""
    start_time = perf_counter()
    first_text = next(stream, "")  # before any output, so that no log message splits a line
    decode_start_time, initial_token_count = perf_counter(), stream.tokens
    print(escape_control_chars(prompt + first_text), end="", flush=True)
    for text in stream:
        print(escape_control_chars(text), end="", flush=True)
    print(flush=True)
    end_time = perf_counter()
    summary = f"{format_count(stream.tokens, 'token')} in {end_time - start_time:.2f} s"
    if decoded_count := stream.tokens - initial_token_count:
        tokens_per_second = decoded_count / (end_time - decode_start_time)
        summary += f"; after the first, {tokens_per_second:,.1f} tokens per second"
    print_status(summary)
