"""The LoRA benchmark: a step on SmolLM2-135M, with rank 8 on every linear layer of the blocks."""

import numpy as np

import minigpt
from minigpt import nn
from minigpt.formats.peft_adapter import write_adapter
from minigpt.functional import IGNORE_INDEX
from minigpt.training.finetuning import LORA_ALPHA
from tools.bench.precisions import StepTargets, compare_steps
from tools.bench.runner import (
    BenchmarkCase,
    BenchmarkOptions,
    print_detail,
)

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
LOSS_TOLERANCE = 2e-3
# Rows, positions, and the last positions of each row that count in the loss.
BATCH_SHAPES = frozendict(records=(8, 64, 16), text=(4, 128, 128))


def benchmark_lora(options: BenchmarkOptions) -> None:
    """A LoRA step on SmolLM2-135M, against PEFT: time and peak memory."""
    adapter_path = options.temp_directory / "adapter"
    with nn.seeded(0):
        model = nn.add_lora(minigpt.load(MODEL_NAME).model, RANK, LORA_ALPHA)
    write_adapter(adapter_path, model, MODEL_NAME)  # so that PEFT starts from the same weights
    vocab_size = model.config.vocab_size
    del model

    for name in filter(options.is_selected, BATCH_SHAPES):
        row_count, length, counted_length = BATCH_SHAPES[name]
        tokens = np.random.default_rng(0).integers(vocab_size, size=(row_count, length + 1))
        targets = np.where(np.arange(length) < length - counted_length, IGNORE_INDEX, tokens[:, 1:])
        kwargs = {
            "model_name": MODEL_NAME,
            "ids": tokens[:, :-1].tolist(),
            "targets": targets.tolist(),
        }
        cases = {
            "minigpt": BenchmarkCase(
                "minigpt_lora_impl.prepare_step", kwargs | {"rank": RANK, "alpha": LORA_ALPHA}
            ),
            "PEFT": BenchmarkCase(
                "peft_impl.prepare_step", kwargs | {"adapter_path": str(adapter_path)}
            ),
        }
        label = f"LoRA step, {name}, {row_count} x {length}"
        speedups = StepTargets(1.5, 2, 2.2, 2.5)
        results = compare_steps(label, cases, speedups, options, tolerance=LOSS_TOLERANCE)
        if "PEFT" in results and (peer_peak := results["PEFT"].peak_megabytes):
            fraction = (results["minigpt"].peak_megabytes or 0) / peer_peak
            print_detail(f"{fraction:.2f} of PEFT's peak memory   target 0.5")
