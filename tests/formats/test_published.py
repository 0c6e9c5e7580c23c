"""The real GPT-2 and distilgpt2, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt import load
from minigpt.formats import load_tokenizer
from minigpt.text import read_corpus
from tests.formats.helpers import compute_logits
from tests.memory import measure_peak_rss, requires_linux
from tests.text.samples import PROSE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("external_data_directory")]

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module", params=[GPT2, "distilbert/distilgpt2"])
def model_pair(request, external_data_directory):
    reference = AutoModelForCausalLM.from_pretrained(request.param, attn_implementation="eager")
    return load(request.param), reference.requires_grad_(False)


def test_log_probabilities_match_at_all_1024_positions(model_pair, external_data_directory):
    lm, reference = model_pair
    text = read_corpus(external_data_directory / "corpora/tinyshakespeare.txt").text
    ids = lm.tokenizer.encode(text[:6000])[:1024]
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    actual = torch.from_numpy(compute_logits(lm, ids)).log_softmax(-1)
    assert actual.shape == (1024, 50257)
    assert (actual - expected).abs().max() < 1e-3

    loss = -expected[range(99), ids[1:100]].mean().item()
    assert lm.score(lm.tokenizer.decode(ids[:100])).loss == pytest.approx(loss, abs=1e-4)


def test_greedy_generation_matches_for_100_tokens(model_pair):
    lm, reference = model_pair
    [ids] = reference.generate(torch.tensor([[464, 3290]]), max_new_tokens=100, do_sample=False)
    assert len(ids) == 102
    for use_cache in True, False:
        text = lm.generate("The dog", max_new_tokens=100, temperature=0, use_cache=use_cache)
        assert text == lm.tokenizer.decode(ids[2:].tolist())


@pytest.mark.parametrize("repo_id", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_load_tokenizer_matches_auto_tokenizer(repo_id):
    actual, expected = load_tokenizer(repo_id), AutoTokenizer.from_pretrained(repo_id)
    text = f"<|im_start|>{PROSE} 2027 cafe\u0301\r\n<|endoftext|>"
    assert actual.encode_prompt(text) == expected(text).input_ids
    assert actual.eos_ids == (expected.eos_token_id,)
    assert actual.hf_config.get("chat_template") == expected.chat_template


@requires_linux
@pytest.mark.parametrize(
    ("weights", "bytes_per_weight"), [("float32", 4), ("float16", 2), ("int8", 1)]
)
def test_load_peak_memory_is_near_weight_size(child_env, weights, bytes_per_weight):
    size = 124_439_808 * bytes_per_weight
    code = (
        f"import minigpt; lm = minigpt.load({GPT2!r}, {weights!r})\n"
        "assert lm.generate('The dog', max_new_tokens=2, temperature=0) == ' was found'"
    )
    load(GPT2, weights).generate("The dog", max_new_tokens=2)  # download and compile first
    assert measure_peak_rss(code, child_env) <= max(1.5 * size, size + 400e6)
