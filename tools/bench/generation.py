"""The generation benchmarks, by default on GPT-2 124M. llama.cpp loads minigpt's GGUF export."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from scipy.special import log_softmax

import minigpt
from minigpt.formats import load_tokenizer
from minigpt.text import Tokenizer
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    is_installed,
    override_kwargs,
    print_comparison,
    print_detail,
    print_peak_memory,
    run_benchmark,
    run_once,
)
from tools.bench.shapes import MINI

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
GPT2_BYTES = 4 * 124_439_808
MAX_NEW_TOKENS = 64
INT8_LOSS_TOLERANCE = 0.02
PROMPTS = (  # five tokens each
    "The capital of France is",
    "Once upon a time there",
    "In the beginning was the",
    "The first thing to know",
    "She opened the door and",
    "It was a dark and",
    "The results of the study",
    "My favourite part of the",
)


def benchmark_decode(options: BenchmarkOptions) -> None:
    """Decoding at batch sizes 1 and 8, for each weight dtype, and speculative decoding."""
    if options.is_selected("float32"):
        _benchmark_float32_decode(options)
    for weights, batch_size, target in [
        ("float16", 1, 1),
        ("int8", 1, 1.3),
        ("float32", 8, 1.5),
        ("int8", 8, 2),
    ]:
        if options.is_selected(weights):
            cases = create_generation_cases(options, PROMPTS[:batch_size], weights=weights)
            results = run_benchmark(cases, options.round_count)
            print_comparison(f"decode {batch_size}, {weights}", results, ["llama.cpp"], target)
            print_peak_memory(results, ["minigpt"])


def _benchmark_float32_decode(options: BenchmarkOptions) -> None:
    cases = create_generation_cases(options, PROMPTS[:1])
    prompt_ids = [load_tokenizer(GPT2).encode(PROMPTS[0])]
    cases |= {
        "draft": override_kwargs(cases["minigpt"], draft="int8"),
        "transformers": BenchmarkCase(
            "transformers_impl.prepare_generation",
            {"model_name": GPT2, "prompt_ids": prompt_ids, "max_new_tokens": MAX_NEW_TOKENS},
        ),
        "roofline": BenchmarkCase(
            "roofline.prepare_memory_bandwidth",
            {"byte_count": GPT2_BYTES, "repeat_count": MAX_NEW_TOKENS},
        ),
    }
    results = run_benchmark(cases, options.round_count)
    print_comparison("decode, float32", results, ["llama.cpp"], 1)
    print_comparison("decode, float32", results, ["transformers"], 1)
    min_seconds = results["roofline"].median_seconds
    utilization = min_seconds / results["minigpt"].median_seconds
    bandwidth = MAX_NEW_TOKENS * GPT2_BYTES / min_seconds / 1e9
    print_detail(f"{utilization:.0%} of the memory bandwidth of {bandwidth:.1f} GB/s")
    print_peak_memory(results, ["minigpt"])
    print_comparison("decode, float32, draft=int8", results, ["llama.cpp"], 2, "draft")


def benchmark_decode_variants(options: BenchmarkOptions) -> None:
    """Decoding with a smaller model, with top-p sampling, and after a long prompt."""
    top_p_cases = create_generation_cases(options, PROMPTS[:1], top_p=0.9)
    top_p_cases["minigpt"] = override_kwargs(top_p_cases["minigpt"], temperature=1)
    cases_by_label = {
        "decode, distilgpt2": create_generation_cases(options, PROMPTS[:1], model_name=DISTILGPT2),
        "decode, top-p 0.9": top_p_cases,
        "decode at position 900": create_generation_cases(
            options, [get_sample_text(900)], max_new_tokens=32, exclude_prefill=True
        ),
    }
    for label, cases in cases_by_label.items():
        print_comparison(label, run_benchmark(cases, options.round_count), ["llama.cpp"], 0.9)


def benchmark_prefill(options: BenchmarkOptions) -> None:
    """Prefill and scoring, and the quantization error of int8 weights."""
    prompts = [get_sample_text(512)]
    for weights, target in ("float32", 1.3), ("int8", 2):
        cases = create_generation_cases(options, prompts, weights=weights, max_new_tokens=1)
        results = run_benchmark(cases, options.round_count)
        print_comparison(f"prefill 512, {weights}", results, ["llama.cpp"], target)

    text = get_sample_text(1537)  # two windows
    cases = {
        "minigpt": BenchmarkCase(
            "minigpt_impl.prepare_scoring", {"model_name": GPT2, "text": text}
        ),
        "transformers": BenchmarkCase(
            "transformers_impl.prepare_scoring",
            {"model_name": GPT2, "ids": load_tokenizer(GPT2).encode(text)},
        ),
    }
    int8_case = override_kwargs(cases["minigpt"], weights="int8")
    cases["int8"] = replace(int8_case, tolerance=INT8_LOSS_TOLERANCE)
    results = run_benchmark(cases, options.round_count, tolerance=1e-3)
    print_comparison("score 1,537 tokens, float32", results, ["transformers"], 1.5)
    print_comparison("score 1,537 tokens, int8", results, ["transformers"], 2.2, "int8")
    print_quantization_error(options.temp_directory, GPT2, target="0.015")


def print_quantization_error(temp_directory: Path, model_name: str, target: str) -> None:
    ids = load_tokenizer(model_name).encode(get_sample_text(512, model_name))
    logits_path = str(temp_directory / "logits.npy")

    def compute_log_probs(module_name: str, **kwargs: Any) -> Any:
        kwargs |= {"ids": ids, "output_path": logits_path}
        run_once(BenchmarkCase(f"{module_name}.save_logits", kwargs))
        return log_softmax(np.load(logits_path).astype(np.float64), axis=-1)

    expected = compute_log_probs("minigpt_impl", model_name=model_name, weights="float32")
    log_probs = {
        f"int8 (target {target})": compute_log_probs(
            "minigpt_impl", model_name=model_name, weights="int8"
        )
    }
    if is_installed("llama_cpp_impl"):
        gguf_path = _export_gguf(temp_directory, model_name, "int8")
        log_probs["Q8_0"] = compute_log_probs("llama_cpp_impl", gguf_path=gguf_path)
    for name, actual in log_probs.items():
        kl_divergence = (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()
        print_detail(f"mean KL divergence from float32, {name}: {kl_divergence:.4f}")


def benchmark_mini_decode(options: BenchmarkOptions) -> None:
    """Decoding with a `mini` model, within its context length and beyond it."""
    model_directory = _save_mini_model(options.temp_directory)
    for token_count, target in (63, 5), (400, 2.5):
        kwargs = {"max_new_tokens": token_count}
        cases = {
            "minigpt": BenchmarkCase(
                "minigpt_impl.prepare_generation",
                {"model_name": model_directory, "prompts": ["0"], **kwargs},
            ),
            "PyTorch": BenchmarkCase(
                "pytorch_impl.prepare_generation",
                {"weights_path": f"{model_directory}.safetensors", "prompt_ids": [[0]], **kwargs},
            ),
        }
        if token_count < MINI.n_positions:  # transformers has no sliding window for GPT-2
            cases["transformers"] = BenchmarkCase(
                "transformers_impl.prepare_generation",
                {"model_name": model_directory, "prompt_ids": [[0]], **kwargs},
            )
        results = run_benchmark(cases, options.round_count)
        label = f"mini, {token_count} characters"
        print_comparison(label, results, ["PyTorch", "transformers"], target)


def benchmark_startup(options: BenchmarkOptions) -> None:
    """The wall time of whole processes, with the kernels already compiled."""
    generate_command = ["-m", "minigpt", "generate"]
    transformers_script = (
        f"import transformers as t; m = t.AutoModelForCausalLM.from_pretrained({GPT2!r}); "
        f"ids = t.AutoTokenizer.from_pretrained({GPT2!r})('The', return_tensors='pt'); "
        "m.generate(**ids, max_new_tokens=1)"
    )
    arguments_by_name = {
        "help": ["-m", "minigpt", "--help"],
        "mini": [
            *generate_command,
            _save_mini_model(options.temp_directory),
            "",  # the prompt; without one, the command would read the worker's stdin
            "--max-new-tokens=50",
        ],
        "GPT-2": [*generate_command, GPT2, "The", "--max-new-tokens=1"],
    }
    if is_installed("transformers_impl"):
        arguments_by_name["import torch"] = ["-c", "import torch"]
        arguments_by_name["transformers"] = ["-c", transformers_script]
    cases = {
        name: BenchmarkCase("process.prepare_python_process", {"arguments": arguments})
        for name, arguments in arguments_by_name.items()
    }
    results = run_benchmark(cases, options.round_count)
    print_comparison("process: minigpt --help", results, ["import torch"], 5, "help")
    print_comparison("process: 50 characters of mini", results, ["import torch"], 1.5, "mini")
    print_comparison("process: one token of GPT-2", results, ["transformers"], 2, "GPT-2")


def create_generation_cases(
    options: BenchmarkOptions,
    prompts: Sequence[str],
    model_name: str = GPT2,
    weights: str = "float32",
    **kwargs: Any,
) -> dict[str, BenchmarkCase]:
    """Return the cases of minigpt and llama.cpp. Both receive `kwargs`."""
    kwargs.setdefault("max_new_tokens", MAX_NEW_TOKENS)
    if weights == "int8":  # the two quantizations differ, so compare only tokens that are timed
        kwargs["output_length"] = min(kwargs["max_new_tokens"], 3)
    minigpt_kwargs = kwargs | {"model_name": model_name, "prompts": prompts, "weights": weights}
    cases = {"minigpt": BenchmarkCase("minigpt_impl.prepare_generation", minigpt_kwargs)}
    if is_installed("llama_cpp_impl"):
        kwargs["prompt_ids"] = list(map(load_tokenizer(model_name).encode_prompt, prompts))
        kwargs["gguf_path"] = _export_gguf(options.temp_directory, model_name, weights)
        cases["llama.cpp"] = BenchmarkCase("llama_cpp_impl.prepare_generation", kwargs)
    return cases


def get_sample_text(token_count: int, model_name: str = GPT2) -> str:
    """Return English prose from the Python documentation, which needs no download."""
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
    tokenizer = load_tokenizer(model_name)
    return tokenizer.decode(tokenizer.encode(text)[:token_count])


@cache
def _export_gguf(directory: Path, model_name: str, weights: str) -> str:
    """Return the file's path. For int8, llama.cpp quantizes the float32 export to Q8_0."""
    output_path = str(directory / f"{Path(model_name).name}-{weights}.gguf")
    if weights == "int8":
        float32_path = _export_gguf(directory, model_name, "float32")
        kwargs = {"gguf_path": float32_path, "output_path": output_path}
        run_once(BenchmarkCase("llama_cpp_impl.quantize_model", kwargs))
    else:
        minigpt.load(model_name).export(output_path, "gguf", weights)
    return output_path


def _save_mini_model(directory: Path) -> str:
    """Return the model directory. That path plus `.safetensors` is a TinyGPT state dict."""
    alphabet = "".join(chr(ord("0") + token_id) for token_id in range(MINI.vocab_size))
    lm = minigpt.LanguageModel(MINI.create_model(), Tokenizer.characters(alphabet))
    lm.save(directory / "mini", overwrite=True)
    lm.export(directory / "mini.safetensors", "torch", gelu="tanh", overwrite=True)
    return str(directory / "mini")
