"""The wall time of a Python process, from start to exit."""

import subprocess
import sys

from tools.bench.implementations import PreparedBenchmark


def prepare_python_process(arguments: list[str]) -> PreparedBenchmark:
    def run_process() -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    run_process()  # warms up the file system cache and the kernel cache
    return PreparedBenchmark([], run_process)
