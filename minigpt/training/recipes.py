"""Recipes: weight initialization, optimizers, hyperparameters and the learning-rate schedule."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.models import CausalLM, create_meta_model, get_architecture
from minigpt.optim import AdamW, Muon, Optimizer, ParamGroup, WhitenedMuon
from minigpt.training.finetuning import get_full_finetuning_lr
from minigpt.validation import (
    reject_value,
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
)

RECIPES = ("tuned", "classic")
MAX_WHITENING_EPOCHS = 2  # beyond 3, whitening overfits
MAX_WHITENING_HIDDEN_SIZE = 256  # the largest that it was tested on
# These hold the previous-token heads. Other architectures have no such names.
GPT2_LR_SCALES = frozendict({"wpe.weight": 0.2, "c_attn.weight": 0.5})


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run. The defaults are the `classic` recipe."""

    start: str = "textbook"  # the initialization: the constructor's, or "quick" for `tuned`'s
    windows: str = "random"  # sequence sampling: independent, or "even" for low discrepancy
    dropout: float = 0.0
    clip: float = 1.0  # the maximum gradient norm; math.inf disables clipping

    lr: float = 1e-3  # AdamW's peak learning rate
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1  # AdamW's, on matrices and embeddings only

    muon_ratio: float = 0.0  # Muon's learning rate over `lr`; at 0, AdamW updates all parameters
    momentum: float = 0.95
    muon_decay: float = 0.0
    whitening: bool = False  # whether Muon is `WhitenedMuon`
    lr_scales: Mapping[str, float] = frozendict()  # by the end of a parameter's name

    warmup: int = 100  # in steps
    cooldown: float = 1.0  # the final fraction of the remaining steps, in which `lr` decays
    schedule: str = "cosine"  # the shape of the decay, or "linear"
    floor: float = 0.1  # the final learning rate over `lr`

    def __post_init__(self) -> None:
        validate_choice("start", self.start, ("textbook", "quick"))
        validate_choice("windows", self.windows, ("random", "even"))
        validate_choice("schedule", self.schedule, ("cosine", "linear"))
        validate_float("clip", self.clip, interval="(]")
        validate_float("lr", self.lr, interval="()")
        for name in "dropout", "beta1", "beta2", "momentum":
            validate_float(name, getattr(self, name), maximum=1)
        for name in "cooldown", "floor":
            validate_float(name, getattr(self, name), maximum=1, interval="[]")
        for name in "weight_decay", "muon_ratio", "muon_decay", "warmup":
            validate_float(name, getattr(self, name))
        validate_bool("whitening", self.whitening)
        scales = self.lr_scales
        if not (isinstance(scales, Mapping) and all(isinstance(name, str) for name in scales)):
            reject_value("lr_scales", scales, "a mapping from parameter names to factors")
        scales = {name: validate_float(f"lr_scales[{name!r}]", x) for name, x in scales.items()}
        object.__setattr__(self, "lr_scales", frozendict(scales))

    def initialize(self, model: nn.Module, seed: int) -> None:
        """Apply `start` to the trainable weights of a `CausalLM`. Other modules are unchanged."""
        if self.start == "textbook" or not isinstance(model, CausalLM):
            return
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        for name, parameter in create_meta_model(model.config).named_parameters():
            if shapes.get(name) != parameter.shape:
                raise MinigptError(
                    f"start='quick' needs the parameter {name} of shape {parameter.shape}; "
                    "call initialize before modifying the model, or use start='textbook'"
                )
        frozen_weights = {p: p.data.copy() for p in model.parameters() if not p.requires_grad}
        get_architecture(model.config.model_type).initialize_tuned(model, seed)
        for parameter, weight in frozen_weights.items():
            parameter.data[...] = weight

    def optimizers(self, model: nn.Module) -> list[Optimizer]:
        """Return AdamW and, unless `muon_ratio` is 0, Muon for the weights of linear layers."""
        for ending in self.lr_scales.keys() - GPT2_LR_SCALES.keys():
            if not any(_has_ending(name, ending) for name, _ in model.named_parameters()):
                raise MinigptError(f"lr_scales has {ending!r}, but no parameter's name ends so")
        linears = [module for _, module in model.named_modules() if isinstance(module, nn.Linear)]
        linear_weights = {linear.weight for linear in linears} if self.muon_ratio else set()
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        muon_parameters = {name: p for name, p in parameters.items() if p in linear_weights}
        others = {name: p for name, p in parameters.items() if p not in linear_weights}
        matrices = {name: p for name, p in others.items() if p.data.ndim > 1}
        vectors = {name: p for name, p in others.items() if p.data.ndim <= 1}
        groups = self._create_groups(matrices, self.lr, self.weight_decay)
        groups += self._create_groups(vectors, self.lr, weight_decay=0.0)
        adamw = AdamW(groups, self.lr, (self.beta1, self.beta2))
        if not muon_parameters:
            return [adamw]
        muon_class, muon_lr = WhitenedMuon if self.whitening else Muon, self.lr * self.muon_ratio
        groups = self._create_groups(muon_parameters, muon_lr, self.muon_decay)
        return [adamw, muon_class(groups, muon_lr, self.momentum, self.muon_decay)]

    def _create_groups(
        self, parameters: Mapping[str, nn.Parameter], lr: float, weight_decay: float
    ) -> list[ParamGroup]:
        """Return a group for each factor of the learning rate, and always one for 1."""
        by_scale: dict[float, list[nn.Parameter]] = {1.0: []}
        for name, parameter in parameters.items():
            scales = (x for end, x in self.lr_scales.items() if _has_ending(name, end))
            by_scale.setdefault(math.prod(scales), []).append(parameter)
        return [
            {"params": params, "lr": lr * scale, "lr_scale": scale, "weight_decay": weight_decay}
            for scale, params in by_scale.items()
        ]

    def get_lr(self, step: int, steps: int) -> float:
        """Return AdamW's learning rate at the zero-based `step` of `steps`: warmup, peak, decay."""
        if validate_int("step", step) < self.warmup:
            return self.lr * (step + 1) / self.warmup
        if step >= steps:
            return self.lr * self.floor
        decay_steps = self.cooldown * (steps - self.warmup)
        lr_factor = min((steps - step) / decay_steps, 1.0) if decay_steps else 1.0
        if self.schedule == "cosine":  # Loshchilov and Hutter, 2017
            lr_factor = (1 - math.cos(math.pi * lr_factor)) / 2
        return self.lr * (self.floor + (1 - self.floor) * lr_factor)

    def set_rates(self, optimizers: Iterable[Optimizer], step: int, steps: int) -> None:
        """Set the learning rates of `optimizers` for the zero-based `step` of `steps`."""
        lr = self.get_lr(step, steps)
        for optimizer in optimizers:
            ratio = self.muon_ratio if isinstance(optimizer, Muon) else 1
            for group in optimizer.param_groups:
                group["lr"] = lr * ratio * group.get("lr_scale", 1)


def _has_ending(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def select_recipe(
    recipe: str | Recipe,
    *,
    hidden_size: int | None,
    steps: int,
    tokens_per_step: int,
    train_token_count: int,
    is_finetuning: bool = False,
    is_initialized: bool = False,
    lr: float | None = None,
    dropout: float | None = None,
) -> Recipe:
    """Return the recipe of a run.

    Args:
        recipe: One of RECIPES, or the caller's own.
        hidden_size: That of the model, or None if it is not a `CausalLM`.
        is_finetuning: Whether the model is known to be pretrained.
        is_initialized: Whether the model comes with weights, which a named recipe must keep.
        lr: Overrides the recipe's. Muon's learning rate keeps its ratio to it.
        dropout: Overrides the recipe's.
    """
    if isinstance(recipe, Recipe):
        selected = recipe
    elif validate_choice("recipe", recipe, RECIPES) == "classic":
        selected = Recipe()
    elif hidden_size is None:
        selected = _make_adamw_recipe(3e-3, steps)
    else:
        make_recipe = _make_finetuning_recipe if is_finetuning else _make_pretraining_recipe
        selected = make_recipe(hidden_size, steps, tokens_per_step, train_token_count)
        selected = replace(selected, start="textbook") if is_initialized else selected
    selected = selected if lr is None else replace(selected, lr=lr)
    return selected if dropout is None else replace(selected, dropout=dropout)


def _make_pretraining_recipe(
    hidden_size: int, steps: int, tokens_per_step: int, train_token_count: int
) -> Recipe:
    """The constants were tuned on the `mini` preset: hidden size 96, 2,048 tokens per step."""
    steps_per_epoch = train_token_count / tokens_per_step
    epochs = steps / steps_per_epoch
    is_short = steps < 500  # gradients change quickly in a short run, so it needs less momentum

    # Lower the learning rate for a wider model, a smaller batch, more steps and more epochs.
    lr = 0.015 * min(96 / hidden_size, 4) ** 0.5 * min(tokens_per_step / 2048, 1) ** 0.5
    lr *= min(250 / steps, 1) ** 0.25 * min(30 / epochs, 1)
    muon_ratio = 2.0

    # Increase weight decay and dropout with the number of epochs to limit overfitting.
    weight_decay = 0.3 / (muon_ratio * lr * steps_per_epoch)  # a time constant of about 3 epochs
    weight_decay = round(min(max(weight_decay, 0.1), 2.0), 3)
    dropout = 0.05 * math.log2(max(epochs / 5, 1))
    recipe = Recipe(
        start="quick",
        windows="even",
        dropout=round(min(dropout, 0.4), 2),
        lr=float(f"{lr:.2g}"),
        beta1=0.7 if is_short else 0.9,
        beta2=0.95,
        weight_decay=weight_decay,
        muon_ratio=muon_ratio,
        momentum=0.85 if is_short else 0.95,
        muon_decay=weight_decay,
        warmup=steps // 100,
        cooldown=0.5,
        schedule="linear",
        floor=0.0,
    )
    if epochs > MAX_WHITENING_EPOCHS or hidden_size > MAX_WHITENING_HIDDEN_SIZE:
        return recipe
    # With little repetition, only the speed of optimization limits the loss.
    return replace(
        recipe,
        whitening=True,
        lr_scales=GPT2_LR_SCALES,
        muon_ratio=2.5,
        weight_decay=weight_decay / 2,
        muon_decay=weight_decay / 2,
        warmup=0,
    )


def _make_finetuning_recipe(
    hidden_size: int, steps: int, tokens_per_step: int, train_token_count: int
) -> Recipe:
    """The learning rate is lower beyond 3 epochs."""
    epochs = steps * tokens_per_step / train_token_count
    lr = get_full_finetuning_lr(hidden_size) * min(3 / epochs, 1)
    return _make_adamw_recipe(float(f"{lr:.2g}"), steps)


def _make_adamw_recipe(lr: float, steps: int) -> Recipe:
    return Recipe(lr=lr, warmup=min(20, steps // 10), schedule="linear", floor=0.0)
