"""Times a training step in float32 and with `auto`, each against the peers' best precision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from minigpt import kernels
from minigpt.kernels.numba_backend.runtime import cpu_features
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    BenchmarkResult,
    override_kwargs,
    print_comparison,
    print_peak_memory,
    run_benchmark,
)

LOSS_TOLERANCE = 1e-3
REDUCED_PRECISION_LOSS_TOLERANCE = 0.05


class StepTargets(NamedTuple):
    """The target speedups: up to AVX2, and with AVX-512."""

    float32: float
    auto: float
    avx512_float32: float
    avx512_auto: float


def compare_steps(
    label: str,
    cases: Mapping[str, BenchmarkCase],
    targets: StepTargets,
    options: BenchmarkOptions,
    extra_cases: Mapping[str, BenchmarkCase] = frozendict(),
    tolerance: float = LOSS_TOLERANCE,
) -> dict[str, BenchmarkResult]:
    """`cases` are "minigpt" and its peers, in float32. `extra_cases` are only timed with them."""
    peer_names = [name for name in cases if name != "minigpt"]
    reduced_cases = {"auto": override_kwargs(cases["minigpt"], precision="auto")}
    if kernels.has_bfloat16():  # without the instructions, float32 is PyTorch's fastest precision
        for name in peer_names:
            reduced_cases[f"{name} bfloat16"] = override_kwargs(cases[name], bfloat16=True)
    all_cases = {**cases, **extra_cases}
    for name, case in reduced_cases.items():
        all_cases[name] = replace(case, tolerance=REDUCED_PRECISION_LOSS_TOLERANCE)
    results = run_benchmark(all_cases, options.round_count, tolerance)

    float32_target, auto_target = targets[2:] if cpu_features.LANES == 16 else targets[:2]
    print_comparison(f"{label}, float32", results, peer_names, float32_target)
    auto_label = f"{label}, {kernels.resolve_precision('auto')}"
    auto_peer_names = peer_names + [name for name in reduced_cases if name != "auto"]
    print_comparison(auto_label, results, auto_peer_names, auto_target, "auto")
    print_peak_memory(results, list(cases))
    return results
