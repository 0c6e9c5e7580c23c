"""How runs of state format 1 read and split their corpus, which they must repeat to resume.

Every file is plain text, END_OF_TEXT has no special meaning, and no file is excluded.
"""

from pathlib import Path

from minigpt.text.corpus import Corpus, StrPath, get_corpus_name, read_corpus
from minigpt.text.files import (
    check_corpus_size,
    count_bytes,
    decode_file,
    raise_error,
    translate_os_errors,
)
from minigpt.text.normalization import normalize
from minigpt.validation import validate_path


def read_corpus_v1(path_or_name: StrPath, encoding: str | None = None) -> Corpus:
    path = validate_path("corpus", path_or_name)
    with translate_os_errors(path):
        files = _list_text_files(path) if path.is_dir() else [path]
        if not (files and path.exists()):
            return read_corpus(path_or_name, encoding)  # a built-in corpus, or its error
        check_corpus_size(path, count_bytes(files))
        *texts, last_text = (normalize(decode_file(file, encoding)) for file in files)
    text = "\n".join([*(text.removesuffix("\n") for text in texts if text), last_text])
    return Corpus(get_corpus_name(path), text)


def split_corpus_v1(text: str) -> tuple[str, str]:
    """Return the training and validation text. The cut may be inside an END_OF_TEXT."""
    index = int(0.9 * len(text))
    return text[:index], text[index:]


def _list_text_files(directory: Path) -> list[Path]:
    walk = directory.walk(on_error=raise_error)
    return [
        file
        for file in sorted(parent / name for parent, _, names in walk for name in names)
        if file.suffix.lower() in (".txt", ".md")
        and not any(part.startswith(".") for part in file.relative_to(directory).parts)
        and file.is_file()
    ]
