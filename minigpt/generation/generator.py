"""The text API: `generate` and `stream` encode prompts, run the decode loop and detokenize."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Never

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.generation.config import OPTION_NAMES, GenerationConfig, LogitsProcessor
from minigpt.generation.decode import generate_tokens
from minigpt.generation.sequence import SequenceState, SlidingWindow
from minigpt.generation.speculative import DraftModel, create_draft
from minigpt.generation.streaming import Stream, TextDelta, generate_deltas, join_deltas
from minigpt.models import CausalLM
from minigpt.text import Tokenizer
from minigpt.validation import format_option, reject_value, validate_int

DEFAULT_CONTEXT_LENGTH = 64  # of a module without a config; that of the default preset


class TextGenerator:
    """A model with its tokenizer. Calls share no state, so threads can generate concurrently.

    `model` is a CausalLM such as GPT, or any module that maps ids [B, T] to logits [B, T, V].
    `context` is the largest T. The default is a CausalLM's own limit, and otherwise 64.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int | None = None) -> None:
        if not isinstance(model, nn.Module):
            reject_value("model", model, "a minigpt.nn.Module")
        self.model: Any = model
        self.tokenizer = tokenizer
        self._context_option = context
        self._get_context_length()  # rejects an invalid `context` now

    @property
    def context(self) -> int:
        """The context length: the maximum number of tokens in one input of the model."""
        return self._get_context_length()

    @property
    def vocab_size(self) -> int:
        """The number of ids that have both a token and an embedding row."""
        if not isinstance(self.model, CausalLM):
            return self.tokenizer.vocab_size
        return min(self.tokenizer.vocab_size, self.model.config.vocab_size)

    def generate[Text: (str, list[str]) = str](
        self,
        prompt: Text | Literal[""] = "",
        *,
        max_new_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        min_p: float | None = 0.0,
        repetition_penalty: float | None = 1.0,
        logits_processor: LogitsProcessor | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        stop_at_eos: bool = True,
        use_cache: bool = True,
        window_hop: int | None = None,
        draft: str | TextGenerator | None = None,
        **unknown_options: Never,
    ) -> Text:
        """Return the text that follows `prompt`, or a list of texts for a list of prompts.

        Args:
            prompt: Only its last tokens are used if it exceeds the context length.
            max_new_tokens: The maximum number of tokens to generate for each prompt.
            temperature: Divides the logits. 0 selects greedy decoding.
            top_k: Sample from this many of the most probable tokens. 0 disables it.
            top_p: Sample from the fewest tokens whose total probability reaches this value.
            min_p: Exclude tokens whose probability is below this fraction of the highest.
            repetition_penalty: Above 1, tokens of the prompt and the output become less probable.
            logits_processor: Called as `(token_ids, logits)` before each token is sampled, with
                the list of tokens so far and an array [V]. It returns the logits to use.
            seed: Makes the output reproducible. Prompt i of a list uses `seed + i`.
            stop: One or more strings. The output ends before the first occurrence of any.
            stop_at_eos: Whether the output ends at a token in `tokenizer.eos_ids`.
            use_cache: Whether to use a KV cache. It affects only the speed.
            window_hop: How many tokens the context window advances by when it is full. The
                default is 1 for a context length up to 256, and otherwise a quarter of it.
            draft: `"int8"` or a smaller loaded model, for speculative decoding. It affects only
                the speed.

        Raises:
            MinigptError: An option is invalid or unknown, or the prompt cannot be encoded.
        """
        arguments = locals()
        prompts = prompt if isinstance(prompt, list | tuple) else [prompt]
        texts = join_deltas(self._start_generation(prompts, arguments), len(prompts))
        return texts[0] if isinstance(prompt, str) else texts  # type: ignore[return-value]

    def stream(
        self,
        prompt: str = "",
        *,
        max_new_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        min_p: float | None = 0.0,
        repetition_penalty: float | None = 1.0,
        logits_processor: LogitsProcessor | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        stop_at_eos: bool = True,
        use_cache: bool = True,
        window_hop: int | None = None,
        draft: str | TextGenerator | None = None,
        **unknown_options: Never,
    ) -> Stream:
        """Return an iterator over the text that `generate` returns for the same arguments."""
        return Stream(self._start_generation([prompt], locals()))

    def encode_prompt(self, prompt: object) -> list[int]:
        """Return the ids from which `generate` continues `prompt`. There is at least one."""
        if not isinstance(prompt, str):
            reject_value("prompt", prompt, "a string (generate also takes a list of strings)")
        return self.tokenizer.encode_prompt(prompt) or self._get_default_prompt_ids()

    def create_window(self, window_hop: int | None = None) -> SlidingWindow:
        prefix_ids = self.tokenizer.prefix_ids
        return SlidingWindow.from_context_length(self.context, window_hop, prefix_ids)

    def create_sequences(
        self, prompt_ids: Sequence[list[int]], config: GenerationConfig
    ) -> list[SequenceState]:
        vocab_size = self.vocab_size
        if (max_id := max(map(max, prompt_ids), default=0)) >= vocab_size:
            raise MinigptError(
                f"the prompt's token {self.tokenizer.decode([max_id])!r} has id {max_id}, but the "
                f"model's embedding has only {vocab_size} rows; use a prompt without that token"
            )
        return [SequenceState(ids, i, config, vocab_size) for i, ids in enumerate(prompt_ids)]

    def resolve_draft(self, draft: object) -> DraftModel | None:
        """Validate the option `draft`. Return None if it is absent or cannot save time."""
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "int8":
            return create_draft(self.model)
        if not isinstance(draft, TextGenerator):
            reject_value("draft", draft, "'int8' or a model")
        if draft._compute_vocab_fingerprint() != self._compute_vocab_fingerprint():
            raise MinigptError(
                f"{format_option('draft')} has a different vocabulary; use a model with the same "
                "tokenizer and an embedding row for the same tokens"
            )
        return create_draft(self.model, draft.model)

    def _start_generation(
        self, prompts: Sequence[object], arguments: Mapping[str, Any]
    ) -> Iterator[TextDelta]:
        """Validate `arguments` now. The model runs only when the result is iterated."""
        options = {name: arguments[name] for name in OPTION_NAMES} | arguments["unknown_options"]
        config = GenerationConfig.from_options(options)
        window = self.create_window(config.window_hop)
        prompt_ids = [window.truncate(self.encode_prompt(prompt)) for prompt in prompts]
        decode_loop = partial(
            generate_tokens,
            self.model,
            self.create_sequences(prompt_ids, config),
            window,
            use_cache=config.use_cache,
            draft=self.resolve_draft(arguments["draft"]),
        )
        eos_ids = self.tokenizer.eos_ids if config.stop_at_eos else ()
        return generate_deltas(decode_loop, self.tokenizer, prompt_ids, eos_ids, config.stop)

    def _get_context_length(self) -> int:
        context = self._context_option
        if not isinstance(self.model, CausalLM):
            return (
                DEFAULT_CONTEXT_LENGTH if context is None else validate_int("context", context, 1)
            )
        limit = self.model.config.max_position_embeddings
        return limit if context is None else validate_int("context", context, 1, limit)

    def _get_default_prompt_ids(self) -> list[int]:
        """Return the ids for an empty prompt: the BOS token, else a newline, else id 0."""
        if self.tokenizer.bos_id is not None:
            return [self.tokenizer.bos_id]
        try:
            return self.tokenizer.encode("\n") or [0]
        except MinigptError:
            return [0]

    def _compute_vocab_fingerprint(self) -> str:
        """Return the vocabulary size and up to 256 evenly spaced tokens."""
        vocab_size = self.vocab_size
        return f"{vocab_size} {self.tokenizer.decode(range(0, vocab_size, vocab_size // 256 + 1))}"
