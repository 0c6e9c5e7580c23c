"""`torch.cuda.is_available`, for `device = "cuda" if torch.cuda.is_available() else "cpu"`."""

from minigpt.autograd.devices import DEVICE_TYPES
from minigpt.torch._exports import create_module_getattr

__getattr__ = create_module_getattr(__name__)


def is_available() -> bool:
    return "cuda" in DEVICE_TYPES
