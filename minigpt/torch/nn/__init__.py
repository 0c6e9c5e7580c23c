"""PyTorch's modules."""

from minigpt.nn import Parameter
from minigpt.torch._exports import create_module_getattr
from minigpt.torch.nn import functional, init, utils
from minigpt.torch.nn.layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm
from minigpt.torch.nn.modules import (
    GELU,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Flatten,
    Identity,
    L1Loss,
    LeakyReLU,
    LogSoftmax,
    Module,
    ModuleDict,
    ModuleList,
    MSELoss,
    NLLLoss,
    ReLU,
    Sequential,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from minigpt.torch.nn.recurrent import GRU, GRUCell

__all__ = [
    "GELU", "GRU", "BCEWithLogitsLoss", "CrossEntropyLoss", "Dropout", "Embedding", "Flatten",
    "GRUCell", "Identity", "L1Loss", "LayerNorm", "LeakyReLU", "Linear", "LogSoftmax", "MSELoss",
    "Module", "ModuleDict", "ModuleList", "NLLLoss", "Parameter", "RMSNorm", "ReLU", "Sequential",
    "SiLU", "Sigmoid", "Softmax", "Tanh", "functional", "init", "utils",
]  # fmt: skip
__getattr__ = create_module_getattr(__name__)
