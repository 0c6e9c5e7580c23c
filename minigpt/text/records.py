"""A record of a JSON or CSV file, and the selection of its text field."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from minigpt.errors import MinigptError
from minigpt.validation import format_option, format_value

logger = logging.getLogger(__name__)

DEFAULT_TEXT_FIELD = "text"
FINE_TUNING_SCHEMAS = (("prompt", "completion"), ("messages",))
MAX_LISTED_FIELDS = 12
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Record:
    fields: dict[str, Any]
    path: Path | str  # or the name of the parameter that holds the record in memory
    line_number: int | None  # None in memory
    item_number: int | None = None  # in a JSON array, whose items may share a line, or in memory

    @property
    def location(self) -> str:
        if self.line_number is None:
            return f"{self.path}[{self.item_number}]"
        item = "" if self.item_number is None else f", record {self.item_number}"
        return f"{self.path}, line {self.line_number}{item}"

    def reject(self, reason: str) -> NoReturn:
        raise MinigptError(f"{self.location}: {reason}")

    def validate_text(self, key: str, text: object) -> str:
        if not isinstance(text, str):
            self.reject(f"field {format_value(key)} must be a string, got {format_value(text)}")
        if not text.isascii() and (match := _SURROGATE.search(text)):
            self.reject(f"the text has the unpaired surrogate {match[0]!a}; remove it")
        return text


def extract_texts(records: Iterable[Record], text_field: str | None) -> Iterator[str]:
    """Yield the text of each record of one file: `text_field`, else `text`, else the only field.

    A record whose text is null or blank is skipped.
    """
    key = ""
    field_names: Collection[str] = ()
    skipped_count = 0
    for record in records:
        if record.fields and record.fields.keys() != field_names:
            field_names, key = record.fields.keys(), _select_field(record, text_field, key)
        text = record.fields.get(key)
        if text is None or (isinstance(text, str) and not text.strip()):
            skipped_count += 1
        else:
            yield record.validate_text(key, text)
    if key and not match_fields([key], text_field):
        logger.info("%s: read the only field, %s", record.path, format_value(key))
    if skipped_count:
        logger.info("%s: skipped %d records without text", record.path, skipped_count)


def match_fields(names: Iterable[str], text_field: str | None) -> list[str]:
    """Return the `names` that equal `text_field` (or `text`) except for case and outer spaces."""
    expected = (text_field or DEFAULT_TEXT_FIELD).strip().casefold()
    return [name for name in names if name.strip().casefold() == expected]


def find_fine_tuning_schema(names: Collection[str]) -> tuple[str, ...] | None:
    for schema in FINE_TUNING_SCHEMAS:
        if all(match_fields(names, field) for field in schema):
            return schema
    return None


def format_fields(names: Collection[str]) -> str:
    listed = ", ".join(map(format_value, list(names)[:MAX_LISTED_FIELDS])) or "no field"
    return listed + (", ..." if len(names) > MAX_LISTED_FIELDS else "")


def iter_memory_records(
    items: Iterable[object], name: str, text_field: str | None
) -> Iterator[Record]:
    """Yield a record for each text or mapping in `items`, the value of the parameter `name`."""
    for index, item in enumerate(items):
        fields = {text_field or DEFAULT_TEXT_FIELD: item}
        if isinstance(item, Mapping):
            fields = {str(key): value for key, value in item.items()}
        record = Record(fields, name, None, index)
        if not isinstance(item, Mapping | str | None):
            record.reject(f"a record must be a dict or a string, got {format_value(item)}")
        yield record


def _select_field(record: Record, text_field: str | None, previous_key: str) -> str:
    """Return the key of the record's text. `previous_key` is that of the record before it."""
    names, expected = list(record.fields), text_field or DEFAULT_TEXT_FIELD
    keys = [expected] if expected in names else match_fields(names, expected)
    if not keys and text_field is None:
        if not previous_key and (schema := find_fine_tuning_schema(names)):
            record.reject(
                f"records with {' and '.join(map(repr, schema))} are for fine-tuning only; "
                f"to read one field as text, name it with {format_option('text_field')}"
            )
        keys = names
    if len(keys) == 1 and (not previous_key or match_fields(keys, previous_key)):
        return keys[0]
    listed = format_fields(names)
    if previous_key:
        record.reject(
            f"earlier records have their text in {format_value(previous_key)}, but this one has "
            f"the fields {listed}; correct or remove the record"
        )
    record.reject(
        f"the record needs one field named {expected!r} but has {listed}; "
        f"name the field that holds the text with {format_option('text_field')}, or to "
        "fine-tune on answers, name the fields 'prompt' and 'completion'"
    )
