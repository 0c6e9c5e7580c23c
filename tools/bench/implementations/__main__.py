"""The worker process of one case: it measures a round for each stdin line, and replies in JSON."""

import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

from tools.bench.implementations import PreparedBenchmark

MIN_ROUND_SECONDS = 0.4


def measure_round(benchmark: PreparedBenchmark) -> float:
    """Return the median seconds per iteration. If there are several, the first is a warm-up."""
    durations: list[float] = []
    round_start = perf_counter()
    while (start := perf_counter()) - round_start < MIN_ROUND_SECONDS:
        result = benchmark.run()
        durations.append(result if isinstance(result, float) else perf_counter() - start)
    return median(durations[1:] or durations)


def get_peak_megabytes() -> float | None:
    """Return the peak resident set size, or None on a system without /proc."""
    status_path = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    return int(match[1]) / 1024 if match else None


def main(implementation: str, kwargs_json: str) -> None:
    reply_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect stdout, so that a library's output cannot be read as a reply
    module_name, function_name = implementation.split(".")
    prepare = getattr(import_module(f"{__package__}.{module_name}"), function_name)
    benchmark = prepare(**json.loads(kwargs_json))
    print(json.dumps(benchmark.output), file=reply_file, flush=True)
    for _ in sys.stdin:
        reply = {"seconds": measure_round(benchmark), "peak_megabytes": get_peak_megabytes()}
        print(json.dumps(reply), file=reply_file, flush=True)


main(*sys.argv[1:])
