"""The output directory: its lock, and the order of writes that survives a crash.

The checkpoint is written first, by one rename. The model files and loss.csv are derived from it,
and are written again whenever they are missing or out of date. While a LoRA run trains, its only
model files are the adapter's: the merged model is written when it ends or stops.
"""

import errno
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import cast

from filelock import FileLock, Timeout

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats import MODEL_FILENAMES, remove_temp_files, save_hf_checkpoint, write_atomically
from minigpt.formats.atomic_write import write_directory_atomically
from minigpt.formats.custom_module import CustomModel, save_custom_model
from minigpt.formats.huggingface import WEIGHTS_FILENAME, find_model_files
from minigpt.formats.peft_adapter import ADAPTER_DIRECTORY, ADAPTER_FILENAMES, write_adapter
from minigpt.models import CausalLM
from minigpt.report import Report, write_report
from minigpt.training.arguments import TrainArguments
from minigpt.training.checkpoint import (
    ADAPTER_PATHS,
    Checkpoint,
    ModelFiles,
    create_checkpoint,
    hash_model_files,
    read_checkpoint,
    restore_state,
    translate_format_errors,
    write_checkpoint,
)
from minigpt.training.events import Evaluation
from minigpt.training.state import TrainState
from minigpt.validation import format_option

logger = logging.getLogger(__name__)

STATE_FILENAME = "state.safetensors"
LOSS_FILENAME = "loss.csv"
REPORT_FILENAME = "report.html"
LOCK_FILENAME = ".minigpt.lock"
RUN_FILENAMES = (STATE_FILENAME, *MODEL_FILENAMES, *ADAPTER_PATHS, LOSS_FILENAME, REPORT_FILENAME)
RETRY_DELAYS = (0.1, 0.4, 1.5)  # seconds; a virus scanner holds a new file only briefly


class OutputDirectory:
    """The directory of a run. Create it with `lock_output_directory`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_old_run = False  # whether it holds a run or a model that `save` will overwrite
        self._lock = FileLock(path / LOCK_FILENAME, blocking=False)
        self._model_files = ModelFiles()
        self._is_final = False  # whether the run has ended or stopped
        self._write_errors: dict[str, str] = {}  # by file name, until a later write succeeds

    def acquire_lock(self) -> None:
        """The system releases the lock when its process dies, so a leftover file blocks nothing."""
        try:
            self._lock.acquire()
        except Timeout:
            raise MinigptError(
                f"another process is training in {self.path}; wait for it, or choose another "
                + format_option("out")
            ) from None

    def release_lock(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):  # Windows cannot remove an open file; filelock does it there
                (self.path / LOCK_FILENAME).unlink()
            self._lock.release()

    def load_state(self, arguments: TrainArguments | None) -> TrainState | None:
        """Return the state to resume, or None if there is none."""
        path = self.path / STATE_FILENAME
        if self.has_old_run or not path.exists():
            return None
        checkpoint = read_checkpoint(path)
        with translate_format_errors(path):
            self._model_files = checkpoint.model_files
            state = restore_state(checkpoint, arguments)
        return state

    def check_model_files(self, state: TrainState) -> None:
        """Reject a resumed run that would replace a model that it did not write."""
        if changed_names := ", ".join(self._find_changed_files(hash_model_files(self.path))):
            if state.metrics.step < state.config.steps:
                raise MinigptError(
                    f"{self.path} has model files that the run did not write ({changed_names}), "
                    "and resuming would replace them; move them to another directory, then resume"
                )
            logger.warning("keeping model files that the run did not write: %s", changed_names)

    def mark_model_as_stale(self) -> None:
        self._model_files = replace(self._model_files, step=-1)

    def save(self, state: TrainState) -> None:
        """Write the checkpoint, the selected model and loss.csv. A file in use is skipped."""
        with self._translate_os_errors():
            if not (self.path / LOCK_FILENAME).exists():  # the directory was removed
                self._lock.release()
                self.path.mkdir(parents=True, exist_ok=True)
                self.acquire_lock()
            selected, step_on_disk = state.select_evaluation(), self._model_files.step
            has_new_model = selected.step != step_on_disk
            if selected.step < step_on_disk and not state.metrics.current_evaluation:
                has_new_model = False  # the model of an interruption stays until an evaluation
            has_new_model |= self._is_final and self._lacks_merged_model(state)
            self._write_run(create_checkpoint(state), state, selected, has_new_model)

    def flush(self, state: TrainState) -> None:
        """Complete the last `save` of a run, after which no later one can write a skipped file."""
        self._is_final = True
        if not (self.path / STATE_FILENAME).exists() or self._lacks_merged_model(state):
            self.save(state)
        self._write_errors.pop(REPORT_FILENAME, None)  # `save` does not write it
        for delay in RETRY_DELAYS:
            if self._write_errors:
                time.sleep(delay)
                self.save(state)
        if reason := self._write_errors.get(STATE_FILENAME):
            raise MinigptError(
                f"cannot save the model in {self.path}: {reason}; correct that, then continue with "
                + format_option("resume", True)
            )

    def save_best_model(self, state: TrainState) -> None:
        """Write the best model of a diverged run. The checkpoint stays at its last finite step."""
        path, self._is_final = self.path / STATE_FILENAME, True
        if not self.has_old_run and path.exists():
            with self._translate_os_errors():
                self._write_run(
                    read_checkpoint(path), state, state.metrics.best, has_new_model=True
                )

    def write_report(self, report: Report) -> None:
        if not self.has_old_run:
            with self._translate_os_errors(), self._skip_if_in_use(REPORT_FILENAME):
                write_report(self.path / REPORT_FILENAME, report)

    def _write_run(
        self, checkpoint: Checkpoint, state: TrainState, selected: Evaluation, has_new_model: bool
    ) -> None:
        with self._skip_if_in_use(STATE_FILENAME):
            checksums = hash_model_files(self.path)
            changed_names = ", ".join(self._find_changed_files(checksums))
            if not changed_names and (has_new_model or checksums != self._model_files.checksums):
                self._write_checkpoint_and_model(checkpoint, state, selected, checksums)
            else:
                write_checkpoint(self.path / STATE_FILENAME, checkpoint, self._model_files)
            if changed_names and has_new_model:
                reason = f"another program changed {changed_names}, which must be moved first"
                raise FileExistsError(errno.EEXIST, reason)
        if not self.has_old_run and (self.path / STATE_FILENAME).exists():
            with self._skip_if_in_use(LOSS_FILENAME):
                self._write_losses(state.metrics.all_evaluations)

    def _write_checkpoint_and_model(
        self,
        checkpoint: Checkpoint,
        state: TrainState,
        selected: Evaluation,
        old_checksums: Mapping[str, str],
    ) -> None:
        """Stage the model, write the checkpoint with its checksums, then move the model in."""
        with write_directory_atomically(self.path) as staging_directory:
            with state.use_weights(selected):
                self._write_model(staging_directory, state)
            checksums = hash_model_files(staging_directory)
            model_files = ModelFiles(selected.step, checksums, old_checksums)
            write_checkpoint(self.path / STATE_FILENAME, checkpoint, model_files)
            self._model_files = model_files

            stale_paths = [self.path / name for name in old_checksums.keys() - checksums.keys()]
            if self.has_old_run:  # remove all first, or a crash could leave a mix of two models
                stale_paths = [self.path / LOSS_FILENAME, self.path / REPORT_FILENAME]
                stale_paths += find_model_files(self.path) + [self.path / x for x in ADAPTER_PATHS]
                self.has_old_run = False
            for path in stale_paths:
                path.unlink(missing_ok=True)
            _move_adapter(staging_directory / ADAPTER_DIRECTORY, self.path / ADAPTER_DIRECTORY)

    def _write_model(self, directory: Path, state: TrainState) -> None:
        model = cast("CausalLM", state.model)
        if not state.exportable_config:
            context = state.create_language_model(model).context
            save_custom_model(directory, CustomModel(model, state.tokenizer, context))
        elif not state.config.lora_rank:
            save_hf_checkpoint(directory, model, state.tokenizer)
        else:
            write_adapter(directory / ADAPTER_DIRECTORY, model, state.origin.base_name)
            if self._is_final:
                save_hf_checkpoint(directory, nn.merge_lora(model), state.tokenizer)

    def _lacks_merged_model(self, state: TrainState) -> bool:
        return bool(state.config.lora_rank) and WEIGHTS_FILENAME not in self._model_files.checksums

    def _write_losses(self, evaluations: list[Evaluation]) -> None:
        rows = ["step,train_loss,val_loss,seconds", *map(_format_csv_row, evaluations)]
        with write_atomically(self.path / LOSS_FILENAME) as temp_path:
            temp_path.write_text("\n".join(rows) + "\n", "utf-8", newline="\n")

    def _find_changed_files(self, checksums: Mapping[str, str]) -> list[str]:
        """Return the names of the model files that the run did not write and may not replace."""
        own = self._model_files.checksums.items() | self._model_files.replaced_checksums.items()
        return [] if self.has_old_run else sorted(name for name, _ in checksums.items() - own)

    @contextmanager
    def _skip_if_in_use(self, name: str) -> Iterator[None]:
        """On Windows, a file cannot be replaced while another program has it open."""
        try:
            yield
        except (PermissionError, FileExistsError) as error:
            if name not in self._write_errors:
                files = "the checkpoint or the model" if name == STATE_FILENAME else name
                logger.warning(
                    "cannot replace %s in %s for now: %s", files, self.path, error.strerror
                )
            self._write_errors[name] = str(error.strerror)
        else:
            self._write_errors.pop(name, None)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MinigptError(
                f"cannot save in {self.path}: {error.strerror}; the previous checkpoint is intact, "
                f"so correct that and continue with {format_option('resume', True)}"
            ) from error


@contextmanager
def lock_output_directory(path: Path, resume: bool, overwrite: bool) -> Iterator[OutputDirectory]:
    """Create and lock the directory. It is removed again if the run saves nothing."""
    if resume and overwrite:
        raise MinigptError(
            f"{format_option('resume')} cannot be combined with {format_option('overwrite')}; "
            "omit one of them"
        )
    directory = OutputDirectory(path)
    with ExitStack() as cleanup:
        try:
            for parent in (*reversed(path.parents), path):
                if not parent.is_dir():
                    parent.mkdir(exist_ok=True)  # another run may be creating it too
                    cleanup.callback(_remove_if_empty, parent)
            directory.acquire_lock()
            cleanup.callback(directory.release_lock)
            names = [name for name in RUN_FILENAMES if (path / name).exists()]
            _check_existing_files(path, names, resume, overwrite)
            directory.has_old_run = bool(overwrite and names)
            TemporaryFile(dir=path).close()  # a leftover lock file opens in a read-only directory
        except OSError as error:
            raise MinigptError(
                f"cannot write to {path}: {error.strerror}; choose another {format_option('out')}"
            ) from None
        remove_temp_files(path)
        yield directory


def _check_existing_files(path: Path, names: list[str], resume: bool, overwrite: bool) -> None:
    out_hint = f"choose another {format_option('out')}"
    overwrite_hint = f"replace it with {format_option('overwrite', True)}"
    for name in names:
        if not (path / name).is_file():
            raise MinigptError(f"{path / name} is not a regular file; {out_hint}")
    if not names or overwrite:
        return
    if STATE_FILENAME not in names:
        raise MinigptError(
            f"{path} holds {names[0]}, but no run to resume; {out_hint}, or {overwrite_hint}"
        )
    if not resume:
        raise MinigptError(
            f"{path} holds a run; continue it with {format_option('resume', True)}, "
            f"{overwrite_hint}, or {out_hint}"
        )


def _move_adapter(source: Path, target: Path) -> None:
    """Move the files one by one, since `write_directory_atomically` replaces no subdirectory."""
    if not source.exists():
        _remove_if_empty(target)
        return
    target.mkdir(exist_ok=True)
    for name in reversed(ADAPTER_FILENAMES):  # the config, which marks an adapter, comes last
        (source / name).replace(target / name)
    source.rmdir()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _format_csv_row(row: Evaluation) -> str:
    train_loss = "" if row.train_loss is None else f"{row.train_loss:.8f}"
    return f"{row.step},{train_loss},{row.val_loss:.8f},{row.seconds:.3f}"
