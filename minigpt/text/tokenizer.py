"""Conversion between text and token ids."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
lazy import tokenizers

from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.text.bpe import (
    MAX_VOCAB_SIZE,
    MIN_VOCAB_SIZE,
    Segment,
    encode_subwords,
    train_byte_level_bpe,
)
from minigpt.text.char_tokenizer import (
    create_char_backend,
    encode_characters,
    find_distinct_characters,
    get_alphabet,
)
from minigpt.text.normalization import normalize, normalize_like
from minigpt.text.oov import can_encode_character, find_replacements, replace_oov_characters
from minigpt.validation import reject_value, validate_int

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
BYTE_LEVEL_SPACE = "Ġ"
MAX_TOKEN_LENGTH = 1024  # characters; the longest that `train_bpe` can produce
ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized")


class Encoding(NamedTuple):
    ids: list[int]
    end_offsets: list[int]  # the index of the character that follows each token


class Tokenizer:
    """Wraps `backend`, a `tokenizers.Tokenizer`, and never drops a character silently.

    `bos_id` is the token that an empty prompt starts from. `eos_id` is the end token, or a list of
    stop tokens with the end token first. `hf_config` holds the fields of tokenizer_config.json
    that are saved with the tokenizer, such as `pad_token` and `chat_template`.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        bos_id: int | None = None,
        eos_id: int | Sequence[int] | None = None,
        hf_config: Mapping[str, Any] | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.bos_id = None if bos_id is None else validate_int("bos_id", bos_id)
        eos_ids = eos_id if isinstance(eos_id, Sequence) else [] if eos_id is None else [eos_id]
        self.eos_ids = tuple(validate_int("eos_id", token_id) for token_id in eos_ids)
        self.hf_config = self._get_token_names() if hf_config is None else dict(hf_config)
        backend.encode_special_tokens = bool(self.hf_config.get("split_special_tokens"))
        self.prefix_ids, self.suffix_ids = _get_template_ids(backend)
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.alphabet = get_alphabet(backend)  # None unless tokens are characters
        self._added_tokens = {  # those that are matched in the text
            token.content: token
            for token in backend.get_added_tokens_decoder().values()
            if not (token.special and backend.encode_special_tokens)
        }
        self.special_tokens: dict[str, int] = {  # ids by content
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token.content in self._added_tokens
        }

    @classmethod
    def characters(cls, *texts: str, end_of_text: bool = False) -> Self:
        """Create a token for each distinct character of `texts`, in sorted order.

        With `end_of_text`, END_OF_TEXT is one more token, which starts and ends a document.
        """
        texts = tuple(normalize(_validate_text(text)) for text in texts)
        alphabet = find_distinct_characters(*texts, ignored=[END_OF_TEXT] if end_of_text else [])
        return cls._from_new_backend(create_char_backend(alphabet), end_of_text)

    @classmethod
    def from_alphabet(cls, alphabet: str) -> Self:
        """Create a tokenizer in which token i is the character `alphabet[i]`."""
        return cls(create_char_backend(_validate_text(alphabet, "alphabet")))

    @classmethod
    def train_bpe(cls, text: str, size: int, end_of_text: bool = False) -> Self:
        """Train a byte-level BPE of `size` tokens, or fewer if `text` has too few pairs to merge.

        With `end_of_text`, the last token is END_OF_TEXT, which starts and ends a document.
        """
        size = validate_int("the BPE's size", size, MIN_VOCAB_SIZE, MAX_VOCAB_SIZE)
        text = normalize(_validate_text(text))
        documents = (segment.text for segment in _split_documents(text)) if end_of_text else [text]
        backend = train_byte_level_bpe(documents, size - end_of_text, len(text))
        tokenizer = cls._from_new_backend(backend, end_of_text)
        if tokenizer.vocab_size < size:
            logger.warning("the text yields a BPE of %d tokens, not %d", tokenizer.vocab_size, size)
        return tokenizer

    @classmethod
    def _from_new_backend(cls, backend: tokenizers.Tokenizer, end_of_text: bool) -> Self:
        if not end_of_text:
            return cls(backend)
        backend.add_special_tokens([END_OF_TEXT])
        token_id = backend.token_to_id(END_OF_TEXT)
        return cls(backend, token_id, token_id)

    @classmethod
    def from_json(cls, serialized: str) -> Self:
        """Restore a tokenizer from the output of `to_json`."""
        try:
            fields = json.loads(serialized)
            backend = tokenizers.Tokenizer.from_str(fields["backend"])
            return cls(backend, fields["bos_id"], fields["eos_id"], fields.get("hf_config"))
        except Exception as error:  # `tokenizers` raises no narrower type
            raise MinigptError(f"the saved tokenizer is corrupt ({error})") from None

    def to_json(self) -> str:
        """Serialize for `from_json`. For a tokenizer.json file, use `backend.to_str()`."""
        fields = {
            "backend": self.backend.to_str(),
            "bos_id": self.bos_id,
            "eos_id": self.eos_ids,
            "hf_config": self.hf_config,
        }
        return json.dumps(fields, ensure_ascii=False, sort_keys=True)

    @property
    def eos_id(self) -> int | None:
        """The token that ends a document: the first of `eos_ids`."""
        return self.eos_ids[0] if self.eos_ids else None

    @property
    def kind(self) -> str:
        if self.alphabet is not None:
            return "characters"
        return ("byte-level " if self._is_byte_level else "") + type(self.backend.model).__name__

    def encode(self, text: str) -> list[int]:
        """Return the ids of `normalize(text)`, without a start or end token."""
        ids: list[int] = self.encode_array(text).tolist()
        return ids

    def encode_array(self, text: str) -> Array:
        """Return `encode(text)` in the smallest unsigned dtype that holds the vocabulary."""
        return self._encode_text(self._replace_oov(normalize(_validate_text(text))))

    def encode_prompt(self, text: str) -> list[int]:
        """Return the ids that transformers gives, with the tokenizer's own normalizer and BOS."""
        text = self._replace_oov(normalize_like(self.backend, _validate_text(text)))
        return [*self.prefix_ids, *self._encode_text(text).tolist(), *self.suffix_ids]

    def encode_continuation(self, prompt: str, text: str) -> list[int]:
        """Return the ids of `text` where it follows `prompt`. No token spans their boundary."""
        prompt = self.normalize_text(prompt)
        text = self._replace_oov(normalize_like(self.backend, _validate_text(text)))
        # Some tokenizers insert a space before the first word, so `text` must not come first.
        for prefix in [prompt, "\n"] if self.alphabet is None else []:
            prefix_ids, ids = (self._encode_text(s).tolist() for s in (prefix, prefix + text))
            if ids[: len(prefix_ids)] == prefix_ids:
                return list(ids[len(prefix_ids) :])
        return list(self._encode_text(text).tolist())

    def encode_documents(self, text: str) -> Array:
        """Encode a corpus in which each document ends with END_OF_TEXT, as `encode_array` does.

        A document starts with `prefix_ids`, as a prompt does, and its marker becomes `eos_id`.
        Without an `eos_id`, the marker becomes a newline, unless the document ends with one.
        """
        text = normalize(_validate_text(text))
        if self.eos_id is None and END_OF_TEXT in text:
            logger.warning("the tokenizer has no end token, so each document ends with a newline")
            text = text.replace("\n" + END_OF_TEXT, "\n").replace(END_OF_TEXT, "\n")
        text = self._replace_oov(text, markers=[END_OF_TEXT])
        if self.alphabet and self._has_lookup_table and not self.prefix_ids:
            marker_ids = {} if self.eos_id is None else {END_OF_TEXT: self.eos_id}
            return encode_characters(text, self.alphabet, marker_ids, self._dtype)
        segments = _split_documents(text, self.prefix_ids, self.eos_ids[:1])
        return encode_subwords(segments, self.backend, self._dtype, len(text))

    def encode_with_offsets(self, text: str, aliases: Mapping[str, str] = frozendict()) -> Encoding:
        """Encode `text` as it is. A special token in `aliases` is matched only by its alias."""
        self._replace_oov(text, markers=aliases.values())  # rejects what `backend` would drop
        backend, id_map = self.backend, {}
        if aliases:
            backend = tokenizers.Tokenizer(self.backend.model)  # it has no added tokens
            backend.normalizer = self.backend.normalizer
            backend.pre_tokenizer = self.backend.pre_tokenizer
            for content, token in self._added_tokens.items():
                options = {name: getattr(token, name) for name in ADDED_TOKEN_OPTIONS}
                alias = aliases.get(content, content)
                backend.add_tokens([tokenizers.AddedToken(alias, **options)])
                id_map[backend.token_to_id(alias)] = self.backend.token_to_id(content) or 0
        encoding = backend.encode(text, add_special_tokens=False)
        ids = [id_map.get(token_id, token_id) for token_id in encoding.ids]
        return Encoding(ids, [end for _, end in encoding.offsets])

    def prepare_plain_text(self, text: str) -> str:
        """Normalize `text` as a prompt, such that it can be encoded without any added token."""
        text = normalize_like(self.backend, _validate_text(text))
        replacements = find_replacements(find_distinct_characters(text), self._can_encode)
        return replace_oov_characters(text, replacements)

    def find_special_tokens(self, text: str) -> list[str]:
        """Return the special tokens that `text` spells, before or after the normalizer."""
        if normalizer := self.backend.normalizer:
            text += normalizer.normalize_str(text)
        return [content for content in self.special_tokens if content in text]

    def normalize_text(self, text: str) -> str:
        """Return `text` as `encode_prompt` reads it, for comparison with generated text.

        Out-of-vocabulary marks are dropped, so the result may be empty. Nothing is rejected.
        """
        text = normalize_like(self.backend, _validate_text(text))
        replacements = self._find_replacements(text).items()
        return text.translate({ord(key): value for key, value in replacements if value is not None})

    def decode(self, ids: Sequence[int] | Array) -> str:
        """An incomplete UTF-8 sequence decodes to U+FFFD, and an id without a token to nothing."""
        try:
            id_list = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
            return self.backend.decode(id_list, skip_special_tokens=False)
        except TypeError, OverflowError:
            reject_value("ids", ids, "a list of non-negative integers")

    def count_first_token_bytes(self, text: str) -> int:
        """Return how many UTF-8 bytes of `text` the first id of `encode(text)` covers."""
        text = text[:MAX_TOKEN_LENGTH]
        encoding = self.backend.encode(self.normalize_text(text), add_special_tokens=False)
        if not encoding.ids:
            return 0
        token = self.backend.id_to_token(encoding.ids[0]) or ""
        if self._is_byte_level and token not in self._added_tokens:  # one character per byte
            has_inserted_space = token.startswith(BYTE_LEVEL_SPACE) and not text.startswith(" ")
            return len(token) - has_inserted_space
        # A token that the pre-tokenizer inserted has the same offset as the next one.
        end = min([encoding.offsets[0][1], *(start for start, _ in encoding.offsets[1:2])])
        prefixes = (text[:length] for length in range(len(text) + 1))  # these keep dropped marks
        return next(len(p.encode()) for p in prefixes if len(self.normalize_text(p)) >= end)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.kind}, {self.vocab_size:,} tokens>"

    @property
    def _dtype(self) -> np.dtype:
        return np.min_scalar_type(max([self.vocab_size - 1, *self.eos_ids]))

    @property
    def _is_byte_level(self) -> bool:
        return isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)

    @property
    def _has_lookup_table(self) -> bool:
        """Whether `encode_characters` covers the added tokens: it matches markers literally."""
        return all(
            content == END_OF_TEXT and not (token.lstrip or token.rstrip or token.single_word)
            for content, token in self._added_tokens.items()
        )

    def _get_token_names(self) -> dict[str, Any]:
        # transformers matches a named token even inside a word, so an ordinary token gets no name.
        added_tokens = self.backend.get_added_tokens_decoder()
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        return {key: added_tokens[id_].content for key, id_ in ids.items() if id_ in added_tokens}

    def _encode_text(self, text: str) -> Array:
        if self.alphabet and self._has_lookup_table:
            vocab = {marker: self.backend.token_to_id(marker) or 0 for marker in self._added_tokens}
            return encode_characters(text, self.alphabet, vocab, self._dtype)
        return encode_subwords([Segment(text)], self.backend, self._dtype, len(text))

    def _replace_oov(self, text: str, markers: Collection[str] = ()) -> str:
        return replace_oov_characters(text, self._find_replacements(text, markers))

    def _find_replacements(self, text: str, markers: Collection[str] = ()) -> dict[str, str | None]:
        # An added token is matched as a whole, so its characters need not be in the vocabulary.
        tokens = {*markers, *(() if self._is_byte_level else self._added_tokens)}
        ignored = sorted(tokens, key=lambda token: (-len(token), token))
        return find_replacements(find_distinct_characters(text, ignored=ignored), self._can_encode)

    def _can_encode(self, character: str) -> bool:
        if self.alphabet is not None:
            return character in self.alphabet
        return can_encode_character(self.backend, character)


def _validate_text(text: object, name: str = "text") -> str:
    if not isinstance(text, str):
        reject_value(name, text, "a string")
    return text


def _split_documents(
    text: str, prefix_ids: Sequence[int] = (), end_ids: Sequence[int] = ()
) -> Iterator[Segment]:
    """Yield the text before each END_OF_TEXT, then any remainder, which gets no `end_ids`."""
    start = 0
    while (end := text.find(END_OF_TEXT, start)) >= 0:
        yield Segment(text[start:end], prefix_ids, end_ids)
        start = end + len(END_OF_TEXT)
    if start < len(text):
        yield Segment(text[start:], prefix_ids)


def _get_template_ids(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor inserts before a text, and those after it."""
    placeholder_id = 2**32 - 1
    encoding = backend.encode("", add_special_tokens=False)
    encoding.pad(1, pad_id=placeholder_id)
    ids = backend.post_process(encoding).ids
    index = ids.index(placeholder_id)
    return ids[:index], ids[index + 1 :]
