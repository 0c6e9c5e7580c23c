"""Text normalization (LF newlines and Unicode NFC), and chunking that bounds working memory."""

import re
import unicodedata
from collections.abc import Collection, Iterator

lazy import tokenizers

CHUNK_SIZE = 1 << 16  # characters
_WORD_END = re.compile(r"(?<=\S)[ \r\n]")


def normalize(text: str) -> str:
    """Convert CRLF and CR to LF, and compose the text to NFC."""
    if all(chunk == _normalize_chunk(chunk) for chunk in iter_word_aligned_chunks(text)):
        return text  # the common case: avoid a second copy of a large corpus
    return "".join(map(_normalize_chunk, iter_word_aligned_chunks(text)))


def create_normalizer() -> tokenizers.normalizers.Normalizer:
    """Return `normalize` in the form that tokenizer.json stores, so transformers applies it too."""
    steps = tokenizers.normalizers
    return steps.Sequence([steps.Replace(tokenizers.Regex(r"\r\n?"), "\n"), steps.NFC()])


def normalize_like(backend: tokenizers.Tokenizer, text: str) -> str:
    """Apply only those steps of `normalize` that the normalizer of `backend` implies."""
    if backend.normalizer is None:
        return text
    apply_normalizer = backend.normalizer.normalize_str
    if apply_normalizer("a\r\nb\rc") == apply_normalizer("a\nb\nc"):
        text = _normalize_newlines(text)
    if apply_normalizer("e\u0301") == apply_normalizer("\u00e9"):
        text = unicodedata.normalize("NFC", text)
    return text


def is_identity_normalizer(backend: tokenizers.Tokenizer) -> bool:
    """Return whether the normalizer of `backend` leaves the output of `normalize` unchanged."""
    probe = " \u00c9  \ufb01\t\u4e2d\n"  # spaces, an accented capital, a ligature, Chinese
    return backend.normalizer is None or backend.normalizer.normalize_str(probe) == probe


def iter_chunks(
    text: str, size: int = CHUNK_SIZE, indivisible: Collection[str] = ()
) -> Iterator[str]:
    """Yield chunks of `size` characters, extended so that no string in `indivisible` is split."""
    start = 0
    while start < len(text):
        end = start + size
        for string in indivisible:
            index = text.find(string, max(end - len(string) + 1, start), end + len(string) - 1)
            if index >= 0:
                end = index + len(string)
        yield text[start:end]
        start = end


def iter_word_aligned_chunks(text: str, size: int = CHUNK_SIZE) -> Iterator[str]:
    """Yield chunks of at least `size` characters that end at a word boundary.

    Neither a combining sequence nor a word of GPT-2's pre-tokenizer spans such a boundary.
    """
    start = 0
    while start < len(text):
        boundary = _WORD_END.search(text, start + size)
        end = boundary.start() if boundary else len(text)
        yield text[start:end]
        start = end


def _normalize_chunk(chunk: str) -> str:
    return unicodedata.normalize("NFC", _normalize_newlines(chunk))


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
