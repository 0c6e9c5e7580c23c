"""The events that a run sends to `on_event`, and the exceptions that end it early."""

from dataclasses import dataclass
from pathlib import Path

from minigpt.errors import MinigptError
from minigpt.training.config import TrainingConfig
from minigpt.validation import format_option


@dataclass(frozen=True)
class Started:
    folder: Path  # the output directory
    settings: TrainingConfig
    step: int  # above 0 for a resumed run
    parameters: int
    vocab_size: int
    train_tokens: int
    val_tokens: int
    ranks: int
    tokens_per_step: int
    trainable_parameters: int
    train_records: int = 0  # of supervised fine-tuning; 0 for running text
    val_records: int = 0
    is_chat: bool = False  # whether the records have `messages`


@dataclass(frozen=True)
class Step:
    step: int  # the number of completed optimizer steps
    loss: float  # of this step's batch
    seconds: float  # since training began, including evaluations


@dataclass(frozen=True)
class Evaluation:
    """A row of loss.csv. If its step writes a checkpoint, the event follows the write."""

    step: int
    train_loss: float | None  # the mean since the previous evaluation; None at step 0
    val_loss: float
    seconds: float
    is_estimate: bool = False  # whether it read fewer tokens than the last evaluation does


@dataclass(frozen=True)
class Sample:
    step: int
    text: str
    prompt: str = ""  # the held-out text that it continues or answers
    expected: str | None = None  # the record's answer, in supervised fine-tuning


@dataclass(frozen=True)
class Baseline:
    name: str  # uniform, bigram or MLP
    val_loss: float


@dataclass(frozen=True)
class Finished:
    folder: Path  # the output directory
    best: Evaluation  # that of the saved model
    seconds: float
    improved: bool  # whether the validation loss ever fell below that of step 0
    val_loss: float  # of the saved model; not an estimate, even if `best` is one


type Event = Started | Step | Evaluation | Sample | Baseline | Finished


class Interrupted(KeyboardInterrupt):
    """A signal or a closed pipe stopped the run, which has been saved."""

    def __init__(self, signal: int) -> None:
        option = format_option("resume", True)
        super().__init__(f"stopped and saved; to continue, run it again with {option}")
        self.signal = signal


class Diverged(MinigptError):
    """The loss or the gradient norm is NaN or infinite."""

    def __init__(self, step: int, lr: float) -> None:
        super().__init__(
            f"the loss turned NaN or infinite at step {step}, and the last good model is kept; "
            f"start again with {format_option('overwrite', True)} and a lower learning rate, "
            f"such as {format_option('lr', float(f'{lr / 10:g}'))}"
            if step
            else "the model's loss is NaN or infinite at step 0, before any training; "
            "check its weights"
        )
        self.step = step
