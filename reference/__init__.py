"""The PyTorch reference models that minigpt is compared with. They share no code with minigpt."""

from reference.llama import Llama, LlamaArgs
from reference.tiny_gpt import TinyGPT

__all__ = ["Llama", "LlamaArgs", "TinyGPT"]
