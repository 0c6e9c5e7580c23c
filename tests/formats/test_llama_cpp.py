"""GGUF exports, run in llama.cpp."""

import subprocess
import sys

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from minigpt import LanguageModel, load
from minigpt.text import Tokenizer
from tests.formats.helpers import assert_same_logits, compute_logits, make_lm
from tests.text.samples import PROSE

pytestmark = pytest.mark.llama


def open_llama(path, context):
    from llama_cpp import Llama  # optional: the other tests run without it

    return Llama(str(path), n_ctx=context, n_threads=1, logits_all=True, verbose=False)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),  # llama.cpp rounds keys, values and GELU to float16 for every type
    [("float32", 5e-3), ("float16", 5e-3), ("bfloat16", 4e-2)],
)
def test_gguf_export_gives_same_logits(tmp_path, tied, dtype, tolerance):
    lm = make_lm("bpe", unused_row_count=4, n_embd=32, n_positions=32, tie_word_embeddings=tied)
    lm.export(tmp_path / "tiny.gguf", dtype=dtype)
    llama, ids = open_llama(tmp_path / "tiny.gguf", 32), lm.tokenizer.encode(PROSE)
    assert llama.tokenize(PROSE.encode()) == ids
    assert llama.detokenize(ids).decode() == PROSE
    assert llama.token_eos() not in ids
    llama.eval(ids[:32])
    assert_same_logits(compute_logits(lm, ids[:32]), np.array(llama.scores[:32]), tolerance)


@pytest.mark.parametrize(("context_length", "token_count"), [(64, 100), (512, 500)])
def test_gguf_export_runs_past_trained_context(tmp_path, context_length, token_count):
    make_lm("bpe", n_embd=32, n_positions=64).export(tmp_path / "tiny.gguf")
    code = (
        "from llama_cpp import Llama\n"
        f"llama = Llama('tiny.gguf', n_ctx={context_length}, n_threads=1, verbose=False)\n"
        f"llama.eval([5] * {token_count})"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)  # an abort kills it


def test_gguf_export_keeps_start_token_and_all_stop_tokens(tmp_path):
    from llama_cpp import llama_model_get_vocab, llama_vocab_is_eog

    lm = make_lm("bpe", unused_row_count=3, n_embd=32)
    backend = lm.tokenizer.backend
    backend.add_special_tokens(["<start>", "<stop>", "<halt>", "<no row>"])
    backend.post_processor = TemplateProcessing("<start> $A", special_tokens=[("<start>", 300)])
    tokenizer = Tokenizer(backend, 300, [301, 302])
    LanguageModel(lm.model, tokenizer).export(tmp_path / "tiny.gguf")
    llama = open_llama(tmp_path / "tiny.gguf", 16)
    assert llama.tokenize(b"The dog") == tokenizer.encode_prompt("The dog")
    vocab = llama_model_get_vocab(llama.model)
    assert [id_ for id_ in range(303) if llama_vocab_is_eog(vocab, id_)] == [301, 302]


def test_gguf_export_of_distilgpt2_generates_same_text(tmp_path, external_data_directory):
    lm = load("distilbert/distilgpt2")
    lm.export(tmp_path / "distil.gguf")
    llama = open_llama(tmp_path / "distil.gguf", 128)
    assert llama.tokenize(PROSE.encode()) == lm.tokenizer.encode(PROSE)
    assert llama.token_eos() == 50256
    [choice] = llama("The dog", max_tokens=20, temperature=0, repeat_penalty=1)["choices"]
    assert choice["text"] == lm.generate("The dog", max_new_tokens=20, temperature=0)
