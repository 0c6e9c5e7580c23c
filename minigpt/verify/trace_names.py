"""The names of the tensors in a trace, and the spellings of them that other programs use."""

import re
from collections.abc import Collection
from typing import NamedTuple

from minigpt.errors import MinigptError
from minigpt.validation import format_value

GRADIENT_PREFIX = "grad."
_ALIASES = frozendict(input_ids="ids", lm_head="logits")
_DECODE_PREFIX = re.compile(r"decode\.([0-9]{1,9})\.")

# transformers, torch.compile, DistributedDataParallel and PEFT add these prefixes.
_WRAPPER_PREFIXES = re.compile(r"(?:(?:transformer|model|_orig_mod|module|base_model)\.)*")


class StepName(NamedTuple):
    position: int | None  # of a cached decoding step; None for the prefill or the only pass
    name: str


def format_decode_prefix(position: int) -> str:
    return f"decode.{position}."


def split_decode_prefix(name: str) -> StepName:
    match = _DECODE_PREFIX.match(name)
    return StepName(int(match[1]), name[match.end() :]) if match else StepName(None, name)


def normalize_names(stored_names: Collection[str]) -> dict[str, str]:
    """Map each trace name to the name that a file stores it under, as `h.0` to `model.h.0`."""
    names: dict[str, str] = {}
    for stored_name in stored_names:
        name = _normalize_name(stored_name)
        if (other := names.setdefault(name, stored_name)) != stored_name:
            raise MinigptError(
                f"{format_value(other)} and {format_value(stored_name)} both name the tensor "
                f"{format_value(name)}; remove one"
            )
    for name in list(names):
        if (alias := split_decode_prefix(name).name) in _ALIASES:
            standard_name = name.removesuffix(alias) + _ALIASES[alias]
            if standard_name not in names:  # hooks often record both
                names[standard_name] = names.pop(name)
    return names


def _normalize_name(stored_name: str) -> str:
    position, name = split_decode_prefix(stored_name.replace("/", "."))
    prefix = "" if position is None else format_decode_prefix(position)
    if name.startswith(GRADIENT_PREFIX) or name.endswith(".grad"):
        prefix += GRADIENT_PREFIX
        name = name.removeprefix(GRADIENT_PREFIX).removesuffix(".grad")
    return prefix + _WRAPPER_PREFIXES.sub("", name, count=1)
