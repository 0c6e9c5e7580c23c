"""The benchmark runner compares outputs before it times anything."""

import subprocess
import sys
from pathlib import Path

import pytest

from tools.bench.runner import BenchmarkCase, BenchmarkResult, print_comparison, run_benchmark
from tools.bench.shapes import MINI

ROOT = Path(__file__).parents[2]


def test_run_benchmark_rejects_cases_with_different_outputs(monkeypatch):
    monkeypatch.chdir(ROOT)
    shape = MINI._replace(batch_size=1)
    cases = {
        "first": BenchmarkCase("minigpt_impl.prepare_step", {"shape": shape}),
        "second": BenchmarkCase(
            "minigpt_impl.prepare_step", {"shape": shape._replace(vocab_size=50)}
        ),
    }
    with pytest.raises(SystemExit, match="second computed"):
        run_benchmark(cases, round_count=1, tolerance=1e-3)


def test_print_comparison_uses_the_fastest_installed_peer(capsys):
    results = {
        "minigpt": BenchmarkResult([], durations=[1, 2, 3]),
        "slow": BenchmarkResult([], durations=[9, 9, 9]),
        "fast": BenchmarkResult([], durations=[4, 5, 6]),
    }
    print_comparison("label", results, ["not installed", "slow", "fast"], target_speedup=3)
    assert "2.50x (2.00 to 4.00)" in capsys.readouterr().out


@pytest.mark.slow
def test_bench_command_compares_a_step_with_pytorch():
    arguments = ["odd-shapes", "--only", "batch 1", "--eager-only", "--rounds", "1"]
    output = subprocess.check_output(
        [sys.executable, "-m", "tools.bench", *arguments], cwd=ROOT, text=True
    )
    assert "PyTorch" in output
    assert "target 1.5x" in output
