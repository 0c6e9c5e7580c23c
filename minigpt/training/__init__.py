"""Training. The loop is in `trainer.py`, and `api.py` sets up a run around it."""

from minigpt.training.api import train
from minigpt.training.config import TrainingConfig
from minigpt.training.distributed import get_mpi_rank
from minigpt.training.events import (
    Baseline,
    Diverged,
    Evaluation,
    Event,
    Finished,
    Interrupted,
    Sample,
    Started,
    Step,
)
from minigpt.training.recipes import Recipe

__all__ = [
    "Baseline",
    "Diverged",
    "Evaluation",
    "Event",
    "Finished",
    "Interrupted",
    "Recipe",
    "Sample",
    "Started",
    "Step",
    "TrainingConfig",
    "get_mpi_rank",
    "train",
]
