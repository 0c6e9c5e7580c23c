"""`minigpt eval` and its adapter, against the harness's own transformers backend."""

import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import tokenizers
from typer.testing import CliRunner
lazy from lm_eval import simple_evaluate
lazy from lm_eval.models.huggingface import HFLM
lazy from lm_eval.tasks import TaskManager

from minigpt import GPT, GPTConfig, LanguageModel, Llama, LlamaConfig, MinigptError, load
from minigpt.cli import app
from minigpt.evaluation import HarnessModel, evaluate_tasks
from minigpt.text import Tokenizer
from minigpt.verify.self_test import perturb_weights
from tools.bench.evaluation import write_lambada_task

CONTEXT_LENGTH = 48
WORDS = "the king and queen of a small land said nothing at all".split()  # noqa: SIM905
TASKS = {
    "last_word": {"output_type": "loglikelihood", "doc_to_target": "{{choices[label]}}"},
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["e", "the"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(autouse=True)
def _offline_datasets(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    records = [
        {
            "text": " ".join((WORDS * 3)[i : 4 * i + 1]),
            "choices": [" a", " king", " land of"],
            "label": i % 3,
        }
        for i in range(8)
    ]
    (data_path := directory / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name, fields in (TASKS | {"missing_field": {"doc_to_target": "{{absent}}"}}).items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
            "test_split": "test",
            "doc_to_text": "text",
        }
        (directory / f"{name}.yaml").write_text(json.dumps(task | fields))
    return directory


def create_lm(architecture="gpt2"):
    """The Llama's tokenizer starts each text with a BOS token."""
    tokenizer = Tokenizer.train_bpe(" ".join(WORDS), 270, end_of_text=True)
    if architecture == "gpt2":
        model = GPT(GPTConfig(270, CONTEXT_LENGTH, n_layer=1, n_head=2, n_embd=16))
    else:
        backend = tokenizer.backend
        backend.add_special_tokens(["<s>"])
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 270)]
        )
        tokenizer = Tokenizer(backend, bos_id=270, eos_id=269)
        config = LlamaConfig(
            vocab_size=271,
            max_position_embeddings=CONTEXT_LENGTH,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
        model = Llama(config)
    return LanguageModel(perturb_weights(model, std=0.3).eval(), tokenizer)


def create_requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def run_harness(model, task_names, directory, **options):
    manager = TaskManager(include_path=directory, include_defaults=False)
    return simple_evaluate(
        model, tasks=task_names, task_manager=manager, bootstrap_iters=1000, **options
    )


def assert_close(actual, expected):
    """Floats may differ by rounding. All other values must be equal."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_close([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == (
            pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "num_fewshot"), [("gpt2", None), ("llama", None), ("llama", 1)]
)
def test_evaluate_tasks_equals_the_transformers_backend(
    tmp_path, task_directory, monkeypatch, architecture, num_fewshot
):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda report: None)  # takes seconds
    (lm := create_lm(architecture)).save(tmp_path / "model")
    names, options = list(TASKS), {"num_fewshot": num_fewshot}
    expected = run_harness(
        HFLM(str(tmp_path / "model"), device="cpu"), names, task_directory, **options
    )
    report = evaluate_tasks(lm, names, include_path=task_directory, **options)
    assert_close(report["results"], expected["results"])
    assert_close(
        run_harness(HarnessModel(lm), names, task_directory, **options)["samples"],
        expected["samples"],
    )


@pytest.mark.slow
def test_evaluate_tasks_equals_the_transformers_backend_on_lambada(
    tmp_path, external_data_directory, monkeypatch
):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda report: None)
    model_name = "openai-community/gpt2"
    task_name = write_lambada_task(tmp_path, external_data_directory / "corpora/lambada_test.jsonl")
    actual = evaluate_tasks(load(model_name), task_name, limit=12, include_path=tmp_path)
    assert 0 < actual["results"][task_name]["acc,none"] < 1
    expected = run_harness(HFLM(model_name, device="cpu"), [task_name], tmp_path, limit=12)
    assert_close(actual["results"], expected["results"])


def test_harness_model_scores_as_the_language_model_does():
    lm, pairs = create_lm(), [("the king", " and"), ("", "the queen")]
    scores = HarnessModel(lm).loglikelihood(create_requests(*pairs))
    expected = [lm.score(text, prompt=prompt).token_logprobs.sum() for prompt, text in pairs]
    assert [logprob for logprob, _ in scores] == pytest.approx(expected, rel=1e-5)


def test_harness_model_rejects_an_answer_longer_than_the_context():
    with pytest.raises(MinigptError, match=f"60 tokens, .* only 1 to {CONTEXT_LENGTH}"):
        HarnessModel(create_lm()).loglikelihood(create_requests(("a", "#" * 60)))


def test_harness_model_samples_with_the_options_of_each_request():
    lm, options = (
        create_lm(),
        {"do_sample": True, "temperature": 2.0, "top_k": 9, "max_gen_toks": 60},
    )
    requests = create_requests(("a", options), ("a", options), ("a", {"max_gen_toks": 5}))
    assert HarnessModel(lm).generate_until(requests) == [
        *lm.generate(["a", "a"], max_new_tokens=60, temperature=2, top_k=9, seed=0),
        lm.generate("a", max_new_tokens=5, temperature=0),
    ]
    with pytest.raises(MinigptError, match="beam search"):
        HarnessModel(lm).generate_until(create_requests(("a", {"num_beams": 4})))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": []}, "tasks must be"),
        ({"limit": 0}, "limit must be"),
        ({"num_fewshot": -1}, "num_fewshot must be"),
        ({"include_path": "absent"}, "include_path must be a directory"),
        ({"tasks": "missing_field"}, r"^cannot run missing_field \(.*'absent' is undefined\)$"),
        ({"tasks": "rolling,choise"}, "unknown task 'choise'; try choice"),
    ],
)
def test_evaluate_tasks_rejects_invalid_arguments(monkeypatch, task_directory, options, message):
    local_manager = partial(TaskManager, include_defaults=False)  # the full index takes seconds
    monkeypatch.setattr("minigpt.evaluation.TaskManager", local_manager)
    with pytest.raises(MinigptError, match=message):
        evaluate_tasks(create_lm(), **{"tasks": "choice", "include_path": task_directory} | options)


def test_eval_command_prints_a_table_or_json(tmp_path, task_directory):
    (lm := create_lm()).save(tmp_path / "model")
    args = [
        "eval",
        str(tmp_path / "model"),
        "--tasks=last_word, choice",
        "--limit=3",
        "--num-fewshot=1",
        f"--include-path={task_directory}",
    ]
    report = evaluate_tasks(
        lm, ["last_word", "choice"], limit=3, num_fewshot=1, include_path=task_directory
    )
    assert (report["n-samples"]["choice"]["effective"], report["n-shot"]["choice"]) == (3, 1)
    assert json.loads(CliRunner().invoke(app, [*args, "--json"]).stdout) == report["results"]
    lines = CliRunner().invoke(app, args).stdout.splitlines()
    assert all(line.startswith("|") for line in lines)
    assert f"{report['results']['last_word']['perplexity,none']:.4f}" in "".join(lines)


def test_eval_command_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "minigpt.evaluation")
    with pytest.raises(MinigptError, match=r'pip install "\.\[eval\]"'):
        CliRunner().invoke(app, ["eval", "model", "--tasks=a"], catch_exceptions=False)


@pytest.mark.slow
def test_evaluate_tasks_does_not_import_pytorch(tmp_path, task_directory, child_env):
    create_lm().save(tmp_path / "model")
    code = "import sys, minigpt.cli as cli; cli.app(standalone_mode=False); print(*sys.modules)"
    args = ["eval", tmp_path / "model", "--tasks=last_word", f"--include-path={task_directory}"]
    env = child_env | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", code, *args], env=env).decode()
    assert "perplexity" in output
    assert {"lm_eval", "torch"} & set(output.split()) == {"lm_eval"}
