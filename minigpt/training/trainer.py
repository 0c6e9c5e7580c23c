"""The training loop and evaluation, for every model, with or without MPI."""

import math
from contextlib import AbstractContextManager

import numpy as np

from minigpt import kernels, nn, optim
from minigpt.autograd import no_grad
from minigpt.autograd.ops.random import rng_override
from minigpt.training.batches import MicroBatch, count_rows, count_targets, select_micro_batches
from minigpt.training.callbacks import TrainerCallback
from minigpt.training.config import TrainingConfig
from minigpt.training.data import Dataset
from minigpt.training.distributed import ProcessGroup
from minigpt.training.events import Diverged, Interrupted
from minigpt.training.state import TrainState

EVAL_BATCH_TOKENS = 2048  # the minimum, however small the training batch is
RANDOM_OPS_STREAM = 0x0B5  # separates their random numbers from others of the same seed


@np.errstate(all="ignore")  # an overflow raises `Diverged`, so NumPy need not warn
def fit(
    state: TrainState, dataset: Dataset, group: ProcessGroup, callback: TrainerCallback
) -> None:
    """Train from the step that `state` has reached to the last step."""
    config, metrics = state.config, state.metrics
    metrics.start_timer()
    if not metrics.evaluations:
        run_evaluation(state, dataset, group)
        callback.on_step_end(state)

    for step in range(metrics.step, config.steps):
        micro_batches = get_micro_batches(state, dataset, group, step)
        metrics.add_step(train_step(state, micro_batches, group, step))
        if metrics.step == config.steps or metrics.step % config.eval_every == 0:
            run_evaluation(state, dataset, group)
        callback.on_step_end(state)

        if group.stop_signal:
            if not metrics.current_evaluation:
                val_loss, is_estimate = (
                    evaluate(state, dataset, group),
                    uses_estimates(config, dataset),
                )
                metrics.interrupt_evaluation = metrics.create_evaluation(val_loss, is_estimate)
            callback.on_interrupt(state)
            raise Interrupted(group.stop_signal)


def train_step(
    state: TrainState, micro_batches: list[MicroBatch], group: ProcessGroup, step: int
) -> float:
    """Accumulate the gradient over `micro_batches` and the ranks, update, and return the loss."""
    with kernels.autocast(state.precision):
        loss = 0.0
        for ids, targets, first_row, loss_weight in micro_batches:  # [B, T] each
            nn.seed_dropout(state.dropout_modules, state.config.seed, step, first_row)
            with _seed_random_ops(state.config.seed, step, first_row):
                micro_batch_loss = state.compute_loss(ids, targets)
            micro_batch_loss.backward(loss_weight)
            loss += loss_weight * micro_batch_loss.item()
        loss = group.all_reduce_gradients(state.trainable_parameters, loss)
        grad_norm = optim.clip_grad_norm(state.trainable_parameters, state.recipe.clip)
        if not math.isfinite(loss + grad_norm):
            raise Diverged(step + 1, state.recipe.lr)

        state.set_learning_rates(step)
        for optimizer in state.optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return loss


def _seed_random_ops(seed: int, step: int, first_row: int) -> AbstractContextManager[object]:
    """Make `randn`, `minigpt.torch`'s dropout and other random ops reproducible and resumable."""
    return rng_override.set(np.random.default_rng([seed, step, RANDOM_OPS_STREAM, first_row]))


def get_micro_batches(
    state: TrainState, dataset: Dataset, group: ProcessGroup, step: int
) -> list[MicroBatch]:
    """Return this rank's shard of the rows of `step`."""
    batches = dataset.get_batches(state.config, step, state.recipe.windows)
    slices = group.get_micro_batches(count_rows(batches), state.config.batch_size)
    return select_micro_batches(batches, slices)


def evaluate(
    state: TrainState, dataset: Dataset, group: ProcessGroup, is_last: bool = False
) -> float:
    """Return the validation loss. Unless `is_last`, it may be an estimate from fewer tokens."""
    config, loss_sum, target_count = state.config, 0.0, 0
    batches = dataset.get_validation_batches(config.context, config.get_val_tokens(is_last))
    state.model.eval()
    with no_grad():
        for ids, targets in batches:
            batch_size = max(config.batch_size, EVAL_BATCH_TOKENS // ids.shape[1])
            for rows in group.get_micro_batches(len(ids), batch_size):
                loss = state.compute_loss(ids[rows], targets[rows]).item()
                loss_sum += loss * count_targets(targets[rows])
            target_count += count_targets(targets)
    state.model.train()
    val_loss = group.all_reduce_sum(loss_sum) / target_count
    if not math.isfinite(val_loss):
        raise Diverged(state.metrics.step, state.recipe.lr)
    return val_loss


def run_evaluation(state: TrainState, dataset: Dataset, group: ProcessGroup) -> None:
    """Record a scheduled evaluation. Models are only ever compared on the same tokens."""
    config, metrics = state.config, state.metrics
    is_last = metrics.step == config.steps
    val_loss = estimate = evaluate(state, dataset, group, is_last and bool(config.keep_last))
    is_best = config.keep_last or estimate < metrics.best_estimate
    is_estimate = uses_estimates(config, dataset) and not is_last
    if is_last and uses_estimates(config, dataset) and not config.keep_last:
        val_loss = evaluate(state, dataset, group, is_last=True)
        if not is_best:  # the subset favours an earlier model, so all tokens decide
            with state.use_weights(metrics.best):
                best_loss = evaluate(state, dataset, group, is_last=True)
            is_best = val_loss < best_loss
            metrics.best_val_loss = None if is_best else best_loss
    metrics.evaluations.append(metrics.create_evaluation(val_loss, is_estimate))
    if is_best:
        state.mark_as_best(estimate)


def uses_estimates(config: TrainingConfig, dataset: Dataset) -> bool:
    """Return whether the evaluations before the last read fewer tokens than the last."""
    return config.get_val_tokens(is_last=False) < min(config.val_tokens, dataset.size.val_tokens)
