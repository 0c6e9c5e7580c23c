"""A directory has the same prompt ids and stop tokens here and in transformers, even once saved."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tokenizers
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt import GPT, GPTConfig, LanguageModel, load
from minigpt.text import Tokenizer
from tests.formats.helpers import TINY_CONFIG, edit_json, make_lm
from tests.llama import variants
from tests.text.samples import PROSE

# Markers, a word of the vocabulary that occurs inside other words, and a phrase.
CONTENTS = ("<s>", "</s>", "<|endoftext|>", "<pad>", "[SEP]", "he", "dog ran")
PROMPT_PARTS = (*CONTENTS, " ", "The", " the river", "1,024", "cafe\u0301", "\r\n", "على")
PROMPT = "<s>The dog ran </s> the[SEP] <pad> 1,024 cafe\u0301\r\n<|endoftext|>"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "mask_token")
NEW_TOKEN_COUNT = 6


@cache
def get_base_lm(model_type="gpt2"):
    if model_type == "gpt2":
        return make_lm("bpe", unused_row_count=20, n_layer=1, n_positions=128)
    fields = {"vocab_size": 420, "num_hidden_layers": 1, "max_position_embeddings": 256}
    lm = variants.make_lm(model_type=model_type, **fields)
    # Generate no SentencePiece byte tokens: after invalid UTF-8, `decode` corrupts the prompt too.
    lm.model.head.weight.data[3:259] = 0
    return lm


def create_backend(extra_vocab=()):
    fields = json.loads(get_base_lm().tokenizer.backend.to_str()) | {"normalizer": None}
    vocab = fields["model"]["vocab"]
    for token in extra_vocab:
        vocab.setdefault(token, len(vocab))
    return tokenizers.Tokenizer.from_str(json.dumps(fields))


def create_vocab_files(backend):
    model = json.loads(backend.to_str())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": model["vocab"], "merges.txt": "#version: 0.2\n" + merges}


def write_directory(directory, files):
    """Write the base model's config and weights, and then `files`. Its config.json is merged."""
    get_base_lm(files.get("config.json", {}).get("model_type", "gpt2")).save(directory)
    for path in directory.glob("*.json"):
        if path.name != "config.json":
            path.unlink()
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        if name == "config.json":
            edit_json(directory / name, **content)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            (directory / name).write_text(text, "utf-8")
    return directory


def optional_fields(**strategies):
    return st.fixed_dictionaries({}, optional=strategies)


contents = st.sampled_from(CONTENTS)
prompt_suffixes = st.lists(st.sampled_from(PROMPT_PARTS), max_size=6).map("".join)
flags = {name: st.booleans() for name in ("lstrip", "rstrip", "single_word", "normalized")}
token_fields = st.fixed_dictionaries({"content": contents}, optional=flags)
added_token_lists = st.lists(
    st.fixed_dictionaries({"content": contents, "special": st.booleans(), **flags}),
    max_size=3,
    unique_by=lambda token: token["content"],
)
typed_tokens = contents | token_fields.map(lambda token: token | {"__type": "AddedToken"})
token_ids = st.integers(0, 299) | st.integers(300, 305) | st.just(50256)
id_fields = optional_fields(
    bos_token_id=st.none() | token_ids,
    eos_token_id=st.none()
    | token_ids
    | st.lists(token_ids, min_size=1, max_size=3)
    | st.integers(0, 4).map(lambda start: list(range(start, 310, 5))),  # generation reaches one
)
GENERIC_CLASSES = ["PreTrainedTokenizerFast", "TokenizersBackend"]
LLAMA_CLASSES = ["LlamaTokenizer", "LlamaTokenizerFast"]
BYTE_LEVEL_CLASSES = ["GPT2Tokenizer", "GPT2TokenizerFast", "Qwen2Tokenizer", "Qwen2TokenizerFast"]


@st.composite
def tokenizer_json_files(draw, backend):
    backend.add_tokens([tokenizers.AddedToken(**token) for token in draw(added_token_lists)])
    if isinstance(backend.decoder, decoders.ByteLevel):
        steps = [None, normalizers.NFC(), normalizers.Lowercase()]
        backend.normalizer = draw(st.sampled_from(steps))
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=draw(st.booleans()))
        with_digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level])
        backend.pre_tokenizer = draw(st.sampled_from([byte_level, with_digits]))
    if template := draw(st.sampled_from([None, "<s> $A", "<s> $A </s>"])):
        backend.add_special_tokens(["<s>", "</s>"])
        special_tokens = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
        backend.post_processor = processors.TemplateProcessing(
            template, special_tokens=special_tokens
        )
    if draw(st.booleans()):
        backend.enable_padding(pad_token="<pad>", length=40)
        backend.enable_truncation(3)
    return backend.to_str()


@st.composite
def directory_files(draw, model_type, is_sentencepiece):
    """Draw every file and key that affects transformers' tokenizer loader or its stop tokens."""
    if is_sentencepiece:
        backend, layout = variants.create_sentencepiece_backend(), "tokenizer.json"
        classes = st.sampled_from(LLAMA_CLASSES + GENERIC_CLASSES)
    else:
        backend = create_backend(draw(st.lists(st.sampled_from(CONTENTS[:3]), unique=True)))
        layout = draw(st.sampled_from(["tokenizer.json", "vocab.json", "both"]))
        other_classes = [] if layout == "vocab.json" else GENERIC_CLASSES + LLAMA_CLASSES
        classes = st.sampled_from(BYTE_LEVEL_CLASSES + other_classes)
    files = {} if layout == "tokenizer.json" else create_vocab_files(backend)
    if layout != "vocab.json":
        files["tokenizer.json"] = draw(tokenizer_json_files(backend))

    def assign_ids(tokens):
        first_id = backend.get_vocab_size()
        return {
            str(backend.token_to_id(token["content"]) or first_id + index): token
            for index, token in enumerate(tokens)
        }

    def add_file_tokens(tokens):  # transformers lists all of tokenizer.json's when it saves
        file_tokens = backend.get_added_tokens_decoder().items()
        return {str(id_): token.__getstate__() for id_, token in file_tokens} | tokens

    side_files = {
        "tokenizer_config.json": optional_fields(
            tokenizer_class=classes,
            **dict.fromkeys(ROLES, st.none() | typed_tokens),
            image_token=contents,
            additional_special_tokens=st.lists(typed_tokens, max_size=2),
            extra_special_tokens=st.lists(contents, max_size=2)
            | optional_fields(audio_token=contents),
            added_tokens_decoder=added_token_lists.map(assign_ids).map(add_file_tokens),
            add_bos_token=st.booleans(),
            add_eos_token=st.booleans(),
            add_prefix_space=st.booleans(),
            legacy=st.booleans(),
            split_special_tokens=st.booleans(),
            padding_side=st.just("left"),
            chat_template=st.just("{{ messages[0].content }}"),
        ),
        "special_tokens_map.json": optional_fields(
            **dict.fromkeys(ROLES, contents | token_fields),
            additional_special_tokens=st.lists(contents, max_size=2),
            extra_special_tokens=st.lists(contents | token_fields, max_size=2),
        ),
        "added_tokens.json": added_token_lists.map(assign_ids).map(
            lambda tokens: {token["content"]: int(id_) for id_, token in tokens.items()}
        ),
        "chat_template.jinja": st.just("{{ bos_token }} على\n"),
        "additional_chat_templates/tools.jinja": st.just("{{ tools }}"),
        "generation_config.json": id_fields,
    }
    files["config.json"] = draw(id_fields) | draw(optional_fields(tokenizer_class=classes))
    files["config.json"] |= {"model_type": model_type, "transformers_version": "5.0.0"}
    if model_type == "llama" and layout == "vocab.json":  # no class is its default
        files["config.json"]["tokenizer_class"] = draw(classes)
    return files | draw(optional_fields(**side_files))


def observe_transformers(directory, prompt):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory)
    stop_ids = model.generation_config.eos_token_id
    stop_ids = {*(stop_ids if isinstance(stop_ids, list) else [stop_ids])}
    prompt_ids = tokenizer(prompt).input_ids
    [ids] = model.generate(
        torch.tensor([prompt_ids]),
        attention_mask=torch.ones(1, len(prompt_ids)),
        max_new_tokens=NEW_TOKEN_COUNT,
        suppress_tokens=list(range(len(tokenizer), model.config.vocab_size)),
    ).tolist()
    text = tokenizer.decode(ids[:-1] if ids[-1] in stop_ids else ids)
    return {
        "prompt_ids": prompt_ids,
        "stop_ids": stop_ids & set(range(len(tokenizer))),
        "text": text.removeprefix(tokenizer.decode(prompt_ids)),
        "vocab": tokenizer.get_vocab(),
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": set(tokenizer.all_special_ids),
        "chat_template": tokenizer.chat_template,
        "padding_side": tokenizer.padding_side,
    }


def observe_minigpt(directory, prompt):
    lm = load(directory)
    return {
        "prompt_ids": lm.tokenizer.encode_prompt(prompt),
        "stop_ids": set(lm.tokenizer.eos_ids),
        "text": lm.generate(prompt, max_new_tokens=NEW_TOKEN_COUNT, temperature=0),
        "vocab": lm.tokenizer.backend.get_vocab(),
    }


@pytest.mark.parametrize(
    ("model_type", "is_sentencepiece"),
    [
        ("gpt2", False),
        pytest.param("llama", True, marks=pytest.mark.slow),
        pytest.param("llama", False, marks=pytest.mark.slow),
        pytest.param("qwen2", False, marks=pytest.mark.slow),
        pytest.param("qwen3", False, marks=pytest.mark.slow),
    ],
)
@given(data=st.data(), prompt_suffix=prompt_suffixes)
def test_load_and_save_match_transformers(model_type, is_sentencepiece, data, prompt_suffix):
    files = data.draw(directory_files(model_type, is_sentencepiece))
    prompt = PROMPT + prompt_suffix
    with TemporaryDirectory() as temp_directory:
        original = write_directory(Path(temp_directory, "original"), files)
        try:
            expected = observe_transformers(original, prompt)
        except ValueError as error:  # transformers cannot add a BOS or EOS that contains a space
            assume("Missing SpecialToken" not in str(error))
            raise
        actual = observe_minigpt(original, prompt)
        assert actual == {key: expected[key] for key in actual}

        saved = Path(temp_directory, "saved")
        load(original).save(saved)
        assert observe_minigpt(saved, prompt) == actual
        assert observe_transformers(saved, prompt) == expected


def test_load_rebuilds_llama_tokenizer_without_space_after_special_token(tmp_path):
    backend = variants.create_sentencepiece_backend()
    config = {"model_type": "llama", "tokenizer_class": "LlamaTokenizer"}
    write_directory(tmp_path, {"tokenizer.json": backend.to_str(), "config.json": config})
    expected = AutoTokenizer.from_pretrained(tmp_path)(PROMPT).input_ids
    assert load(tmp_path).tokenizer.encode_prompt(PROMPT) == expected != backend.encode(PROMPT).ids


def test_load_reads_special_tokens_map_beside_vocab_json(tmp_path):
    files = create_vocab_files(create_backend(["<s>", "</s>"]))
    files["special_tokens_map.json"] = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = load(write_directory(tmp_path, files)).tokenizer
    assert tokenizer.encode("<s>the king</s>") == [300, *tokenizer.encode("the king"), 301]


def test_load_reads_added_tokens_beside_tokenizer_json(tmp_path):
    files = {"tokenizer.json": create_backend().to_str(), "added_tokens.json": {"<verse>": 300}}
    assert load(write_directory(tmp_path, files)).tokenizer.encode("<verse>") == [300]


def test_load_keeps_character_tokenizer_without_tokenizer_config(lm, directory):
    (directory / "tokenizer_config.json").unlink()
    assert load(directory).tokenizer.encode(PROSE) == lm.tokenizer.encode(PROSE)


@pytest.mark.parametrize("is_resaved", [False, True])
def test_generate_starts_prompt_with_bos_token(tmp_path, is_resaved):
    files = create_vocab_files(create_backend(["<s>"]))
    files["tokenizer_config.json"] = {"bos_token": "<s>", "add_bos_token": True}
    write_directory(tmp_path, files)
    if is_resaved:
        AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    expected = observe_transformers(tmp_path, "The")
    assert expected["prompt_ids"][0] == 300
    actual = load(tmp_path).generate("The", max_new_tokens=NEW_TOKEN_COUNT, temperature=0)
    assert actual == expected["text"]


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json"])
def test_generate_stops_at_every_eos_id(tmp_path, filename):
    files = {"tokenizer.json": create_backend().to_str(), filename: {"eos_token_id": [*range(302)]}}
    assert load(write_directory(tmp_path, files)).generate("The", temperature=0) == ""


def test_generate_matches_stop_string_with_oov_diacritics(lm):
    text = lm.generate("The", max_new_tokens=30, seed=0)
    stop = text[10] + "\N{ARABIC FATHA}" + text[11]
    actual = lm.generate("The", max_new_tokens=30, seed=0, stop=[stop])
    assert actual == text[: text.index(text[10:12])]


def test_save_keeps_special_tokens_and_chat_template(tmp_path):
    fields = {"pad_token": "<pad>", "unk_token": "<unk>", "sep_token": "[SEP]"}
    files = {
        "tokenizer.json": create_backend().to_str(),
        "tokenizer_config.json": fields,
        "chat_template.jinja": "{{ messages[0].content }}{{ sep_token }}",
    }
    load(write_directory(tmp_path / "original", files)).save(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert fields.items() <= tokenizer.special_tokens_map.items()
    assert tokenizer(["a", "a a"], padding=True).input_ids[0][-1] == tokenizer.pad_token_id
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "Hi[SEP]"


def test_save_does_not_make_ordinary_eos_token_special(tmp_path):
    backend = create_backend()
    eos_id, expected = backend.token_to_id("e"), backend.encode(PROSE).ids
    LanguageModel(get_base_lm().model, Tokenizer(backend, eos_id=eos_id)).save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(PROSE).input_ids == expected
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == eos_id


@pytest.mark.parametrize("tokenizer_type", ["char", "bpe"])
def test_save_makes_end_of_text_the_end_token_in_transformers(tmp_path, tokenizer_type):
    text = "The cat naps.<|endoftext|>The dog naps.<|endoftext|>"
    if tokenizer_type == "char":
        tokenizer = Tokenizer.characters(text, end_of_text=True)
    else:
        tokenizer = Tokenizer.train_bpe(text, 260, end_of_text=True)
    LanguageModel(GPT(GPTConfig(tokenizer.vocab_size, **TINY_CONFIG)), tokenizer).save(tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert reference(text).input_ids == tokenizer.encode_documents(text).tolist()
    generation_config = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert generation_config.eos_token_id == reference.eos_token_id == tokenizer.vocab_size - 1
    assert load(tmp_path).tokenizer.to_json() == tokenizer.to_json()
