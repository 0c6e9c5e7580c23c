"""A conversation with a chat model: its messages, and a KV cache that lasts from turn to turn."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from minigpt.errors import MinigptError
from minigpt.generation.config import GenerationConfig
from minigpt.generation.decode import GeneratedToken, StoppingCriterion, decode_batch
from minigpt.generation.generator import TextGenerator
from minigpt.generation.model_runner import ModelRunner
from minigpt.generation.sequence import SequenceState, count_common_prefix
from minigpt.generation.speculative import SpeculativeDecoder
from minigpt.generation.streaming import Stream, TextDelta, generate_deltas
from minigpt.text import (
    Message,
    Tokenizer,
    encode_chat,
    encode_chat_with_mask,
    get_chat_template,
    validate_messages,
)
from minigpt.validation import reject_value

logger = logging.getLogger(__name__)

DEFAULT_MAX_NEW_TOKENS = 1024


class _Prompt(NamedTuple):
    messages: list[Message]
    ids: list[int]


class Conversation:
    """Each reply prefills only the tokens that the previous one has not cached.

    `messages` is the history, which may start with a system message, and may be edited between
    replies. `options` are those of `generate`. The model's weights must not change meanwhile.
    """

    def __init__(self, lm: TextGenerator, messages: Sequence[Message] = (), **options: Any) -> None:
        if get_chat_template(lm.tokenizer) is None:
            raise MinigptError(
                "this model's tokenizer has no chat template; use generate to continue a text"
            )
        self.lm = lm
        self.messages = validate_messages(messages) if messages else []
        self._draft = lm.resolve_draft(options.pop("draft", None))
        if options.get("max_new_tokens") is None:
            options["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS
        self._config = GenerationConfig.from_options(options)
        if self._config.window_hop is not None:
            raise MinigptError("a chat drops whole turns from its context; remove window_hop")
        self._eos_ids = find_end_of_turn_ids(lm.tokenizer) if self._config.stop_at_eos else set()
        self._runner: ModelRunner | None = None
        self._previous_ids: list[int] = []  # the cache has all but the last of them
        self._deltas: Generator[TextDelta] | None = None

    def send(self, text: str) -> Stream:
        """Stream the reply to a user's `text`. The turn is added to `messages` as it streams."""
        if not isinstance(text, str):
            reject_value("text", text, "a string")
        return self.stream_reply([*self.messages, {"role": "user", "content": text}])

    def stream_reply(self, messages: Sequence[Message]) -> Stream:
        """Stream the reply to `messages`, which become the history. An unfinished reply ends."""
        prompt = self._fit_context(validate_messages(messages))
        max_new_tokens = min(self._config.max_new_tokens, self.lm.context + 1 - len(prompt.ids))
        config = replace(self._config, max_new_tokens=max_new_tokens)
        [sequence] = self.lm.create_sequences([prompt.ids], config)
        if self._deltas is not None:
            self._deltas.close()
        self._deltas = self._record_reply(prompt.messages, sequence)
        return Stream(self._deltas)

    def _fit_context(self, messages: list[Message]) -> _Prompt:
        """Drop the oldest turns if needed, but never the system message or the last turn."""
        tokenizer, context_length = self.lm.tokenizer, self.lm.context
        turn_starts = [i for i, message in enumerate(messages) if message["role"] == "user"]

        def drop_turns(turn_count: int) -> _Prompt:
            retained_messages = messages
            if turn_count:
                retained_messages = [
                    *messages[: turn_starts[0]],
                    *messages[turn_starts[turn_count] :],
                ]
            return _Prompt(
                retained_messages,
                encode_chat(tokenizer, retained_messages, add_generation_prompt=True),
            )

        prompt = drop_turns(0)
        max_length = context_length - min(self._config.max_new_tokens, context_length // 4)
        if len(prompt.ids) > max_length and len(turn_starts) > 1:
            # Any drop invalidates the cache, so free enough positions for several more turns.
            target_length = max_length - context_length // 4
            turn_count = bisect_left(
                range(len(turn_starts) - 1),
                True,
                key=lambda count: len(drop_turns(count).ids) <= target_length,
            )
            prompt = drop_turns(turn_count)
        if not 0 < len(prompt.ids) <= context_length:
            raise MinigptError(
                f"the message has {len(prompt.ids):,} tokens with the chat template and any system "
                f"message, but the context length is {context_length:,}; shorten it"
            )
        if dropped_count := len(messages) - len(prompt.messages):
            logger.warning("the context is full; dropped the %d oldest messages", dropped_count)
        return prompt

    def _record_reply(
        self, messages: list[Message], sequence: SequenceState
    ) -> Generator[TextDelta]:
        decode_loop, text = partial(self._generate_tokens, sequence), ""
        stop = self._config.stop
        for delta in generate_deltas(decode_loop, self.lm.tokenizer, [[]], self._eos_ids, stop):
            text += delta.text
            self.messages = [*messages, {"role": "assistant", "content": text}]
            yield delta

    def _generate_tokens(
        self, sequence: SequenceState, criteria: Sequence[StoppingCriterion]
    ) -> Iterator[GeneratedToken]:
        if len(sequence) == sequence.max_length:
            return
        lm, window = self.lm, self.lm.create_window()
        runner = self._runner or ModelRunner(
            lm.model, window, 1, window.size, self._config.use_cache
        )
        self._runner = None  # an interrupted prefill may leave the cache half allocated
        runner.truncate_cache(0, count_common_prefix(self._previous_ids[:-1], sequence.tokens))
        self._previous_ids = sequence.tokens  # the list grows with the reply
        speculator = self._draft and SpeculativeDecoder(self._draft, runner, 1, window.size)
        for token in decode_batch(runner, [sequence], criteria, speculator):
            self._runner = runner
            yield token


def find_end_of_turn_ids(tokenizer: Tokenizer) -> set[int]:
    """Return `eos_ids`, and the token with which the chat template ends an assistant message."""
    end_ids = set(tokenizer.eos_ids)
    with suppress(MinigptError):  # the template writes no such token
        messages = [{"role": role, "content": ""} for role in ("user", "assistant")]
        end_ids.add([*compress(*encode_chat_with_mask(tokenizer, messages))][-1])
    return end_ids
