"""Parses JSON and JSONL into records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minigpt.errors import MinigptError
from minigpt.text.records import DEFAULT_TEXT_FIELD, Record, find_fine_tuning_schema, match_fields
from minigpt.validation import format_option, format_value

_WHITESPACE = re.compile(r"[ \t\r\n\ufeff]*")  # concatenated files keep their BOMs
# Python writes a missing value of a data frame as NaN.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


class _Item(NamedTuple):
    value: Any
    offset: int
    number: int | None  # in its array, from 1


def parse_json_records(content: str, path: Path, text_field: str | None) -> Iterator[Record]:
    """Yield the records of a sequence of JSON values or arrays, which covers JSON and JSONL.

    A record is an object, or a string that stands for its text field. `path` is for errors.
    """
    line_number, previous_offset = 1, 0
    try:
        for value, offset, item_number in _iter_items(content, text_field):
            line_number += content.count("\n", previous_offset, offset)
            previous_offset = offset
            is_object = isinstance(value, dict)
            fields = value if is_object else {text_field or DEFAULT_TEXT_FIELD: value}
            record = Record(fields, path, line_number, item_number)
            if not (is_object or isinstance(value, str | None)):
                record.reject(f"a record must be an object or a string, got {format_value(value)}")
            yield record
    except json.JSONDecodeError as error:
        raise MinigptError(
            f"{path}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}); "
            f"correct it, or use {format_option('corpus_format', 'text')} for plain text"
        ) from None
    except MinigptError:
        raise
    except (RecursionError, ValueError) as error:  # Python's limits on nesting and on digits
        raise MinigptError(f"{path}: cannot parse JSON after line {line_number}: {error}") from None


def _iter_items(content: str, text_field: str | None) -> Iterator[_Item]:
    """Decode one item at a time, so that a large array is never in memory as objects."""
    offset = first_offset = _skip_whitespace(content, 0)
    while offset < len(content):
        if content[offset] == "[":
            offset, number = _skip_whitespace(content, offset + 1), 0
            while not content.startswith("]", offset):
                value, end = _DECODER.raw_decode(content, offset)
                yield _Item(value, offset, number := number + 1)
                offset = _skip_whitespace(content, end)
                if content.startswith(",", offset):
                    offset = _skip_whitespace(content, offset + 1)
                elif not content.startswith("]", offset):
                    raise json.JSONDecodeError("Expecting ',' or ']'", content, offset)
            offset = _skip_whitespace(content, offset + 1)
            continue
        value, end = _DECODER.raw_decode(content, offset)
        end = _skip_whitespace(content, end)
        is_whole_file = offset == first_offset and end == len(content)
        if is_whole_file and (items := _unwrap_array(value, text_field)):
            yield from (_Item(item, offset, number) for number, item in enumerate(items, 1))
        else:
            yield _Item(value, offset, None)
        offset = end


def _skip_whitespace(content: str, offset: int) -> int:
    return _WHITESPACE.match(content, offset).end()  # type: ignore[union-attr]


def _unwrap_array(value: Any, text_field: str | None) -> list[Any] | None:
    """Return the array of a wrapper such as `{"version": 1, "data": [...]}`, else None."""
    if not isinstance(value, dict) or find_fine_tuning_schema(value):
        return None
    arrays = [item for item in value.values() if isinstance(item, list)]
    metadata = {name: item for name, item in value.items() if not isinstance(item, list)}
    if len(arrays) != 1 or match_fields(metadata, text_field):
        return None
    # Otherwise `value` is one record, and the array is a detail of it, such as its tags.
    return arrays[0] if len(str(arrays[0][:100])) > len(str(metadata)) else None
