"""A Hugging Face directory's tokenizer, read with the precedence rules of `AutoTokenizer`."""

from pathlib import Path
from typing import NamedTuple

lazy import tokenizers

from minigpt.errors import MinigptError
from minigpt.formats.hf_tokenizer_classes import (
    GENERIC_CLASS,
    QWEN2_CLASS,
    Fields,
    Vocabulary,
    build_from_merges,
    rebuild_tokenizer_json,
    select_tokenizer_class,
)
from minigpt.formats.repository import CONFIG_FILENAME, LocalRepository
from minigpt.text import Tokenizer
from minigpt.text.tokenizer import END_OF_TEXT

TOKENIZER_FILENAME, TOKENIZER_CONFIG_FILENAME = "tokenizer.json", "tokenizer_config.json"
VOCAB_FILENAME, MERGES_FILENAME = "vocab.json", "merges.txt"
SPECIAL_TOKENS_FILENAME, ADDED_TOKENS_FILENAME = "special_tokens_map.json", "added_tokens.json"
GENERATION_CONFIG_FILENAME = "generation_config.json"
CHAT_TEMPLATE_FILENAME = "chat_template.jinja"
NAMED_CHAT_TEMPLATES_PATTERN = "additional_chat_templates/*.jinja"

# Special tokens that the vocabulary lacks get their ids in this order.
STANDARD_TOKEN_KEYS = tuple(
    f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
EXTRA_TOKENS_KEY, LEGACY_EXTRA_TOKENS_KEY = "extra_special_tokens", "additional_special_tokens"
# Fields that survive a load and save, besides the special tokens. Others that affect the ids,
# such as `add_prefix_space`, are applied to the backend and so saved in tokenizer.json.
PRESERVED_KEYS = (
    "chat_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "response_template",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
)

type Token = str | tokenizers.AddedToken


def read_tokenizer(repository: LocalRepository) -> Tokenizer:
    """Return a tokenizer with the prompt ids and stop tokens that transformers would use."""
    fields = repository.read_json(TOKENIZER_CONFIG_FILENAME)
    model_fields = repository.read_json(CONFIG_FILENAME)
    try:
        backend, hf_config = _build_backend(repository, fields, model_fields)
    except MinigptError:
        raise
    except Exception as error:  # `tokenizers` raises no narrower type
        raise MinigptError(
            f"{repository} has invalid tokenizer files ({error}); copy them again"
        ) from None

    def find_role_ids(key: str) -> list[int]:
        token_id = backend.token_to_id(hf_config[key]) if key in hf_config else None
        return [] if token_id is None else [token_id]

    # `generate` takes its ids from the model's files, not from the tokenizer's.
    if repository.find_optional_file(GENERATION_CONFIG_FILENAME):
        id_fields = repository.read_json(GENERATION_CONFIG_FILENAME)
    elif not (id_fields := model_fields):  # a tokenizer without a model
        id_fields = {"eos_token_id": find_role_ids("eos_token") or backend.token_to_id(END_OF_TEXT)}
    bos_ids = _filter_ids(backend, id_fields.get("bos_token_id")) or find_role_ids("bos_token")
    eos_ids = _filter_ids(backend, id_fields.get("eos_token_id"))
    eos_ids.sort(key=lambda token_id: token_id not in find_role_ids("eos_token"))
    return Tokenizer(backend, bos_ids[0] if bos_ids else None, eos_ids, hf_config)


def create_tokenizer_config(tokenizer: Tokenizer, context_length: int) -> Fields:
    """Return the fields of tokenizer_config.json."""
    return {
        # This class uses tokenizer.json as it is. GPT2Tokenizer would discard its normalizer.
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context_length,
        "clean_up_tokenization_spaces": False,
        # For a qwen2, transformers always takes Qwen2Tokenizer, which has defaults for these.
        **dict.fromkeys(("eos_token", "unk_token", "pad_token")),
        **tokenizer.hf_config,
    }


def get_special_token_ids(tokenizer: Tokenizer) -> Fields:
    """Return the id fields of config.json and generation_config.json. Absent, two are 50256."""
    pad_token = tokenizer.hf_config.get("pad_token")
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_ids if len(tokenizer.eos_ids) > 1 else tokenizer.eos_id,
        "pad_token_id": None if pad_token is None else tokenizer.backend.token_to_id(pad_token),
    }


def _build_backend(
    repository: LocalRepository, fields: Fields, model_fields: Fields
) -> tuple[tokenizers.Tokenizer, Fields]:
    """Return the backend with all added tokens, and the fields that are saved with it."""
    filename = max(fields.get("fast_tokenizer_files") or [TOKENIZER_FILENAME])
    if (path := repository.find_file(Path(filename).name, VOCAB_FILENAME)) is None:
        raise MinigptError(
            f"{repository} has no {TOKENIZER_FILENAME}, nor {VOCAB_FILENAME} and "
            f"{MERGES_FILENAME}; save its tokenizer there"
        )
    has_tokenizer_json = path.name != VOCAB_FILENAME
    class_name = select_tokenizer_class(fields, model_fields)
    if has_tokenizer_json:
        backend, file_tokens, default_fields = _load_tokenizer_json(path, class_name, fields)
    else:
        merges_path = repository.require_file(MERGES_FILENAME)
        model = tokenizers.models.BPE.from_file(str(path), str(merges_path))
        backend, file_tokens, default_fields = build_from_merges(model, class_name, fields)
    fields = {**default_fields, **fields}

    # The two older files count only if tokenizer_config.json does not list the added tokens.
    if "added_tokens_decoder" in fields:
        special_tokens = _parse_special_tokens(fields, {})
        added_tokens = {
            int(token_id): tokenizers.AddedToken(**options)
            for token_id, options in fields["added_tokens_decoder"].items()
        }
    else:
        special_tokens = _parse_special_tokens(
            fields, repository.read_json(SPECIAL_TOKENS_FILENAME)
        )
        added_tokens = _read_added_tokens(repository, special_tokens) | file_tokens
    _add_tokens(backend, [added_tokens[index] for index in sorted(added_tokens)], special_tokens)

    if class_name == QWEN2_CLASS:  # it resets `lstrip` and the other options of special tokens
        contents = map(str, [*special_tokens.named.values(), *special_tokens.unnamed])
        backend.add_tokens([tokenizers.AddedToken(content, special=True) for content in contents])

    hf_config = special_tokens.to_fields()
    if not has_tokenizer_json:  # otherwise the post-processor in that file has precedence
        _set_template(backend, fields, hf_config)
    fields |= _read_chat_templates(repository)
    if class_name == QWEN2_CLASS and fields.get("add_prefix_space"):  # for the next rebuild
        hf_config["add_prefix_space"] = True
    return backend, hf_config | {key: fields[key] for key in PRESERVED_KEYS if fields.get(key)}


def _load_tokenizer_json(path: Path, class_name: str | None, fields: Fields) -> Vocabulary:
    try:
        text = path.read_text("utf-8-sig")  # `from_file` fails on a BOM and on a non-UTF-8 path
        if vocabulary := rebuild_tokenizer_json(text, class_name, fields):
            return vocabulary
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises no narrower type
        raise MinigptError(f"{path} is not a valid tokenizer ({error}); copy it again") from None
    default_fields = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    return Vocabulary(backend, backend.get_added_tokens_decoder(), default_fields)


class SpecialTokens(NamedTuple):
    named: dict[str, Token]  # by key, such as `pad_token`
    unnamed: list[Token]

    def to_fields(self) -> Fields:
        fields: Fields = {key: str(token) for key, token in self.named.items()}
        if self.unnamed:
            fields[EXTRA_TOKENS_KEY] = list(dict.fromkeys(map(str, self.unnamed)))
        return fields


def _parse_special_tokens(fields: Fields, overrides: Fields) -> SpecialTokens:
    """Merge tokenizer_config.json's `fields` with `overrides` from special_tokens_map.json."""
    fields = dict(fields)
    if LEGACY_EXTRA_TOKENS_KEY in fields and not fields.get(EXTRA_TOKENS_KEY):
        fields[EXTRA_TOKENS_KEY] = fields.pop(LEGACY_EXTRA_TOKENS_KEY)
    named: Fields = dict.fromkeys(STANDARD_TOKEN_KEYS)
    named |= {key: value for key, value in (fields | overrides).items() if key.endswith("_token")}
    extra_lists = []
    for source in fields, overrides:
        if isinstance(extra := source.get(EXTRA_TOKENS_KEY), dict):
            named |= extra
        elif EXTRA_TOKENS_KEY in source:
            extra_lists.append(extra or [])
    extra_lists = extra_lists or [(fields | overrides).get(LEGACY_EXTRA_TOKENS_KEY) or []]
    return SpecialTokens(
        # `add_bos_token` has the same suffix, but is a bool.
        {key: _parse_token(value) for key, value in named.items() if isinstance(value, str | dict)},
        [_parse_token(value) for values in extra_lists for value in values],
    )


def _parse_token(value: str | Fields) -> Token:
    if isinstance(value, str):
        return value
    options = dict(value)
    if options.pop("__type", None) is None:  # with a type, it has its own `special` flag
        options["special"] = True
    return tokenizers.AddedToken(**options)


def _read_added_tokens(
    repository: LocalRepository, special_tokens: SpecialTokens
) -> dict[int, tokenizers.AddedToken]:
    standard_tokens = [special_tokens.named.get(key, "") for key in STANDARD_TOKEN_KEYS]
    special_contents = set(map(str, [*standard_tokens, *special_tokens.unnamed]))
    tokens = {}
    for content, token_id in repository.read_json(ADDED_TOKENS_FILENAME).items():
        is_special = content in special_contents
        token = tokenizers.AddedToken(content, special=is_special, normalized=not is_special)
        tokens[token_id] = token
    return tokens


def _add_tokens(
    backend: tokenizers.Tokenizer,
    added_tokens: list[tokenizers.AddedToken],
    special_tokens: SpecialTokens,
) -> None:
    """Add `added_tokens`, then the special tokens that are not yet added. Each gets the next id."""
    existing_tokens = list(backend.get_added_tokens_decoder().values())
    tokens: list[Token] = [*added_tokens]  # adding a token again keeps its id and sets its flags
    known_contents = set(map(str, existing_tokens + added_tokens))
    for token in *special_tokens.named.values(), *special_tokens.unnamed:
        if str(token) not in known_contents and token not in tokens:
            tokens.append(token)
    new_tokens = [
        tokenizers.AddedToken(token, special=True) if isinstance(token, str) else token
        for token in tokens
    ]
    special_contents = set(map(str, special_tokens.named.values()))
    special_contents |= {token.content for token in existing_tokens if token.special}
    for token in new_tokens:
        if token.content in special_contents:
            token.special = True
    backend.add_tokens(new_tokens)


def _set_template(backend: tokenizers.Tokenizer, fields: Fields, named_tokens: Fields) -> None:
    """Express `add_bos_token` and `add_eos_token` as a post-processor."""
    keys = [key for key in ("bos_token", "eos_token") if fields.get(f"add_{key}")]
    if special_tokens := [
        {"id": key, "ids": [backend.token_to_id(named_tokens[key])], "tokens": [named_tokens[key]]}
        for key in keys
        if key in named_tokens
    ]:
        names = {token["id"] for token in special_tokens} | {"$A", "$B"}
        single = [name for name in ("bos_token", "$A", "eos_token") if name in names]
        pair = single + [f"{name.replace('$A', '$B')}:1" for name in single]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single, pair, special_tokens
        )


def _read_chat_templates(repository: LocalRepository) -> Fields:
    """Return the template files as the `chat_template` field, which they override."""
    paths = {path.stem: path for path in sorted(repository.path.glob(NAMED_CHAT_TEMPLATES_PATTERN))}
    if default_path := repository.find_optional_file(CHAT_TEMPLATE_FILENAME):
        paths = {"default": default_path} | paths
    templates = [{"name": name, "template": paths[name].read_text("utf-8")} for name in paths]
    if list(paths) == ["default"]:
        return {"chat_template": templates[0]["template"]}
    return {"chat_template": templates} if templates else {}


def _filter_ids(backend: tokenizers.Tokenizer, value: object) -> list[int]:
    """Return the ids in `value` that have a token. Configs often keep GPT-2's default, 50256."""
    return [
        token_id
        for token_id in (value if isinstance(value, list) else [value])
        if isinstance(token_id, int) and 0 <= token_id < 2**32 and backend.id_to_token(token_id)
    ]
