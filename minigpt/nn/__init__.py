"""Modules with PyTorch's interface: objects that hold parameters and define `forward`."""

from minigpt.nn import init, utils
from minigpt.nn.activations import (
    GELU,
    Flatten,
    Identity,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    SwiGLU,
    Tanh,
)
from minigpt.nn.attention import CausalAttention, RoPE
from minigpt.nn.containers import ModuleDict, ModuleList, Sequential
from minigpt.nn.dropout import Dropout, find_dropout_modules, seed_dropout
from minigpt.nn.init import create_parameter, meta_parameters, seeded, skip_init
from minigpt.nn.layers import Embedding, LayerNorm, Linear, RMSNorm
from minigpt.nn.lora import LoRALinear, add_lora, merge_lora
from minigpt.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, NLLLoss
from minigpt.nn.module import Module, Parameter, RemovableHandle, get_eval_model
from minigpt.nn.quantized import QuantizedEmbedding, QuantizedLinear

__all__ = [
    "GELU",
    "BCEWithLogitsLoss",
    "CausalAttention",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRALinear",
    "LogSoftmax",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "RMSNorm",
    "ReLU",
    "RemovableHandle",
    "RoPE",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SwiGLU",
    "Tanh",
    "add_lora",
    "create_parameter",
    "find_dropout_modules",
    "get_eval_model",
    "init",
    "merge_lora",
    "meta_parameters",
    "seed_dropout",
    "seeded",
    "skip_init",
    "utils",
]
