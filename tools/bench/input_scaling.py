"""Times each public operation, through the library and the command, at two input sizes."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any, NamedTuple

import minigpt
from minigpt import verify
from minigpt.generation import Conversation
from minigpt.models import PRESETS, create_model
from minigpt.report import Comparison, write_comparison
from minigpt.text import Tokenizer, read_corpus
from minigpt.training.run_summary import read_run_summary
from tools.bench.runner import BenchmarkOptions
from tools.bench.shapes import MINI

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}. {% endfor %}"


class Operation(NamedTuple):
    library_call: Callable[[], object]
    command_arguments: Sequence[object] = ()  # empty if no command does the same
    stdin: bytes = b""

    def run_command(self) -> None:
        command = [sys.executable, "-m", "minigpt", *map(str, self.command_arguments)]
        subprocess.run(command, input=self.stdin, check=True, capture_output=True)


def benchmark_input_scaling(options: BenchmarkOptions) -> None:
    """Each library call and command at a typical input size and at ten times that, with no peer."""
    operations_by_scale = [
        _create_operations(options.temp_directory / f"scale-{scale}", scale) for scale in (1, 10)
    ]
    print(f"{'milliseconds':24}{'library':>9}{'10x':>9}{'command':>9}{'10x':>9}")
    for name in operations_by_scale[0]:
        operations = [operations_by_name[name] for operations_by_name in operations_by_scale]
        durations = [_measure_seconds(operation.library_call) for operation in operations]
        durations += [_measure_seconds(op.run_command) for op in operations if op.command_arguments]
        print(f"{name:24}" + "".join(f"{1e3 * seconds:9,.0f}" for seconds in durations), flush=True)


def _create_operations(directory: Path, scale: int) -> dict[str, Operation]:
    """Return the operations on `scale` times the input size that their names state."""
    directory.mkdir()
    python_docs = read_corpus("python-docs").text
    text = python_docs * (10**6 * scale // len(python_docs) + 1)

    def write_text_file(name: str, length: int) -> Path:
        (path := directory / name).write_text(text[:length], "utf-8")
        return path

    fixed_corpus_path = write_text_file("fixed-corpus.txt", 10**5)
    scaled_corpus_path = write_text_file("scaled-corpus.txt", 10**6 * scale)
    score_path = write_text_file("score.txt", 10**4 * scale)

    tokenizer = Tokenizer.characters(python_docs)
    shape = MINI._replace(vocab_size=tokenizer.vocab_size)
    mini_lm = minigpt.LanguageModel(shape.create_model().eval(), tokenizer)
    deep_model = shape._replace(n_layer=4 * scale).create_model().eval()
    deep_lm = minigpt.LanguageModel(deep_model, tokenizer)
    mini_lm.save(mini_directory := directory / "mini")
    deep_lm.save(deep_directory := directory / "deep")
    weights_path, trace_path = deep_directory / "model.safetensors", directory / "trace.safetensors"
    run_directory, export_directory = directory / "run", directory / "export"
    prompt, token_count = text[: MINI.n_positions], 200 * scale

    llama = create_model(PRESETS["small"].create_config("llama", tokenizer.vocab_size))
    minigpt.LanguageModel(llama, tokenizer).save(llama_directory := directory / "llama")
    (llama_directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    llama_lm, messages = minigpt.load(llama_directory), ["What is a class?"] * 3 * scale

    lines = [text[start : start + 200] for start in range(0, 10**6 * scale, 200)]
    documents_path = _write_jsonl(directory / "documents.jsonl", [{"text": x} for x in lines])
    answers = [{"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(400 * scale)]
    answers_path = _write_jsonl(directory / "answers.jsonl", answers)
    compared_directories = [run_directory] * 2 * scale

    def create_train_operation(corpus_path: Path, **options: Any) -> Operation:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return Operation(
            partial(minigpt.train, corpus_path, run_directory, overwrite=True, **options),
            ["train", corpus_path, "--out", run_directory, "--overwrite", *flags],
        )

    def run_conversation() -> None:
        conversation = Conversation(llama_lm, max_new_tokens=40, seed=0)
        for message in messages:
            list(conversation.send(message))

    def compare_runs() -> None:
        summaries = [read_run_summary(str(path)) for path in compared_directories]
        write_comparison(directory / "compare.html", Comparison(summaries))

    def write_trace() -> None:
        verify.write_trace(trace_path, verify.trace(deep_model, tokenizer.encode(prompt)))

    return {
        "load 4 layers": Operation(partial(minigpt.load, deep_directory), ["info", deep_directory]),
        "encode 1 MB": Operation(partial(tokenizer.encode_array, text[: 10**6 * scale])),
        "train 20 steps": create_train_operation(fixed_corpus_path, steps=20 * scale),
        "1 step and report, 1 MB": create_train_operation(scaled_corpus_path, steps=1),
        "the same, JSONL": create_train_operation(documents_path, steps=1),
        "LoRA, 400 records": create_train_operation(
            answers_path, init=llama_directory, lora_rank=8, steps=20 * scale
        ),
        "compare 2 runs": Operation(
            compare_runs, ["compare", *compared_directories, "--out", directory / "compare.html"]
        ),
        "chat 3 turns": Operation(
            run_conversation,
            ["chat", llama_directory, "--max-new-tokens", 40, "--seed", 0],
            "\n".join(messages).encode(),
        ),
        "score 10 kB": Operation(
            partial(mini_lm.score, text[: 10**4 * scale]), ["score", mini_directory, score_path]
        ),
        "generate 200": Operation(
            lambda: mini_lm.generate("The", max_new_tokens=token_count, seed=0),
            ["generate", mini_directory, "The", "--max-new-tokens", token_count, "--seed", 0],
        ),
        "export 4 layers": Operation(
            partial(deep_lm.export, export_directory, overwrite=True),
            ["export", deep_directory, export_directory, "--overwrite"],
        ),
        "trace 4 layers": Operation(
            write_trace, ["trace", deep_directory, prompt, "--out", trace_path]
        ),
        "diagnose 4 layers": Operation(
            partial(verify.diagnose, deep_model, trace_path),
            ["diagnose", deep_directory, trace_path],
        ),
        "diff 4 layers": Operation(
            partial(verify.diff, weights_path, weights_path), ["diff", weights_path, weights_path]
        ),
    }


def _write_jsonl(path: Path, records: Sequence[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the median of three calls, after a warm-up call."""
    return median(repeat(function, number=1, repeat=4)[1:])
