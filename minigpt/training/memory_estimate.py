"""Rejects a model or a batch that cannot fit in memory, before the system kills the process."""

import os
from contextlib import suppress
from pathlib import Path

from minigpt import kernels
from minigpt.errors import MinigptError
from minigpt.models import LlamaConfig, ModelConfig
from minigpt.training.config import TrainingConfig
from minigpt.training.distributed import ProcessGroup
from minigpt.validation import format_option

WEIGHT_COPIES = 5  # the weights, their gradients, two optimizer moments and the best weights


def check_memory(
    model_config: ModelConfig | None, config: TrainingConfig, group: ProcessGroup
) -> None:
    """Compare a lower bound on a step's memory with the limit, so no feasible run is rejected."""
    model_bytes, batch_bytes = 0, 16 * config.global_batch_size * config.context  # ids and targets
    if model_config is not None:
        copy_count = 1 if config.lora_rank else WEIGHT_COPIES
        model_bytes = 4 * copy_count * _count_matrix_parameters(model_config)
        token_count = -(-config.batch_size // group.world_size) * config.context
        batch_bytes += 4 * token_count * _count_activations_per_token(model_config, config.context)
    limit, required_bytes = get_memory_limit(), (model_bytes + batch_bytes) * group.local_world_size
    if limit is None or required_bytes <= limit:
        return
    hint = (
        f"lower {format_option('batch_size')} (raise {format_option('grad_accum')} to keep the "
        f"global batch size) or {format_option('context')}"
    )
    if model_bytes * group.local_world_size > limit:
        hint = "choose a smaller model"
    raise MinigptError(
        f"a step needs at least {required_bytes / 1e9:,.1f} GB of memory, "
        f"and this machine has {limit / 1e9:,.1f} GB; {hint}"
    )


def get_memory_limit() -> int | None:
    """Return the physical memory or the container's lower limit in bytes, or None on Windows."""
    limits = []
    with suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # no such file, or the limit is "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def _count_matrix_parameters(config: ModelConfig) -> int:
    """Count the matrices that every architecture has. A meta model of 10**12 layers is too slow."""
    embedding_rows = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return config.hidden_size * (
        embedding_rows + config.num_hidden_layers * _sum_layer_widths(config)
    )


def _count_activations_per_token(config: ModelConfig, context: int) -> int:
    """Count the floats that the forward pass saves, and the backward pass's first gradients."""
    per_layer = 4 * config.hidden_size + _sum_layer_widths(config)  # each norm's input and output
    # NumPy's attention materializes the scores and their gradient.
    scores = 2 * config.num_attention_heads * context if kernels.get_backend() == "numpy" else 0
    return config.num_hidden_layers * per_layer + 2 * config.intermediate_size + scores


def _sum_layer_widths(config: ModelConfig) -> int:
    """Sum the widths of q, k, v, the attention output, and the activation's inputs and output."""
    head_count = config.num_attention_heads + config.num_key_value_heads
    mlp_matrix_count = 3 if isinstance(config, LlamaConfig) else 2  # SwiGLU has a gate too
    return 2 * head_count * config.head_dim + mlp_matrix_count * config.intermediate_size
