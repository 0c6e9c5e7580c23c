"""One task of lm-evaluation-harness, from its file to its metrics, with a loaded model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
lazy from lm_eval.models.huggingface import HFLM

import minigpt
from minigpt.evaluation import BOOTSTRAP_ITERATIONS, evaluate_tasks
from tools.bench.implementations import PreparedBenchmark

CHECKED_EXAMPLE_COUNT = 20


def prepare_minigpt(
    model_name: str, task_name: str, include_path: str, limit: int
) -> PreparedBenchmark:
    run_task = partial(
        evaluate_tasks, minigpt.load(model_name), task_name, include_path=include_path
    )
    return _prepare_task(run_task, task_name, limit)


def prepare_transformers(
    model_name: str, task_name: str, include_path: str, limit: int, batch_size: int
) -> PreparedBenchmark:
    """It gets the same shortcuts as minigpt: a smaller task index and fewer bootstrap samples."""
    model = HFLM(model_name, device="cpu", batch_size=batch_size)

    def run_task(limit: int) -> Any:
        manager = TaskManager(include_path=include_path, include_defaults=False)
        manager = manager if task_name in manager.all_tasks else TaskManager()
        task_dict = manager.load([task_name])
        return evaluate(
            lm=model,
            task_dict=task_dict,
            limit=limit,
            bootstrap_iters=BOOTSTRAP_ITERATIONS,
            log_samples=False,
        )

    return _prepare_task(run_task, task_name, limit)


def _prepare_task(run_task: Callable[..., Any], task_name: str, limit: int) -> PreparedBenchmark:
    """The output is the accuracy and the perplexity on the first examples."""
    metrics = run_task(limit=CHECKED_EXAMPLE_COUNT)["results"][task_name]
    output = [metrics["acc,none"], metrics["perplexity,none"]]
    return PreparedBenchmark(output, partial(run_task, limit=limit))
