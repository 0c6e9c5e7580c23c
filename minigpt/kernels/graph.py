"""Recording a sequence of kernel launches, to replay it without the Python code around them.

This is the idea of CUDA Graphs. A replay reads and writes the same arrays as the recording, so new
inputs are copied into those. Only kernels are recorded: an array that other code computed keeps its
recorded value. `depends_only_on` detects such an array.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, cast
from weakref import ref

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array, PrivatePool, advance_clock, get_owner, private_pool
from minigpt.kernels.config import get_num_threads

# These validate or compute in Python on the values of an array, which a replay would skip.
UNREPLAYABLE_KERNELS = ("cross_entropy_", "scatter_add_rows_")

recording_graph: ContextVar[Graph[Any] | None] = ContextVar("recording_graph", default=None)


class Graph[Output]:
    """Runs `function` once. `replay` repeats its kernels, which overwrite the arrays in `output`.

    Temporary arrays reuse each other's memory, as in an eager pass. A graph may continue a
    `previous` one: it then shares that memory, and each replay must follow one of `previous`.
    """

    def __init__(self, function: Callable[[], Output], previous: Graph[Any] | None = None) -> None:
        self.launches: list[Callable[[], object]] = []
        self.bounds_checks: dict[Hashable, Callable[[], bool]] = {}  # repeated before each replay
        self.workspace: Array = np.empty(0, np.float32)  # its own, so any thread may replay it
        self.copied_size = 0  # the elements that a replay copies from NumPy kernels' results
        self._thread_count, self._is_replayable = get_num_threads(), True
        self._pool: PrivatePool = previous._pool if previous else PrivatePool()
        # The arrays that kernels returned, and the other operands, each by the id of its owner.
        self._results: dict[int, ref[Array]] = previous._results if previous else {}
        self._inputs: dict[int, Array] = {}
        if previous:
            self.workspace = previous.workspace
        with recording_graph.set(self), private_pool.set(self._pool):
            self.output = function()
        self.record_call((self.output,), ())

    def depends_only_on(self, arrays: Iterable[Array]) -> bool:
        """Whether kernels alone compute `output` from `arrays`, so that a replay is exact."""
        return self._is_replayable and self._inputs.keys() <= {id(get_owner(x)) for x in arrays}

    def record_launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        args = self._create_aliases(args) if self._pool.references else args
        self.launches.append(partial(function, *args))

    def record_call(self, args: tuple[Any, ...], results: Any) -> None:
        for owner in _iter_owners(args):
            if (result := self._results.get(id(owner))) is None or result() is not owner:
                self._inputs[id(owner)] = owner
        for owner in _iter_owners((results,)):
            if id(owner) not in self._inputs:  # unlike `out`
                self._results[id(owner)] = ref(owner)

    def _create_aliases(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._pool.create_alias(value)
        if isinstance(value, (tuple, list)):
            return getattr(value, "_make", type(value))(map(self._create_aliases, value))
        return value

    def replay(self) -> None:
        if not self._is_replayable:
            raise MinigptError(f"a graph cannot replay {', '.join(UNREPLAYABLE_KERNELS)}")
        if get_num_threads() != self._thread_count:  # the workspace has a row for each thread
            raise MinigptError(f"this graph was recorded with {self._thread_count} threads")
        for is_in_bounds in self.bounds_checks.values():
            if not is_in_bounds():
                raise MinigptError("past_lengths exceed the cache that this graph recorded")
        for launch in self.launches:
            launch()
        advance_clock(len(self.launches))


def trace_kernel(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
    """Call `kernel`, and note its operands and results in the graph that is recording."""
    graph, results = cast(Graph[Any], recording_graph.get()), kernel(*args)
    graph._is_replayable &= name not in UNREPLAYABLE_KERNELS
    graph.record_call(args, results)
    return results


def make_replayable[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Let a graph record a function of NumPy arrays. A replay overwrites its results."""

    @wraps(kernel)
    def call(*args: Any) -> Any:
        if (graph := recording_graph.get()) is None:
            return kernel(*args)
        with recording_graph.set(None):
            results = kernel(*args)
        graph.record_launch(_replay_kernel, (kernel, args, results))
        graph.copied_size += sum(owner.size for owner in _iter_owners((results,)))
        graph.record_call(args, results)
        return results

    return cast(Kernel, call)


def _replay_kernel(kernel: Callable[..., Any], args: tuple[Any, ...], recorded: Any) -> None:
    results = kernel(*args)
    pairs = zip(recorded, results, strict=True) if type(results) is tuple else [(recorded, results)]
    for target, result in pairs:
        if target is not result:
            target[...] = result


def _iter_owners(values: Iterable[object]) -> Iterator[Array]:
    """Yield the owner of each array in nested tuples and lists."""
    for value in values:
        if isinstance(value, np.ndarray):
            yield get_owner(value)
        elif type(value) in (tuple, list):
            yield from _iter_owners(cast(Iterable[object], value))
