"""Character-level tokenization: one token per character, by a vectorized table lookup."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import count

import numpy as np
lazy import tokenizers

from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.text.normalization import create_normalizer, is_identity_normalizer, iter_chunks


def find_distinct_characters(*texts: str, ignored: Collection[str] = ()) -> str:
    """Return the sorted distinct characters of `texts`, outside of the strings in `ignored`."""
    is_present = np.zeros(0, bool)  # indexed by code point
    for text in texts:
        for chunk in iter_chunks(text, indivisible=ignored):
            for string in ignored:
                chunk = chunk.replace(string, "")
            code_points = _to_code_points(chunk)
            if (missing_count := int(code_points.max(initial=0)) + 1 - len(is_present)) > 0:
                is_present = np.append(is_present, np.zeros(missing_count, bool))
            is_present[code_points] = True
    return "".join(map(chr, np.flatnonzero(is_present).tolist()))


def create_char_backend(alphabet: str) -> tokenizers.Tokenizer:
    """Express a character vocabulary as a BPE without merges, which transformers can load."""
    if not alphabet:
        raise MinigptError("the text is empty; a tokenizer needs at least one character")
    _to_code_points(alphabet)  # rejects surrogates
    [(character, occurrence_count)] = Counter(alphabet).most_common(1)
    if occurrence_count > 1:
        raise MinigptError(f"alphabet has {character!r} {occurrence_count} times; list it once")
    vocab = {character: index for index, character in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[]))
    backend.normalizer = create_normalizer()
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def get_alphabet(backend: tokenizers.Tokenizer) -> str | None:
    """Return the characters in id order, added tokens aside, or None for a subword tokenizer."""
    is_bare_bpe = isinstance(backend.model, tokenizers.models.BPE) and backend.pre_tokenizer is None
    if not (is_bare_bpe and is_identity_normalizer(backend)):
        return None
    vocab = backend.get_vocab(with_added_tokens=False)
    if vocab and all(len(token) == 1 and index < len(vocab) for token, index in vocab.items()):
        return "".join(sorted(vocab, key=vocab.__getitem__))
    return None


def encode_characters(
    text: str, alphabet: str, marker_ids: Mapping[str, int], dtype: np.dtype
) -> Array:
    """Encode a text that consists of characters in `alphabet` and keys of `marker_ids`."""
    # Each marker is replaced by one placeholder character, so that a table lookup covers it too.
    unused_characters = (chr(code) for code in count() if chr(code) not in alphabet)
    placeholders = dict(zip(marker_ids, unused_characters, strict=False))
    code_points = _to_code_points(alphabet + "".join(placeholders.values()))
    id_by_code_point = np.zeros(code_points.max() + 1, dtype)
    id_by_code_point[code_points] = [*range(len(alphabet)), *marker_ids.values()]

    length = len(text) - sum(text.count(marker) * (len(marker) - 1) for marker in marker_ids)
    ids, offset = np.empty(length, dtype), 0
    for chunk in iter_chunks(text, indivisible=marker_ids):
        for marker, placeholder in placeholders.items():
            chunk = chunk.replace(marker, placeholder)
        ids[offset : offset + len(chunk)] = id_by_code_point[_to_code_points(chunk)]
        offset += len(chunk)
    return ids


def _to_code_points(text: str) -> Array:
    try:
        return np.frombuffer(text.encode("utf-32-le"), "<u4")
    except UnicodeEncodeError as error:
        raise MinigptError(
            f"the text has the lone surrogate U+{ord(text[error.start]):04X}; pass it as UTF-8"
        ) from None
