"""Benchmarks of lm-evaluation-harness (Gao et al., 2024), which supplies the tasks and metrics.

Tokenization and truncation follow the harness's transformers backend, so that the results are
comparable with published ones.
"""

import logging
import os
import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.errors import MinigptError
from minigpt.generation import GenerationConfig
from minigpt.generation.decode import MAX_BATCH_SIZE, generate_tokens
from minigpt.generation.scoring import Continuation, ContinuationScore, score_continuations
from minigpt.generation.streaming import generate_deltas, join_deltas
from minigpt.language_model import LanguageModel
from minigpt.validation import (
    format_option,
    format_value,
    reject_value,
    validate_int,
    validate_path,
)

try:
    from lm_eval import defaults, evaluator, utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.tasks import TaskManager
except ModuleNotFoundError:
    raise MinigptError(
        'benchmarks need lm-eval; in the minigpt checkout, run: pip install ".[eval]"'
    ) from None

logger = logging.getLogger(__name__)

BOOTSTRAP_ITERATIONS = 1000  # gives a standard error within about 2%; the harness uses 100,000


def evaluate_tasks(
    lm: LanguageModel,
    tasks: str | Sequence[str],
    *,
    limit: int | None = None,
    num_fewshot: int | None = None,
    include_path: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Run benchmarks, and return the harness's report. Its `results` has the metrics by task.

    Args:
        tasks: Names of tasks, groups or tags, as a list or separated by commas.
        limit: Evaluate only this many examples of each task.
        num_fewshot: The number of solved examples before each prompt. By default, the task's own.
        include_path: A directory with more task files, which have precedence.
    """
    names = tasks.split(",") if isinstance(tasks, str) else tasks
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        reject_value("tasks", tasks, "one or more task names")
    if limit is not None:
        limit = validate_int("limit", limit, 1)
    if num_fewshot is not None:
        num_fewshot = validate_int("num_fewshot", num_fewshot)
    names = list(dict.fromkeys(name.strip() for name in names))
    task_manager = _create_task_manager(names, include_path)

    # `simple_evaluate` does the same, but also imports PyTorch. Tasks use the global generators.
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # a process pool would rerun the user's script
    try:
        with redirect_stdout(sys.stderr):  # the harness prints its progress
            task_dict = task_manager.load(names)
            for task in task_dict["tasks"].values():
                _configure_fewshot(task, num_fewshot)
            report: dict[str, Any] = evaluator.evaluate(
                lm=HarnessModel(lm),
                task_dict=task_dict,
                limit=limit,
                bootstrap_iters=BOOTSTRAP_ITERATIONS,
                log_samples=False,
            )
    except MinigptError, MemoryError:
        raise
    except Exception as error:  # a task's file, code or data set can raise any type
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise MinigptError(f"cannot run {', '.join(names)} ({reason})") from error
    return report


def format_report(report: dict[str, Any]) -> str:
    """Return the harness's Markdown table of the results."""
    return str(utils.make_table(report)).rstrip()


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Answers the harness's three kinds of request. `lm_eval.simple_evaluate` also accepts it."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self.lm = lm

    @property
    def eot_token_id(self) -> int:
        return self._find_token_id("eos_token")

    @property
    def prefix_token_id(self) -> int:
        """The context of a text that has none."""
        return self._find_token_id("bos_token", "eos_token")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self.lm.tokenizer
        ids = tokenizer.encode_prompt(string)
        text_ids = ids[len(tokenizer.prefix_ids) : len(ids) - len(tokenizer.suffix_ids)]
        if add_special_tokens is None:
            add_special_tokens = text_ids[:1] != [self.prefix_token_id]
        return ids if add_special_tokens else text_ids

    def loglikelihood(self, requests: list[Instance]) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: object) -> list[ContinuationScore]:
        continuations, context_length, truncated_count = [], self.lm.context, 0
        for (_prompt, text), context_ids, target_ids in requests:
            if not 0 < len(target_ids) <= context_length:
                raise MinigptError(
                    f"the task's answer {format_value(text)} has {len(target_ids)} tokens, but "
                    f"this model can score only 1 to {context_length}; choose another task"
                )
            max_length = context_length + 1 - len(target_ids)
            truncated_count += len(context_ids) > max_length
            context_ids = context_ids[-max_length:] or [self.prefix_token_id]
            continuations.append(Continuation(context_ids, target_ids))
        if truncated_count:
            logger.warning(
                "truncated %d of %d prompts to fit the context", truncated_count, len(requests)
            )
        return score_continuations(self.lm.model, continuations)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        continuations, window_counts = [], []
        for request in requests:
            ids = self.tok_encode(*request.args)
            windows = list(
                utils.get_rolling_token_windows(ids, self.prefix_token_id, self.lm.context, 1)
            )
            continuations += [Continuation(*utils.make_disjoint_window(each)) for each in windows]
            window_counts.append(len(windows))
        scores = iter(score_continuations(self.lm.model, continuations))
        return [sum(score.logprob for score in islice(scores, count)) for count in window_counts]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts: list[str] = []
        for options, group in groupby(requests, key=lambda request: request.args[1]):
            config, prompts = _convert_generation_options(options), [r.args[0] for r in group]
            for start in range(0, len(prompts), MAX_BATCH_SIZE):
                logger.info("generating: %d%%", 100 * len(texts) // len(requests))
                config = replace(config, seed=len(texts))  # so that repeats of a prompt differ
                texts += self._generate_texts(prompts[start : start + MAX_BATCH_SIZE], config)
        return texts

    def _generate_texts(self, prompts: list[str], config: GenerationConfig) -> list[str]:
        lm, tokenizer = self.lm, self.lm.tokenizer
        max_length = lm.context - config.max_new_tokens
        if max_length <= 0:  # the harness's own backend rejects this; here the window slides
            max_length = lm.context
        prompt_ids = [self.tok_encode(p)[-max_length:] or [self.prefix_token_id] for p in prompts]
        sequences = lm.create_sequences(prompt_ids, config)
        decode_loop = partial(generate_tokens, lm.model, sequences, lm.create_window())
        deltas = generate_deltas(
            decode_loop, tokenizer, [[]] * len(prompts), tokenizer.eos_ids, config.stop
        )
        texts = join_deltas(deltas, len(prompts))
        for content in tokenizer.special_tokens:  # the harness decodes without them
            texts = [text.replace(content, "") for text in texts]
        return texts

    def _find_token_id(self, *keys: str) -> int:
        """Return the id of the first special token in `keys`, or else that of an empty prompt."""
        tokenizer = self.lm.tokenizer
        for content in filter(None, map(tokenizer.hf_config.get, keys)):
            if (token_id := tokenizer.backend.token_to_id(content)) is not None:
                return token_id
        return self.lm.encode_prompt("")[0]


def _create_task_manager(names: list[str], include_path: str | PathLike[str] | None) -> Any:
    """Index the harness's own task files, which takes seconds, only if `names` needs them."""
    directory: Path | None = None
    if include_path is not None:
        if not (directory := validate_path("include_path", include_path)).is_dir():
            reject_value("include_path", include_path, "a directory")
        task_manager = TaskManager(include_path=directory, include_defaults=False)
        if set(names) <= set(task_manager.all_subtasks):
            return task_manager
    task_manager = TaskManager(include_path=directory)
    for name in names:
        if name not in task_manager.all_tasks:
            matches = get_close_matches(name, task_manager.all_tasks)
            suggestion = ", ".join(matches) or "a name from `lm-eval ls tasks`"
            raise MinigptError(
                f"unknown task {format_value(name)}; try {suggestion}, or define it in a valid "
                f"YAML file under {format_option('include_path')}"
            )
    return task_manager


def _configure_fewshot(task: Any, num_fewshot: int | None) -> None:
    """As in the harness, a task that specifies 0 examples keeps that number."""
    task_count = task.get_config("num_fewshot")
    count = task_count if num_fewshot is None or task_count == 0 else num_fewshot
    task.set_config(key="num_fewshot", value=count or 0)
    task.set_fewshot_seed(seed=defaults.DEFAULT_OTHER_SEED)


def _convert_generation_options(task_options: dict[str, Any]) -> GenerationConfig:
    options = dict(normalize_gen_kwargs(task_options, defaults.DEFAULT_MAX_GEN_TOKS))
    if options.pop("num_beams", 1) != 1:
        raise MinigptError("the task needs beam search, which minigpt lacks; choose another task")
    options["temperature"] = options.get("temperature", 1.0) if options.pop("do_sample") else 0
    options["max_new_tokens"] = options.pop("max_gen_toks")
    options["stop"] = list(filter(None, options.pop("until")))
    return GenerationConfig.from_options(options)
