"""One PyTorch program, `reference/tiny_gpt.py`, on `minigpt.torch` and on eager PyTorch."""

from tools.bench.precisions import LOSS_TOLERANCE
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    print_comparison,
    print_peak_memory,
    run_benchmark,
)
from tools.bench.shapes import STANDARD_SHAPES


def benchmark_pytorch_source(options: BenchmarkOptions) -> None:
    """A step of TinyGPT's source with only its imports changed, against eager PyTorch."""
    for name, shape in STANDARD_SHAPES.items():
        if options.is_selected(name):
            cases = {
                "minigpt": BenchmarkCase("pytorch_source_impl.prepare_minigpt", {"shape": shape}),
                "PyTorch": BenchmarkCase("pytorch_source_impl.prepare_pytorch", {"shape": shape}),
            }
            results = run_benchmark(cases, options.round_count, LOSS_TOLERANCE)
            print_comparison(f"TinyGPT's source, {name}", results, ["PyTorch"], 1.2)
            print_peak_memory(results, list(cases))
