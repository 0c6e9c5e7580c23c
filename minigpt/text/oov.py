"""Out-of-vocabulary characters: drop marks, fold presentation forms and reject the rest."""

import logging
import unicodedata
from collections.abc import Callable, Mapping, Sequence

lazy import tokenizers

from minigpt.errors import MinigptError

logger = logging.getLogger(__name__)

MARK_CATEGORIES = ("Mn", "Me", "Cf")  # diacritics, and format characters such as direction marks
MAX_LISTED_CHARACTERS = 5


def find_replacements(characters: str, can_encode: Callable[[str], bool]) -> dict[str, str | None]:
    """Map each out-of-vocabulary character to its replacement, or to None if it has none."""
    return {
        character: _get_replacement(character, can_encode)
        for character in characters
        if not can_encode(character)
    }


def replace_oov_characters(text: str, replacements: Mapping[str, str | None]) -> str:
    """Apply and log `replacements`. `tokenizers` would drop these characters silently."""
    if not replacements:
        return text
    if rejected := [key for key, value in replacements.items() if value is None]:
        raise MinigptError(
            f"the model's vocabulary lacks {_format_characters(rejected)}; remove that from the "
            "text, or train a model on a corpus that has it"
        )
    if dropped := [key for key, value in replacements.items() if not value]:
        logger.warning("dropped marks that the vocabulary lacks: %s", _format_characters(dropped))
    if folded := [key for key, value in replacements.items() if value]:
        logger.warning("folded presentation forms into letters: %s", _format_characters(folded))
    return text.translate({ord(key): value for key, value in replacements.items()})


def can_encode_character(backend: tokenizers.Tokenizer, character: str) -> bool:
    """Return whether `backend` encodes all bytes of `character` without its unknown token."""
    model, pre_tokenizer = backend.model, backend.pre_tokenizer
    if isinstance(model, tokenizers.models.WordLevel) or backend.token_to_id(character) is not None:
        return True  # a word-level vocabulary cannot be checked by character
    text = backend.normalizer.normalize_str(character) if backend.normalizer else character
    words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
    if not any(words):
        return character.isspace()  # some pre-tokenizers split on whitespace and discard it
    return all(_can_encode_word(model, word) for word in words)


def _can_encode_word(model: tokenizers.models.Model, word: str) -> bool:
    try:
        tokens = model.tokenize(word)
    except Exception:  # no unknown token is defined; `tokenizers` raises no narrower type
        return False
    unk_token = getattr(model, "unk_token", None)  # a Unigram model has only an id for it
    for token in tokens:
        if token.value == unk_token or token.value != model.id_to_token(token.id):
            return False
    return bool(tokens) and tokens[-1].offsets[1] >= len(word.encode())  # no byte was skipped


def _get_replacement(character: str, can_encode: Callable[[str], bool]) -> str | None:
    if _is_mark(character):
        return ""
    if not ("\ufb00" <= character <= "\ufdff" or "\ufe70" <= character <= "\ufeff"):
        return None  # not a presentation form: a ligature, or a letter's contextual shape
    letters = unicodedata.normalize("NFKC", character).lstrip(" ")  # an isolated mark has a space
    retained = [letter for letter in letters if can_encode(letter) or not _is_mark(letter)]
    return "".join(retained) if all(map(can_encode, retained)) else None


def _is_mark(character: str) -> bool:
    return character == "\N{ARABIC TATWEEL}" or unicodedata.category(character) in MARK_CATEGORIES


def _format_characters(characters: Sequence[str]) -> str:
    listed = characters[:MAX_LISTED_CHARACTERS]
    text = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in listed)
    omitted_count = len(characters) - len(listed)
    return f"{text} and {omitted_count} more" if omitted_count else text
