"""Reads a corpus from a file, a directory or the name of a built-in dataset."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain, islice, starmap
from os import PathLike
from pathlib import Path

from minigpt.errors import MinigptError
from minigpt.text.csv_records import parse_csv_records
from minigpt.text.datasets import DATASETS
from minigpt.text.files import (
    check_corpus_size,
    count_bytes,
    decode_file,
    is_run_directory,
    list_files,
    translate_os_errors,
)
from minigpt.text.json_records import parse_json_records
from minigpt.text.normalization import normalize
from minigpt.text.records import Record, extract_texts, find_fine_tuning_schema, iter_memory_records
from minigpt.text.sft_examples import Example, parse_example
from minigpt.text.tokenizer import END_OF_TEXT
from minigpt.validation import (
    format_option,
    format_value,
    reject_value,
    validate_choice,
    validate_path,
)

logger = logging.getLogger(__name__)

type StrPath = str | PathLike[str]

RECORD_PARSERS: Mapping[str, Callable[[str, Path, str | None], Iterator[Record]]] = frozendict(
    jsonl=parse_json_records,
    json=parse_json_records,
    csv=partial(parse_csv_records, default_delimiter=","),
    tsv=partial(parse_csv_records, default_delimiter="\t"),
)
CORPUS_FORMATS = ("text", "lines", *RECORD_PARSERS)
FORMAT_BY_SUFFIX = frozendict(
    {".txt": "text", ".md": "text", ".ndjson": "jsonl"}
    | {f".{name}": name for name in RECORD_PARSERS}
)
DOCUMENTS_PER_BATCH = 1024
SCHEMA_SEARCH_RECORDS = 20
MAX_FILENAME_LENGTH = 255
_DOCUMENTATION_STEMS = ("readme", "license", "licence")


@dataclass(frozen=True)
class Corpus:
    name: str
    text: str = field(repr=False)  # normalized; each document ends with END_OF_TEXT
    attribution: str = ""  # the source and license of a built-in corpus
    is_builtin: bool = False
    examples: tuple[Example, ...] = field(default=(), repr=False)  # instead of `text`


def read_corpus(
    path_or_name: StrPath,
    encoding: str | None = None,
    *,
    corpus_format: str | None = None,
    text_field: str | None = None,
    exclude: Iterable[StrPath] = (),
    allow_examples: bool = False,
) -> Corpus:
    """Read a file, a directory or a built-in corpus. An existing path takes precedence.

    Each document in the result's `text` ends with END_OF_TEXT. A single plain text has none.

    Args:
        encoding: The encoding of the files, UTF-8 by default.
        corpus_format: text, lines, jsonl, json, csv or tsv. By default the suffix selects it.
        text_field: The field of a record that holds its text: by default `text`, or the only one.
        exclude: Files and directories to skip, however they are spelled or linked.
        allow_examples: Whether to read fine-tuning records into `examples`, or to reject them.
    """
    path, name = _validate_corpus_path(path_or_name), str(path_or_name)
    if name in DATASETS and not _shadows_dataset(path):
        _validate_format(corpus_format, text_field)
        text = normalize(DATASETS[name].load_text())
        if corpus_format == "lines":
            text = _join_documents(_iter_lines(text))
        return Corpus(name, text, DATASETS[name].attribution, is_builtin=True)
    if not path.exists(follow_symlinks=False):
        raise MinigptError(
            f"no file or directory {name!r} in {Path.cwd()}; give a path, or one of "
            + ", ".join(DATASETS)
        )
    return _read_path(path, encoding, corpus_format, text_field, exclude, allow_examples)


def create_corpus(
    items: Sequence[object], name: str, corpus_format: str | None, text_field: str | None
) -> Corpus:
    """Return the corpus of the texts or records in `items`, the value of the parameter `name`.

    Each item is a document or an example, except that a single text is read as a text file is.
    """
    _validate_format(corpus_format, text_field)
    documents = _extract_documents(iter_memory_records(items, name, text_field), text_field, True)
    if corpus_format == "lines":
        documents = (
            line for d in documents for line in (_iter_lines(d) if isinstance(d, str) else [d])
        )
    elif len(items) == 1 and isinstance(text := items[0], str) and END_OF_TEXT not in text:
        return Corpus(name, normalize("".join(map(str, documents))))
    return _collect_documents(documents, name, name)


def get_corpus_name(path_or_name: StrPath) -> str:
    """Return the name of a corpus without reading it."""
    path = _validate_corpus_path(path_or_name)
    return path.resolve().name if path.is_dir() else path.stem


def _read_path(
    path: Path,
    encoding: str | None,
    corpus_format: str | None,
    text_field: str | None,
    exclude: Iterable[StrPath],
    allow_examples: bool,
) -> Corpus:
    def read_documents(file: Path, file_format: str) -> Iterable[str | Example]:
        content = decode_file(file, encoding)
        if parse_records := RECORD_PARSERS.get(file_format):
            records = parse_records(content, file, text_field)
            return _extract_documents(records, text_field, allow_examples)
        return _iter_lines(content) if file_format == "lines" else [content]

    _validate_format(corpus_format, text_field)
    excluded_paths = [validate_path("exclude", entry) for entry in exclude]
    with translate_os_errors(path):
        if any(entry.exists() and entry.samefile(path) for entry in excluded_paths):
            raise MinigptError(
                f"{path} cannot be both the corpus and {format_option('val')} or "
                f"{format_option('out')}; give each its own path"
            )
        files = _select_files(path, corpus_format, excluded_paths) if path.is_dir() else [path]
        check_corpus_size(path, count_bytes(files))
        formats = {file: corpus_format or _get_format(file) or "text" for file in files}
        if formats.get(path) == "text":
            text = normalize(decode_file(path, encoding))
            if text_field is not None and corpus_format is None:
                _check_is_plain_text(text, path, text_field)
            text = _join_documents([text]) if END_OF_TEXT in text else text
            return Corpus(get_corpus_name(path), text)
        documents = chain.from_iterable(starmap(read_documents, formats.items()))
        return _collect_documents(documents, get_corpus_name(path), path)


def _extract_documents(
    records: Iterator[Record], text_field: str | None, allow_examples: bool
) -> Iterator[str | Example]:
    """Several records decide whether a file holds examples, since the first may be malformed."""
    head = list(islice(records, SCHEMA_SEARCH_RECORDS))
    has_schema = any(find_fine_tuning_schema(record.fields) for record in head)
    if allow_examples and text_field is None and has_schema:
        return map(parse_example, chain(head, records))
    return extract_texts(chain(head, records), text_field)


def _collect_documents(documents: Iterable[str | Example], name: str, source: object) -> Corpus:
    examples: list[Example] = []

    def iter_texts() -> Iterator[str]:
        for document in documents:
            if isinstance(document, str):
                yield document
            else:
                examples.append(document)

    text = _join_documents(iter_texts())
    if text and examples:
        raise MinigptError(
            f"{source} has both texts and fine-tuning records ({examples[0].location}); "
            "train on one kind at a time"
        )
    if not (text or examples):
        raise MinigptError(f"{source} has no documents with text; check it, or name another")
    return Corpus(name, text, examples=tuple(examples))


def _iter_lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\r\n]+", text))


def _join_documents(texts: Iterable[str]) -> str:
    """Normalize the documents and end each with one END_OF_TEXT. Blank documents are dropped."""
    # UTF-8 is the compact form: one emoji makes a str take four bytes for every character.
    buffer = bytearray()
    documents = (document for text in texts for document in _split_at_markers(text))
    for batch in batched(filter(str.strip, documents), DOCUMENTS_PER_BATCH, strict=False):
        buffer += END_OF_TEXT.join([*map(normalize, batch), ""]).encode()
    return buffer.decode()


def _split_at_markers(text: str) -> Iterator[str]:
    start = 0
    while (end := text.find(END_OF_TEXT, start)) >= 0:
        yield text[start:end]
        start = end + len(END_OF_TEXT)
    yield text[start:]


def _select_files(directory: Path, corpus_format: str | None, exclude: list[Path]) -> list[Path]:
    """Return the text files of `directory`, or its record files if those are the corpus."""
    if is_run_directory(directory):
        raise MinigptError(
            f"{directory} holds a training run or a model, so it is not a corpus; "
            "name a file in it, or another directory"
        )
    files = list_files(directory, exclude)
    text_files = [file for file in files if _get_format(file) == "text"]
    record_files = [file for file in files if _get_format(file) in RECORD_PARSERS]
    data_files = [file for file in text_files if file.stem.lower() not in _DOCUMENTATION_STEMS]
    if corpus_format in RECORD_PARSERS:
        selected = [file for file in record_files if _get_format(file) == corpus_format]
    elif corpus_format is not None or count_bytes(record_files) <= count_bytes(data_files):
        selected = text_files  # smaller record files beside the texts are metadata
    elif not data_files:
        selected = record_files
    else:
        raise MinigptError(
            f"{directory} has both text files ({data_files[0].name}) and record files "
            f"({record_files[0].name}); choose with {format_option('corpus_format', 'text')} or "
            f"{format_option('corpus_format', _get_format(record_files[0]))}"
        )
    if not selected:
        required_format = "text" if corpus_format == "lines" else corpus_format
        suffixes = [
            key for key, name in FORMAT_BY_SUFFIX.items() if required_format in (None, name)
        ]
        raise MinigptError(
            f"{directory} has no {', '.join(suffixes)} files; name a file, or another directory"
        )
    suffixes = sorted({file.suffix.lower() for file in selected})
    logger.info(
        "%s: reading %d files (%s), skipping %d others",
        *(directory, len(selected), ", ".join(suffixes), len(files) - len(selected)),
    )
    return selected


def _get_format(path: Path) -> str | None:
    return FORMAT_BY_SUFFIX.get(path.suffix.lower())


def _shadows_dataset(path: Path) -> bool:
    """Return whether `path` has the user's files, as opposed to nothing or only training runs."""
    if not path.is_dir():
        return path.exists(follow_symlinks=False)
    with translate_os_errors(path):
        return not is_run_directory(path) and bool(list_files(path))


def _validate_corpus_path(value: StrPath) -> Path:
    """Return `value` as a path. A text that was passed as its own path gets a short error."""
    path = validate_path("corpus", value)
    text = str(value)
    if ("\n" in text or len(text) > MAX_FILENAME_LENGTH) and not path.exists():
        raise MinigptError(
            f"corpus must be a path or a name, got {len(text):,} characters of text "
            f"({format_value(text[:20])}...); to train on text in memory, pass it in a list: [text]"
        )
    return path


def _validate_format(corpus_format: str | None, text_field: str | None) -> None:
    if corpus_format is not None:
        validate_choice("corpus_format", corpus_format, CORPUS_FORMATS)
    if text_field is not None and not (isinstance(text_field, str) and text_field.strip()):
        reject_value("text_field", text_field, "the name of a field")


def _check_is_plain_text(text: str, path: Path, text_field: str) -> None:
    """Reject records under another suffix. `text_field` alone is no error: it may be for `val`."""
    name = re.escape(text_field)
    if re.match(rf'(?s:\s*[\[{{].*?)"{name}"\s*:|(.*[,;\t|])?"?{name}"?([,;\t|]|\n)', text[:4096]):
        raise MinigptError(
            f"{path} has a field {text_field!r} but is read as plain text; "
            f"set {format_option('corpus_format')} to one of {', '.join(RECORD_PARSERS)}"
        )
