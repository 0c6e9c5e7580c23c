"""A GPT written from scratch on NumPy."""

lazy from minigpt import functional, nn, optim
lazy from minigpt.autograd import Tensor, no_grad
lazy from minigpt.cli.progress import ProgressReporter
lazy from minigpt.errors import MinigptError
lazy from minigpt.kernels import autocast
lazy from minigpt.language_model import LanguageModel, load
lazy from minigpt.models import GPT, GPTConfig, Llama, LlamaConfig
lazy from minigpt.training import Recipe, train
lazy from minigpt.verify import gradcheck

__version__ = "0.2.0"
__all__ = [
    "GPT",
    "GPTConfig",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "MinigptError",
    "ProgressReporter",
    "Recipe",
    "Tensor",
    "autocast",
    "functional",
    "gradcheck",
    "load",
    "nn",
    "no_grad",
    "optim",
    "train",
]
