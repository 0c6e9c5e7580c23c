"""The checkpoint file: its stored keys, its checksum and the migrations from earlier formats.

A checkpoint is a safetensors file. Its metadata has `format_version`, `checksum`, `tokenizer` and
`run`, a JSON object. Its tensors are `model.NAME`, `best.NAME`, `optimizer.NAME.BUFFER` and
`metrics.step_losses`. With LoRA, the frozen weights are not stored.

A new field of a stored record needs a default and a key in FIELD_BY_KEY, and no new version. Any
other change to what is stored needs a new FORMAT_VERSION and an entry in MIGRATIONS.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.formats import MODEL_FILENAMES, TensorFile, write_tensors
from minigpt.formats.peft_adapter import ADAPTER_DIRECTORY, ADAPTER_FILENAMES
from minigpt.kernels import Array
from minigpt.language_model import LanguageModel
from minigpt.models import ARCHITECTURES, ModelConfig, create_model
from minigpt.optim.optimizer import LEGACY_STATE_KEYS
from minigpt.text import Tokenizer
from minigpt.training.arguments import TrainArguments
from minigpt.training.config import TrainingConfig
from minigpt.training.events import Evaluation, Sample
from minigpt.training.initialization import (
    add_adapters,
    call_model_factory,
    get_exportable_config,
    get_frozen_weights,
    load_initial_model,
    set_dropout,
)
from minigpt.training.recipes import Recipe
from minigpt.training.state import RunOrigin, TrainMetrics, TrainState
from minigpt.validation import format_option

FORMAT_VERSION = 2
STEP_LOSSES_KEY = "metrics.step_losses"
ADAPTER_PATHS = tuple(f"{ADAPTER_DIRECTORY}/{name}" for name in ADAPTER_FILENAMES)


@dataclass(frozen=True)
class ModelFiles:
    """Identifies the model files that the run wrote beside its checkpoint."""

    step: int = -1  # of their weights
    checksums: Mapping[str, str] = frozendict()  # by file name
    # The files that these replace, which a crash can leave in their place.
    replaced_checksums: Mapping[str, str] = frozendict()


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file in the current format."""

    run: dict[str, Any]
    tokenizer: str
    tensors: dict[str, Array] = field(repr=False)

    @property
    def model_files(self) -> ModelFiles:
        return _decode_record(ModelFiles, self.run["model_files"])

    @property
    def config(self) -> TrainingConfig:
        return _decode_record(TrainingConfig, self.run["config"])

    @property
    def origin(self) -> RunOrigin:
        return _decode_record(RunOrigin, self.run["origin"])

    @property
    def metrics(self) -> TrainMetrics:
        run, row = self.run, self.run["interrupt_evaluation"]
        return TrainMetrics(
            seconds=run["seconds"],
            step_losses=self.tensors[STEP_LOSSES_KEY].tolist(),
            evaluations=[_decode_record(Evaluation, row) for row in run["evaluations"]],
            best_index=run["best_index"],
            best_estimate=run["best_estimate"],
            best_val_loss=run["best_val_loss"],
            interrupt_evaluation=row and _decode_record(Evaluation, row),
            samples=[_decode_record(Sample, row) for row in run["samples"]],
            baselines=run["baselines"],
        )


def _map_keys(keys: str, **field_by_key: str) -> Mapping[str, str]:
    return frozendict({key: key for key in keys.split()} | field_by_key)


# Stored keys never change. When a field is renamed, move its key to a keyword: `key="new_name"`.
FIELD_BY_KEY: Mapping[type, Mapping[str, str]] = frozendict(
    {
        TrainingConfig: _map_keys(
            "arch preset layers heads width context tokenizer init recipe lr dropout steps "
            "batch_size grad_accum seed precision eval_every val split corpus_format text_field "
            "encoding baselines val_tokens intermediate_val_tokens save_every legacy_corpus "
            "lora_rank lora_alpha minutes max_batch_tokens keep_last extended_at"
        ),
        Recipe: _map_keys(
            "start windows dropout clip lr beta1 beta2 weight_decay muon_ratio momentum muon_decay "
            "whitening lr_scales warmup cooldown schedule floor"
        ),
        Evaluation: _map_keys("step train_loss val_loss seconds is_estimate"),
        Sample: _map_keys("step text prompt expected"),
        RunOrigin: _map_keys(
            "command options corpus text_checksums val_bytes_per_token base_name base_checksum"
        ),
        ModelFiles: _map_keys("step checksums replaced_checksums"),
    }
)


def create_checkpoint(state: TrainState) -> Checkpoint:
    """Return a checkpoint that shares its weights and optimizer buffers with `state`."""
    metrics, model_config = state.metrics, state.exportable_config
    run = {
        "config": _encode_record(state.config),
        "recipe": _encode_record(state.recipe),  # resolved, so the rules that chose it may change
        # A model config has the keys of transformers' config.json.
        "model_type": model_config and model_config.model_type,
        "model_config": model_config and asdict(model_config),
        "origin": _encode_record(state.origin),
        "seconds": metrics.seconds,
        "evaluations": [_encode_record(evaluation) for evaluation in metrics.evaluations],
        "best_index": metrics.best_index,
        "best_estimate": metrics.best_estimate,
        "best_val_loss": metrics.best_val_loss,
        "interrupt_evaluation": _encode_record(metrics.interrupt_evaluation),
        "samples": [_encode_record(sample) for sample in metrics.samples],
        "baselines": metrics.baselines,
    }
    tensors = _collect_tensors(state) | {STEP_LOSSES_KEY: np.array(metrics.step_losses, np.float64)}
    return Checkpoint(run, state.tokenizer.to_json(), tensors)


def restore_state(checkpoint: Checkpoint, arguments: TrainArguments | None) -> TrainState:
    """Invert `create_checkpoint`. It empties `checkpoint.tensors`, to free each after its copy.

    `arguments` supply a custom model. LoRA's frozen weights are left at zero.
    """
    run, tensors = checkpoint.run, checkpoint.tensors
    config, metrics = checkpoint.config, checkpoint.metrics
    tokenizer = Tokenizer.from_json(checkpoint.tokenizer)
    model_config = run["model_type"] and _decode_model_config(
        run["model_type"], run["model_config"]
    )
    model = _recreate_model(model_config, arguments, tokenizer.vocab_size, config)
    recipe = _decode_record(Recipe, run["recipe"])
    state = TrainState(config, recipe, tokenizer, model, checkpoint.origin, metrics)

    del tensors[STEP_LOSSES_KEY]
    frozen_prefixes = {f"optimizer.{name}" for name in get_frozen_weights(model)}
    for key in [key for key in tensors if key.rpartition(".")[0] in frozen_prefixes]:
        del tensors[key]  # format 1 has these, although they are unused
    destinations = _collect_tensors(state)
    _check_tensors(tensors, destinations)
    for key, destination in destinations.items():
        destination[...] = tensors.pop(key)
    if _is_best_step(metrics):
        state.snapshot_best_weights()
    return state


def write_checkpoint(path: Path, checkpoint: Checkpoint, model_files: ModelFiles) -> None:
    run = checkpoint.run | {"model_files": _encode_record(model_files)}
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "run": json.dumps(run, default=float),  # a recipe may hold NumPy scalars
        "tokenizer": checkpoint.tokenizer,
    }
    metadata["checksum"] = _compute_checksum(metadata, checkpoint.tensors)
    write_tensors(path, checkpoint.tensors, metadata)


def read_checkpoint(path: Path, with_weights: bool = True) -> Checkpoint:
    """Read and migrate the checkpoint at `path`. Only one `with_weights` can be verified."""
    file = TensorFile(path)
    with translate_format_errors(path):
        version = int(file.metadata["format_version"])
        if version > FORMAT_VERSION:
            raise MinigptError(
                f"{path} has format version {version}, and this minigpt reads up to "
                f"{FORMAT_VERSION}; upgrade minigpt, or {_format_init_hint()}"
            )
        keys = file.shapes if with_weights or version == 1 else [STEP_LOSSES_KEY]
        tensors, metadata = {key: file.read(key) for key in keys}, file.metadata
        if (
            with_weights
            and version > 1
            and metadata["checksum"] != _compute_checksum(metadata, tensors)
        ):
            raise ValueError("checksum mismatch")
        checkpoint = Checkpoint(json.loads(metadata["run"]), metadata["tokenizer"], tensors)
        for old_version in range(version, FORMAT_VERSION):
            checkpoint = MIGRATIONS[old_version](checkpoint, path.parent)
    return checkpoint


@contextmanager
def translate_format_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except MinigptError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise MinigptError(
            f"{path} is corrupt ({type(error).__name__}: {error}); restore it from a backup, or "
            + _format_init_hint()
        ) from error


def hash_model_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each model file in `directory`, by name."""
    checksums = {}
    for name in (*MODEL_FILENAMES, *ADAPTER_PATHS):
        if (directory / name).is_file():
            with (directory / name).open("rb") as file:
                checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _format_init_hint() -> str:
    return f"start a new run from this one's model with {format_option('init')}"


def _compute_checksum(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps([metadata["run"], metadata["tokenizer"]]).encode())
    for key in sorted(tensors):
        tensor = np.asarray(tensors[key], order="C")
        digest.update(json.dumps([key, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.data)
    return digest.hexdigest()


def _encode_record(record: object) -> dict[str, Any] | None:
    if record is None:
        return None
    [keys] = (keys for cls, keys in FIELD_BY_KEY.items() if isinstance(record, cls))
    return {key: getattr(record, name) for key, name in keys.items()}


def _decode_record[Record](cls: type[Record], values: Mapping[str, Any]) -> Record:
    """A missing key gets the field's default. An unknown key is from a later minigpt."""
    if unknown_keys := values.keys() - FIELD_BY_KEY[cls].keys():
        raise _create_upgrade_error(f"the setting {min(unknown_keys)!r}")
    return cls(**{FIELD_BY_KEY[cls][key]: value for key, value in values.items()})


def _decode_model_config(model_type: str, values: Mapping[str, Any]) -> ModelConfig:
    if model_type not in ARCHITECTURES:
        raise _create_upgrade_error(f"the architecture {model_type!r}")
    return ARCHITECTURES[model_type].config_class(**values)


def _create_upgrade_error(feature: str) -> MinigptError:
    return MinigptError(f"the run uses {feature}, which this minigpt lacks; upgrade it to resume")


def _collect_tensors(state: TrainState) -> dict[str, Array]:
    """Return the live arrays. Zero optimizer buffers and duplicate best weights are omitted."""
    tensors = {f"model.{name}": weight for name, weight in state.get_weights().items()}
    names: dict[Tensor, str] = {p: name for name, p in state.model.named_parameters()}
    for optimizer in state.optimizers if state.metrics.step else []:
        for parameter, buffers in optimizer.state.items():
            for buffer_name, buffer in buffers.items():
                tensors[f"optimizer.{names[parameter]}.{buffer_name}"] = buffer
    if not _is_best_step(state.metrics):
        tensors |= {f"best.{name}": weight for name, weight in state.best_weights.items()}
    return tensors


def _is_best_step(metrics: TrainMetrics) -> bool:
    return metrics.step == 0 or metrics.best.step == metrics.step


def _check_tensors(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    hint = "resume it from Python, with the model argument that it began with"
    for key in sorted(actual.keys() | expected.keys()):
        if key not in actual or key not in expected or actual[key].shape != expected[key].shape:
            raise MinigptError(f"the run was saved for another model ({key} differs); {hint}")
        if actual[key].dtype != expected[key].dtype:
            raise MinigptError(
                f"the run was saved in {actual[key].dtype}, not {expected[key].dtype}; {hint}"
            )


def _recreate_model(
    model_config: ModelConfig | None,
    arguments: TrainArguments | None,
    vocab_size: int,
    config: TrainingConfig,
) -> nn.Module:
    """Return the model of a saved run, without its weights."""
    model: nn.Module
    if arguments and arguments.model_factory:
        model = call_model_factory(arguments.model_factory, vocab_size, config.seed)
    elif arguments and isinstance(arguments.init, LanguageModel) and not config.lora_rank:
        model = load_initial_model(arguments.init).model
    elif model_config is not None:
        with nn.skip_init():
            model = create_model(model_config)
    else:
        name = "init" if config.init else "model"
        raise MinigptError(f"the run has a custom model; resume it from Python, with {name}=")
    if config.dropout is not None:
        set_dropout(model, config.dropout)
    if get_exportable_config(model) != model_config:
        raise MinigptError("the run was saved for another model; give the one that it began with")
    if config.lora_rank:
        model = add_adapters(model, config.lora_rank, config.lora_alpha, config.seed)
    return model


def _migrate_from_v1(checkpoint: Checkpoint, directory: Path) -> Checkpoint:
    old_run, history = checkpoint.run, checkpoint.run["history"]
    evaluations = history["evaluations"]
    best_index = min(range(len(evaluations)), key=lambda index: evaluations[index]["val_loss"])
    split = "tail" if old_run["settings"]["val"] is None else None

    tensors = {}
    for key, tensor in checkpoint.tensors.items():
        prefix, _, suffix = key.rpartition(".")
        is_optimizer_state = key.startswith("optimizer.")
        tensors[f"{prefix}.{LEGACY_STATE_KEYS[suffix]}" if is_optimizer_state else key] = tensor

    # Format 1 has no loss for each step. The next evaluation needs their mean since the last one.
    step_losses = np.full(history["step"], np.nan)
    if step_count := history["step"] - evaluations[-1]["step"]:
        step_losses[-step_count:] = history["loss_sum"] / step_count
    tensors[STEP_LOSSES_KEY] = step_losses

    checksums = hash_model_files(directory)
    if not _has_own_model_v1(directory, tensors, len(evaluations)):
        checksums.pop("model.safetensors", None)
    run = {
        "config": old_run["settings"]
        | {"arch": old_run["config"] and "gpt2", "split": split, "legacy_corpus": True},
        "recipe": old_run["recipe"],
        "model_type": old_run["config"] and "gpt2",
        "model_config": old_run["config"],
        "origin": _migrate_origin_from_v1(old_run),
        "seconds": history["seconds"],
        "evaluations": evaluations,
        "best_index": best_index,
        "best_estimate": evaluations[best_index]["val_loss"],
        "best_val_loss": None,
        "interrupt_evaluation": None,
        "samples": history["samples"],
        "baselines": history["baselines"],
        "model_files": {"step": evaluations[best_index]["step"], "replaced_checksums": checksums},
    }
    return Checkpoint(run, checkpoint.tokenizer, tensors)


def _migrate_origin_from_v1(old_run: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has the corpus and the caller's options only in its command or Python call."""
    command, checksums = old_run["command"], old_run["checksums"]
    if command.startswith("minigpt train "):
        _, _, corpus, *words = shlex.split(command)
        names = [word.removeprefix("--").replace("-", "_") for word in words if word[:2] == "--"]
    else:
        corpus, names = None, re.findall(r", (\w+)=", command.partition("=Recipe(")[0])
    settings = old_run["settings"]
    return {
        "command": command,
        "options": {name: settings[name] for name in names if name in settings},
        "corpus": corpus,
        "text_checksums": {"corpus": checksums["corpus"], "val": checksums["--val"]},
    }


def _has_own_model_v1(directory: Path, tensors: Mapping[str, Array], evaluation_count: int) -> bool:
    """Return whether the run wrote model.safetensors, which format 1 has no checksum of."""
    with suppress(OSError):  # loss.csv was written last, so it is short after a crash
        if len((directory / "loss.csv").read_bytes().splitlines()) <= evaluation_count:
            return True
    try:
        file = TensorFile(directory / "model.safetensors")
    except MinigptError:  # missing or corrupt
        return True
    prefix = "best." if any(key.startswith("best.") for key in tensors) else "model."
    for key in file.shapes:
        weight = tensors.get(prefix + key.removeprefix("transformer."))
        if weight is None or not np.array_equal(file.read(key), weight.astype(np.float32)):
            return False
    return True


MIGRATIONS = frozendict({1: _migrate_from_v1})  # by the version that each one reads
