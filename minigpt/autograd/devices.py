"""Where a tensor's memory is, and the arguments of `to`."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from minigpt.autograd.dtypes import DType, parse_dtype
from minigpt.kernels import Array
from minigpt.validation import reject_value
lazy from minigpt.autograd.tensor import Tensor

DEVICE_TYPES = ("cpu",)


class Device(str):
    """The name of a supported device, as `parse_device` returns it."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return str(self).partition(":")[0]


def parse_device(device: object) -> Device:
    if not (isinstance(device, str) and device.removesuffix(":0") in DEVICE_TYPES):
        reject_value("device", device, " or ".join(DEVICE_TYPES))
    return Device(device.removesuffix(":0"))


def get_device(array: Array) -> Device:
    return Device("cpu")


def move_array(array: Array, device: Device) -> Array:
    """Return `array` on `device`, without a copy if it is already there."""
    return array


class ConversionTarget(NamedTuple):
    """None keeps the present value."""

    device: Device | None
    dtype: DType | None


def parse_target(
    *args: object, device: object = None, dtype: DTypeLike | None = None
) -> ConversionTarget:
    """Read the arguments of `to`: a device, a dtype, both, or a tensor that has the two."""
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, str) and not argument.startswith(("float", "int", "bool")):
            device = argument
        else:
            dtype = argument  # type: ignore[assignment]
    return ConversionTarget(
        None if device is None else parse_device(device),
        None if dtype is None else parse_dtype(dtype),
    )
