"""The state of a run in memory: its config, model, optimizers and metrics."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import cast

from minigpt import functional as F
from minigpt import kernels, nn
from minigpt.autograd import Tensor
from minigpt.kernels import Array
from minigpt.language_model import LanguageModel
from minigpt.models import CausalLM, ModelConfig
from minigpt.text import Tokenizer
from minigpt.training.arguments import Options
from minigpt.training.config import TrainingConfig
from minigpt.training.events import Evaluation, Sample
from minigpt.training.initialization import get_exportable_config, get_model_config, set_dropout
from minigpt.training.recipes import Recipe


@dataclass
class TrainMetrics:
    seconds: float = 0.0
    step_losses: list[float] = field(default_factory=list)  # the training loss of each step
    evaluations: list[Evaluation] = field(default_factory=list)  # the scheduled ones
    best_index: int = 0  # in `evaluations`
    best_estimate: float = math.inf  # the best model's loss on the tokens of an early evaluation
    best_val_loss: float | None = None  # its loss on those of the last, if its row is an estimate
    # An interrupted run evaluates its current step. The next step discards the result, so that the
    # resumed run equals an uninterrupted one.
    interrupt_evaluation: Evaluation | None = None
    samples: list[Sample] = field(default_factory=list)
    baselines: dict[str, float] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.step_losses)

    @property
    def best(self) -> Evaluation:
        return self.evaluations[self.best_index]

    @property
    def all_evaluations(self) -> list[Evaluation]:
        return self.evaluations + ([self.interrupt_evaluation] if self.interrupt_evaluation else [])

    @property
    def current_evaluation(self) -> Evaluation | None:
        """The evaluation of the current weights, if they have one."""
        latest = self.interrupt_evaluation or self.evaluations[-1]
        return latest if latest.step == self.step else None

    def has_improved(self, config: TrainingConfig) -> bool:
        """Return whether the best or the interrupted model has a lower loss than that of step 0."""
        if self.best.step and not config.keep_last:
            return True
        loss = (
            self.interrupt_evaluation.val_loss if self.interrupt_evaluation else self.best_estimate
        )
        return loss < self.evaluations[0].val_loss

    def select_evaluation(self, config: TrainingConfig) -> Evaluation:
        """Return the evaluation of the model that the run delivers: by default the best so far.

        Step 0 is a candidate only with `init`. Otherwise the last weights take its place.
        """
        best, current = self.best, self.current_evaluation
        if current is None:
            return best
        is_better = current is self.interrupt_evaluation and current.val_loss < self.best_estimate
        is_best_untrained = best.step == 0 and config.init is None
        return current if is_better or is_best_untrained or config.keep_last else best

    def get_val_loss(self, evaluation: Evaluation) -> float:
        """Return the loss of the model of `evaluation`, on the most tokens that it was run on."""
        if evaluation == self.best and self.best_val_loss is not None:
            return self.best_val_loss
        return evaluation.val_loss

    def start_timer(self) -> None:
        self._start_time = time.perf_counter() - self.seconds

    def add_step(self, loss: float) -> None:
        self.step_losses.append(loss)
        self.seconds, self.interrupt_evaluation = time.perf_counter() - self._start_time, None

    def create_evaluation(self, val_loss: float, is_estimate: bool) -> Evaluation:
        train_loss = fmean(self.step_losses[self.evaluations[-1].step :]) if self.step else None
        self.seconds = time.perf_counter() - self._start_time
        return Evaluation(self.step, train_loss, val_loss, self.seconds, is_estimate)


@dataclass
class RunOrigin:
    """What a run began with, apart from its config."""

    command: str = ""  # repeats the run
    options: Options = frozendict()  # those that the caller set, which an extension keeps
    corpus: str | None = None  # its path or name; None if it was in memory
    text_checksums: Mapping[str, str] = frozendict()
    val_bytes_per_token: float | None = None  # converts a loss to bits per byte
    base_name: str | None = None  # with LoRA: the frozen model's absolute path or hub id
    base_checksum: str | None = None


@dataclass
class TrainState:
    """There is no random state: batches and dropout masks depend on the seed and the step."""

    config: TrainingConfig
    recipe: Recipe
    tokenizer: Tokenizer
    model: nn.Module
    origin: RunOrigin = field(default_factory=RunOrigin)
    metrics: TrainMetrics = field(default_factory=TrainMetrics)

    def __post_init__(self) -> None:
        self.model.train().zero_grad()  # the caller's model may hold gradients
        self.trainable_parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.dropout_modules = nn.find_dropout_modules(self.model)
        self.optimizers = self.recipe.optimizers(self.model)
        self.best_weights = {
            name: kernels.zeros(weight.shape, weight.dtype)
            for name, weight in self.get_weights().items()
        }

    @property
    def exportable_config(self) -> ModelConfig | None:
        """None unless the model, without its LoRA layers, is an unmodified architecture."""
        return get_model_config(self.model) if self._is_exportable else None

    @cached_property
    def _is_exportable(self) -> bool:
        return bool(self.config.lora_rank or get_exportable_config(self.model))

    @cached_property
    def precision(self) -> str:
        """That of the run, or float32 where it could only be emulated."""
        is_native = self.config.precision in kernels.list_native_precisions()
        return self.config.precision if is_native else "float32"

    def compute_loss(self, ids: Array, targets: Array) -> Tensor:
        """Return the model's own `loss` if it has one, or else the cross-entropy of its logits."""
        if compute_own_loss := getattr(self.model, "loss", None):
            return cast("Tensor", compute_own_loss(ids, targets))
        return F.cross_entropy(self.model(ids), targets)

    def create_language_model(self, model: nn.Module) -> LanguageModel:
        context = None if isinstance(model, CausalLM) else self.config.context
        return LanguageModel(model, self.tokenizer, context)

    def set_learning_rates(self, step: int) -> None:
        self.recipe.set_rates(self.optimizers, step, self.config.steps)

    def set_schedule(self, config: TrainingConfig, recipe: Recipe) -> None:
        """Adopt the hyperparameters of another number of steps. The optimizers keep their state."""
        self.config, self.recipe = config, recipe
        old_optimizers, self.optimizers = self.optimizers, recipe.optimizers(self.model)
        for optimizer, old_optimizer in zip(self.optimizers, old_optimizers, strict=True):
            for parameter, state in optimizer.state.items():  # `whitening` may have changed
                state |= {k: v for k, v in old_optimizer.state[parameter].items() if k in state}
        if config.dropout is not None:
            set_dropout(self.model, config.dropout)

    def mark_as_best(self, estimate: float) -> None:
        """Make the latest scheduled evaluation the best, and copy its weights."""
        metrics = self.metrics
        metrics.best_index, metrics.best_estimate = len(metrics.evaluations) - 1, estimate
        self.snapshot_best_weights()

    @property
    def has_improved(self) -> bool:
        return self.metrics.has_improved(self.config)

    def select_evaluation(self) -> Evaluation:
        return self.metrics.select_evaluation(self.config)

    def restore_best_weights(self) -> None:
        for name, weight in self._iter_weights():
            weight.data[...] = self.best_weights[name]
            weight.version.count += 1

    def snapshot_best_weights(self) -> None:
        for name, weight in self.get_weights().items():
            self.best_weights[name][...] = weight

    @contextmanager
    def use_weights(self, evaluation: Evaluation) -> Iterator[None]:
        """Bind the weights of the current or the best `evaluation` to the model, without a copy."""
        current_weights = self.get_weights()
        if evaluation.step != self.metrics.step:
            self._bind_weights(self.best_weights)
        try:
            yield
        finally:
            self._bind_weights(current_weights)

    def get_weights(self) -> dict[str, Array]:
        """Return the live arrays of the parameters and the buffers, except LoRA's frozen ones."""
        return {name: tensor.data for name, tensor in self._iter_weights()}

    def _bind_weights(self, weights: Mapping[str, Array]) -> None:
        for name, tensor in self._iter_weights():
            tensor.data = weights[name]

    def _iter_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.model.named_weights():
            if isinstance(weight, Tensor) and (weight.requires_grad or not self.config.lora_rank):
                yield name, weight
