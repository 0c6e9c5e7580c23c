"""Tiny training runs, and functions that inspect their output directories."""

import csv
import errno
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import minigpt
from minigpt.models import PRESETS, create_model
from minigpt.text import Tokenizer
from minigpt.training import Interrupted, Step
from tests.assertions import snapshot_directory

TINY_OPTIONS = frozendict(
    layers=1, heads=2, width=16, context=8, batch_size=4, steps=12, eval_every=4
)
# For tests in which a tiny model has to learn, however `tuned` changes.
HIGH_LR_RECIPE = minigpt.Recipe(lr=0.01, warmup=5)
RUN_FILENAMES = frozenset(
    {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    | {"model.safetensors", "state.safetensors", "loss.csv", "report.html"}
)
NUMPY_BACKEND = frozendict(MINIGPT_BACKEND="numpy")  # starts sooner, and logs no compilation


def make_corpus(sentence_count=120, seed=0):
    """Return synthetic text with enough structure to learn from."""
    generator = np.random.default_rng(seed)
    slots = ["the cat", "a dog", "my hen"], ["sees", "likes", "finds"], ["rice.", "milk.", "rain."]
    return "".join(" ".join(map(generator.choice, slots)) + "\n" for _ in range(sentence_count))


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return path


def train(out="run", corpus="story.txt", **options):
    """Train a tiny model in the working directory. `init` and `model` bring their own shape."""
    has_model = "init" in options or "model" in options
    shape = dict.fromkeys(["layers", "heads", "width"] if has_model else [])
    return minigpt.train(corpus, out, **(TINY_OPTIONS | shape | options))


def collect_events(event_type=object, **options):
    events = []
    train(on_event=events.append, **options)
    return filter_events(event_type, events)


def filter_events(event_type, events):
    return [event for event in events if isinstance(event, event_type)]


def make_signal_sender(step, number=signal.SIGINT):
    """Return an `on_event` that sends this process a signal at `step`."""

    def send_signal(event):
        if isinstance(event, Step) and event.step == step:
            signal.raise_signal(number)

    return send_signal


def interrupt_run(step, **options):
    with pytest.raises(Interrupted):
        train(on_event=make_signal_sender(step), **options)


def resume_run(out="run", corpus="story.txt", **options):
    """Resume without other options, and return the step at which the run continued."""
    events = []
    minigpt.train(corpus, out, resume=True, on_event=events.append, **options)
    return events[0].step


def format_flags(**options):
    options = TINY_OPTIONS | options
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def assert_raises_minigpt_error(pattern, function, *args, **kwargs):
    """Assert that the call raises a one-line error, and changes nothing on disk."""
    snapshot = snapshot_directory()
    with pytest.raises(minigpt.MinigptError, match=pattern) as caught:
        function(*args, **kwargs)
    assert "\n" not in str(caught.value)
    assert snapshot_directory() == snapshot


def assert_same_weights(actual, expected):
    np.testing.assert_equal(actual.model.state_dict(), expected.model.state_dict())


def compute_val_loss(lm, text, context=8):
    """Return the mean loss over all non-overlapping sequences of `text`."""
    ids = np.array(lm.tokenizer.encode(text))
    end = (len(ids) - 1) // context * context
    with minigpt.no_grad():
        inputs, targets = ids[:end].reshape(-1, context), ids[1 : end + 1].reshape(-1, context)
        return lm.model.eval().loss(inputs, targets).item()


def read_losses(directory):
    """Return the rows of loss.csv, without their times."""
    with Path(directory, "loss.csv").open(newline="") as file:
        return [(row["step"], row["train_loss"], row["val_loss"]) for row in csv.DictReader(file)]


def read_val_losses(directory):
    return [float(row[2]) for row in read_losses(directory)]


def read_run_artifacts(directory):
    """Return what two equal runs share bit for bit: losses, checkpoint tensors and model."""
    tensors = load_file(Path(directory, "state.safetensors"))
    return (
        read_losses(directory),
        {name: tensor.tobytes() for name, tensor in tensors.items()},
        Path(directory, "model.safetensors").read_bytes(),
    )


def list_filenames(directory):
    return {path.name for path in Path(directory).iterdir()}


def block_replace(monkeypatch, filenames):
    """Fail as Windows does for the files in `run` whose names are in the mutable `filenames`."""

    def replace(source, target, replace=os.replace):
        if Path(target).parent.name == "run" and Path(target).name in filenames:
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LORA_FILENAMES = RUN_FILENAMES | {"adapter"}


def make_records(count=60, seed=0):
    """Return records whose answer is the last letter of the prompt, twice and in upper case."""
    generator = np.random.default_rng(seed)
    words = ("".join(generator.choice([*"abcde"], generator.integers(3, 7))) for _ in range(count))
    return [{"prompt": f"{word}=", "completion": 2 * word[-1].upper()} for word in words]


def convert_to_messages(record):
    roles = {"prompt": "user", "completion": "assistant"}
    return {"messages": [{"role": role, "content": record[key]} for key, role in roles.items()]}


def write_records(path, records):
    return write_file(path, "".join(json.dumps(record) + "\n" for record in records))


def create_base_lm(model_type="gpt2", end_of_text=True):
    """Return an untrained model that can encode story.txt and `make_records`, also as chats."""
    tokenizer = Tokenizer.characters(make_corpus(), "abcdeABCDE=u:", end_of_text=end_of_text)
    tokenizer.hf_config["chat_template"] = CHAT_TEMPLATE
    shape = {"layers": 1, "heads": 2, "width": 32, "context": 24}
    model = create_model(PRESETS["mini"].create_config(model_type, tokenizer.vocab_size, **shape))
    return minigpt.LanguageModel(model.eval(), tokenizer)
