"""The benchmark's command line."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from minigpt import kernels
from tools.bench import evaluation, generation, input_scaling, llama, lora, pytorch_source, training
from tools.bench.runner import BenchmarkOptions

JOBS = frozendict(
    {
        "step": training.benchmark_step,
        "odd-shapes": training.benchmark_odd_shapes,
        "runtime-configs": training.benchmark_runtime_configs,
        "libraries": training.benchmark_libraries,
        "lora": lora.benchmark_lora,
        "pytorch-source": pytorch_source.benchmark_pytorch_source,
        "decode": generation.benchmark_decode,
        "decode-variants": generation.benchmark_decode_variants,
        "prefill": generation.benchmark_prefill,
        "mini-decode": generation.benchmark_mini_decode,
        "llama-step": llama.benchmark_step,
        "llama-decode": llama.benchmark_decode,
        "llama-prefill": llama.benchmark_prefill,
        "startup": generation.benchmark_startup,
        "eval": evaluation.benchmark_eval,
        "to-loss": training.benchmark_time_to_loss,
        "small-preset": training.benchmark_small_preset,
        "input-scaling": input_scaling.benchmark_input_scaling,
    }
)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.bench",
        description="Time minigpt against each installed peer. Above 1x, minigpt is faster.",
        epilog="jobs:\n" + "\n".join(f"  {name:17}{job.__doc__}" for name, job in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="*", choices=JOBS, metavar="JOB", help="default: all")
    parser.add_argument("--rounds", type=int, default=7, help="per implementation (default: 7)")
    parser.add_argument(
        "--only", action="append", default=[], help="a shape, corpus or weight dtype"
    )
    parser.add_argument(
        "--eager-only", action="store_true", help="skip torch.compile, which takes minutes"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be an integer >= 1, got {args.rounds}")
    print(f"{kernels.get_num_threads()} threads; ratio of medians (range of {args.rounds} rounds)")
    with TemporaryDirectory() as temp_directory:
        options = BenchmarkOptions(Path(temp_directory), args.rounds, args.only, args.eager_only)
        for name in args.jobs or JOBS:
            JOBS[name](options)


main()
