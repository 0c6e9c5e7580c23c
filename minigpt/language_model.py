"""A model with its tokenizer: loading, generation, chat, scoring and saving."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, overload

import numpy as np

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats import ModuleFactory, export_model, load_custom_model, open_model, save_model
from minigpt.generation import Conversation, Stream, TextGenerator, score_sequence
from minigpt.kernels import Array
from minigpt.models import WEIGHT_DTYPES
from minigpt.text import END_OF_TEXT, Message, Tokenizer, normalize
from minigpt.validation import reject_value, validate_bool, validate_choice


@dataclass(frozen=True)
class ScoreSummary:
    loss: float  # mean cross-entropy in nats per token
    perplexity: float
    bits_per_byte: float  # per UTF-8 byte of the input, so it is comparable across tokenizers
    tokens: int  # the number of predicted tokens


class Score(ScoreSummary):
    """Adds arrays with an entry for each predicted token, which `repr` and `asdict` leave out."""

    def __init__(self, token_ids: Array, token_logprobs: Array, byte_count: int) -> None:
        self.token_ids, self.token_logprobs = token_ids, token_logprobs  # natural logarithms
        total_nats, token_count = -float(token_logprobs.sum()), len(token_ids)
        loss, bits_per_byte = total_nats / token_count, total_nats / math.log(2) / byte_count
        with np.errstate(over="ignore"):
            super().__init__(loss, float(np.exp(loss)), bits_per_byte, token_count)


class LanguageModel(TextGenerator):
    """`LanguageModel(model, tokenizer, context=None)`. It inherits `generate` and `stream`."""

    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[True], **options: Any
    ) -> Stream: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[False] = False, **options: Any
    ) -> str: ...
    def chat(
        self, messages: Sequence[Message], *, stream: bool = False, **options: Any
    ) -> str | Stream:
        """Return the assistant's reply to `messages`, each a dict with `role` and `content`.

        Args:
            stream: Whether to return an iterator over the reply, as the method `stream` does.
            options: Those of `generate`, except `window_hop`. `max_new_tokens` defaults to 1024.

        Raises:
            MinigptError: The tokenizer has no chat template, a message or an option is invalid, or
                the last turn alone exceeds the context length.
        """
        validate_bool("stream", stream)
        reply = Conversation(self, **options).stream_reply(messages)
        return reply if stream else "".join(reply)

    def score(self, text: str, *, prompt: str | None = None) -> Score:
        """Measure how well the model predicts each token of `text` from the preceding ones.

        Without `prompt`, the text is tokenized as a training corpus is, so `<|endoftext|>` ends a
        document, and its first token is not predicted. With it, every token of `text` is predicted,
        from the ids that `generate` would continue.
        """
        if prompt is None:
            ids, prompt_length = self.tokenizer.encode_documents(text), 1
            if len(ids) < 2:
                raise MinigptError(f"text must have at least 2 tokens to be scored, got {len(ids)}")
            byte_count = _count_scored_bytes(self.tokenizer, text)
        else:
            if not isinstance(prompt, str):
                reject_value("prompt", prompt, "a string")
            prompt_ids = self.encode_prompt(prompt)
            if not (text_ids := self.tokenizer.encode_continuation(prompt, text)):
                reject_value("text", text, "at least one token long")
            ids, prompt_length = np.array(prompt_ids + text_ids), len(prompt_ids)
            byte_count = len(text.encode())
        logprobs = score_sequence(self.model, ids, self.create_window(), prompt_length)
        return Score(ids[prompt_length:], logprobs, byte_count)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a Hugging Face model directory or, for a custom module, one that `load` opens."""
        save_model(folder, self.model, self.tokenizer, self.context, overwrite)

    def export(
        self,
        out: str | PathLike[str],
        format: str | None = None,
        dtype: str = "float32",
        *,
        overwrite: bool = False,
        gelu: str | None = None,
    ) -> None:
        """Write the model for another program.

        Args:
            format: `hf`, `torch` or `gguf`. By default the suffix of `out` selects it.
            dtype: `float32`, `float16` or `bfloat16`.
            overwrite: Whether to replace a model at `out`.
            gelu: `tanh` confirms that the TinyGPT class that loads a `torch` export has that form.
        """
        export_model(out, self.model, self.tokenizer, format, dtype, overwrite, gelu)


def load(
    model: str | PathLike[str],
    weights: str = "float32",
    *,
    n_head: int | None = None,
    alphabet: str | None = None,
    gelu: str | None = None,
    base: str | PathLike[str] | None = None,
    module: nn.Module | ModuleFactory | None = None,
) -> LanguageModel:
    """Load a model in eval mode from a directory, a .safetensors file or a hub id.

    The directory of a LoRA adapter in PEFT's format gives its base model with the adapter merged.

    Args:
        weights: `float32`, or `float16` or `int8` to quantize the matrices for inference.
        n_head: The number of attention heads of a state dict that does not record it.
        alphabet: The characters of a TinyGPT or nanoGPT state dict, in id order.
        gelu: `tanh` if that state dict was not trained with the erf form of GELU.
        base: The base model of an adapter, instead of the one that the adapter names.
        module: For a saved custom module: an instance to load the weights into, or a function from
            the vocabulary size to one.
    """
    validate_choice("weights", weights, WEIGHT_DTYPES)
    if module is not None:
        if weights != "float32" or any(x is not None for x in (n_head, alphabet, gelu, base)):
            raise MinigptError("module cannot be combined with another option of load; omit those")
        return LanguageModel(*load_custom_model(model, module))
    checkpoint = open_model(model, n_head, alphabet, gelu, base)
    return LanguageModel(checkpoint.weights.load_model(weights), checkpoint.tokenizer)


def _count_scored_bytes(tokenizer: Tokenizer, text: str) -> int:
    """Count the input's UTF-8 bytes after the first token. A document's end counts as one byte."""
    text = normalize(text)
    byte_count = len(text.encode()) - text.count(END_OF_TEXT) * (len(END_OF_TEXT) - 1)
    if not tokenizer.prefix_ids:  # otherwise the unscored token is the start token
        first_document = text.partition(END_OF_TEXT)[0]
        byte_count -= tokenizer.count_first_token_bytes(first_document) if first_document else 1
    return max(byte_count, 1)
