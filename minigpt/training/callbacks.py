"""The callbacks of the training loop: events, samples, checkpoints and the report."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import cast

from minigpt.models import CausalLM
from minigpt.report import Answer, LossPoint, Report, compute_attention_maps, measure_memorization
from minigpt.training.data import Dataset, Splits, TextSplits
from minigpt.training.distributed import ProcessGroup
from minigpt.training.events import Baseline, Evaluation, Event, Finished, Sample, Started, Step
from minigpt.training.output_directory import OutputDirectory
from minigpt.training.samples import SAMPLE_PERCENTAGES, generate_samples
from minigpt.training.sft_data import ExampleSplits
from minigpt.training.signals import SIGPIPE
from minigpt.training.state import TrainState

logger = logging.getLogger(__name__)

type EventHandler = Callable[[Event], object]

SAVE_INTERVAL_SECONDS = 240
# Where a stop may leave no time to save, the interval is as short as the cost of a save allows.
SHORT_SAVE_INTERVAL_SECONDS = 10
MAX_SAVE_TIME_FRACTION = 0.02
REPORT_INTERVAL_SECONDS = 300  # a report takes a few seconds for 100 MB of text
# A checkpoint holds the metrics of every step, so saving at every step would write a quadratic
# number of bytes. An evaluation skips its checkpoint while both of these intervals are unmet.
MIN_SAVE_INTERVAL_SECONDS = 5
MIN_SAVE_INTERVAL_FRACTION = 0.01  # of the completed steps


class TrainerCallback:
    """The hooks of the training loop. This base class serves worker ranks and the MLP baseline."""

    def on_step_end(self, state: TrainState) -> None:
        """Called at step 0 and after each step, following any evaluation."""

    def on_interrupt(self, state: TrainState) -> None:
        """Called when a signal stops the loop, following an evaluation."""


class CheckpointCallback(TrainerCallback):
    """Saves the run in `directory`, and sends its events to `on_event`."""

    def __init__(
        self,
        directory: OutputDirectory,
        state: TrainState,
        splits: Splits,
        dataset: Dataset,
        group: ProcessGroup,
        on_event: EventHandler | None,
    ) -> None:
        self.directory, self.splits, self.dataset = directory, splits, dataset
        self.group, self.on_event = group, on_event
        self.saved_step = state.metrics.step if state.metrics.evaluations else -1
        self.saved_seconds = self.reported_seconds = state.metrics.seconds
        self.save_interval_seconds: float = (
            SAVE_INTERVAL_SECONDS if group.has_grace_period else SHORT_SAVE_INTERVAL_SECONDS
        )
        self.sample_steps = {math.ceil(state.config.steps * n / 100) for n in SAMPLE_PERCENTAGES}

    def on_train_begin(self, state: TrainState) -> None:
        if state.precision != state.config.precision:
            logger.warning(
                "this processor or backend has no %s, so training runs in float32",
                state.config.precision,
            )
        size = self.dataset.size
        started = Started(
            folder=self.directory.path,
            settings=state.config,
            step=state.metrics.step,
            parameters=state.model.num_parameters(),
            vocab_size=state.tokenizer.vocab_size,
            train_tokens=size.train_tokens,
            val_tokens=size.val_tokens,
            ranks=self.group.world_size,
            tokens_per_step=size.get_tokens_per_step(state.config),
            trainable_parameters=sum(p.data.size for p in state.trainable_parameters),
            train_records=size.train_examples,
            val_records=size.val_examples,
            is_chat=isinstance(self.splits, ExampleSplits) and self.splits.has_messages,
        )
        self.emit(started, *(Baseline(*item) for item in state.metrics.baselines.items()))

    def on_step_end(self, state: TrainState) -> None:
        metrics = state.metrics
        if metrics.step:
            self.emit(Step(metrics.step, metrics.step_losses[-1], metrics.seconds))
        evaluation = metrics.current_evaluation
        events: list[Event] = [evaluation] if evaluation else []
        if metrics.step in self.sample_steps:
            metrics.samples += (samples := generate_samples(state, self.splits, self.dataset))
            events += samples
        if self._is_save_due(state):
            self._save(state)
        self.emit(*events)
        if evaluation and metrics.seconds - self.reported_seconds >= REPORT_INTERVAL_SECONDS:
            self.write_report(state, state.select_evaluation())

    def on_interrupt(self, state: TrainState) -> None:
        evaluation = state.metrics.interrupt_evaluation
        if evaluation or self.saved_step != state.metrics.step:
            self._save(state)
        self.directory.flush(state)
        if evaluation:
            self.emit(evaluation)
        _warn_unless_improved(state)

    def on_divergence(self, state: TrainState) -> None:
        if state.metrics.evaluations:
            self.directory.save_best_model(state)
            self.write_report(state, state.metrics.best)

    def on_train_end(self, state: TrainState) -> None:
        self.directory.flush(state)
        selected, seconds = state.select_evaluation(), state.metrics.seconds
        self.write_report(state, selected)
        _warn_unless_improved(state)
        val_loss = state.metrics.get_val_loss(selected)
        self.emit(Finished(self.directory.path, selected, seconds, state.has_improved, val_loss))

    def emit(self, *events: Event) -> None:
        for event in events:
            try:
                if self.on_event:
                    self.on_event(event)
            except BrokenPipeError:  # Python raises this instead of delivering SIGPIPE
                self.group.signal_handler.request_stop(SIGPIPE)

    def write_report(self, state: TrainState, selected: Evaluation) -> None:
        self.directory.write_report(build_report(state, selected, self.splits, self.dataset))
        self.reported_seconds = state.metrics.seconds

    def _is_save_due(self, state: TrainState) -> bool:
        config, metrics = state.config, state.metrics
        if metrics.step == config.steps:
            return True
        if self.directory.has_old_run:  # it stays until there is a trained model to replace it
            return state.has_improved
        seconds, steps = metrics.seconds - self.saved_seconds, metrics.step - self.saved_step
        if self.saved_step < 0 or seconds >= self.save_interval_seconds:
            return True
        if self.group.stop_signal and not self.group.has_grace_period:
            return True  # now, and again if the process outlives the evaluation
        if not metrics.current_evaluation or steps < (config.save_every or 0):
            return False
        min_steps = MIN_SAVE_INTERVAL_FRACTION * metrics.step
        return seconds >= MIN_SAVE_INTERVAL_SECONDS or steps >= min_steps

    def _save(self, state: TrainState) -> None:
        start_time = time.monotonic()
        self.directory.save(state)
        self.saved_step, self.saved_seconds = state.metrics.step, state.metrics.seconds
        if not self.group.has_grace_period:
            interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
            interval = max(interval, SHORT_SAVE_INTERVAL_SECONDS)
            self.save_interval_seconds = min(interval, SAVE_INTERVAL_SECONDS)


def build_report(
    state: TrainState, selected: Evaluation, splits: Splits, dataset: Dataset
) -> Report:
    """Describe the run so far, with the attention maps of the `selected` model."""
    metrics, model, tokenizer = state.metrics, state.model, state.tokenizer
    settings = {"parameters": model.num_parameters(), "vocabulary": tokenizer.vocab_size}
    settings |= {name: value for name, value in asdict(state.config).items() if value is not None}
    attention_maps = None
    if state.exportable_config:
        with state.use_weights(selected):
            attention_maps = compute_attention_maps(
                cast("CausalLM", model.eval()), tokenizer, dataset.preview_ids
            )
        model.train()
    samples = [sample for sample in metrics.samples if sample.expected is None]
    memorization = None
    if samples and isinstance(splits, TextSplits):
        memorization = measure_memorization(samples[-1].text, splits.train)
    return Report(
        title=splits.name,
        steps=state.config.steps,
        losses=[(row.step, row.train_loss, row.val_loss) for row in metrics.all_evaluations],
        saved=LossPoint(selected.step, metrics.get_val_loss(selected)),
        estimated_steps={row.step for row in metrics.all_evaluations if row.is_estimate},
        step_losses=metrics.step_losses,
        baselines=metrics.baselines,
        samples=[(sample.step, sample.text) for sample in samples],
        prompt=samples[-1].prompt if samples else "",
        answers=_pair_answers(metrics.samples),
        memorization=memorization,
        attention=attention_maps,
        settings=settings,
        command=state.origin.command,
        attribution=splits.attribution,
    )


def _pair_answers(samples: list[Sample]) -> list[Answer]:
    """Pair the first and the last answer to each prompt."""
    first_samples = {sample.prompt: sample for sample in reversed(samples)}
    last_samples = {sample.prompt: sample for sample in samples}
    return [
        Answer(prompt, last.expected, first_samples[prompt].text, last.text, last.step)
        for prompt, last in last_samples.items()
        if last.expected is not None
    ]


def _warn_unless_improved(state: TrainState) -> None:
    if not state.has_improved:
        outcome = "the last weights are saved"
        if state.select_evaluation().step == 0:
            outcome = "the initial model is the best, and is the one saved"
        initial_loss = state.metrics.evaluations[0].val_loss
        logger.warning(
            "validation loss did not improve on %.4f at step 0: %s", initial_loss, outcome
        )
