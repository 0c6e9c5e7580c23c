"""SmolLM2-135M against llama.cpp, and a Llama training step against transformers."""

import numpy as np

from minigpt import LanguageModel
from minigpt.models import PRESETS, create_model
from minigpt.text import Tokenizer
from tools.bench.generation import (
    PROMPTS,
    create_generation_cases,
    get_sample_text,
    print_quantization_error,
)
from tools.bench.precisions import StepTargets, compare_steps
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    print_comparison,
    run_benchmark,
)
from tools.bench.shapes import MINI

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_BATCH = np.random.default_rng(0).integers(3, 49152, (4, 64 + 1))  # GPT-2's benchmark shape
LONG_PROMPT_TOKENS = 2000


def benchmark_step(options: BenchmarkOptions) -> None:
    """A training step of a `mini` Llama and of SmolLM2, against transformers."""
    mini_directory = options.temp_directory / "mini-llama"
    tokenizer = Tokenizer.from_alphabet("".join(chr(ord("0") + i) for i in range(MINI.vocab_size)))
    model = create_model(PRESETS["mini"].create_config("llama", MINI.vocab_size))
    LanguageModel(model, tokenizer).save(mini_directory, overwrite=True)
    for name, model_name, batch in [
        ("mini", str(mini_directory), MINI.create_batch()),
        ("SmolLM2", SMOLLM2, SMOLLM2_BATCH),
    ]:
        if options.is_selected(name):
            kwargs = {"model_name": model_name, "batch": batch.tolist()}
            peer_function = "transformers_impl.prepare_loaded_step"
            cases = {
                "minigpt": BenchmarkCase("minigpt_impl.prepare_loaded_step", kwargs),
                "transformers": BenchmarkCase(peer_function, kwargs),
            }
            if not options.eager_only:
                cases["torch.compile"] = BenchmarkCase(peer_function, kwargs | {"compiled": True})
            compare_steps(f"Llama step, {name}", cases, StepTargets(1.5, 2, 2.2, 2.5), options)


def benchmark_decode(options: BenchmarkOptions) -> None:
    """SmolLM2's decoding in float32 and int8, after a short prompt and at position 2,000."""
    long_prompt = get_sample_text(LONG_PROMPT_TOKENS, SMOLLM2)
    for weights, target in ("float32", 1), ("int8", 1.15):
        if options.is_selected(weights):
            cases = create_generation_cases(options, PROMPTS[:1], SMOLLM2, weights)
            results = run_benchmark(cases, options.round_count)
            print_comparison(f"SmolLM2 decode, {weights}", results, ["llama.cpp"], target)
            cases = create_generation_cases(
                options, [long_prompt], SMOLLM2, weights, max_new_tokens=32, exclude_prefill=True
            )
            results = run_benchmark(cases, options.round_count)
            print_comparison(f"SmolLM2 at position 2,000, {weights}", results, ["llama.cpp"], 1.15)


def benchmark_prefill(options: BenchmarkOptions) -> None:
    """SmolLM2's prefill in float32 and int8, and the quantization error of int8 weights."""
    prompts = [get_sample_text(512, SMOLLM2)]
    for weights, target in ("float32", 1), ("int8", 1.5):
        if options.is_selected(weights):
            cases = create_generation_cases(options, prompts, SMOLLM2, weights, max_new_tokens=1)
            results = run_benchmark(cases, options.round_count)
            print_comparison(f"SmolLM2 prefill 512, {weights}", results, ["llama.cpp"], target)
    print_quantization_error(options.temp_directory, SMOLLM2, target="below Q8_0")
