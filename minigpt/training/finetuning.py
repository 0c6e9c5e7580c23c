"""The defaults of fine-tuning: the batch size, the steps, the learning rate and LoRA's scale."""

import math
from typing import Any

TEXT_STEPS = 250
LARGE_MODEL_PARAMETERS = 10_000_000
LARGE_MODEL_SAVE_INTERVAL = 250  # steps; writing all weights takes as long as several of them
MIN_VAL_TOKENS, MAX_VAL_TOKENS = 4096, 256_000
EVAL_COMPUTE_BUDGET = 10**12  # tokens times parameters: the time of five training steps of GPT-2

EXAMPLE_TOKENS_PER_STEP = 512
MIN_EXAMPLES_PER_STEP, MAX_EXAMPLES_PER_STEP = 8, 16
MAX_MICRO_BATCH_TOKENS = 1024  # bounds the activations' memory when some examples are long
EXAMPLE_EPOCHS = 3
MIN_EXAMPLE_STEPS, MAX_EXAMPLE_STEPS = 60, 1000

# An update is scaled by alpha / rank. With one alpha, one learning rate suits every rank.
LORA_ALPHA = 16
LORA_LR = 2e-3
FULL_LR = 1e-4  # at GPT-2's hidden size
REFERENCE_HIDDEN_SIZE = 768


def get_model_defaults(parameter_count: int, max_context: int, has_lora: bool) -> dict[str, Any]:
    """Return the fields of `TrainingConfig` that depend on the size of the pretrained model."""
    val_tokens = min(max(EVAL_COMPUTE_BUDGET // parameter_count, MIN_VAL_TOKENS), MAX_VAL_TOKENS)
    defaults = {"tokenizer": None, "steps": TEXT_STEPS, "val_tokens": val_tokens}
    if parameter_count > LARGE_MODEL_PARAMETERS:
        defaults |= {"batch_size": 4, "context": min(max_context, 128)}
        defaults["save_every"] = None if has_lora else LARGE_MODEL_SAVE_INTERVAL
    return defaults


def get_example_batch_size(mean_length: float) -> int:
    count = round(EXAMPLE_TOKENS_PER_STEP / mean_length)
    return min(max(count, MIN_EXAMPLES_PER_STEP), MAX_EXAMPLES_PER_STEP)


def get_example_steps(example_count: int, global_batch_size: int) -> int:
    steps = EXAMPLE_EPOCHS * math.ceil(example_count / global_batch_size)
    return min(max(steps, MIN_EXAMPLE_STEPS), MAX_EXAMPLE_STEPS)


def get_finetuning_lr(hidden_size: int, has_lora: bool) -> float:
    """Return the peak learning rate of a run with LoRA or on examples."""
    lr = LORA_LR if has_lora else get_full_finetuning_lr(hidden_size)
    return float(f"{lr:.2g}")


def get_full_finetuning_lr(hidden_size: int) -> float:
    return FULL_LR * REFERENCE_HIDDEN_SIZE / max(hidden_size, 96)
