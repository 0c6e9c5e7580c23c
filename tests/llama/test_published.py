"""SmolLM2-135M-Instruct, against transformers and llama.cpp."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from minigpt import load
from minigpt.text import read_corpus
from tests.formats.helpers import compute_logits
from tests.formats.test_llama_cpp import open_llama
from tests.text.samples import PROSE

pytestmark = pytest.mark.usefixtures("external_data_directory")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a village by the sea,"


@pytest.fixture(scope="module")
def lm(external_data_directory):
    return load(SMOLLM2)


@pytest.fixture(scope="module")
def reference(external_data_directory):
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)


@pytest.mark.slow
def test_log_probabilities_match_at_all_1024_positions(lm, reference, external_data_directory):
    ids = lm.tokenizer.encode(
        read_corpus(external_data_directory / "corpora/tinyshakespeare.txt").text[:6000]
    )[:1024]
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    actual = torch.from_numpy(compute_logits(lm, ids)).log_softmax(-1)
    assert actual.shape == (1024, 49152)
    assert (actual - expected).abs().max() < 1e-3


@pytest.mark.slow
def test_greedy_generation_matches_transformers(lm, reference):
    prompt_ids = lm.tokenizer.encode_prompt(PROMPT)
    [ids] = reference.generate(torch.tensor([prompt_ids]), max_new_tokens=50, do_sample=False)
    assert len(ids) == len(prompt_ids) + 50
    expected = lm.tokenizer.decode(ids[len(prompt_ids) :].tolist())
    for draft in None, "int8":
        assert lm.generate(PROMPT, max_new_tokens=50, temperature=0, draft=draft) == expected


@pytest.mark.llama
def test_gguf_export_generates_same_text(lm, tmp_path):
    lm.export(tmp_path / "smollm2.gguf")
    llama, text = open_llama(tmp_path / "smollm2.gguf", 128), f"<|im_start|>{PROSE}  2027"
    assert llama.tokenize(text.encode(), special=True) == lm.tokenizer.encode(text)
    assert llama.metadata["tokenizer.chat_template"] == lm.tokenizer.hf_config["chat_template"]
    [choice] = llama(PROMPT, max_tokens=100, temperature=0, repeat_penalty=1)["choices"]
    assert choice["text"] == lm.generate(PROMPT, max_new_tokens=100, temperature=0)
