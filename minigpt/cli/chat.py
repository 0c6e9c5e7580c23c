"""`minigpt chat`."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from time import monotonic
from typing import Annotated

import typer

from minigpt.cli import options
from minigpt.cli.console import escape_control_chars, print_status
from minigpt.errors import MinigptError
lazy from minigpt.generation import Conversation
lazy from minigpt.language_model import load

commands = typer.Typer()

DOUBLE_INTERRUPT_SECONDS = 1


@commands.command()
def chat(
    model: options.Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: options.MaxNewTokens = 1024,
    temperature: options.Temperature = 1.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    use_cache: options.UseCache = True,
    weights: options.Weights = "float32",
    draft: options.Draft = None,
) -> None:
    """Converse with a model that has a chat template. Each line of stdin is a message."""
    conversation = Conversation(
        load(model, weights=weights),
        [] if system is None else [{"role": "system", "content": system}],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        use_cache=use_cache,
        draft=options.load_draft(draft, weights),
    )
    if (stdin := options.configure_stdin()).isatty():
        _chat_in_terminal(conversation, max_new_tokens)
    else:
        _reply_to_lines(conversation, stdin, max_new_tokens)


def _chat_in_terminal(conversation: Conversation, max_new_tokens: int) -> None:
    with suppress(ImportError):  # Windows has no such module, and its console edits lines itself
        import_module("readline")  # gives `input` line editing and a history
    eof_keys = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
    print_status(f"Ctrl-C ends a reply, and {eof_keys} exits. A final \\ continues the message.")
    while True:
        try:
            if (text := "\n".join(_iter_message_lines())).strip():
                _print_reply(conversation, text, max_new_tokens)
                print_status("")
        except MinigptError as error:  # the conversation is unchanged
            print_status(f"minigpt: {error}")
        except KeyboardInterrupt:
            print_status("")
        except EOFError:
            print_status("")
            return


def _iter_message_lines() -> Iterator[str]:
    line = _read_line(">>> ")
    while line.endswith("\\"):
        yield line[:-1]
        line = _read_line("... ")
    yield line


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies
    return input()


def _reply_to_lines(conversation: Conversation, lines: Iterable[str], max_new_tokens: int) -> None:
    """There is no prompt at which to press Ctrl-D, so a double Ctrl-C exits."""
    interrupt_time = -math.inf
    for line in filter(str.strip, lines):
        try:
            _print_reply(conversation, line.removesuffix("\n"), max_new_tokens)
        except KeyboardInterrupt:
            if monotonic() - interrupt_time < DOUBLE_INTERRUPT_SECONDS:
                raise
            interrupt_time = monotonic()


def _print_reply(conversation: Conversation, text: str, max_new_tokens: int) -> None:
    stream = conversation.send(text)
    try:
        for delta in stream:
            print(escape_control_chars(delta), end="", flush=True)
    finally:
        print(flush=True)
    if stream.finish_reason == "length":
        limit = "--max-new-tokens" if stream.tokens == max_new_tokens else "the context length"
        print_status(f"the reply reached {limit}")
