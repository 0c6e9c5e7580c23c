"""Reads the settings and the results of a run from its checkpoint, without its weights."""

import hashlib
import math
from contextlib import suppress
from dataclasses import asdict

from minigpt.errors import MinigptError
from minigpt.formats import TensorFile
from minigpt.report import LossPoint, RunSummary
from minigpt.text import Tokenizer
from minigpt.training.arguments import IN_MEMORY, OPTION_VALIDATORS
from minigpt.training.checkpoint import Checkpoint, read_checkpoint, translate_format_errors
from minigpt.training.data import read_legacy_texts
from minigpt.training.output_directory import STATE_FILENAME
from minigpt.validation import validate_path


def has_checkpoint(directory: str) -> bool:
    return (validate_path("run", directory) / STATE_FILENAME).is_file()


def read_run_summary(directory: str) -> RunSummary:
    """Summarize the run in `directory` as of its last checkpoint. The run may be in progress."""
    if not has_checkpoint(directory):
        raise MinigptError(
            f"{directory} has no {STATE_FILENAME}; give the output directory of a training run"
        )
    path = validate_path("run", directory) / STATE_FILENAME
    checkpoint, shapes = read_checkpoint(path, with_weights=False), TensorFile(path).shapes
    with translate_format_errors(path):
        config, origin, metrics = checkpoint.config, checkpoint.origin, checkpoint.metrics
        tokenizer, saved = (
            Tokenizer.from_json(checkpoint.tokenizer),
            metrics.select_evaluation(config),
        )
        settings = {"corpus": origin.corpus or ("unknown" if config.legacy_corpus else IN_MEMORY)}
        settings |= {
            k: v for k, v in asdict(config).items() if k in (*OPTION_VALIDATORS, "extended_at")
        }
        if config.recipe is None:  # the caller's own
            settings |= {
                f"recipe.{name}": value for name, value in checkpoint.run["recipe"].items()
            }
        vocab = sorted(tokenizer.backend.get_vocab().items())
        return RunSummary(
            name=directory,
            settings=settings,
            step=metrics.step,
            steps=config.steps,
            seconds=metrics.seconds,
            trained_parameters=sum(
                math.prod(v) for k, v in shapes.items() if k.startswith("model.")
            ),
            saved=LossPoint(saved.step, metrics.get_val_loss(saved)),
            curve=[LossPoint(row.step, row.val_loss) for row in metrics.all_evaluations],
            bytes_per_token=origin.val_bytes_per_token
            or _measure_legacy_bytes(checkpoint, tokenizer),
            vocab_checksum=hashlib.sha256(repr(vocab).encode()).hexdigest(),
            val_checksum=origin.text_checksums["val"] or origin.text_checksums["corpus"],
            is_custom=not checkpoint.run["model_type"],
        )


def _measure_legacy_bytes(checkpoint: Checkpoint, tokenizer: Tokenizer) -> float | None:
    """Format 1 stores no bytes per token, so measure them if the corpus is still at its path."""
    config, origin = checkpoint.config, checkpoint.origin
    with suppress(MinigptError):
        texts = read_legacy_texts(origin.corpus or "", config.val, config.encoding)
        if texts.compute_checksums() == origin.text_checksums:
            return texts.count_val_bytes() / len(tokenizer.encode_array(texts.val))
    return None
