"""The options of `train`: encodings, tokenizers, fine-tuning and invalid values."""

import inspect
import math
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt import nn
from minigpt.training import Sample, finetuning, memory_estimate
from minigpt.training.baselines import MLP
from tests.training.helpers import (
    assert_raises_minigpt_error,
    interrupt_run,
    make_corpus,
    read_losses,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_file,
)

pytestmark = pytest.mark.usefixtures("workdir")

# By al-Mutanabbi. The hamza forms split under NFD, and NFC puts a shadda after its vowel.
VERSES = (
    "على قدر أهل العزم تأتي العزائم\nوتأتي على قدر الكرام المكارم\nإذا غامرتَ في شرفٍ مرومِ\n"
    "الخيل وال\u0644\u064e\u0651يل والبيداء تعرفني\n"
) * 9


def test_train_is_independent_of_encoding_and_normalization():
    train("clean", write_file("clean.txt", VERSES))
    variants = {
        "bom": (VERSES, "utf-8-sig", None),
        "crlf": (VERSES.replace("\n", "\r\n"), "utf-8", None),
        "cr": (VERSES.replace("\n", "\r"), "utf-8", None),
        "nfd": (unicodedata.normalize("NFD", VERSES), "utf-8", None),
        "shadda": (VERSES.replace("\u064e\u0651", "\u0651\u064e"), "utf-8", None),
        "utf16": (VERSES, "utf-16", "utf-16"),
        "cp1256": (VERSES.replace("\n", "\r\n"), "cp1256", "cp1256"),
    }
    for name, (text, file_encoding, encoding) in variants.items():
        assert text.encode(file_encoding) != VERSES.encode()
        Path(f"{name}.txt").write_bytes(text.encode(file_encoding))
        train(name, f"{name}.txt", encoding=encoding)
        assert read_run_artifacts(name) == read_run_artifacts("clean"), name
        assert minigpt.load(name).tokenizer.alphabet == "".join(sorted(set(VERSES)))


def test_char_tokenizer_keeps_marks_emoji_and_cjk():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000))) + "\u200f🙂" + VERSES
    lm = train(corpus=write_file("wide.txt", text), steps=2)
    assert lm.tokenizer.alphabet == "".join(sorted(set(text)))


def test_default_output_directory_is_named_after_corpus_directory():
    Path("my.tales").mkdir()
    write_file("my.tales/one.txt", make_corpus())
    train(None, "my.tales/", steps=1)
    assert Path("runs/my.tales/model.safetensors").exists()


def test_length_error_states_sufficient_length():
    assert_raises_minigpt_error(
        "80 tokens and needs 81", train, corpus=write_file("short.txt", make_corpus()[:80])
    )
    assert train(corpus=write_file("short.txt", make_corpus()[:81]), steps=1).generate(
        max_new_tokens=1
    )


@pytest.mark.parametrize("tokenizer", ["char", "bpe:300"])
def test_train_rejects_empty_corpus(tokenizer):
    assert_raises_minigpt_error(
        "has 0 tokens and needs 81",
        train,
        "run",
        write_file("no.txt", ""),
        tokenizer=tokenizer,
    )


def test_train_rejects_part_shorter_than_context():
    write_file("short.txt", "the cat")
    assert_raises_minigpt_error(
        "val is too short: it has 7 tokens and needs 9", train, val="short.txt"
    )
    assert_raises_minigpt_error(
        "short is too short: .* needs 9", train, corpus="short.txt", val="story.txt"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpus": "absent.txt"}, "no file or directory 'absent.txt'"),
        ({"corpus": 5}, "corpus must be a name or a path"),
        ({"out": 5}, "out must be a name or a path"),
        ({"out": ""}, "out must be a name or a path"),
        ({"val": "absent.txt"}, "absent.txt"),
        ({"val": "other.txt", "split": "tail"}, "split cannot be combined with val"),
        ({"split": "head"}, "split must be one of interleaved, tail"),
        ({"corpus_format": "xml"}, "corpus_format must be one of text, lines"),
        ({"text_field": 1}, "text_field must be"),
        ({"steps": 0}, "steps must be an integer >= 1, got 0"),
        ({"steps": 2.5}, "steps must be"),
        ({"steps": True}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"batch_size": -1}, "batch_size must be"),
        ({"grad_accum": 0}, "grad_accum must be"),
        ({"eval_every": 0}, "eval_every must be"),
        ({"lr": 0}, r"lr must be a number in \(0, inf\)"),
        ({"lr": math.nan}, "lr must be"),
        ({"lr": "fast"}, "lr must be"),
        ({"dropout": 1}, "dropout must be"),
        ({"heads": 3}, "width=16 is not divisible by heads=3"),
        ({"preset": "huge"}, "preset must be one of mini, small, tinygpt, gpt2"),
        ({"recipe": "best"}, "recipe must be one of tuned, classic"),
        ({"precision": "float16"}, "precision must be one of auto, float32, bfloat16, int16"),
        ({"tokenizer": "bpe"}, "as in bpe:1000"),
        ({"tokenizer": "bpe:9"}, "256"),
        ({"tokenizer": "./absent"}, "no model at"),
        ({"init": "./absent"}, "no model at"),
        ({"encoding": "klingon"}, "encoding must be"),
        ({"on_event": []}, "on_event must be a function"),
        ({"resume": True, "overwrite": True}, "resume cannot be combined with overwrite"),
        ({"model": MLP(5)}, "must be a function"),
        ({"model": minigpt.GPT}, "must be a GPTConfig"),
        ({"model": lambda size: nn.Module()}, r"or loss\(ids, targets\)"),
        ({"model": MLP, "width": 8}, "width cannot be combined with model"),
        ({"model": MLP, "init": "run"}, "model cannot be combined with init"),
        ({"batch_size": 10**12}, "GB of memory.*lower batch_size"),
        ({"grad_accum": 10**12}, "GB of memory"),
        ({"arch": "bert"}, "arch must be one of gpt2, llama"),
        ({"arch": "llama", "init": "run"}, "arch cannot be combined with init"),
        ({"lora_rank": 4}, "lora_rank adapts a pretrained model; name one with init"),
        ({"lora_rank": 0}, "lora_rank must be an integer >= 1"),
        ({"minutes": 1}, "steps cannot be combined with minutes"),
        ({"minutes": 0, "steps": None}, "minutes must be a number"),
        ({"init": MLP(5)}, "init must be .* LanguageModel"),
        ({"corpus": {"text": "a"}}, "or a list of texts or records"),
        ({"corpus": {"a", "b"}}, "or a list of texts or records"),
        ({"corpus": []}, "corpus has no documents"),
        ({"corpus": ["a", 5]}, r"corpus\[1\]: a record must be a dict or a string"),
        ({"layers": 10**12}, "GB of memory.*smaller model"),
    ],
)
def test_train_rejects_invalid_option(options, message):
    assert_raises_minigpt_error(message, train, **{"out": "new/run"} | options)


def test_check_memory_accepts_accumulated_batch(monkeypatch):
    monkeypatch.setattr(memory_estimate, "get_memory_limit", lambda: 1_000_000)
    assert_raises_minigpt_error("raise grad_accum", train, batch_size=200)
    train(batch_size=20, grad_accum=10, steps=1)
    assert len(read_losses("run")) == 2


def test_bpe_tokenizer_trains_on_training_text_and_is_reusable():
    write_file("val.txt", "zebra " * 500)
    lm = train("own", tokenizer="bpe:280", val="val.txt")
    assert lm.tokenizer.vocab_size == lm.model.config.vocab_size == 280
    assert len(lm.tokenizer.encode(make_corpus())) < len(make_corpus()) / 1.5
    assert len(lm.tokenizer.encode("zebr")) == 4
    train("reused", write_file("verses.txt", VERSES), tokenizer="own")
    assert minigpt.load("reused").tokenizer.to_json() == minigpt.load("own").tokenizer.to_json()


def test_arch_llama_trains_resumes_and_loads_as_llama():
    lm = train("uninterrupted", arch="llama", dropout=0.1)
    assert read_val_losses("uninterrupted")[-1] < read_val_losses("uninterrupted")[0]
    assert type(lm.model) is type(minigpt.load("uninterrupted").model) is minigpt.Llama
    interrupt_run(5, arch="llama", dropout=0.1)
    assert_raises_minigpt_error("has arch='llama', but got arch='gpt2'", resume_run, arch="gpt2")
    assert resume_run() == 5
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


def test_init_starts_from_model_and_keeps_positions():
    base = train("base", context=16)
    train("same", init="base", context=None)
    assert read_val_losses("same")[0] == min(read_val_losses("base")) > read_val_losses("same")[-1]

    train("shorter", init="base", context=4)
    tuned = minigpt.load("shorter").model
    assert tuned.config.n_positions == 16
    np.testing.assert_allclose(tuned.wpe.weight.data[4:], base.model.wpe.weight.data[4:], rtol=0.01)


def test_init_samples_continue_validation_text():
    base, events = train("base", steps=60, eval_every=60), []
    train(
        init="base",
        val=write_file("val.txt", "a dog sees rice. my hen finds"),
        on_event=events.append,
    )
    sample = next(event.text for event in events if isinstance(event, Sample))
    options = {"max_new_tokens": len(sample), "temperature": 0.8, "seed": 0, "window_hop": 2}
    assert (
        sample == base.generate("a dog sees rice. my hen ", **options) != base.generate(**options)
    )


def test_init_overwrites_own_directory():
    train()
    best = min(read_val_losses("run"))
    train(init="run", overwrite=True)
    assert read_val_losses("run")[0] == best


def test_init_rejects_incompatible_options():
    train("base")
    assert_raises_minigpt_error(
        "context must be at most the model's 8 positions, got 9", train, init="base", context=9
    )
    assert_raises_minigpt_error("layers cannot be combined with init", train, init="base", layers=2)
    assert_raises_minigpt_error(
        "tokenizer cannot be combined with init", train, init="base", tokenizer="char"
    )
    assert_raises_minigpt_error(
        r"'é' \(U\+00E9\)", train, corpus=write_file("new.txt", make_corpus() + "é"), init="base"
    )


@pytest.mark.slow
def test_init_finetunes_distilgpt2_for_transformers(external_data_directory):
    transformers = pytest.importorskip("transformers")
    text = (external_data_directory / "corpora/tinyshakespeare.txt").read_text()[:8000]
    corpus = write_file("plays.txt", text)
    lm = minigpt.train(corpus, "run", init="distilbert/distilgpt2", steps=4, context=32)
    assert read_val_losses("run")[1] < read_val_losses("run")[0]

    reference = transformers.AutoModelForCausalLM.from_pretrained("run")
    ids = transformers.AutoTokenizer.from_pretrained("run")(
        text[:80], return_tensors="pt"
    ).input_ids
    assert reference.config.n_positions == 1024
    expected = reference(ids).logits.detach().numpy()
    np.testing.assert_allclose(lm.model(ids.numpy()).data, expected, atol=1e-3)


def test_train_documents_every_parameter():
    for name, parameter in inspect.signature(minigpt.train).parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert re.search(rf"^ +{name}: ", minigpt.train.__doc__, re.M), name


@pytest.mark.parametrize(("steps", "expected"), [(1, 1), (25, 3), (200, 20), (100_000, 250)])
def test_eval_every_defaults_to_tenth_of_steps(steps, expected):
    config = get_resolved_config(steps=steps, eval_every=None)
    assert (config.eval_every, config.save_every) == (expected, None)


def test_eval_every_option_evaluates_in_full_and_saves_each_time(monkeypatch):
    train("base")
    monkeypatch.setattr(finetuning, "LARGE_MODEL_PARAMETERS", 0)
    default, explicit = (get_resolved_config(init="base", eval_every=n) for n in (None, 5))
    assert (default.intermediate_val_tokens, default.save_every) == (1024, 250)
    assert (explicit.intermediate_val_tokens, explicit.save_every) == (None, None)


def get_resolved_config(**options):
    def stop_training(event):
        raise StopIteration(event.settings)

    with pytest.raises(StopIteration) as caught:
        train(on_event=stop_training, **options)
    return caught.value.value
