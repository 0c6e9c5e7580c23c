"""GGUF exports of the Llama family and of each kind of tokenizer. Most run in llama.cpp."""

import gguf
import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers, processors

import minigpt
from minigpt import LanguageModel
from minigpt.formats.gguf_tokenizer import LLAMA3_WORD_PATTERN
from minigpt.formats.hf_tokenizer_classes import QWEN2_WORD_PATTERN
from minigpt.text import Tokenizer
from minigpt.text.bpe import train_byte_level_bpe
from tests.assertions import raises_minigpt_error
from tests.formats.helpers import assert_same_logits, compute_logits
from tests.formats.test_llama_cpp import open_llama
from tests.llama.variants import (
    LLAMA3_SCALING,
    VARIANTS,
    create_sentencepiece_backend,
    make_lm,
    make_model,
)
from tests.text.samples import PROSE

TEXT = PROSE + " I'M 12345 or  67,\t(the) dog's\n\n  𝒳 中"
TOLERANCE = 1e-2  # llama.cpp rounds keys and values to float16
SUPPORTED_VARIANTS = [name for name in VARIANTS if name != "qwen3_bias"]


def create_bpe_tokenizer(*steps, use_regex=False, ignore_merges=False):
    backend = train_byte_level_bpe([TEXT] * 2, 400, len(TEXT))
    map_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, map_bytes])
    backend.model.ignore_merges = ignore_merges
    return Tokenizer(backend)


def create_splitter(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def create_sentencepiece_tokenizer(has_prefix_space):
    backend = create_sentencepiece_backend()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if not has_prefix_space:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    return Tokenizer(backend, 1, 2)


TOKENIZER_FACTORIES = {
    "characters": lambda: Tokenizer.characters(TEXT),
    "characters with an end token": lambda: Tokenizer.characters(TEXT, end_of_text=True),
    "ASCII": lambda: Tokenizer.characters("abc"),
    "smollm": lambda: create_bpe_tokenizer(pre_tokenizers.Digits(True), use_regex=True),
    "qwen2": lambda: create_bpe_tokenizer(create_splitter(QWEN2_WORD_PATTERN)),
    "llama 3": lambda: create_bpe_tokenizer(
        create_splitter(LLAMA3_WORD_PATTERN), ignore_merges=True
    ),
    "llama 2": lambda: create_sentencepiece_tokenizer(True),
    "llama 2 without a prefix space": lambda: create_sentencepiece_tokenizer(False),
}


@pytest.mark.llama
@pytest.mark.parametrize("variant", SUPPORTED_VARIANTS)
def test_gguf_export_gives_same_logits(tmp_path, variant):
    lm = make_lm(**VARIANTS[variant])
    lm.export(tmp_path / "tiny.gguf")
    llama, ids = open_llama(tmp_path / "tiny.gguf", 32), lm.tokenizer.encode(PROSE)[:32]
    llama.eval(ids)
    assert_same_logits(np.array(llama.scores[:32]), compute_logits(lm, ids), TOLERANCE)


@pytest.mark.llama
@pytest.mark.parametrize("kind", TOKENIZER_FACTORIES)
def test_gguf_export_gives_same_ids(tmp_path, kind):
    tokenizer, text = TOKENIZER_FACTORIES[kind](), "cab" if kind == "ASCII" else TEXT
    model = make_model(vocab_size=tokenizer.vocab_size)
    LanguageModel(model, tokenizer).export(tmp_path / "tiny.gguf")
    llama, expected = open_llama(tmp_path / "tiny.gguf", 32), tokenizer.encode_prompt(text)
    assert llama.tokenize(text.encode()) == expected
    assert llama.detokenize(expected).decode().removeprefix(" ") == text
    assert llama.token_eos() not in expected


@pytest.mark.llama
@pytest.mark.parametrize("tokenizer", ["char", "bpe:300"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_gguf_export_of_trained_model_generates_same_text(tmp_path, model_type, tokenizer):
    (corpus := tmp_path / "corpus.txt").write_text(PROSE * 40)
    options = {"arch": model_type, "layers": 1, "tokenizer": tokenizer, "batch_size": 4}
    lm = minigpt.train(corpus, tmp_path / "run", steps=60, **options)
    lm.export(tmp_path / "run.gguf")
    llama = open_llama(tmp_path / "run.gguf", 64)
    [choice] = llama("The", max_tokens=16, temperature=0, repeat_penalty=1)["choices"]
    assert choice["text"] == lm.generate("The", max_new_tokens=16, temperature=0)


@pytest.mark.parametrize(("model_type", "order"), [("llama", [0, 2, 1, 3]), ("qwen2", range(4))])
def test_gguf_export_interleaves_rope_pairs_only_for_llama(tmp_path, model_type, order):
    lm = make_lm(model_type=model_type, hidden_size=16)
    lm.export(tmp_path / "tiny.gguf")
    tensors = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "tiny.gguf").tensors}
    attention = lm.model.layers[1].self_attn
    rows = [4 * head + index for head in range(2) for index in order]
    assert np.array_equal(tensors["blk.1.attn_k.weight"], attention.k_proj.weight.data.T[rows])
    assert np.array_equal(tensors["blk.1.attn_v.weight"], attention.v_proj.weight.data.T)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3", "rope_scaling": LLAMA3_SCALING}, "rope_scaling"),
        ({"model_type": "qwen2", "head_dim": 4}, "head_dim"),
    ],
)
def test_gguf_export_rejects_config_that_llama_cpp_cannot_run(tmp_path, fields, reason):
    with raises_minigpt_error(reason):
        make_lm(**fields).export(tmp_path / "tiny.gguf")


def test_gguf_export_rejects_unknown_pre_tokenizer(tmp_path):
    lm = LanguageModel(make_model(vocab_size=400), create_bpe_tokenizer(create_splitter(r"\s+")))
    with raises_minigpt_error("splits words"):
        lm.export(tmp_path / "tiny.gguf")


def test_gguf_export_rejects_sentencepiece_that_changes_case(tmp_path):
    backend = create_sentencepiece_backend()
    backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Lowercase()])
    with raises_minigpt_error("SentencePiece"):
        LanguageModel(make_model(vocab_size=400), Tokenizer(backend)).export(tmp_path / "x.gguf")
