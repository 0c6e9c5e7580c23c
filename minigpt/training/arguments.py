"""The arguments of `train`: their validation, and the command that repeats them."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from minigpt import kernels, nn
from minigpt.errors import MinigptError
from minigpt.formats import ModuleFactory
from minigpt.language_model import LanguageModel
from minigpt.models import PRESETS
from minigpt.text import CORPUS_FORMATS, SPLITS, get_corpus_name
from minigpt.training.recipes import RECIPES, Recipe
from minigpt.training.shell import format_shell_command
from minigpt.validation import (
    format_option,
    reject_value,
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
    validate_path_string,
)

type Options = Mapping[str, Any]  # the validated options that the caller set
type CorpusSource = str | tuple[object, ...]  # a path or a name, or texts or records in memory

DEFAULT_OPTIONS: Options = frozendict(
    preset="mini", tokenizer="char", recipe="tuned", grad_accum=1, seed=0
)
ARCHS = ("gpt2", "llama")  # those that a preset can build
IN_MEMORY = "<in memory>"  # the stored value of an option that was given a Python object
MAX_MINUTES = 10**7


@dataclass(frozen=True)
class TrainArguments:
    """The validated arguments of one call of `train`. `options` can be stored as JSON."""

    corpus: CorpusSource
    out: str | None
    options: Options
    val: CorpusSource | None
    init: str | LanguageModel | None
    recipe: Recipe | None  # the caller's own; the name of a recipe is in `options`
    model_factory: ModuleFactory | None

    @property
    def corpus_name(self) -> str:
        return get_corpus_name(self.corpus) if isinstance(self.corpus, str) else "corpus"

    def get_option(self, name: str) -> Any:
        return self.options.get(name, DEFAULT_OPTIONS.get(name))

    def format_command(self, steps: int, **extra_options: object) -> str:
        """Return a shell command that repeats the call or, if there is none, a Python call.

        It has `steps` instead of `minutes`, from which another machine would choose other steps.
        """
        options = {name: value for name, value in self.options.items() if value is not False}
        if options.pop("minutes", None):
            options["steps"] = steps
        options |= ({"out": self.out} if self.out else {}) | extra_options
        has_objects = self.recipe or self.model_factory or IN_MEMORY in options.values()
        if isinstance(self.corpus, str) and not has_objects:
            words = ["minigpt", "train", self.corpus]
            for name, value in options.items():
                flag = "--" + name.replace("_", "-")
                words += [flag] if value is True else [flag, str(value)]
            return format_shell_command(words)
        arguments = [repr(self.corpus) if isinstance(self.corpus, str) else "corpus"]
        arguments += [f"{k}={k if v == IN_MEMORY else repr(v)}" for k, v in options.items()]
        if self.recipe:
            arguments.append(f"recipe={self.recipe!r}")
        if self.model_factory:
            arguments.append(f"model={getattr(self.model_factory, '__name__', '...')}")
        return f"minigpt.train({', '.join(arguments)})"


def _validate_name(name: str, value: object) -> str:
    if not (value and isinstance(value, str)):
        reject_value(name, value, "a non-empty string")
    return value


def _validate_corpus(name: str, value: object) -> CorpusSource:
    if isinstance(value, str | PathLike):
        return validate_path_string(name, value)
    # A set has no stable order, and a dict or a data frame would yield its keys.
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping | Set):
        reject_value(name, value, "a name or a path, or a list of texts or records")
    if hasattr(value, "columns"):
        raise MinigptError(f"{name} is a data frame; pass a list of its rows as dicts")
    return tuple(value)


def _validate_init(name: str, value: object) -> str | LanguageModel:
    if isinstance(value, LanguageModel):
        return value
    if not isinstance(value, str | PathLike):
        reject_value(name, value, "a name or a path, or a LanguageModel(model, tokenizer)")
    return validate_path_string(name, value)


_validate_count = partial(validate_int, minimum=1)

OPTION_VALIDATORS: Mapping[str, Callable[[str, Any], Any]] = frozendict(
    arch=partial(validate_choice, choices=ARCHS),
    preset=partial(validate_choice, choices=PRESETS),
    layers=_validate_count,
    heads=_validate_count,
    width=_validate_count,
    context=_validate_count,
    tokenizer=validate_path_string,
    init=_validate_init,
    lora_rank=_validate_count,
    recipe=partial(validate_choice, choices=RECIPES),
    lr=partial(validate_float, interval="()"),
    dropout=partial(validate_float, maximum=1),
    steps=_validate_count,
    minutes=partial(validate_float, maximum=MAX_MINUTES, interval="(]"),
    batch_size=_validate_count,
    grad_accum=_validate_count,
    seed=validate_int,
    precision=partial(validate_choice, choices=kernels.PRECISIONS),
    eval_every=_validate_count,
    val=_validate_corpus,
    split=partial(validate_choice, choices=SPLITS),
    corpus_format=partial(validate_choice, choices=CORPUS_FORMATS),
    text_field=_validate_name,
    encoding=_validate_name,
    baselines=validate_bool,
)
SHAPE_OPTIONS = ("arch", "preset", "layers", "heads", "width")
DETERMINED_OPTIONS = frozendict(
    init=(*SHAPE_OPTIONS, "tokenizer", "model"),
    model=SHAPE_OPTIONS,
    val=("split",),
    minutes=("steps",),
)


def validate_arguments(parameters: Mapping[str, Any]) -> TrainArguments:
    """Validate the parameters of `train`, given by name."""
    recipe = parameters["recipe"] if isinstance(parameters["recipe"], Recipe) else None
    values = {
        name: validate(name, value)
        for name, validate in OPTION_VALIDATORS.items()
        if (value := parameters[name]) is not None and value is not recipe
    }
    model_factory = parameters["model"]
    is_function = callable(model_factory) and not isinstance(model_factory, nn.Module)
    if model_factory is not None and not is_function:
        reject_value("model", model_factory, "a function from the vocabulary size to a model")
    if parameters["on_event"] is not None and not callable(parameters["on_event"]):
        reject_value("on_event", parameters["on_event"], "a function")
    for source, names in DETERMINED_OPTIONS.items():
        for name in names:
            if parameters[source] is not None and parameters[name] is not None:
                raise MinigptError(
                    f"{format_option(name)} cannot be combined with {format_option(source)}, "
                    "which determines it; omit one of them"
                )
    out = parameters["out"]
    return TrainArguments(
        corpus=_validate_corpus("corpus", parameters["corpus"]),
        out=None if out is None else validate_path_string("out", out),
        options=frozendict(
            {k: IN_MEMORY if isinstance(v, tuple | LanguageModel) else v for k, v in values.items()}
        ),
        val=values.get("val"),
        init=values.get("init"),
        recipe=recipe,
        model_factory=model_factory,
    )
