"""The options and the input that several commands share."""

import sys
from io import StringIO, TextIOWrapper
from typing import Annotated, TextIO

from typer import Argument, Option

lazy from minigpt.language_model import LanguageModel, load
lazy from minigpt.models import WEIGHT_DTYPES

Model = Annotated[str, Argument(help="A model directory, a .safetensors file or a hub id.")]
MaxNewTokens = Annotated[int, Option(help="The maximum number of tokens to generate.")]
Temperature = Annotated[float, Option(help="Divides the logits; 0 is greedy decoding.")]
TopK = Annotated[int | None, Option(help="Sample from this many of the most probable tokens.")]
TopP = Annotated[
    float | None, Option(help="Sample from the fewest tokens with this total probability.")
]
MinP = Annotated[
    float | None, Option(help="Exclude tokens below this fraction of the highest probability.")
]
RepetitionPenalty = Annotated[
    float | None, Option(help="Above 1, tokens already in the text become less probable.")
]
Seed = Annotated[int | None, Option(help="The same seed gives the same text.")]
Stop = Annotated[list[str] | None, Option(help="Stop before this string. Repeatable.")]
UseCache = Annotated[bool, Option(help="Use the KV cache. Affects only the speed.")]
Weights = Annotated[str, Option(help="The weight dtype: float32, float16 or int8.")]
Draft = Annotated[
    str | None,
    Option(help="int8 or a smaller model, for speculative decoding. Affects only the speed."),
]


def load_draft(draft: str | None, weights: str) -> LanguageModel | str | None:
    """Load the model that `--draft` names. The library validates a weight dtype."""
    return draft if draft is None or draft in WEIGHT_DTYPES else load(draft, weights=weights)


def configure_stdin() -> TextIO:
    """Return stdin. An invalid byte becomes a lone surrogate, which the tokenizer rejects."""
    if sys.stdin is None:  # it was closed when the process began
        return StringIO()
    if isinstance(sys.stdin, TextIOWrapper):
        encoding = None if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    return sys.stdin
