"""Kill a run at random times, resume it each time, and compare it with an uninterrupted run.

In full:
    python -m tests.training.crash_recovery 50 mutanabbi --layers 2 --width 32 --batch-size 8 \\
        --steps 1000 --eval-every 5 --dropout 0.1
"""

import random
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import minigpt
from tests.training.helpers import list_filenames, read_run_artifacts


def check_crash_recovery(kill_count, arguments, directory, env=None):
    """Return the number of kills that came before the end of the run.

    If `directory` has the runs `uninterrupted` and `killed` already, `arguments` extend them.
    """
    command = [sys.executable, "-m", "minigpt", "train", *arguments, "--resume", "--out"]
    uninterrupted, killed = Path(directory, "uninterrupted"), Path(directory, "killed")
    start_time = time.perf_counter()
    with _start_process([*command, uninterrupted], env) as process:
        times = [time.perf_counter() - start_time for _ in _iter_evaluations(process)]
    assert process.returncode == 0
    startup_seconds, eval_interval_seconds = times[0], (times[-1] - times[1]) / (len(times) - 2)

    generator, effective_kill_count = random.Random(0), 0
    for kill_index in range(kill_count):
        with _start_process([*command, killed], env) as process:
            if kill_index % 5 == 0:  # during startup, locking, loading or the first save
                time.sleep(startup_seconds * generator.uniform(0.3, 1.0))
            else:
                list(islice(_iter_evaluations(process), 1))
                time.sleep(eval_interval_seconds * generator.uniform(0, 2))
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        effective_kill_count += process.returncode != 0
        if (killed / "loss.csv").exists():  # the first save was completed
            minigpt.load(killed)

    subprocess.run([*command, killed], env=env, check=True, stdout=subprocess.DEVNULL)
    assert read_run_artifacts(killed) == read_run_artifacts(uninterrupted)
    assert list_filenames(killed) == list_filenames(uninterrupted)
    return effective_kill_count


def _start_process(command, env):
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE)


def _iter_evaluations(process):
    return (line for line in process.stdout if line.startswith(b"step "))


if __name__ == "__main__":
    with TemporaryDirectory() as temp_directory:
        count = check_crash_recovery(int(sys.argv[1]), sys.argv[2:], temp_directory)
    print(f"after {count} kills, the weights, optimizers and losses equal an uninterrupted run's")
