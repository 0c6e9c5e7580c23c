"""Data-parallel training, on one host."""

import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

import minigpt
from minigpt import kernels
from minigpt.training import Interrupted, Step, callbacks, distributed, trainer
from minigpt.training.distributed import ProcessGroup
from tests.training.helpers import (
    RUN_FILENAMES,
    create_base_lm,
    format_flags,
    list_filenames,
    make_records,
    make_signal_sender,
    read_losses,
    read_val_losses,
    resume_run,
    train,
    write_file,
    write_records,
)

pytestmark = pytest.mark.usefixtures("workdir")

COMMAND = "-m", "minigpt", "train", "story.txt", "--out=run"


@pytest.fixture
def mpiexec(child_env):
    """A function that starts Python on several ranks, with the NumPy backend for a fast start."""
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not (launcher and find_spec("mpi4py")):
        pytest.skip('needs MPI: pip install ".[mpi]"')
    env = child_env | {"MINIGPT_BACKEND": "numpy", "MINIGPT_NUM_THREADS": ""}
    jobs = []

    def start_job(ranks, *arguments):
        command = [launcher, "-n", str(ranks), sys.executable, *arguments]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        jobs.append(subprocess.Popen(command, env=env, encoding="utf-8", **pipes))
        return jobs[-1]

    with kernels.use_backend("numpy"):  # so that `auto` is float32 in this process too
        yield start_job
    for job in jobs:
        with job:
            job.kill()


def wait_for_job(job):
    out, stderr = job.communicate(timeout=120)
    return job.returncode, out, stderr


def assert_same_losses(actual_directory, expected_directory):
    numbers = [
        [float(cell or 0) for row in read_losses(directory) for cell in row]
        for directory in (actual_directory, expected_directory)
    ]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize(("rows", "batch_size"), [(1, 1), (5, 5), (12, 4), (100, 7)])
def test_get_micro_batches_assigns_batch_row_to_one_rank(size, rows, batch_size):
    assigned_rows = []
    for rank in range(size):
        group = ProcessGroup()
        group.rank, group.world_size = rank, size
        micro_batches = [
            range(rows)[rows_slice] for rows_slice in group.get_micro_batches(rows, batch_size)
        ]
        assert all(0 < len(batch) <= -(-batch_size // size) for batch in micro_batches)
        assigned_rows += [row for batch in micro_batches for row in batch]
    assert assigned_rows == list(range(rows))


def test_get_mpi_rank_imports_mpi_only_under_mpiexec(cli):
    write_file("mpi4py.py", "raise ImportError")  # `python -m` looks in the working directory first
    arguments = "train", "story.txt", *format_flags(steps=1)
    result = cli(*arguments, env={"PMI_SIZE": "2", "PMI_RANK": "0"})
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'pip install ".[mpi]"' in result.stderr
    assert not Path("runs").exists()
    write_file("mpi4py.py", "raise SystemExit(9)")
    assert cli(*arguments, env={"MINIGPT_BACKEND": "numpy"}).returncode == 0


SRUN_PMIX = frozendict(SLURM_STEP_NUM_TASKS="4", PMIX_RANK="1")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, 1),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 1),  # srun --mpi=none
        (SRUN_PMIX, 4),
        (SRUN_PMIX | {"PMI_SIZE": "2"}, 2),
        (SRUN_PMIX | {"OMPI_COMM_WORLD_SIZE": "1"}, 1),
    ],
)
def test_launcher_world_size_comes_from_innermost_launcher(monkeypatch, env, expected):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert distributed._get_launcher_world_size() == expected


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.skipif(not find_spec("mpi4py"), reason='needs MPI: pip install ".[mpi]"')
def test_get_mpi_rank_rejects_pmix_with_mpich_package(cli):
    result = cli("train", "story.txt", env=dict(SRUN_PMIX))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip uninstall mpich" in result.stderr


@pytest.fixture
def open_mpi(monkeypatch, restore_thread_count):
    """The environment of a single rank under Open MPI's mpiexec."""
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")


@pytest.mark.parametrize(
    ("bound_count", "local_world_size", "expected_count"), [(1, 1, 8), (1, 2, 8), (4, 2, 4)]
)
def test_init_process_group_unbinds_ranks_that_leave_cores_idle(
    open_mpi, monkeypatch, bound_count, local_world_size, expected_count
):
    cpu_sets = {0: set(range(bound_count)), os.getppid(): set(range(8))}
    monkeypatch.setattr(os, "sched_getaffinity", cpu_sets.get, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", cpu_sets.__setitem__, raising=False)
    monkeypatch.setattr(kernels, "get_cpu_count", lambda: len(cpu_sets[0]))
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", str(local_world_size))
    monkeypatch.delenv("MINIGPT_NUM_THREADS", raising=False)
    kernels.set_num_threads(bound_count)
    distributed.init_process_group()
    assert cpu_sets[0] == set(range(expected_count))
    assert kernels.get_num_threads() == 8 // local_world_size


def test_open_mpi_run_is_saved_before_its_last_evaluation(open_mpi, monkeypatch):
    def stop_at_step_3(event):
        if isinstance(event, Step) and event.step == 3:
            signal.raise_signal(signal.SIGTERM)
            patch.setattr(trainer, "evaluate", lambda *_: sys.exit("SIGKILL"))

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        train(on_event=stop_at_step_3)
    assert resume_run() == 3


@pytest.mark.parametrize(("time_fraction", "expected_step"), [(1e9, 2), (1e-9, 0)])
def test_open_mpi_run_is_saved_as_often_as_its_cost_allows(
    open_mpi, monkeypatch, time_fraction, expected_step
):
    monkeypatch.setattr(callbacks, "SHORT_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(callbacks, "MAX_SAVE_TIME_FRACTION", time_fraction)
    with pytest.raises(SystemExit):
        train(on_event=lambda event: isinstance(event, Step) and event.step == 3 and sys.exit())
    assert resume_run() == expected_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, {"batch_size": 5, "grad_accum": 3}), (3, {"batch_size": 2})]
)
def test_mpi_run_equals_single_process(mpiexec, ranks, options):
    status, out, stderr = wait_for_job(
        mpiexec(ranks, *COMMAND, *format_flags(dropout=0.2, **options))
    )
    assert status == 0, stderr
    train("single", dropout=0.2, **options)
    assert_same_losses("run", "single")
    assert list_filenames("run") == RUN_FILENAMES
    assert f"{ranks} ranks" in out
    assert out.count("parameters") == out.count("step 12:") == stderr.count("trained in") == 1


@pytest.mark.slow
def test_mpi_lora_run_on_records_equals_single_process(mpiexec):
    create_base_lm().save("base")
    write_records("pairs.jsonl", make_records())
    options = {"init": "base", "lora_rank": 2, "steps": 8, "batch_size": 7, "dropout": 0.2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    status, _, stderr = wait_for_job(mpiexec(3, *COMMAND[:3], "pairs.jsonl", "--out=run", *flags))
    assert status == 0, stderr
    minigpt.train("pairs.jsonl", "single", **options)
    assert_same_losses("run", "single")


@pytest.mark.slow
def test_mpi_error_is_printed_once(mpiexec):
    status, out, stderr = wait_for_job(mpiexec(2, *COMMAND, "--steps=0"))
    assert (status, out) == (1, "")
    assert stderr.splitlines() == ["minigpt: --steps must be an integer >= 1, got 0"]


@pytest.mark.slow
def test_mpi_signal_stops_all_ranks_and_saves(mpiexec):
    job = mpiexec(2, *COMMAND, *format_flags(steps=10**6, eval_every=10**6))
    assert any(line.startswith("step 0") for line in job.stdout)
    job.send_signal(signal.SIGTERM)
    _, _, stderr = wait_for_job(job)
    assert stderr.count("--resume") == 1
    assert len(read_losses("run")) == 2  # all ranks evaluate the last step
    assert list_filenames("run") == RUN_FILENAMES


FAILING_SCRIPT = """
import os, signal, minigpt
from minigpt import kernels
from minigpt.training.data import TokenDataset

def get_batch(dataset, config, step, sampling, get_batch=TokenDataset.get_batch):
    if step == 9 and os.environ["PMI_RANK"] == "{rank}":
        assert kernels.get_num_threads() == max(kernels.get_cpu_count() // 2, 1), "too many threads"
        {failure}
    return get_batch(dataset, config, step, sampling)

TokenDataset.get_batch = get_batch
minigpt.train("story.txt", "run", resume=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "failure"), [(0, "1 / 0"), (1, "1 / 0"), (1, "signal.raise_signal(signal.SIGKILL)")]
)
def test_mpi_rank_failure_ends_job_and_run_resumes(mpiexec, rank, failure):
    train("single")
    with pytest.raises(Interrupted):
        train(on_event=make_signal_sender(2))
    status, _, stderr = wait_for_job(
        mpiexec(2, "-c", FAILING_SCRIPT.format(rank=rank, failure=failure))
    )
    assert status != 0
    assert "AssertionError" not in stderr
    with FileLock("run/.minigpt.lock", timeout=60):  # mpiexec can end before rank 0 has
        assert len(read_val_losses("run")) == 3  # steps 0, 4 and 8
    minigpt.load("run")
    train(resume=True)
    assert_same_losses("run", "single")
