"""The output of `minigpt train`: results on stdout, and progress on stderr."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from textwrap import indent
from typing import Self

lazy from rich import progress
lazy from rich.console import Console

from minigpt.cli.console import discard_output, escape_control_chars, print_status
from minigpt.text import END_OF_TEXT
from minigpt.training import Baseline, Evaluation, Event, Finished, Sample, Started, Step
from minigpt.training.shell import format_shell_command

REDRAW_INTERVAL_SECONDS = 0.5  # drawing the bar takes 1 to 2 ms
LOG_INTERVAL_SECONDS = 10.0  # without a terminal, lines replace the bar
MAX_PROMPT_LENGTH = 200  # characters


class ProgressReporter:
    """Prints the events of a run. Pass it to `train` as `on_event`.

    On a terminal it draws a bar, which leaving a `with` block removes after an exception.
    """

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._baselines: dict[str, float] = {}
        self._first_step: Step | None = None  # it includes compilation, so the speed excludes it
        self._shown_seconds = 0.0
        self._answered_step: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_bar()

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._print_start(event)
            case Step():
                self._update_progress(event)
            case Baseline(name, loss):
                self._baselines[name] = loss
                self._print_result(f"baseline {name}: validation loss {loss:.4f}")
            case Evaluation(step, train_loss, val_loss):
                reference = f"the uniform baseline has {self._baselines['uniform']:.4f}"
                reference = reference if train_loss is None else f"training loss {train_loss:.4f}"
                self._print_result(f"step {step:,}: validation loss {val_loss:.4f}, {reference}")
            case Sample(expected=str()):
                self._print_answer(event)
            case Sample(step, text):
                heading = f"sample at step {step:,} ({step / self._steps:.0%}):"
                body = indent(text.replace(END_OF_TEXT, "\n"), "    ")
                self._print_result(f"\n{heading}\n{body}\n")
            case Finished():
                self._print_summary(event)

    def _print_start(self, event: Started) -> None:
        config, self._started = event.settings, event
        self._steps, self._tokens_per_step = config.steps, event.tokens_per_step
        self._first_step = self._answered_step = None
        trained = f", of which {event.trainable_parameters:,} are trained"
        self._print_result(
            f"{event.parameters:,} parameters"
            f"{trained if event.trainable_parameters < event.parameters else ''}; "
            f"vocabulary {event.vocab_size:,}; "
            f"{event.train_tokens:,} training tokens and {event.val_tokens:,} validation tokens"
        )
        batch = f"{config.global_batch_size:,} sequences of {config.context:,} tokens"
        if event.train_records:
            batch = f"{min(config.global_batch_size, event.train_records):,} records"
            self._print_result(
                f"learning the answers of {event.train_records:,} records; "
                f"{event.val_records:,} others are held out for validation"
            )
        self._print_result(
            f"{config.steps:,} steps of {batch}; recipe {config.recipe or 'from Python'}"
            + (f"; {event.ranks} ranks" if event.ranks > 1 else "")
            + (f"; resuming at step {event.step:,}" if event.step else "")
        )
        estimate_tokens = config.get_val_tokens(is_last=False)
        if estimate_tokens < min(config.val_tokens, event.val_tokens):
            self._print_result(
                f"validation losses before the last are estimates from {estimate_tokens:,} tokens"
            )
        if sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.TextColumn("{task.description}"),
                console=console,
                auto_refresh=False,  # its thread would compete with the training loop for the GIL
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=config.steps, completed=event.step)
            with self._ignore_hangup():
                self._bar.start()

    def _update_progress(self, event: Step) -> None:
        interval = REDRAW_INTERVAL_SECONDS if self._bar else LOG_INTERVAL_SECONDS
        if event.step == self._steps:
            self._remove_bar()
        elif (first := self._first_step) is None:
            self._first_step, self._shown_seconds = event, event.seconds
        elif event.seconds - self._shown_seconds >= interval:
            self._shown_seconds = event.seconds
            seconds_per_step = (event.seconds - first.seconds) / (event.step - first.step)
            status = (
                f"{event.step:,}/{self._steps:,}  loss {event.loss:.3f}  "
                f"{self._tokens_per_step / seconds_per_step:,.0f} tokens/s  "
                f"{_format_duration(seconds_per_step * (self._steps - event.step))} left"
            )
            if not self._bar:
                print_status(status)
                return
            with self._ignore_hangup():
                self._bar.update(self._task, completed=event.step, description=status, refresh=True)

    def _print_summary(self, event: Finished) -> None:
        self._remove_bar()
        saved = event.best
        is_best = (event.improved or saved.step == 0) and not self._started.settings.keep_last
        label = "best" if is_best else "last"
        print_status(f"trained in {event.seconds:,.1f} s")
        self._print_result(
            f"{label} validation loss {event.val_loss:.4f}, at step {saved.step:,}"
            + (f", where the estimate was {saved.val_loss:.4f}" if saved.is_estimate else "")
        )
        self._print_result(f"saved in {event.folder}; see {event.folder / 'report.html'}")
        words = ["minigpt", "chat" if self._started.is_chat else "generate", str(event.folder)]
        has_prompt = self._started.train_records and not self._started.is_chat
        words += ["PROMPT", "--temperature", "0"] if has_prompt else []
        print_status(f"next: {format_shell_command(words)}")

    def _print_answer(self, sample: Sample) -> None:
        if sample.step != self._answered_step:
            self._answered_step = sample.step
            self._print_result(
                f"\nanswers at step {sample.step:,} ({sample.step / self._steps:.0%}):"
            )
        prompt = sample.prompt
        if len(prompt) > MAX_PROMPT_LENGTH:
            prompt = "…" + prompt[-MAX_PROMPT_LENGTH:]
        answer = re.sub(r"\n{3,}", "\n\n", sample.text)  # a base model may write only newlines
        self._print_result(f"{indent(prompt, '  > ')}\n{indent(answer, '    ')}\n")

    def _print_result(self, text: str) -> None:
        """Print on stdout, which may share a terminal with the bar."""
        if bar := self._bar:
            with self._ignore_hangup():
                bar.stop()
        try:
            print(escape_control_chars(text), flush=True)
        except OSError as error:
            discard_output(sys.stdout)
            # `train` stops and saves on a closed pipe, which Windows reports as EINVAL.
            if error.errno in (errno.EPIPE, errno.EINVAL):
                raise BrokenPipeError from error
            print_status(f"cannot write to stdout: {error.strerror}; training continues")
        if bar:
            with self._ignore_hangup():
                bar.start()

    def _remove_bar(self) -> None:
        if self._bar:
            with self._ignore_hangup():
                self._bar.stop()
        self._bar = None

    @contextmanager
    def _ignore_hangup(self) -> Iterator[None]:
        """Writing to a closed terminal fails, and that must not keep the run from saving."""
        try:
            yield
        except OSError:
            discard_output(sys.stderr)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
