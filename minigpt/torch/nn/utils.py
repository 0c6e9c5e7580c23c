"""Gradient clipping, which needs no adapter."""

from minigpt.nn.utils import clip_grad_norm_
from minigpt.torch._exports import create_module_getattr

__all__ = ["clip_grad_norm_"]
__getattr__ = create_module_getattr(__name__)
