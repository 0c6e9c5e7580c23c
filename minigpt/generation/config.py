"""The validated options of `generate` and `stream`, under transformers' names where it has one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import reject_value, validate_bool, validate_float, validate_int

type LogitsProcessor = Callable[[list[int], Array], Array]  # (token_ids, logits [V]) -> logits [V]


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """`TextGenerator.generate` documents each field."""

    max_new_tokens: int = 200
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logits_processor: LogitsProcessor | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_at_eos: bool = True
    use_cache: bool = True
    window_hop: int | None = None

    def __post_init__(self) -> None:
        values = vars(self)  # store Python numbers, since NumPy's can overflow or change a dtype
        for name in "max_new_tokens", "top_k":
            values[name] = validate_int(name, values[name], maximum=math.inf)
        for name, minimum in ("seed", 0), ("window_hop", 1):
            if values[name] is not None:
                values[name] = validate_int(name, values[name], minimum, math.inf)
        values["temperature"] = validate_float("temperature", self.temperature)
        for name in "top_p", "min_p":
            values[name] = validate_float(name, values[name], 0, 1, "[]")
        values["repetition_penalty"] = validate_float(  # bounded, so that logits stay finite
            "repetition_penalty", self.repetition_penalty, 1e-20, 1e20, "[]"
        )
        for name in "stop_at_eos", "use_cache":
            validate_bool(name, values[name])
        if not (self.logits_processor is None or callable(self.logits_processor)):
            reject_value("logits_processor", self.logits_processor, "a function(token_ids, logits)")
        values["stop"] = _validate_stop_strings(self.stop)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Reject an unknown option by name. A value of None selects the default."""
        if unknown_names := options.keys() - OPTION_NAMES:
            raise MinigptError(
                f"unknown option {min(unknown_names)!r}; use {', '.join(OPTION_NAMES)} or draft"
            )
        return cls(**{name: value for name, value in options.items() if value is not None})


OPTION_NAMES = tuple(field.name for field in fields(GenerationConfig))


def _validate_stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, list | tuple) and all(isinstance(s, str) and s for s in strings)):
        reject_value("stop", stop, "a non-empty string or a list of them")
    return tuple(strings)
