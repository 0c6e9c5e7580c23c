"""`minigpt eval` against lm-evaluation-harness on transformers, on LAMBADA with GPT-2."""

import json
import os
from importlib.resources import files
from pathlib import Path

from tools.bench.generation import GPT2
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    is_installed,
    print_comparison,
    print_peak_memory,
    run_benchmark,
)

EXAMPLE_COUNT = 200
HARNESS_BATCH_SIZES = (1, 8, 32)


def benchmark_eval(options: BenchmarkOptions) -> None:
    """The first 200 examples of LAMBADA, from $MINIGPT_DATA/lambada_test.jsonl if it exists."""
    if not is_installed("lm_eval_impl"):
        print("eval: lm-eval is not installed")
        return
    data_path = Path(os.environ.get("MINIGPT_DATA", ""), "lambada_test.jsonl").resolve()
    directory = options.temp_directory
    task_name = write_lambada_task(directory, data_path) if data_path.exists() else "lambada_openai"
    kwargs = {
        "model_name": GPT2,
        "task_name": task_name,
        "include_path": str(directory),
        "limit": EXAMPLE_COUNT,
    }
    env = {"TQDM_DISABLE": "1", "DISABLE_MULTIPROC": "1"}
    peers = {
        f"harness, batch {size}": BenchmarkCase(
            "lm_eval_impl.prepare_transformers", kwargs | {"batch_size": size}, env
        )
        for size in HARNESS_BATCH_SIZES
    }
    cases = {"minigpt": BenchmarkCase("lm_eval_impl.prepare_minigpt", kwargs, env)} | peers
    results = run_benchmark(cases, options.round_count, tolerance=0.01)
    print_comparison(f"eval, {EXAMPLE_COUNT} of LAMBADA", results, list(peers), 1.5)
    print_peak_memory(results, list(cases))


def write_lambada_task(directory: Path, data_path: Path) -> str:
    """Write the harness's `lambada_openai` task for a local JSONL file, and return its name."""
    task = {
        "include": str(files("lm_eval") / "tasks/lambada/lambada_openai.yaml"),
        "task": "lambada_local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
    }
    (directory / "lambada_local.yaml").write_text(json.dumps(task))  # JSON is valid YAML
    return "lambada_local"
