"""Data-parallel training: a process group of one process, or of several under an MPI launcher.

Each rank holds the whole model and takes a shard of every batch. An all-reduce sums the gradients,
so all ranks apply the same update. Only rank 0 reads, writes and reports.
"""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, compress
from typing import Any

lazy import mpi4py
lazy from mpi4py import MPI
lazy from mpi4py.run import set_abort_status
lazy from mpi4py.util import pkl5

from minigpt import kernels
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.kernels.config import MAX_THREADS
from minigpt.training.events import Diverged, Interrupted
from minigpt.training.signals import STOP_SIGNALS, DeferredSignalHandler

logger = logging.getLogger(__name__)


class ProcessGroup:
    """A single process, for which every collective operation is the identity."""

    rank, world_size, local_world_size = 0, 1, 1

    def __init__(self, signal_handler: DeferredSignalHandler | None = None) -> None:
        self.signal_handler = signal_handler or DeferredSignalHandler()
        # Open MPI follows SIGTERM with SIGKILL within a second, which may be too soon to save.
        self.has_grace_period = not _is_open_mpi()

    @property
    def stop_signal(self) -> int:
        """The stop signal that all ranks have agreed on, or 0."""
        return self.signal_handler.received_signal

    def get_micro_batches(self, row_count: int, batch_size: int) -> list[slice]:
        """Return this rank's shard of the rows, in slices of its shard of `batch_size`."""
        start = row_count * self.rank // self.world_size
        end = row_count * (self.rank + 1) // self.world_size
        size = -(-batch_size // self.world_size)
        return [slice(row, min(row + size, end)) for row in range(start, end, size)]

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's `value` on every rank. If rank 0 fails before this call, all ranks do."""
        return value

    def all_reduce_sum(self, value: float) -> float:
        return value

    def all_reduce_gradients(self, parameters: Sequence[Tensor], loss: float) -> float:
        """Replace each gradient by its sum over the ranks, and return the sum of the losses."""
        return loss

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """End the whole job if this rank raises, so that no rank blocks waiting for it."""
        yield


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        super().__init__()
        self._communicator = pkl5.Intracomm(MPI.COMM_WORLD)  # also sends objects above 2 GB
        self.rank, self.world_size = self._communicator.rank, self._communicator.size
        host = MPI.Get_processor_name()
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        placements = self._communicator.allgather((host, affinity))
        self.local_world_size = sum(other_host == host for other_host, _ in placements)
        # A launcher may bind each rank to its own cores.
        self._ranks_per_cpu_set = placements.count((host, affinity))
        self._flat_buffer: Array | None = None
        self._grad_views: list[Array] = []
        self._stop_signal = 0
        self._has_started = self._has_received_error = False

    @property
    def stop_signal(self) -> int:
        return self._stop_signal

    def broadcast(self, value: Any = None) -> Any:
        value = self._communicator.bcast(value)
        if isinstance(value, MinigptError):
            self._has_received_error = True
            raise value
        self._has_started = True
        return value

    def all_reduce_sum(self, value: float) -> float:
        return math.fsum(self._communicator.allgather(value))

    def all_reduce_gradients(self, parameters: Sequence[Tensor], loss: float) -> float:
        """One all-reduce carries the gradients, then the loss, signal flags and gradient flags."""
        signal_flags = [self.signal_handler.received_signal == n for n in STOP_SIGNALS]
        control_values = [loss, *signal_flags, *(p.grad is not None for p in parameters)]
        if self._flat_buffer is None:
            *offsets, size = accumulate((p.data.size for p in parameters), initial=0)
            self._flat_buffer = kernels.zeros((size + len(control_values),), parameters[0].dtype)
            self._grad_views = [
                self._flat_buffer[offset : offset + p.data.size].reshape(p.shape)
                for offset, p in zip(offsets, parameters, strict=True)
            ]
        for parameter, view in zip(parameters, self._grad_views, strict=True):
            view[...] = 0 if parameter.grad is None else parameter.grad
        self._flat_buffer[-len(control_values) :] = control_values

        self._communicator.Allreduce(MPI.IN_PLACE, self._flat_buffer)

        loss, *flags = self._flat_buffer[-len(control_values) :].tolist()
        self._stop_signal = next(compress(STOP_SIGNALS, flags), 0)
        grad_flags = flags[len(STOP_SIGNALS) :]
        for parameter, view, has_grad in zip(parameters, self._grad_views, grad_flags, strict=True):
            parameter.grad = view if has_grad else None
        return float(loss)

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            _share_cpus(self._ranks_per_cpu_set)
            yield
        except Diverged, Interrupted:  # all ranks raise these at the same step
            raise
        except BaseException as error:
            if self.rank == 0 and not self._has_started:  # the other ranks block in `broadcast`
                self._communicator.bcast(MinigptError(f"rank 0 could not start: {error}"))
            elif not self._has_received_error:
                set_abort_status(error if isinstance(error, KeyboardInterrupt) else 1)
                if self.rank:
                    logger.error("rank %d failed: %r", self.rank, error)
            raise


def init_process_group() -> ProcessGroup:
    if _is_open_mpi():
        _remove_cpu_binding()
    return ProcessGroup() if get_mpi_rank() is None else MpiProcessGroup()


def get_mpi_rank() -> int | None:
    """Return the rank in a job of several processes, or else None without importing MPI."""
    if (world_size := _get_launcher_world_size()) == 1:
        return None
    try:
        mpi4py.rc(initialize=False, finalize=True)  # a mismatch would abort inside the import
        library_version = MPI.Get_library_version()
    except ImportError, RuntimeError:  # mpi4py or its MPI library is missing
        raise MinigptError(
            f"training on {world_size} ranks needs MPI; in the minigpt checkout, run: "
            'pip install ".[mpi]"' + (", and install Microsoft MPI" if os.name == "nt" else "")
        ) from None
    if "pypi.org/p/mpich" in library_version and "PMI_SIZE" not in os.environ:
        raise MinigptError(
            "this launcher uses PMIx, which the mpich package lacks; use that package's mpiexec or "
            "srun --mpi=pmi2, or let mpi4py load the system's MPI with: pip uninstall mpich"
        )
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size != world_size:
        raise MinigptError(
            f"the launcher started {world_size} ranks, but mpi4py's {MPI.get_vendor()[0]} sees "
            f"{MPI.COMM_WORLD.size}; use the mpiexec of that MPI"
        )
    return int(MPI.COMM_WORLD.rank)


def _get_launcher_world_size() -> int:
    """`mpiexec` takes precedence, since it may run inside a step of Slurm."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]  # the second is also set by `srun --mpi=pmi2`
    if "PMIX_RANK" in os.environ:  # `srun --mpi=pmix`; without it, the tasks cannot communicate
        names.append("SLURM_STEP_NUM_TASKS")
    return int(next(filter(None, map(os.environ.get, names)), 1))


def _is_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def _remove_cpu_binding() -> None:
    """Use all of the launcher's cores if its binding leaves some idle.

    Open MPI binds each rank of a small job to one core, as it expects no threads.
    """
    if not hasattr(os, "sched_setaffinity"):  # only Linux binds
        return
    launcher_cpus = os.sched_getaffinity(os.getppid())
    local_world_size = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    if len(os.sched_getaffinity(0)) * local_world_size < len(launcher_cpus):
        os.sched_setaffinity(0, launcher_cpus)
        _share_cpus(local_world_size)


def _share_cpus(rank_count: int) -> None:
    if not os.environ.get("MINIGPT_NUM_THREADS"):
        thread_count = max(kernels.get_cpu_count() // rank_count, 1)
        kernels.set_num_threads(min(thread_count, MAX_THREADS))
