"""The parallel efficiency of training over single-threaded MPI ranks: python -m tools.scaling

It times the steps of `minigpt.train` on one rank and on several, in alternating rounds.
"""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import typer

import minigpt
from minigpt.training import Event, Started, Step

WARMUP_STEPS = 5


class Measurement(NamedTuple):
    step_seconds: float
    final_loss: float
    parameter_count: int


def main(
    ranks: int = 2,
    preset: str = "tinygpt",
    recipe: str = "tuned",
    steps: Annotated[int, typer.Option(min=WARMUP_STEPS + 2)] = 40,
    rounds: int = 3,
    worker: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Print the step time on one rank and on several, and the parallel efficiency."""
    if worker:
        _run_worker(preset, recipe, steps)
        return
    arguments = [f"--preset={preset}", f"--recipe={recipe}", f"--steps={steps}"]
    pairs = [
        (_launch_workers(1, arguments), _launch_workers(ranks, arguments)) for _ in range(rounds)
    ]
    for rank_count, measurements in zip((1, ranks), zip(*pairs, strict=True), strict=True):
        milliseconds = 1000 * median(measurement.step_seconds for measurement in measurements)
        loss = measurements[0].final_loss
        print(f"{rank_count} x 1 thread: {milliseconds:.1f} ms per step, loss {loss:.6f}")
    print(f"gradients: {4 * pairs[0][0].parameter_count / 1e6:.1f} MB")
    efficiencies = [
        serial.step_seconds / (ranks * parallel.step_seconds) for serial, parallel in pairs
    ]
    print(
        f"parallel efficiency on {ranks} ranks: {median(efficiencies):.0%} "
        f"({min(efficiencies):.0%} to {max(efficiencies):.0%})"
    )


def _launch_workers(rank_count: int, arguments: list[str]) -> Measurement:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [launcher, "-n", str(rank_count), sys.executable, "-m", "tools.scaling", "--worker"]
    env = os.environ | {"MINIGPT_NUM_THREADS": "1"}
    return Measurement(**json.loads(subprocess.check_output([*command, *arguments], env=env)))


def _run_worker(preset: str, recipe: str, steps: int) -> None:
    """Train, and print a `Measurement` as JSON on rank 0, the only rank that receives events."""
    events: list[Event] = []
    with TemporaryDirectory() as output_directory:
        minigpt.train(
            "python-docs",
            output_directory,
            preset=preset,
            recipe=recipe,
            steps=steps,
            on_event=events.append,
        )
    if step_events := [event for event in events if isinstance(event, Step)][WARMUP_STEPS:]:
        measurement = Measurement(
            # The median excludes the steps that also sample text or write a checkpoint.
            step_seconds=median(b.seconds - a.seconds for a, b in pairwise(step_events)),
            final_loss=step_events[-1].loss,
            parameter_count=next(e.parameters for e in events if isinstance(e, Started)),
        )
        print(json.dumps(measurement._asdict()))


if __name__ == "__main__":
    typer.run(main)
