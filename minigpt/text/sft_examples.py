"""Supervised fine-tuning (SFT) examples: records with `prompt` and `completion`, or `messages`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minigpt.errors import MinigptError
from minigpt.text.chat_template import Message, validate_messages
from minigpt.text.normalization import normalize
from minigpt.text.records import Record, find_fine_tuning_schema, format_fields, match_fields
from minigpt.text.split import TRAIN_FRACTION, get_permutation
from minigpt.text.tokenizer import END_OF_TEXT


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str | tuple[Message, ...]  # a text, or the messages before the last reply
    completion: str
    location: str = field(default="", compare=False)  # the file and the line, for errors

    def format_prompt(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1:
            return self.prompt[0]["content"]
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.prompt)


class ExampleSplit(NamedTuple):
    train: list[Example]
    val: list[Example]


def parse_example(record: Record) -> Example:
    """Validate and normalize a record of a file that holds examples."""
    schema = find_fine_tuning_schema(record.fields)
    if schema is None:
        record.reject(
            "the record needs 'prompt' and 'completion', or 'messages', as others have, but it has "
            f"{format_fields(record.fields)}; correct or remove it"
        )
    keys = [match_fields(record.fields, name)[0] for name in schema]
    prompt: str | tuple[Message, ...]
    if schema == ("messages",):
        prompt, completion = _parse_messages(record, record.fields[keys[0]])
    else:
        prompt, completion = (normalize(record.validate_text(k, record.fields[k])) for k in keys)
        completion = completion.removesuffix(END_OF_TEXT)  # training appends the end token
    if not completion.strip():
        record.reject("the answer is blank; write one, or remove the record")
    return Example(prompt, completion, record.location)


def split_examples(examples: Sequence[Example], split: str) -> ExampleSplit:
    """Hold out a tenth of the distinct examples. Equal examples stay in the same part."""
    distinct = list(dict.fromkeys(examples))
    val_count = max(round((1 - TRAIN_FRACTION) * len(distinct)), 1)
    indices = np.arange(len(distinct))[-val_count:]
    if split == "interleaved":
        # One from each block, but not at a fixed stride, which could match a cycle in the file.
        blocks = np.array_split(get_permutation(len(distinct)), val_count)
        starts = np.cumsum([0, *map(len, blocks[:-1])])
        indices = starts + [block.argmin() for block in blocks]
    val = [distinct[index] for index in indices]
    held_out = set(val)
    return ExampleSplit([example for example in examples if example not in held_out], val)


def _parse_messages(record: Record, value: object) -> tuple[tuple[Message, ...], str]:
    """Return the messages before the last reply, and that reply. Later ones have no loss."""
    try:
        messages = validate_messages(value)
    except MinigptError as error:
        record.reject(str(error))
    normalized = [
        frozendict(message, content=normalize(record.validate_text("content", message["content"])))
        for message in messages
    ]
    while normalized and normalized[-1]["role"] != "assistant":
        normalized.pop()
    if len(normalized) < 2:
        record.reject("messages needs a message with the role 'assistant' after the first; add one")
    return tuple(normalized[:-1]), normalized[-1]["content"]
