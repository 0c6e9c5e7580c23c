"""Supervised fine-tuning: the masked loss, batches, defaults, samples and errors."""

import html
import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigpt
from minigpt import Recipe
from minigpt.functional import IGNORE_INDEX
from minigpt.training import Finished, Sample, Started, TrainingConfig
from minigpt.training.sft_data import EncodedExample, ExampleDataset
from minigpt.verify.self_test import perturb_weights
from tests.training.helpers import (
    HIGH_LR_RECIPE,
    assert_raises_minigpt_error,
    assert_same_weights,
    collect_events,
    convert_to_messages,
    create_base_lm,
    filter_events,
    interrupt_run,
    make_records,
    read_run_artifacts,
    read_val_losses,
    resume_run,
    train,
    write_records,
)

pytestmark = pytest.mark.usefixtures("workdir")


def make_dataset(lengths):
    """The ids of example i are all i + 1, and its last token is the answer."""
    examples = [
        EncodedExample(np.full(length + 1, index + 1), np.arange(length + 1) == length)
        for index, length in enumerate(lengths)
    ]
    return ExampleDataset(examples, examples)


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(1, 20), st.integers(0, 9)
)
def test_get_batches_reads_each_example_once_per_epoch_with_little_padding(lengths, size, epoch):
    dataset, step_count = make_dataset(lengths), -(-len(lengths) // size)
    config = TrainingConfig(steps=1, context=300, batch_size=size, max_batch_tokens=500)
    answers = []
    for step in range(epoch * step_count, (epoch + 1) * step_count):
        batches = dataset.get_batches(config, step)
        assert sum(len(ids) for ids, _ in batches) <= size
        for ids, targets in batches:
            assert np.mean(ids == 0) < 0.1
            assert ids.size <= 500
            assert all(len(set(row) - {0}) == 1 for row in ids)
            answers += targets[targets != IGNORE_INDEX].tolist()
    assert sorted(answers) == list(range(1, len(lengths) + 1))


def test_get_batches_depends_on_seed_and_step_alone():
    def get_ids(dataset, step, seed=0):
        config = TrainingConfig(steps=1, context=99, batch_size=8, seed=seed)
        return [ids.tolist() for ids, _ in dataset.get_batches(config, step)]

    lengths = np.random.default_rng(0).integers(20, 60, 200)
    dataset = make_dataset(lengths)
    history = [get_ids(dataset, step) for step in range(60)]
    assert get_ids(make_dataset(lengths), 40) == history[40] != get_ids(dataset, 40, seed=1)
    assert len(set(map(str, history))) > 55  # epochs group the examples differently
    assert sum(map(len, history)) < 1.1 * len(history)  # a step rarely needs a second batch


def test_get_validation_batches_spaces_subset_by_length():
    batches = make_dataset([10, 50] * 50).get_validation_batches(99, max_tokens=300)
    assert [ids.shape for ids, _ in batches] == [(5, 50), (5, 10)]


@pytest.mark.parametrize("is_chat", [False, True])
def test_validation_loss_counts_only_answers_and_end_tokens(is_chat):
    lm, records = create_base_lm(), make_records(9)
    perturb_weights(lm.model)
    records[0]["completion"] = "ABCDE"
    logprobs = []
    for prompt, completion in map(dict.values, records):
        prompt = f"u:{prompt}<|endoftext|>a:" if is_chat else prompt
        logprobs += lm.score(completion + "<|endoftext|>", prompt=prompt).token_logprobs.tolist()
    records = list(map(convert_to_messages, records)) if is_chat else records
    minigpt.train(records, "run", val=records, init=lm, steps=1)
    assert read_val_losses("run")[0] == pytest.approx(-np.mean(logprobs), abs=1e-5)


def test_grad_accum_weights_micro_batches_by_counted_tokens():
    records = [r | {"completion": "A" * (1 + i % 5)} for i, r in enumerate(make_records())]
    options = {"corpus": records, "context": 16, "dropout": 0.2, "recipe": Recipe(warmup=0)}
    train("large_batch", batch_size=6, **options)
    train("accumulated", batch_size=2, grad_accum=3, **options)
    assert read_val_losses("accumulated") == pytest.approx(read_val_losses("large_batch"), abs=1e-5)


@pytest.mark.parametrize("kind", ["from scratch", "messages", "no end token"])
def test_train_learns_to_answer_unseen_prompts_and_stop(kind):
    records, options = make_records(300), {"init": create_base_lm("llama", kind == "messages")}
    unseen = [record for record in make_records(20, seed=1) if record not in records]
    if kind == "from scratch":
        options = {"layers": 1, "width": 32, "context": 16}
    elif kind == "messages":
        records = list(map(convert_to_messages, records))
    minigpt.train(records, "run", steps=200, eval_every=200, recipe=HIGH_LR_RECIPE, **options)
    lm = minigpt.load("run")
    answers = [
        lm.chat(convert_to_messages(record)["messages"][:1], temperature=0)
        if kind == "messages"
        else lm.generate(record["prompt"], temperature=0, max_new_tokens=9)
        for record in unseen
    ]
    assert np.mean([a == r["completion"] for a, r in zip(answers, unseen, strict=True)]) >= 0.8


def test_train_saves_last_model_although_validation_loss_rose():
    prompts = [f"{a}{b}=" for a, b in itertools.product("abcde", repeat=2)]
    pairs = zip(prompts, "ABCDEDBEACCAEBDEDACBBEDCA", strict=True)
    facts = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    options = {"steps": 300, "eval_every": 20, "context": 8, "width": 32, "batch_size": 32}
    [finished] = collect_events(Finished, corpus=facts, recipe=HIGH_LR_RECIPE, **options)
    assert finished.best.step == 300
    assert finished.val_loss > min(read_val_losses("run"))
    answers = minigpt.load("run").generate([fact["prompt"] for fact in facts], temperature=0)
    assert sum(a == fact["completion"] for a, fact in zip(answers, facts, strict=True)) >= 20


def test_resume_on_records_is_bit_identical():
    create_base_lm().save("base")
    write_records("pairs.jsonl", make_records(30))
    options = {
        "corpus": "pairs.jsonl",
        "init": "base",
        "context": None,
        "dropout": 0.2,
        "steps": 20,
    }
    train("uninterrupted", **options)
    interrupt_run(9, **options)
    write_records("changed.jsonl", make_records(30, seed=1))
    assert_raises_minigpt_error("differs", resume_run, corpus="changed.jsonl")
    assert resume_run(corpus=make_records(30)) == 9
    assert read_run_artifacts("run") == read_run_artifacts("uninterrupted")


@pytest.mark.parametrize(("count", "steps"), [(20, 60), (1000, 171), (9000, 1000)])
def test_default_steps_follow_record_count(count, steps):
    def stop_training(event):
        raise StopIteration(event.settings)

    words = itertools.islice(itertools.product("abcde", repeat=6), count)
    records = [{"prompt": "".join(word), "completion": "A"} for word in words]
    with pytest.raises(StopIteration) as caught:
        minigpt.train(records, "run", init=create_base_lm(), on_event=stop_training)
    assert (caught.value.value.steps, caught.value.value.batch_size) == (steps, 16)


def test_samples_answer_held_out_prompts_and_reach_report():
    records, val = make_records(), [{"prompt": f"{c}=", "completion": "B"} for c in "abcd"]
    lm = create_base_lm()
    events = collect_events(corpus=records, val=[records[0], *val], init=lm, context=None)
    samples = filter_events(Sample, events)
    assert [sample.step for sample in samples] == [step for step in (0, 2, 5, 12) for _ in val]
    assert {(s.prompt, s.expected) for s in samples} == {tuple(record.values()) for record in val}
    for model, sample in (lm, samples[0]), (minigpt.load("run"), samples[-1]):
        expected = model.generate(sample.prompt, temperature=0, max_new_tokens=18)
        assert sample.text.removesuffix("…") == expected
    page = Path("run/report.html").read_text("utf-8")
    cells = list(
        map(html.unescape, re.findall(r'<div class="text" dir="ltr">(.*?)</div>', page, re.S))
    )
    assert cells[:4] == ["a=", samples[0].text, samples[-4].text, "B"]


def test_long_record_is_rejected_with_its_line():
    records = make_records()
    records[6]["prompt"], records[9]["completion"] = "a" * 12, "A" * 40
    write_records("pairs.jsonl", records)
    message = r"pairs.jsonl, line 10: .*too long.* is 12; 2 are .*line 7\); shorten or remove each"
    options = {"corpus": "pairs.jsonl", "context": 12}
    assert_raises_minigpt_error(message + r", or use context=4\d", train, **options)
    assert_raises_minigpt_error(message + "$", train, init=create_base_lm(), **options)


def test_val_records_are_not_trained_on_if_long():
    records = [{"prompt": f"{index}" * 200, "completion": "A"} for index in range(5)]
    [started] = collect_events(Started, corpus=records, val=records[:2], context=201, steps=1)
    assert (started.train_records, started.val_records) == (3, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpus": make_records(1) * 5}, "only one distinct record"),
        ({"val": "story.txt"}, "in the same form"),
        ({"corpus": "story.txt", "val": make_records()}, "in the same form"),
        ({"baselines": True}, "baselines needs running text"),
        ({"corpus": list(map(convert_to_messages, make_records()))}, "needs a chat template"),
        (
            {"val": [{"prompt": "é", "completion": "A"}], "init": create_base_lm()},
            r"val\[0\]: .*'é'",
        ),
        (
            {"val": [{"prompt": "a", "completion": "A\nB"}], "init": create_base_lm("gpt2", False)},
            r"val\[0\]: the tokenizer has no end token",
        ),
    ],
)
def test_train_rejects_unusable_records(options, message):
    assert_raises_minigpt_error(
        message, train, **{"corpus": make_records(), "context": 16} | options
    )


def test_dropped_marks_are_logged_once(caplog):
    records = [record | {"completion": "A\u064e"} for record in make_records()]
    train(corpus=records, init=create_base_lm(), steps=1)
    assert caplog.text.count("dropped marks") == 1


def test_empty_prompt_starts_from_start_token():
    records = [{"prompt": "", "completion": "ABC"}, *make_records(9)]
    lm = train(
        corpus=records,
        split="tail",
        context=16,
        steps=80,
        eval_every=80,
        recipe=HIGH_LR_RECIPE,
        width=32,
    )
    assert lm.generate("", temperature=0) == "ABC"
    assert_same_weights(minigpt.load("run"), lm)


def make_code_task():
    """Return 420 pairs of a task whose vocabulary no pretrained model knows."""
    names = "Alice Bob Carol David Emma Frank Grace Henry".split()  # noqa: SIM905
    things = "apple table horse pencil window bottle candle mirror basket hammer".split()  # noqa: SIM905
    codes = {
        "red": "zorp",
        "blue": "blik",
        "green": "quan",
        "black": "dorf",
        "white": "wex",
        "pink": "mip",
    }
    pairs = [
        (f"{name} has a {color} {thing}. Code?", f"{codes[color]}-{thing}")
        for name, color, thing in itertools.product(names, codes, things)
    ]
    return random.Random(0).sample(pairs, 420)


@pytest.mark.slow
def test_lora_teaches_distilgpt2_a_task_in_minigpt_and_transformers(external_data_directory, cli):
    transformers = pytest.importorskip("transformers")
    pairs = [(prompt, " " + answer) for prompt, answer in make_code_task()]
    write_records("pairs.jsonl", [{"prompt": p, "completion": c} for p, c in pairs[:400]])
    result = cli(
        "train", "pairs.jsonl", "--init=distilbert/distilgpt2", "--lora-rank=8", "--steps=80"
    )
    assert result.returncode == 0, result.stderr
    assert Path("runs/pairs/state.safetensors").stat().st_size < 12e6

    prompts, expected = zip(*pairs[400:], strict=True)
    answers = minigpt.load("runs/pairs").generate(list(prompts), temperature=0, max_new_tokens=20)
    assert np.mean(np.array(answers) == expected) >= 0.8
    pipeline = transformers.pipeline("text-generation", "runs/pairs", return_full_text=False)
    outputs = pipeline(list(prompts), do_sample=False, max_new_tokens=20)
    assert [output["generated_text"] for [output] in outputs] == answers
