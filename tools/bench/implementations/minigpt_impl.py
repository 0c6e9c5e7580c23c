"""minigpt, through its public API."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import minigpt
from minigpt import optim
from minigpt.models import CausalLM
from minigpt.training import Evaluation, Event, Step
from tools.bench.implementations import PreparedBenchmark
from tools.bench.shapes import BETAS, LR, MINI, WEIGHT_DECAY, Shape

STEPS_UNDER_LOAD = 10  # averaged, since one step may not be preempted at all


def _create_step(model: CausalLM, batch: np.ndarray, precision: str) -> Callable[[], list[float]]:
    parameters = model.parameters()
    optimizer = optim.AdamW(parameters, LR, BETAS, weight_decay=WEIGHT_DECAY)

    def run_step() -> list[float]:
        with minigpt.autocast(precision):
            optimizer.zero_grad()
            loss = model.loss(batch[:, :-1], batch[:, 1:])
            loss.backward()
            optim.clip_grad_norm(parameters, 1.0)
            optimizer.step()
        return [loss.item()]

    return run_step


def prepare_loaded_step(
    model_name: str, batch: list[list[int]], precision: str = "float32"
) -> PreparedBenchmark:
    """A step of a saved model on ids [B, T + 1]. The output is the losses of the first two."""
    run_step = _create_step(minigpt.load(model_name).model.train(), np.array(batch), precision)
    return PreparedBenchmark(run_step() + run_step(), run_step)


def prepare_step(
    shape: list[Any], precision: str = "float32", background_process_count: int = 0
) -> PreparedBenchmark:
    """A step of a custom training loop. The output is the losses of the first two steps."""
    run_step = _create_step(Shape(*shape).create_model(), Shape(*shape).create_batch(), precision)

    def time_step_under_load() -> float:
        busy_loop = [sys.executable, "-uc", "print()\nwhile True: pass"]
        with ExitStack() as stack:
            for _ in range(background_process_count):
                process = stack.enter_context(subprocess.Popen(busy_loop, stdout=subprocess.PIPE))
                stack.callback(process.kill)
                assert process.stdout
                process.stdout.readline()  # wait until it has started
            start = perf_counter()
            for _ in range(STEPS_UNDER_LOAD):
                run_step()
            return (perf_counter() - start) / STEPS_UNDER_LOAD

    losses = run_step() + run_step()
    return PreparedBenchmark(losses, time_step_under_load if background_process_count else run_step)


def prepare_trainer_step(temp_directory: str) -> PreparedBenchmark:
    """A step of `minigpt.train` on the `mini` preset, timed between its `Step` events."""
    corpus_path, output_directory = Path(temp_directory, "corpus.txt"), Path(temp_directory, "run")
    code_points = ord("0") + np.random.default_rng(0).integers(MINI.vocab_size, size=20_000)
    corpus_path.write_text("".join(map(chr, code_points)))

    def time_step() -> float:
        timestamps = []

        def record_timestamp(event: Event) -> None:
            if isinstance(event, Step):
                timestamps.append(perf_counter())

        minigpt.train(
            corpus_path,
            output_directory,
            recipe="classic",
            steps=20,
            eval_every=20,
            overwrite=True,
            on_event=record_timestamp,
        )
        return float(median(np.diff(timestamps)))

    return PreparedBenchmark([], time_step)


def run_training(corpus: str, temp_directory: str, **options: Any) -> PreparedBenchmark:
    """Run `minigpt.train` once. The output is its final validation loss and its seconds."""
    output_directory = Path(temp_directory, "run")
    warmup_options: dict[str, Any] = options | {"steps": 2}  # to load the kernels
    minigpt.train(corpus, output_directory, overwrite=True, **warmup_options)
    events: list[Event] = []
    start = perf_counter()
    minigpt.train(corpus, output_directory, overwrite=True, on_event=events.append, **options)
    seconds = perf_counter() - start
    evaluations = [event for event in events if isinstance(event, Evaluation)]
    return PreparedBenchmark([evaluations[-1].val_loss, seconds])


def prepare_generation(
    model_name: str,
    prompts: list[str],
    weights: str = "float32",
    exclude_prefill: bool = False,
    output_length: int = 3,
    **options: Any,
) -> PreparedBenchmark:
    """The output is the first `output_length` greedy tokens of the first prompt."""
    lm = minigpt.load(model_name, weights=weights)
    options = {"temperature": 0, "stop_at_eos": False, "seed": 0} | options
    greedy_options: dict[str, Any] = options | {"max_new_tokens": output_length, "temperature": 0}
    output = list(map(float, lm.tokenizer.encode(lm.generate(prompts[0], **greedy_options))))

    def time_decoding() -> float:
        [prompt] = prompts
        stream = lm.stream(prompt, **options)
        next(stream)
        start = perf_counter()
        list(stream)
        return perf_counter() - start

    if exclude_prefill:
        return PreparedBenchmark(output, time_decoding)
    return PreparedBenchmark(output, lambda: lm.generate(prompts, **options))


def prepare_scoring(model_name: str, text: str, weights: str = "float32") -> PreparedBenchmark:
    lm = minigpt.load(model_name, weights=weights)
    return PreparedBenchmark([lm.score(text).loss], lambda: lm.score(text))


def save_logits(
    model_name: str, ids: list[int], weights: str, output_path: str
) -> PreparedBenchmark:
    with minigpt.no_grad():
        np.save(output_path, minigpt.load(model_name, weights=weights).model([ids]).data[0])
    return PreparedBenchmark([])
