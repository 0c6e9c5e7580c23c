"""The options of `load` that supply what a PyTorch state dict does not record."""

from dataclasses import dataclass
from pathlib import Path

from minigpt.errors import MinigptError
from minigpt.models import ModelConfig
from minigpt.text import Tokenizer
from minigpt.validation import (
    format_option,
    format_value,
    reject_value,
    validate_choice,
    validate_int,
)

ACTIVATION_BY_GELU_VARIANT = frozendict(erf="gelu", tanh="gelu_new")


@dataclass(frozen=True)
class StateDictOptions:
    n_head: int | None = None
    alphabet: str | None = None
    gelu: str | None = None

    def __post_init__(self) -> None:
        if self.n_head is not None:
            validate_int("n_head", self.n_head, minimum=1)
        if not isinstance(self.alphabet, str | None):
            reject_value("alphabet", self.alphabet, "a string")
        if self.gelu is not None:
            validate_choice("gelu", self.gelu, ACTIVATION_BY_GELU_VARIANT)

    @property
    def activation_function(self) -> str:
        return ACTIVATION_BY_GELU_VARIANT[self.gelu or "erf"]

    def require_n_head(self, path: Path) -> int:
        if self.n_head is None:
            raise _create_missing_option_error(path, "number of heads", "n_head=", "--heads N")
        return self.n_head

    def create_tokenizer(self, path: Path, vocab_size: int) -> Tokenizer:
        if self.alphabet is None:
            raise _create_missing_option_error(path, "alphabet", "alphabet=", "--alphabet TEXT")
        if len(self.alphabet) != vocab_size:
            raise MinigptError(
                f"{format_option('alphabet')} has {len(self.alphabet)} characters, but the token "
                f"embedding has {vocab_size} rows; give every character, a newline too, in id order"
            )
        return Tokenizer.from_alphabet(self.alphabet)

    def check_match(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        """Reject an option that contradicts what the model's files record."""
        approximation = getattr(config, "gelu_approximation", None)  # absent without a GELU
        recorded_values = {
            "n_head": config.num_attention_heads,
            "alphabet": tokenizer.alphabet,
            "gelu": "erf" if approximation == "none" else approximation,
        }
        for name, recorded in recorded_values.items():
            if (value := getattr(self, name)) not in (None, recorded):
                raise MinigptError(
                    f"{format_option(name)} is {format_value(value)}, but the model has "
                    f"{format_value(recorded)}; omit it"
                )


def _create_missing_option_error(path: Path, label: str, keyword: str, flag: str) -> MinigptError:
    return MinigptError(
        f"{path} does not record its {label}; pass {keyword} to load(), "
        f"or convert it once with `minigpt export FILE DIRECTORY {flag}`"
    )
