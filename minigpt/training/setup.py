"""Builds the state and the dataset of a new run, and checks those of a resumed one."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats.peft_adapter import ADAPTER_DIRECTORY
from minigpt.formats.repository import resolve_model_path
from minigpt.language_model import LanguageModel
from minigpt.models import PRESETS, ModelConfig, create_model, get_weights
from minigpt.text import Tokenizer
from minigpt.training.arguments import IN_MEMORY, TrainArguments
from minigpt.training.baselines import compute_bigram_loss, compute_uniform_loss
from minigpt.training.config import (
    TEXT_SOURCE_OPTIONS,
    TrainingConfig,
    check_resume_options,
    resolve_config,
)
from minigpt.training.data import (
    Dataset,
    Splits,
    TextSplits,
    TokenDataset,
    create_tokenizer,
    ensure_min_length,
    read_legacy_texts,
    read_splits,
    tokenize_splits,
)
from minigpt.training.distributed import ProcessGroup
from minigpt.training.initialization import (
    add_adapters,
    bind_frozen_weights,
    call_model_factory,
    create_preset_config,
    get_frozen_weights,
    get_model_config,
    hash_weights,
    load_initial_model,
    set_dropout,
)
from minigpt.training.memory_estimate import check_memory
from minigpt.training.output_directory import OutputDirectory
from minigpt.training.run_length import extend_run, fit_steps_to_minutes, get_requested_steps
from minigpt.training.sft_data import (
    ExampleSplits,
    check_example_lengths,
    ensure_end_token,
)
from minigpt.training.state import RunOrigin, TrainState
from minigpt.validation import format_option, validate_path


class Run(NamedTuple):
    state: TrainState
    splits: Splits
    dataset: Dataset


def set_up_run(
    arguments: TrainArguments, directory: OutputDirectory, group: ProcessGroup, start_time: float
) -> Run:
    """Resume the run in `directory` if there is one to resume, or else set up a new one."""
    if state := directory.load_state(arguments):
        base_name = state.origin.base_name
        run = _resume_run(arguments, state, directory.path, group)
        directory.check_model_files(state)
        if state.origin.base_name != base_name:  # the adapter's config names the old path
            directory.mark_model_as_stale()
        directory.save(state)  # after a crash, the other files may be older than the checkpoint
        return run
    state, splits, dataset = run = _initialize_run(arguments, directory.path, group)
    if state.config.minutes:
        fit_steps_to_minutes(state, splits, dataset, group.world_size, start_time)
    state.origin.command = arguments.format_command(state.config.steps)
    return run


def _initialize_run(arguments: TrainArguments, output_directory: Path, group: ProcessGroup) -> Run:
    options = arguments.options
    base_name = _get_base_name(arguments.init, output_directory) if "lora_rank" in options else None
    text_options: dict[str, Any] = {name: options.get(name) for name in TEXT_SOURCE_OPTIONS}
    text_options |= {"val": arguments.val, "split": options.get("split")}
    splits = read_splits(arguments.corpus, output_directory, **text_options)
    model, tokenizer, context = _create_initial_model(arguments, splits)
    if isinstance(splits, ExampleSplits):
        tokenizer = ensure_end_token(tokenizer, splits)
    vocab_size = tokenizer.vocab_size
    model_config: ModelConfig | None
    if model is None:
        preset = arguments.get_option("preset")
        arch = arguments.options.get("arch", PRESETS[preset].arch)
        model_config = create_preset_config(preset, arch, options, vocab_size)
    else:
        model_config = get_model_config(model)
    max_context = model_config.max_position_embeddings if model and model_config else math.inf

    dataset = tokenize_splits(splits, tokenizer)
    config, recipe = resolve_config(
        arguments, model, model_config, context, splits.split, dataset.size
    )
    dataset = _check_dataset(dataset, splits, config, max_context)
    _check_step_memory(model_config, config, dataset, group)

    if model is None:
        assert model_config is not None
        model = create_model(model_config, config.seed)
    if config.init is None:
        recipe.initialize(model, config.seed)
    if config.dropout is not None:
        set_dropout(model, config.dropout)
    origin = RunOrigin(
        options=options,
        corpus=arguments.corpus if isinstance(arguments.corpus, str) else None,
        text_checksums=splits.compute_checksums(),
        val_bytes_per_token=splits.count_val_bytes() / dataset.size.val_targets,
    )
    if config.lora_rank:
        model = add_adapters(model, config.lora_rank, config.lora_alpha, config.seed)
        origin.base_name, origin.base_checksum = base_name, hash_weights(get_frozen_weights(model))

    state = TrainState(config, recipe, tokenizer, model, origin)
    state.metrics.baselines["uniform"] = compute_uniform_loss(vocab_size)
    if isinstance(dataset, TokenDataset):
        bigram_loss = compute_bigram_loss(dataset.train, dataset.val, vocab_size)
        state.metrics.baselines["bigram"] = bigram_loss
    return Run(state, splits, dataset)


def _resume_run(
    arguments: TrainArguments, state: TrainState, output_directory: Path, group: ProcessGroup
) -> Run:
    """Check that `arguments` describe the run in `state`, and read its corpus again."""
    options, config = arguments.options, state.config
    check_resume_options(arguments, config)
    steps = get_requested_steps(arguments, state)
    overrides = {name: options[name] for name in ("lr", "dropout") if name in options}
    if arguments.recipe and replace(arguments.recipe, **overrides) != state.recipe:
        raise MinigptError("recipe differs from the run's; omit it to resume")

    splits = _read_splits_again(arguments, config, output_directory)
    for name, checksum in splits.compute_checksums().items():
        if checksum != state.origin.text_checksums[name]:
            raise MinigptError(
                f"the {format_option(name)} text differs from the one that the run began with; "
                f"give that one, or start a new run from this one with {format_option('init')}"
            )
    dataset = _check_dataset(tokenize_splits(splits, state.tokenizer), splits, config, math.inf)
    state.origin.val_bytes_per_token = splits.count_val_bytes() / dataset.size.val_targets
    _check_step_memory(state.exportable_config, config, dataset, group)
    if config.lora_rank:
        _load_base_weights(arguments, state, output_directory)
    if steps > config.steps:
        extend_run(arguments, state, dataset, steps)
    return Run(state, splits, dataset)


def _read_splits_again(
    arguments: TrainArguments, config: TrainingConfig, output_directory: Path
) -> Splits:
    source = {
        name: arguments.options.get(name, getattr(config, name)) for name in TEXT_SOURCE_OPTIONS
    }
    if config.legacy_corpus and isinstance(arguments.corpus, str):
        return read_legacy_texts(arguments.corpus, source["val"], source["encoding"])
    if source["val"] == IN_MEMORY:
        if arguments.val is None:
            raise MinigptError(
                f"the run's validation corpus was in memory; give {format_option('val')} again"
            )
        source["val"] = arguments.val
    return read_splits(arguments.corpus, output_directory, split=config.split, **source)


class _InitialModel(NamedTuple):
    model: nn.Module | None  # None if it is to be built from the preset
    tokenizer: Tokenizer
    context: int  # the default for training


def _create_initial_model(arguments: TrainArguments, splits: Splits) -> _InitialModel:
    if arguments.init is not None:
        lm = load_initial_model(arguments.init)
        return _InitialModel(lm.model, lm.tokenizer, lm.context)
    tokenizer = create_tokenizer(arguments.get_option("tokenizer"), splits)
    context = arguments.options.get("context", PRESETS[arguments.get_option("preset")].context)
    if arguments.model_factory is None:
        return _InitialModel(None, tokenizer, context)
    seed = arguments.get_option("seed")
    model = call_model_factory(arguments.model_factory, tokenizer.vocab_size, seed)
    model_config = get_model_config(model)
    return _InitialModel(
        model, tokenizer, model_config.max_position_embeddings if model_config else context
    )


def _check_dataset(
    dataset: Dataset, splits: Splits, config: TrainingConfig, max_context: float
) -> Dataset:
    """Return a dataset whose parts fit `config.context`, or raise."""
    if isinstance(dataset, TokenDataset):
        return ensure_min_length(dataset, cast("TextSplits", splits), config.context)
    if config.baselines:
        raise MinigptError(f"{format_option('baselines')} needs running text, not records; omit it")
    check_example_lengths(dataset, cast("ExampleSplits", splits), config.context, max_context)
    return dataset


def _check_step_memory(
    model_config: ModelConfig | None, config: TrainingConfig, dataset: Dataset, group: ProcessGroup
) -> None:
    if (size := dataset.size).train_examples:  # no batch fills the context
        row_count = 1 if config.max_batch_tokens else min(config.batch_size, size.train_examples)
        config = replace(config, batch_size=row_count, context=math.floor(size.mean_length))
    check_memory(model_config, config, group)


def _get_base_name(init: str | LanguageModel | None, output_directory: Path) -> str | None:
    """Return the name by which an adapter finds `init` from any working directory."""
    if init is None:
        raise MinigptError(
            f"{format_option('lora_rank')} adapts a pretrained model; name one with "
            + format_option("init")
        )
    if not isinstance(init, str):
        return None
    if not (path := validate_path("init", init)).exists():
        return init
    replaced_directories = (
        output_directory.resolve(),
        output_directory.resolve() / ADAPTER_DIRECTORY,
    )
    if resolve_model_path(init).repository.path.resolve() in replaced_directories:
        raise MinigptError(
            f"the adapter needs its base model in {init}, which this run would replace; "
            f"choose another {format_option('out')}"
        )
    return str(path.resolve())


def _load_base_weights(
    arguments: TrainArguments, state: TrainState, output_directory: Path
) -> None:
    """Load the frozen weights of a LoRA run, which its checkpoint lacks."""
    origin, hint = (
        state.origin,
        f"give the model that the run began with as {format_option('init')}",
    )
    if (init := arguments.init or origin.base_name) is None:
        raise MinigptError(f"the run's base model was in memory; {hint}")
    try:
        weights = get_weights(load_initial_model(init).model)
    except MinigptError as error:
        raise MinigptError(f"cannot load the run's base model ({error}); {hint}") from None
    if hash_weights(weights) != origin.base_checksum:
        name = init if isinstance(init, str) else "init"
        raise MinigptError(f"{name} has other weights than the run's base model; {hint}")
    bind_frozen_weights(state.model, weights)
    origin.base_name = _get_base_name(init, output_directory) or origin.base_name
