"""The tokenizer classes of transformers that rebuild tokenizer.json instead of using it as it is.

Each keeps only the vocabulary, the merges and the post-processor of that file.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

lazy import tokenizers

from minigpt.text.bpe import set_byte_level
from minigpt.text.tokenizer import END_OF_TEXT

type Fields = dict[str, Any]

GENERIC_CLASS = "PreTrainedTokenizerFast"  # uses tokenizer.json as it is
GPT2_CLASS, LLAMA_CLASS, QWEN2_CLASS = "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
CLASS_BY_MODEL_TYPE = frozendict(gpt2=GPT2_CLASS, qwen2=QWEN2_CLASS, qwen3=QWEN2_CLASS)
METASPACE = "▁"  # SentencePiece's symbol for a space
QWEN2_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Vocabulary(NamedTuple):
    """What the vocabulary files define, before the other files add to it."""

    backend: tokenizers.Tokenizer
    added_tokens: dict[int, tokenizers.AddedToken]
    default_fields: Mapping[str, str | None]  # for the keys that tokenizer_config.json omits


def select_tokenizer_class(fields: Fields, model_fields: Fields) -> str | None:
    """Return the class that `AutoTokenizer` takes, given tokenizer_config.json and config.json."""
    class_name = fields.get("tokenizer_class") or model_fields.get("tokenizer_class")
    model_type = model_fields.get("model_type", "")
    # For qwen2 it ignores the declared class. A directory saved by minigpt must reload unchanged.
    is_from_minigpt = class_name == GENERIC_CLASS and "transformers_version" not in model_fields
    if class_name is None or (model_type == "qwen2" and not is_from_minigpt):
        return CLASS_BY_MODEL_TYPE.get(model_type)
    return str(class_name).removesuffix("Fast")


def rebuild_tokenizer_json(text: str, class_name: str | None, fields: Fields) -> Vocabulary | None:
    """Return None if the class uses the file as it is, or would corrupt its kind of vocabulary."""
    if class_name not in (GPT2_CLASS, LLAMA_CLASS, QWEN2_CLASS):
        return None
    file_fields = json.loads(text)
    is_byte_level = (file_fields.get("decoder") or {}).get("type") == "ByteLevel"
    is_metaspace = METASPACE in file_fields["model"]["vocab"] and '"ByteLevel"' not in text
    is_llama = class_name == LLAMA_CLASS
    if "merges" not in file_fields["model"] or not (is_metaspace if is_llama else is_byte_level):
        return None
    model = {"type": "BPE", "fuse_unk": is_llama, "byte_fallback": is_llama}
    model |= {key: file_fields["model"][key] for key in ("vocab", "merges")}
    overrides: Fields = {"model": model, "normalizer": None, "added_tokens": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(file_fields | overrides))
    added_tokens = {}
    for options in file_fields.get("added_tokens", []):
        token_id = options.pop("id")
        added_tokens[token_id] = tokenizers.AddedToken(**options)
    configure = {LLAMA_CLASS: _configure_llama, QWEN2_CLASS: _configure_qwen2}.get(
        class_name, _configure_gpt2
    )
    return Vocabulary(backend, added_tokens, configure(backend, fields))


def build_from_merges(
    model: tokenizers.models.BPE, class_name: str | None, fields: Fields
) -> Vocabulary:
    """Wrap the byte-level BPE of vocab.json and merges.txt."""
    backend = tokenizers.Tokenizer(model)
    configure = _configure_qwen2 if class_name == QWEN2_CLASS else _configure_gpt2
    return Vocabulary(backend, {}, configure(backend, fields))


# Each sets the normalizer, pre-tokenizer and decoder of a class, and returns its default fields.


def _configure_gpt2(backend: tokenizers.Tokenizer, fields: Fields) -> Fields:
    set_byte_level(backend, bool(fields.get("add_prefix_space")))
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)


def _configure_qwen2(backend: tokenizers.Tokenizer, fields: Fields) -> Fields:
    steps = tokenizers.pre_tokenizers
    split_words = steps.Split(tokenizers.Regex(QWEN2_WORD_PATTERN), "isolated")
    map_bytes = steps.ByteLevel(bool(fields.get("add_prefix_space")), use_regex=False)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = steps.Sequence([split_words, map_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT)


def _configure_llama(backend: tokenizers.Tokenizer, fields: Fields) -> Fields:
    decoders = tokenizers.decoders
    steps = [decoders.Replace(METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    prepend_scheme = "never"
    if fields.get("add_prefix_space") is not False:
        prepend_scheme = "always" if fields.get("legacy") else "first"  # after special tokens too
        steps.append(decoders.Strip(" ", left=1))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(METASPACE, prepend_scheme, False)
    backend.decoder = decoders.Sequence(steps)
    padding = backend.padding or {"pad_token": None, "direction": "left"}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tokens | {"pad_token": padding["pad_token"], "padding_side": padding["direction"]}
