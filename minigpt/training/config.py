"""The resolved options of a run, `TrainingConfig`, and the rules for their defaults."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minigpt import kernels, nn
from minigpt.errors import MinigptError
from minigpt.models import PRESETS, CausalLM, ModelConfig
from minigpt.training import finetuning
from minigpt.training.arguments import DEFAULT_OPTIONS, Options, TrainArguments
from minigpt.training.recipes import Recipe, select_recipe
from minigpt.validation import format_option, reject_value, validate_path

# A resumed run may locate and decode its text differently: checksums compare the text itself.
TEXT_SOURCE_OPTIONS = ("val", "corpus_format", "text_field", "encoding")

# The default evaluation schedule. A forward pass costs about a third of a training step, so
# evaluating one token for every ten trained tokens takes about 3% of the time.
EVALUATION_COUNT = 10
MAX_EVAL_INTERVAL = 250
TRAIN_TOKENS_PER_VAL_TOKEN = 10
MIN_INTERMEDIATE_VAL_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Every option of `train` with its resolved value, and the values derived from them.

    A checkpoint that predates a field gets the default below, so the default of a new field is the
    behaviour before it existed. The defaults of new runs are in `resolve_config`.
    """

    arch: str | None = None  # the `model_type`; None for a custom module
    preset: str | None = None  # None for a model from `init` or `model`
    layers: int | None = None
    heads: int | None = None
    width: int | None = None
    context: int
    tokenizer: str | None = None  # None for the tokenizer of `init`
    init: str | None = None
    lora_rank: int | None = None
    recipe: str | None = None  # None for the caller's own `Recipe`
    lr: float | None = None
    dropout: float | None = None  # None if a model from `model` keeps its own
    steps: int
    minutes: float | None = None  # the budget from which `steps` was chosen
    batch_size: int
    grad_accum: int = 1
    seed: int = 0
    precision: str = "float32"
    eval_every: int = MAX_EVAL_INTERVAL
    val: str | None = None
    split: str | None = None  # None with `val`
    corpus_format: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    baselines: bool = False

    val_tokens: int = finetuning.MAX_VAL_TOKENS  # the most tokens in an evaluation
    intermediate_val_tokens: int | None = None  # a lower limit for all evaluations but the last
    save_every: int | None = None  # the steps between checkpoints; None saves at each evaluation
    legacy_corpus: bool | None = None  # whether the corpus is read as in checkpoint format 1
    lora_alpha: float | None = None
    max_batch_tokens: int | None = None  # the most tokens in a micro-batch of several examples
    keep_last: bool | None = None  # whether the last model is saved, and not the best one
    extended_at: int | None = None  # the step from which the run was last given more steps

    @property
    def global_batch_size(self) -> int:
        """The sequences in one optimizer step."""
        return self.batch_size * self.grad_accum

    def get_val_tokens(self, is_last: bool) -> int:
        """Return the most tokens in the last evaluation, or in an earlier one."""
        limit = None if is_last else self.intermediate_val_tokens
        return min(self.val_tokens, limit or self.val_tokens)


@dataclass(frozen=True, kw_only=True)
class DatasetSize:
    train_tokens: int
    val_tokens: int
    val_targets: int  # the validation tokens that count in the loss
    train_examples: int = 0  # 0 for running text
    val_examples: int = 0
    max_length: int = 0  # of an example

    @property
    def mean_length(self) -> float:
        return self.train_tokens / self.train_examples

    def get_tokens_per_step(self, config: TrainingConfig) -> int:
        if not self.train_examples:
            return config.global_batch_size * config.context
        return round(self.train_tokens / math.ceil(self.train_examples / config.global_batch_size))


def resolve_config(
    arguments: TrainArguments,
    model: nn.Module | None,
    model_config: ModelConfig | None,
    context: int,
    split: str | None,
    size: DatasetSize,
) -> tuple[TrainingConfig, Recipe]:
    """Resolve the options of a new run.

    Args:
        model: The model from `init` or `model`, or None if it is yet to be built from the preset.
        model_config: The model's config, or None if the model is not a `CausalLM`.
        context: The model's context length.
        split: The split that was applied to the corpus.
    """
    options, preset = arguments.options, PRESETS[arguments.get_option("preset")]
    values: dict[str, Any] = dict(DEFAULT_OPTIONS, batch_size=preset.batch_size, steps=preset.steps)
    values |= {"arch": model_config and model_config.model_type, "context": context, "split": split}
    if model_config is not None:
        if options.get("context", 0) > (limit := model_config.max_position_embeddings):
            reject_value("context", options["context"], f"at most the model's {limit} positions")
        values["layers"], values["width"] = model_config.num_hidden_layers, model_config.hidden_size
        values["heads"] = model_config.num_attention_heads
    if model is not None:
        values["preset"] = None
    if model is not None and "init" in options:
        has_lora = "lora_rank" in options
        values |= finetuning.get_model_defaults(model.num_parameters(), context, has_lora)
        values["lora_alpha"] = finetuning.LORA_ALPHA if has_lora else None
    if size.train_examples:
        values |= {"context": context} | _get_example_defaults(options, size)
    if "eval_every" in options:
        values["save_every"] = None
    has_own_dropout = (
        "init" not in options and model and any(m.p for m in nn.find_dropout_modules(model))
    )
    values["dropout"] = None if has_own_dropout else 0.0
    if arguments.recipe:
        values["recipe"] = None
    values |= options
    # Only the standard head keeps the softmax's gradient in float32, which int16 would bias.
    has_standard_head = model is None or (isinstance(model, CausalLM) and model.has_standard_head())
    is_auto_default = values["recipe"] == "tuned" and has_standard_head
    precision = options.get("precision", "auto" if is_auto_default else "float32")
    values["precision"] = kernels.resolve_precision(precision)  # a resumed run keeps the result
    config = TrainingConfig(**values)
    return resolve_schedule(config, options, arguments.recipe, size)


def resolve_schedule(
    config: TrainingConfig, options: Options, own_recipe: Recipe | None, size: DatasetSize
) -> tuple[TrainingConfig, Recipe]:
    """Resolve what depends on `config.steps`: the recipe, and when to evaluate.

    `options` are those that the caller set. `own_recipe` counts only if `config.recipe` is None.
    """
    lr = options.get("lr")
    has_finetuning_lr = config.init and (config.lora_rank or size.train_examples)
    if lr is None and config.recipe == "tuned" and config.width and has_finetuning_lr:
        lr = finetuning.get_finetuning_lr(config.width, bool(config.lora_rank))
    recipe = select_recipe(
        config.recipe or own_recipe or Recipe(),
        hidden_size=config.width,
        steps=config.steps,
        tokens_per_step=size.get_tokens_per_step(config),
        train_token_count=max(size.train_tokens, 1),
        is_finetuning=config.init is not None,
        is_initialized=config.preset is None,
        lr=lr,
        dropout=options.get("dropout"),
    )
    dropout = None if config.dropout is None else recipe.dropout
    schedule = get_eval_schedule(config, options, size)
    return replace(config, lr=recipe.lr, dropout=dropout, **schedule), recipe


def get_eval_schedule(
    config: TrainingConfig, options: Options, size: DatasetSize
) -> dict[str, Any]:
    """Return the fields of `config` that say when to evaluate, and on how many tokens."""
    if "eval_every" in options:
        return {}
    tokens_per_step, count = size.get_tokens_per_step(config), EVALUATION_COUNT
    if config.init and size.train_examples:  # the steps are small and slow, so evaluate less often
        val_tokens = min(size.val_tokens, MIN_INTERMEDIATE_VAL_TOKENS)
        max_eval_count = config.steps * tokens_per_step // TRAIN_TOKENS_PER_VAL_TOKEN // val_tokens
        count = min(max(max_eval_count, 2), count)
    eval_every = min(math.ceil(config.steps / count), MAX_EVAL_INTERVAL)
    token_budget = eval_every * tokens_per_step // TRAIN_TOKENS_PER_VAL_TOKEN
    return {
        "eval_every": eval_every,
        "intermediate_val_tokens": max(token_budget, MIN_INTERMEDIATE_VAL_TOKENS),
    }


def check_resume_options(arguments: TrainArguments, config: TrainingConfig) -> None:
    """Reject an option that differs from the `config` of the run to resume, except its length."""
    ignored_names = {"steps", "minutes", *TEXT_SOURCE_OPTIONS}
    if config.lora_rank:  # a checksum identifies the base model, wherever it is now
        ignored_names.add("init")
    if arguments.options.get("precision") == "auto":
        ignored_names.add("precision")
    for name, value in arguments.options.items():
        stored_value = getattr(config, name)
        if value == stored_value or name in ignored_names:
            continue
        is_path = name in ("init", "tokenizer") and stored_value
        if is_path and _resolve_path(name, value) == _resolve_path(name, stored_value):
            continue
        stored_option = format_option(name, stored_value)
        if stored_value is None or stored_value is False:
            stored_option = f"no {format_option(name)}"
        raise MinigptError(
            f"the run has {stored_option}, but got {format_option(name, value)}; "
            "omit the option to resume"
        )


def _get_example_defaults(options: Options, size: DatasetSize) -> dict[str, Any]:
    # The validation loss of answers rises long before the answers get worse (Ouyang et al., 2022),
    # and a model that is to recall its records has to fit them.
    defaults: dict[str, Any] = {"keep_last": True}
    if "init" in options:
        if "batch_size" not in options:
            defaults["batch_size"] = finetuning.get_example_batch_size(size.mean_length)
            defaults["max_batch_tokens"] = finetuning.MAX_MICRO_BATCH_TOKENS
        global_batch_size = (defaults | dict(options))["batch_size"] * options.get("grad_accum", 1)
        defaults["steps"] = finetuning.get_example_steps(size.train_examples, global_batch_size)
    return defaults


def _resolve_path(name: str, path: str) -> Path:
    return validate_path(name, path).resolve()
