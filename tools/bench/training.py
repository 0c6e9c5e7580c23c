"""The training benchmarks. A step is forward, backward, gradient clipping and AdamW."""

from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from minigpt import kernels
from minigpt.kernels.numba_backend.runtime import cpu_features
from minigpt.text import Tokenizer, read_corpus
from tools.bench.precisions import LOSS_TOLERANCE, StepTargets, compare_steps
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    BenchmarkResult,
    print_comparison,
    print_detail,
    run_benchmark,
    run_once,
)
from tools.bench.shapes import MINI, ODD_SHAPES, STANDARD_SHAPES, Shape

PYTORCH_PEERS = ("PyTorch", "torch.compile")
STEP_TARGETS = frozendict(
    {
        "mini": StepTargets(1.8, 2.4, 3.2, 4.5),
        "tinygpt": StepTargets(1.6, 2.1, 3, 3),
        "mid": StepTargets(1.2, 1.6, 2.7, 2),
        "GPT-2": StepTargets(1.35, 1.8, 2.4, 3),
    }
)
NANOGPT_LOSS = 1.4697  # on Shakespeare, from nanoGPT's README
CORPORA = ("mutanabbi", "shakespeare", "python-docs")
MIN_TUNED_STEPS, CLASSIC_STEPS = 170, 2500
AVX2_ENV = frozendict(
    NUMBA_CPU_NAME="haswell",
    NUMBA_CPU_FEATURES="+sse2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    ATEN_CPU_CAPABILITY="avx2",
    MKL_ENABLE_INSTRUCTIONS="AVX2",
    ONEDNN_MAX_CPU_ISA="AVX2",
)


def benchmark_step(options: BenchmarkOptions) -> None:
    """A step at four shapes, in float32 and with `auto`, against PyTorch, JAX and the FMA peak."""
    for name, shape in STANDARD_SHAPES.items():
        if options.is_selected(name):
            cases = _create_step_cases(options, shape)
            extra_cases = {
                "JAX": BenchmarkCase("jax_impl.prepare_step", cases["PyTorch"].kwargs),
                "roofline": BenchmarkCase(
                    "roofline.prepare_fma_peak", {"flop_count": shape.flop_count}
                ),
            }
            label = f"step, {name}"
            results = compare_steps(label, cases, STEP_TARGETS[name], options, extra_cases)
            print_comparison(f"{label}, float32", results, ["JAX"], 1.5)
            min_seconds = results["roofline"].median_seconds
            utilization = min_seconds / results["minigpt"].median_seconds
            peak_gflops = shape.flop_count / min_seconds / 1e9
            print_detail(f"{utilization:.0%} of the FMA peak of {peak_gflops:.0f} GFLOP/s")


def benchmark_odd_shapes(options: BenchmarkOptions) -> None:
    """A step of `mini` with one dimension changed at a time."""
    for name, shape in ODD_SHAPES.items():
        if options.is_selected(name):
            cases = _create_step_cases(options, shape)
            compare_steps(f"step, {name}", cases, StepTargets(1.5, 2, 2, 2.5), options)


def benchmark_libraries(options: BenchmarkOptions) -> None:
    """Our GEMM against BLAS in a float32 step, and our thread pool against Numba's `prange`."""
    for name, shape in STANDARD_SHAPES.items():
        if options.is_selected(name):
            cases = {
                "minigpt": BenchmarkCase("minigpt_impl.prepare_step", {"shape": shape}),
                "BLAS": BenchmarkCase("libraries_impl.prepare_blas_step", {"shape": shape}),
                "BLAS, no spinning": BenchmarkCase(
                    "libraries_impl.prepare_blas_step",
                    {"shape": shape},
                    {"OPENBLAS_THREAD_TIMEOUT": "4"},  # its idle threads compete with the kernels
                ),
            }
            results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
            for peer_name in list(cases)[1:]:
                print_comparison(f"our GEMM, {name}", results, [peer_name], 1.1)
    for size in 16_384, 2048 * 96, 2048 * 384:  # a few rows; `mini`'s hidden state; its MLP's
        cases = {
            name: BenchmarkCase("libraries_impl.prepare_additions", {"size": size, "pool": name})
            for name in ("minigpt", "prange")
        }
        results = run_benchmark(cases, options.round_count)
        print_comparison(f"our thread pool, sums of {size:,}", results, ["prange"], 1.1)


def benchmark_runtime_configs(options: BenchmarkOptions) -> None:
    """A step of `mini` on NumPy, in the trainer, on one thread, under CPU load and on AVX2."""
    thread_count = kernels.get_num_threads()
    step, kwargs = "minigpt_impl.prepare_step", {"shape": MINI}
    cases = _create_step_cases(options, MINI) | {
        "numpy": BenchmarkCase(step, kwargs, {"MINIGPT_BACKEND": "numpy"}),
        "trainer": BenchmarkCase(
            "minigpt_impl.prepare_trainer_step", {"temp_directory": str(options.temp_directory)}
        ),
        "one thread": BenchmarkCase(step, kwargs, {"MINIGPT_NUM_THREADS": "1"}),
        "under load": BenchmarkCase(step, kwargs | {"background_process_count": thread_count}),
    }
    results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
    amdahl_speedup = 1 / (0.04 + 0.96 / thread_count)  # for a serial fraction of 4%
    print_comparison("step, mini, NumPy backend", results, PYTORCH_PEERS, 0.5, "numpy")
    print_comparison("step, mini, in minigpt.train", results, PYTORCH_PEERS, 1.8, "trainer")
    print_comparison("step, mini, custom loop", results, ["trainer"], 1 / 1.15)
    print_comparison(f"step, mini, {thread_count} threads", results, ["one thread"], amdahl_speedup)
    print_comparison("step, mini, under CPU load", results, ["minigpt"], 1 / 3, "under load")
    if "avx512f" in cpu_features.FEATURES:
        cases = _create_step_cases(options, MINI, AVX2_ENV)
        results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
        print_comparison("step, mini, AVX2", results, PYTORCH_PEERS, 1.8)


def benchmark_time_to_loss(options: BenchmarkOptions) -> None:
    """The shortest `tuned` run that reaches the loss of `classic` in PyTorch. Takes minutes."""
    for corpus in filter(options.is_selected, CORPORA):
        text = read_corpus(corpus).text
        tokenizer = Tokenizer.characters(text)
        ids, train_length = tokenizer.encode_array(text).astype(np.int64), int(0.9 * len(text))
        tokens_path = options.temp_directory / "tokens.safetensors"
        save_file({"train": ids[:train_length], "val": ids[train_length:]}, tokens_path)

        cases = _create_step_cases(options, MINI._replace(vocab_size=tokenizer.vocab_size))
        step_results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
        step_seconds = {name: result.median_seconds for name, result in step_results.items()}
        peer = min(step_seconds.keys() - {"minigpt"}, key=step_seconds.__getitem__)
        kwargs = {**cases[peer].kwargs, "tokens_path": str(tokens_path), "steps": CLASSIC_STEPS}
        peer_loss, peer_seconds = run_once(
            BenchmarkCase("pytorch_impl.run_classic_training", kwargs)
        )

        steps = MIN_TUNED_STEPS
        while True:
            outputs = [
                _run_tuned_training(options, corpus, steps=steps, seed=seed) for seed in range(3)
            ]
            loss, seconds = map(median, zip(*outputs, strict=True))
            if loss <= peer_loss or steps >= CLASSIC_STEPS:
                break
            steps += steps // 100 * 10

        results = {
            "minigpt": BenchmarkResult([], [seconds]),
            peer: BenchmarkResult([], [peer_seconds]),
        }
        print_comparison(f"time to loss, {corpus}", results, [peer], 20)
        print_detail(f"final loss: classic {peer_loss:.4f}, tuned {loss:.4f} in {steps} steps")


def benchmark_small_preset(options: BenchmarkOptions) -> None:
    """`--preset small` on Shakespeare, against 2,500 PyTorch steps of `mini`. Takes minutes."""
    cases = _create_step_cases(options, MINI)
    del cases["minigpt"]
    results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
    for result in results.values():
        result.durations = [CLASSIC_STEPS * result.median_seconds]
    loss, seconds = _run_tuned_training(options, "shakespeare", preset="small")
    results["minigpt"] = BenchmarkResult([], [seconds])
    print_comparison("preset small, shakespeare", results, PYTORCH_PEERS, 1)
    print_detail(f"final loss {loss:.4f}   target {NANOGPT_LOSS}")


def _run_tuned_training(options: BenchmarkOptions, corpus: str, **kwargs: Any) -> list[float]:
    """Return the final validation loss and the seconds of one run."""
    kwargs |= {"corpus": corpus, "temp_directory": str(options.temp_directory)}
    return run_once(BenchmarkCase("minigpt_impl.run_training", kwargs))


def _create_step_cases(
    options: BenchmarkOptions, shape: Shape, env: Mapping[str, str] = frozendict()
) -> dict[str, BenchmarkCase]:
    """Return the cases of minigpt and PyTorch, which start from the same weights."""
    kwargs: dict[str, Any] = {"shape": shape}
    peer_kwargs = kwargs | {"weights_path": shape.save_weights(options.temp_directory)}
    cases = {
        "minigpt": BenchmarkCase("minigpt_impl.prepare_step", kwargs, env),
        "PyTorch": BenchmarkCase("pytorch_impl.prepare_step", peer_kwargs, env),
    }
    if not options.eager_only:
        compiled_kwargs = peer_kwargs | {"compiled": True}
        cases["torch.compile"] = BenchmarkCase("pytorch_impl.prepare_step", compiled_kwargs, env)
    return cases
