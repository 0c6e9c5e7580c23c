"""Choosing the steps of a run from a time budget, and extending a run to more steps."""

import logging
import time
from dataclasses import replace
from statistics import median

import numpy as np

from minigpt.errors import MinigptError
from minigpt.training.arguments import TrainArguments
from minigpt.training.config import get_eval_schedule, resolve_schedule
from minigpt.training.data import Dataset, Splits
from minigpt.training.distributed import ProcessGroup
from minigpt.training.samples import SAMPLE_PERCENTAGES, generate_samples
from minigpt.training.state import TrainState
from minigpt.training.trainer import evaluate, get_micro_batches, train_step
from minigpt.validation import format_option

logger = logging.getLogger(__name__)

TRIAL_FRACTION, MAX_TRIAL_SECONDS = 0.03, 10  # of the budget
MIN_TRIAL_STEPS = 2


@np.errstate(all="ignore")
def fit_steps_to_minutes(
    state: TrainState, splits: Splits, dataset: Dataset, world_size: int, start_time: float
) -> None:
    """Time some trial steps, undo them, and set the steps that fill the rest of `config.minutes`.

    The run then equals one that was given these steps. `start_time` is from `time.perf_counter`.
    """
    config, size = state.config, dataset.size
    budget_seconds = 60 * (config.minutes or 0)
    group = ProcessGroup()  # rank 0's shard, without communication
    group.world_size = world_size
    state.snapshot_best_weights()

    def time_step(step: int) -> float:
        """Return the seconds per token, since steps of examples differ in length."""
        start = time.perf_counter()
        micro_batches = get_micro_batches(state, dataset, group, step)
        train_step(state, micro_batches, group, step=0)
        token_count = sum(batch.ids.size for batch in micro_batches) * world_size
        return (time.perf_counter() - start) / (token_count or size.get_tokens_per_step(config))

    time_step(0)  # it may compile kernels
    trial_end = time.perf_counter() + min(TRIAL_FRACTION * budget_seconds, MAX_TRIAL_SECONDS)
    durations: list[float] = []
    while len(durations) < MIN_TRIAL_STEPS or time.perf_counter() < trial_end:
        durations.append(time_step(len(durations) + 1))
    state.restore_best_weights()
    state.optimizers = state.recipe.optimizers(state.model)

    sample_start = time.perf_counter()
    generate_samples(state, splits, dataset)
    now, token_seconds = time.perf_counter(), median(durations)
    seconds = budget_seconds - (now - start_time) - len(SAMPLE_PERCENTAGES) * (now - sample_start)
    token_budget, tokens_per_step = seconds / token_seconds, size.get_tokens_per_step(config)

    # Subtract the evaluations of a run of about this length. A forward pass is half of a LoRA step.
    steps = max(int(token_budget / tokens_per_step), 1)
    config = replace(config, steps=steps)
    config = replace(config, **get_eval_schedule(config, state.origin.options, size))
    early_tokens, last_tokens = (
        min(config.get_val_tokens(x), size.val_tokens) for x in (False, True)
    )
    eval_tokens = (steps // config.eval_every + 1) * early_tokens + last_tokens
    token_budget -= eval_tokens / (2 if config.lora_rank else 3)
    config = replace(config, steps=max(int(token_budget / tokens_per_step), 1))
    state.set_schedule(*resolve_schedule(config, state.origin.options, state.recipe, size))
    logger.info(
        "%s: %s steps, at %.3g seconds each",
        format_option("minutes", f"{config.minutes:g}"),
        *(f"{config.steps:,}", token_seconds * tokens_per_step),
    )


def get_requested_steps(arguments: TrainArguments, state: TrainState) -> int:
    """Return the total steps that a resumed run is asked for, by `steps` or by `minutes`."""
    config, metrics = state.config, state.metrics
    minutes = arguments.options.get("minutes", config.minutes)
    if minutes == config.minutes:
        steps: int = arguments.options.get("steps", config.steps)
        if steps < config.steps:
            raise MinigptError(
                f"the run has {format_option('steps', config.steps)}, but got "
                f"{format_option('steps', steps)}; omit the option to resume, or give a larger "
                "total to extend the run"
            )
        return steps
    if not metrics.step:
        raise MinigptError(
            f"the run has no step yet from which to measure its speed; omit "
            f"{format_option('minutes')}, or start again with {format_option('overwrite', True)}"
        )
    steps = int(60 * minutes / metrics.seconds * metrics.step)
    if steps <= config.steps:
        total_minutes = metrics.seconds / metrics.step * config.steps / 60
        raise MinigptError(
            f"the run's {config.steps:,} steps take {total_minutes:.3g} minutes, but got "
            f"{format_option('minutes', minutes)}; omit the option to resume, or give a larger "
            "total to extend the run"
        )
    return steps


def extend_run(arguments: TrainArguments, state: TrainState, dataset: Dataset, steps: int) -> None:
    """Give the run the hyperparameters of a new run of `steps`, from its current step on."""
    metrics, minutes = state.metrics, arguments.options.get("minutes")
    state.origin.command += "\n" + arguments.format_command(steps, resume=True)
    if metrics.step < state.config.steps:
        state.origin.command += f"  # from step {metrics.step}"
    config = replace(state.config, steps=steps, minutes=minutes, extended_at=metrics.step)
    state.set_schedule(*resolve_schedule(config, state.origin.options, state.recipe, dataset.size))

    # The evaluations may now read another subset, on which the best model has to be compared.
    metrics.interrupt_evaluation = metrics.best_val_loss = None
    with state.use_weights(metrics.best):
        metrics.best_estimate = evaluate(state, dataset, ProcessGroup())
