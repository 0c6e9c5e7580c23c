"""The architectures, their common base class and registry, and the KV cache."""

from minigpt.models.base import CausalLM, ModelConfig, supports_cache
from minigpt.models.gpt2 import GPT
from minigpt.models.gpt2_config import GPTConfig
from minigpt.models.kv_cache import KVCache
from minigpt.models.llama import Llama
from minigpt.models.llama_config import LlamaConfig
from minigpt.models.presets import PRESETS, Preset
from minigpt.models.quantize import (
    WEIGHT_DTYPES,
    build_model,
    get_array,
    get_linear_weight_names,
    get_weight_dtype,
    get_weights,
)
from minigpt.models.registry import (
    ARCHITECTURES,
    Architecture,
    WeightMapping,
    create_meta_model,
    create_model,
    get_architecture,
    is_unmodified,
)
from minigpt.models.replay import ReplayedModel

__all__ = [
    "ARCHITECTURES",
    "GPT",
    "PRESETS",
    "WEIGHT_DTYPES",
    "Architecture",
    "CausalLM",
    "GPTConfig",
    "KVCache",
    "Llama",
    "LlamaConfig",
    "ModelConfig",
    "Preset",
    "ReplayedModel",
    "WeightMapping",
    "build_model",
    "create_meta_model",
    "create_model",
    "get_architecture",
    "get_array",
    "get_linear_weight_names",
    "get_weight_dtype",
    "get_weights",
    "is_unmodified",
    "supports_cache",
]
