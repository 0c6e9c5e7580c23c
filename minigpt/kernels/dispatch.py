"""The kernel table: for each device and backend, an implementation of each kernel."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from minigpt.kernels.allocator import FLOAT32, Array
from minigpt.kernels.api.checks import reject_non_array
from minigpt.kernels.config import get_backend
from minigpt.kernels.graph import make_replayable, recording_graph, trace_kernel


class DispatchKey(NamedTuple):
    device: str
    backend: str


NUMPY, NUMBA = DispatchKey("cpu", "numpy"), DispatchKey("cpu", "numba")
BACKEND_PACKAGES = frozendict(
    {NUMPY: "minigpt.kernels.numpy_backend", NUMBA: "minigpt.kernels.numba_backend"}
)

KERNEL_TABLE: defaultdict[DispatchKey, dict[str, Callable[..., Any]]] = defaultdict(dict)


def register_kernel[Kernel: Callable[..., Any]](key: DispatchKey) -> Callable[[Kernel], Kernel]:
    """Add a function to the table under its name, less any leading underscore."""

    def decorate(function: Kernel) -> Kernel:
        kernel = make_replayable(function) if key == NUMPY else function
        KERNEL_TABLE[key][function.__name__.removeprefix("_")] = kernel
        return kernel

    return decorate


class KernelSet:
    """One backend's kernels as attributes. Those that it lacks are the NumPy definitions."""

    def __init__(self, key: DispatchKey, is_recording: bool) -> None:
        for source in NUMPY, key:
            import_module(BACKEND_PACKAGES[source])  # only now, since importing Numba is slow
            for name, kernel in KERNEL_TABLE[source].items():
                setattr(self, name, partial(trace_kernel, name, kernel) if is_recording else kernel)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"no kernel is registered as {name!r}")


_kernel_sets: dict[tuple[str, bool], KernelSet] = {}


def select_kernels(array: Array) -> KernelSet:
    """Return the kernels for `array`. Only float32 has compiled ones."""
    if not isinstance(array, np.ndarray):  # a NumPy scalar has a shape, but no data pointer
        reject_non_array("an operand", array)
    backend = get_backend() if array.dtype == FLOAT32 else "numpy"
    key = backend, (is_recording := recording_graph.get() is not None)
    try:
        return _kernel_sets[key]
    except KeyError:
        pass
    return _kernel_sets.setdefault(key, KernelSet(DispatchKey("cpu", backend), is_recording))
