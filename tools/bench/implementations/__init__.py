"""One module for each benchmarked program. Every benchmark case runs in its own process.

An implementation is a function that does all its setup and returns a `PreparedBenchmark`.
"""

from collections.abc import Callable
from typing import NamedTuple


class PreparedBenchmark(NamedTuple):
    output: list[float]  # compared with the other implementations' before any timing
    run: Callable[[], object] = lambda: None  # one iteration; a float result is its own timing
