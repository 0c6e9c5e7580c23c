"""Chat templates: from a list of messages to the token ids that a chat model was trained on.

A template is a Jinja program that comes with the tokenizer. Only the template may write special
tokens. So a special token that a message spells is replaced by an alias, a private-use character,
during rendering. Afterwards the two are swapped, and the tokenizer matches only the alias.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import NamedTuple, NoReturn

lazy import jinja2
lazy from jinja2.sandbox import ImmutableSandboxedEnvironment

from minigpt.errors import MinigptError
from minigpt.text.tokenizer import Tokenizer
from minigpt.validation import format_value, reject_value, validate_bool, validate_choice

ROLES = ("system", "user", "assistant")
PRIVATE_USE_CODE_POINTS = range(0xF0000, 0x110000)
# transformers' `generation` block only marks the assistant's text, so any plain scope can stand in.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")

type Message = Mapping[str, str]  # {"role": ..., "content": ...}


class MaskedChat(NamedTuple):
    ids: list[int]
    mask: list[bool]  # mask[i] is whether the assistant generates ids[i]


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool = False
) -> list[int]:
    """Return the ids of a conversation, as transformers' `apply_chat_template` does.

    With `add_generation_prompt`, they end with the header of the assistant's next message.
    """
    chat = _EscapedChat(tokenizer, messages)
    validate_bool("add_generation_prompt", add_generation_prompt)
    text = chat.render(chat.messages, add_generation_prompt)
    return tokenizer.encode_with_offsets(text, chat.aliases).ids


def encode_chat_with_mask(tokenizer: Tokenizer, messages: Sequence[Message]) -> MaskedChat:
    """Return `encode_chat`'s ids, and a mask of each assistant message and its end token."""
    chat = _EscapedChat(tokenizer, messages)
    text = chat.render(chat.messages)
    ids, end_offsets = tokenizer.encode_with_offsets(text, chat.aliases)
    end_ids = {*tokenizer.eos_ids, *tokenizer.special_tokens.values()}
    mask = [False] * len(ids)
    for start, end in chat.find_reply_spans(text):
        first_index, last_index = bisect_right(end_offsets, start), bisect_right(end_offsets, end)
        while last_index < len(ids) and ids[last_index] not in end_ids:
            if not text[end : end_offsets[last_index]].isspace():
                break
            last_index += 1
        if last_index == len(ids) or ids[last_index] not in end_ids:
            raise MinigptError(
                "the chat template writes no end token after an assistant message, so a reply "
                "could not end; add eos_token to the template"
            )
        mask[first_index : last_index + 1] = [True] * (last_index + 1 - first_index)
    return MaskedChat(ids, mask)


def get_chat_template(tokenizer: Tokenizer) -> str | None:
    """Return the source of the tokenizer's default template, or None if it has none."""
    template = tokenizer.hf_config.get("chat_template")
    if isinstance(template, list):  # of named templates
        template = {e.get("name"): e.get("template") for e in template if isinstance(e, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) and template else None


def validate_messages(messages: object) -> list[Message]:
    """Return a copy of `messages`, in which each has exactly a `role` and a `content`."""
    if not (isinstance(messages, list | tuple) and messages):
        example = "[{'role': 'user', 'content': 'Hi'}]"
        reject_value("messages", messages, f"a non-empty list such as {example}")
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
            reject_value(name, message, "a dict with 'role' and 'content'")
        validate_choice(f"{name}['role']", message["role"], ROLES)
        if not isinstance(message["content"], str):
            reject_value(f"{name}['content']", message["content"], "a string")
        for key, value in message.items():
            if key not in ("role", "content") and value is not None:
                raise MinigptError(f"{name} has the unsupported key {format_value(key)}; remove it")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


class _Span(NamedTuple):
    start: int
    end: int


class _EscapedChat:
    """Validated messages, in which `aliases` replace the special tokens that they spell."""

    def __init__(self, tokenizer: Tokenizer, messages: object) -> None:
        messages = validate_messages(messages)
        if (source := get_chat_template(tokenizer)) is None:
            raise MinigptError("the tokenizer has no chat template; use a chat model")
        self.source = source
        self.token_names = {
            key: value for key, value in tokenizer.hf_config.items() if key.endswith("_token")
        }
        contents = [tokenizer.prepare_plain_text(message["content"]) for message in messages]
        all_text = "\n".join(contents)
        unused_characters = _iter_unused_characters(all_text + source)
        self.end_marker = next(unused_characters)
        spelled_tokens = tokenizer.find_special_tokens(all_text)
        self.aliases = dict(zip(spelled_tokens, unused_characters, strict=False))
        self.messages = [
            {"role": message["role"], "content": self._swap_aliases(content)}
            for message, content in zip(messages, contents, strict=True)
        ]

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        """Return the text, in which the aliases stand for the template's own special tokens."""
        try:
            text = _compile_template(self.source).render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
                **self.token_names,
            )
        except Exception as error:  # a template can raise any type
            reason = " ".join(str(error).split())
            raise MinigptError(f"the chat template failed on these messages: {reason}") from None
        return self._swap_aliases(text)

    def find_reply_spans(self, text: str) -> Iterator[_Span]:
        """Yield the characters of `text` that the assistant generates, up to each end token."""
        indices = [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]
        marked_messages = [dict(message) for message in self.messages]
        for index in indices:  # before any trailing whitespace, which a template may trim
            content = self.messages[index]["content"]
            length = len(content.rstrip())
            marked_messages[index]["content"] = (
                content[:length] + self.end_marker + content[length:]
            )
        parts = self.render(marked_messages).split(self.end_marker)
        is_aligned = len(parts) == len(indices) + 1 and "".join(parts) == text
        end = 0
        for index, part in zip(indices, parts, strict=False):
            end += len(part)
            if not is_aligned or (start := self._find_reply_start(index, text[:end])) is None:
                raise MinigptError(
                    f"the chat template rewrites the content of messages[{index}] or a later "
                    "assistant message, so its tokens cannot be identified; use another template"
                )
            yield _Span(start, end)

    def _find_reply_start(self, index: int, text: str) -> int | None:
        """Return where the reply `messages[index]`, with which `text` ends, starts in it."""
        if index and text.startswith(prompt := self.render(self.messages[:index], True)):
            return len(prompt)
        # Some templates render earlier messages differently once another one follows.
        content = self._swap_aliases(self.messages[index]["content"]).strip()
        return len(text) - len(content) if text.endswith(content) else None

    def _swap_aliases(self, text: str) -> str:
        if not self.aliases:
            return text
        swaps = self.aliases | {alias: token for token, alias in self.aliases.items()}
        pattern = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
        return re.sub(pattern, lambda match: swaps[match[0]], text)


def _iter_unused_characters(text: str) -> Iterator[str]:
    used_characters = set(text)
    yield from (c for c in map(chr, PRIVATE_USE_CODE_POINTS) if c not in used_characters)
    raise MinigptError("the messages contain every private-use character; remove some")


@lru_cache(maxsize=8)
def _compile_template(source: str) -> jinja2.Template:
    """Compile in a sandbox, since a template is downloaded code, with transformers' settings."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_GENERATION_TAG.sub(r"\1with", source))
