"""Runs each case in its own process, compares their outputs, then times them in rounds.

The rounds interleave the cases, so that all are exposed to the same machine noise.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from minigpt import kernels

COOLDOWN_SECONDS = 0.1  # lets the previous case's threads stop spinning
REQUIRED_PACKAGES = frozendict(
    pytorch_impl="torch",
    transformers_impl="transformers",
    peft_impl="peft",
    jax_impl="jax",
    llama_cpp_impl="llama_cpp",
    lm_eval_impl="lm_eval",
)


@dataclass(frozen=True)
class BenchmarkCase:
    implementation: str  # `module.function` in the package `implementations`
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # passed to it as JSON
    env: Mapping[str, str] = frozendict()
    tolerance: float | None = None  # of the output, if it is not the benchmark's


@dataclass
class BenchmarkResult:
    output: list[float]
    durations: list[float] = field(default_factory=list)  # seconds, one for each round
    peak_megabytes: float | None = None

    @property
    def median_seconds(self) -> float:
        return median(self.durations)


@dataclass(frozen=True)
class BenchmarkOptions:
    temp_directory: Path
    round_count: int
    selected_names: list[str]  # of shapes, corpora and weight dtypes; empty selects all
    eager_only: bool

    def is_selected(self, name: str) -> bool:
        return not self.selected_names or name in self.selected_names


def is_installed(implementation: str) -> bool:
    """Return whether the package is installed that `module` or `module.function` imports."""
    module_name = implementation.partition(".")[0]
    return find_spec(REQUIRED_PACKAGES.get(module_name, "minigpt")) is not None


def run_benchmark(
    cases: Mapping[str, BenchmarkCase], round_count: int, tolerance: float = 0
) -> dict[str, BenchmarkResult]:
    """Time the installed cases. Non-empty outputs must equal the first within `tolerance`."""
    results: dict[str, BenchmarkResult] = {}
    with ExitStack() as stack:
        workers = {}
        for name, case in cases.items():
            if is_installed(case.implementation):
                workers[name] = stack.enter_context(_start_worker(case))
                results[name] = BenchmarkResult(_read_reply(name, workers[name]))
        expected = next(iter(results.values())).output
        for name, result in results.items():
            atol = cases[name].tolerance or tolerance
            if result.output and not np.allclose(result.output, expected, rtol=0, atol=atol):
                sys.exit(f"{name} computed {result.output}, expected {expected}")
        for _ in range(round_count):
            for name, worker in workers.items():
                time.sleep(COOLDOWN_SECONDS)
                print(file=worker.stdin, flush=True)
                reply = _read_reply(name, worker)
                results[name].durations.append(reply["seconds"])
                results[name].peak_megabytes = reply["peak_megabytes"]
    return results


def run_once(case: BenchmarkCase) -> list[float]:
    """Return the output of an implementation that does all its work during setup."""
    return run_benchmark({case.implementation: case}, round_count=0)[case.implementation].output


def print_comparison(
    label: str,
    results: Mapping[str, BenchmarkResult],
    peer_names: Sequence[str],
    target_speedup: float,
    subject_name: str = "minigpt",
) -> None:
    """Print the subject's speedup over the fastest peer: the ratio of medians, and its range."""
    subject = results[subject_name]
    prefix = f"{label:42} {_format_duration(subject.median_seconds)}"
    if not (installed_names := [name for name in peer_names if name in results]):
        print(f"{prefix}   {peer_names[0]} is not installed")
        return
    peer_name = min(installed_names, key=lambda name: results[name].median_seconds)
    peer = results[peer_name]
    speedups = np.divide(peer.durations, subject.durations)
    print(
        f"{prefix}   {peer_name:22} {_format_duration(peer.median_seconds)}   "
        f"{peer.median_seconds / subject.median_seconds:5.2f}x "
        f"({speedups.min():.2f} to {speedups.max():.2f})   target {target_speedup:.3g}x",
        flush=True,
    )


def print_detail(text: str) -> None:
    print(f"    {text}", flush=True)


def print_peak_memory(results: Mapping[str, BenchmarkResult], names: Sequence[str]) -> None:
    peaks = [f"{name} {results[name].peak_megabytes or 0:.0f}" for name in names if name in results]
    print_detail(f"peak memory in MB: {', '.join(peaks)}")


def override_kwargs(case: BenchmarkCase, **overrides: Any) -> BenchmarkCase:
    return replace(case, kwargs={**case.kwargs, **overrides})


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:8.1f} ms" if seconds < 10 else f"{seconds:8.1f} s "


def _start_worker(case: BenchmarkCase) -> subprocess.Popen[str]:
    """Give every worker the same thread count, and let OpenBLAS select its own kernels."""
    openblas_overrides = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
    env = {name: value for name, value in os.environ.items() if name not in openblas_overrides}
    env["MINIGPT_NUM_THREADS"] = env["OMP_NUM_THREADS"] = str(kernels.get_num_threads())
    env.update(case.env)
    arguments = ["-m", "tools.bench.implementations", case.implementation, json.dumps(case.kwargs)]
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=env,
    )


def _read_reply(name: str, worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout
    return json.loads(worker.stdout.readline() or sys.exit(f"the worker for {name} exited early"))
