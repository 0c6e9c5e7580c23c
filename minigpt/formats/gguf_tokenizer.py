"""A tokenizer as GGUF metadata. llama.cpp has its own tokenizers, which the metadata selects."""

import json
from collections.abc import Mapping
from typing import NamedTuple

lazy import gguf
lazy import tokenizers

from minigpt.errors import MinigptError
from minigpt.formats.hf_tokenizer_classes import METASPACE, QWEN2_WORD_PATTERN, Fields
from minigpt.text import Tokenizer
from minigpt.text.normalization import is_identity_normalizer
from minigpt.text.tokenizer import END_OF_TEXT

INVALID_UTF8_TOKEN = "\xff"  # the byte 0xFF in a byte-level vocabulary
LLAMA3_WORD_PATTERN = QWEN2_WORD_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# llama.cpp's names of the pre-tokenizers, by the result of `_describe_pre_tokenizer`.
PRE_TOKENIZER_NAMES = frozendict(
    {
        ("GPT-2 words",): "gpt-2",
        ("digits", "GPT-2 words"): "smollm",
        (QWEN2_WORD_PATTERN, "bytes"): "qwen2",
        (LLAMA3_WORD_PATTERN, "bytes", "ignore_merges"): "llama-bpe",
    }
)


class _Vocabulary(NamedTuple):
    tokens: list[str | None]  # by id; None for an embedding row without a token
    fallback_eos_id: int | None  # a token that no valid text contains
    byte_tokens: frozenset[str] = frozenset()


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, row_count: int) -> int:
    """Return the number of tokens: `row_count`, or one more if llama.cpp needs an end token."""
    backend = tokenizer.backend
    check_requirements(
        {"an embedding row for each token": backend.get_vocab_size(False) <= row_count}
    )
    fields = json.loads(backend.to_str())
    tokens = [backend.id_to_token(token_id) for token_id in range(row_count)]
    if tokenizer.alphabet is not None:
        vocabulary = _add_characters(writer, tokenizer, tokens)
    elif fields["model"].get("byte_fallback"):
        vocabulary = _add_sentencepiece(writer, backend, fields, tokens)
    else:
        vocabulary = _add_byte_level_bpe(writer, backend, fields, tokens)

    tokens, added_tokens, types = vocabulary.tokens, backend.get_added_tokens_decoder(), []
    for token_id, token in enumerate(tokens):
        if token_id >= row_count:
            types.append("CONTROL")
        elif token_id in added_tokens:
            types.append("CONTROL" if added_tokens[token_id].special else "USER_DEFINED")
        elif token in vocabulary.byte_tokens:
            types.append("BYTE")
        else:
            types.append("NORMAL" if token else "UNUSED")
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types([gguf.TokenType[name] for name in types])
    _add_special_tokens(writer, tokenizer, row_count, vocabulary.fallback_eos_id)
    if isinstance(chat_template := tokenizer.hf_config.get("chat_template"), str | list):
        writer.add_chat_template(chat_template)
    return len(tokens)


def _add_byte_level_bpe(
    writer: gguf.GGUFWriter, backend: tokenizers.Tokenizer, fields: Fields, tokens: list[str | None]
) -> _Vocabulary:
    merges, description = fields["model"].get("merges"), _describe_pre_tokenizer(fields)
    is_supported = bool(merges) and description in PRE_TOKENIZER_NAMES
    check_requirements(
        {
            "a BPE with merges that splits words as GPT-2, SmolLM, Llama or Qwen do": is_supported,
            "a tokenizer that keeps case, accents and spaces": is_identity_normalizer(backend),
        }
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZER_NAMES[description])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    return _Vocabulary(tokens, backend.token_to_id(INVALID_UTF8_TOKEN))


def _describe_pre_tokenizer(fields: Fields) -> tuple[str, ...]:
    """Name each step of the pre-tokenizer in tokenizer.json, and any option that changes ids."""
    pre_tokenizer, steps = fields["pre_tokenizer"] or {}, []
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps.append("GPT-2 words" if step["use_regex"] else "bytes")
            case {"type": "Digits", "individual_digits": True}:
                steps.append("digits")
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case _:
                steps.append("other")
    return (*steps, "ignore_merges") if fields["model"].get("ignore_merges") else tuple(steps)


def _add_characters(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, tokens: list[str | None]
) -> _Vocabulary:
    """Write a byte-level BPE whose only merges assemble each character from its UTF-8 bytes."""
    map_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = {f"{INVALID_UTF8_TOKEN} {INVALID_UTF8_TOKEN}"}  # llama.cpp requires at least one
    for token_id, character in enumerate(tokenizer.alphabet or ""):
        [(token, _)] = map_bytes.pre_tokenize_str(character)
        merges |= {f"{token[:index]} {token[index]}" for index in range(1, len(token))}
        tokens[token_id] = token
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges(sorted(merges))
    if any(token_id < len(tokens) for token_id in tokenizer.eos_ids):
        return _Vocabulary(tokens, None)
    # Every character is valid text, so the end token must be a new one.
    writer.add_array("tokenizer.ggml.suppress_tokens", [len(tokens)])
    return _Vocabulary([*tokens, END_OF_TEXT], len(tokens))


def _add_sentencepiece(
    writer: gguf.GGUFWriter, backend: tokenizers.Tokenizer, fields: Fields, tokens: list[str | None]
) -> _Vocabulary:
    """llama.cpp merges the pair whose token has the highest score, so a score is minus a rank."""
    byte_tokens = frozenset(f"<0x{byte:02X}>" for byte in range(256))
    probe = backend.normalizer.normalize_str("É b") if backend.normalizer else "É b"
    if backend.pre_tokenizer:
        probe = "|".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(probe))
    is_supported = probe.removeprefix(METASPACE) == f"É{METASPACE}b" and byte_tokens <= set(tokens)
    check_requirements({"a SentencePiece BPE like Llama 2's, with all 256 bytes": is_supported})
    merges = fields["model"].get("merges", [])
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(probe.startswith(METASPACE))
    writer.add_token_scores([-float(ranks.get(token or "", len(merges))) for token in tokens])
    return _Vocabulary(tokens, tokens.index("<0xFF>"), byte_tokens)


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, row_count: int, fallback_eos_id: int | None
) -> None:
    # llama.cpp defaults both ids to 11, and would stop at GPT-2's first comma. Without a start
    # token, an empty prompt starts from a newline, as it does here.
    newline_ids = tokenizer.backend.encode("\n", add_special_tokens=False).ids
    bos_ids = [*tokenizer.prefix_ids, tokenizer.bos_id, *newline_ids[-1:], 0]
    bos_id = next(id_ for id_ in bos_ids if id_ is not None and id_ < row_count)
    eos_ids: list[int | None] = [id_ for id_ in tokenizer.eos_ids if id_ < row_count]
    eos_ids = eos_ids or [fallback_eos_id]
    setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    has_simple_template = tokenizer.prefix_ids in ([], [bos_id])
    has_simple_template &= tokenizer.suffix_ids in ([], eos_ids[:1])
    check_requirements(
        {
            f"at most {len(setters)} stop tokens": len(eos_ids) <= len(setters),
            "a tokenizer that adds only its start and end tokens to a text": has_simple_template,
        }
    )
    writer.add_bos_token_id(bos_id)
    for set_token_id, token_id in zip(setters, eos_ids, strict=False):
        if token_id is not None:
            set_token_id(token_id)
    writer.add_add_bos_token(bool(tokenizer.prefix_ids))
    writer.add_add_eos_token(bool(tokenizer.suffix_ids))


def check_requirements(requirements: Mapping[str, bool]) -> None:
    for description, is_satisfied in requirements.items():
        if not is_satisfied:
            raise MinigptError(f"GGUF export requires {description}; use the hf format")
