"""The optimizers, which need no adapter."""

from minigpt.optim import SGD, Adam, AdamW
from minigpt.torch._exports import create_module_getattr

__all__ = ["SGD", "Adam", "AdamW"]
__getattr__ = create_module_getattr(__name__)
