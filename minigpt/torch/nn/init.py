"""The initializers, for matrices that are [out, in]."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from minigpt.autograd import Tensor
from minigpt.nn import init
from minigpt.torch._exports import accept_arrays, create_module_getattr, export_functions

globals().update(
    export_functions(init, "calculate_gain constant_ normal_ ones_ uniform_ zeros_")
    | export_functions(init, "xavier_normal_ xavier_uniform_")  # symmetric in the two sizes
)
__getattr__ = create_module_getattr(__name__)


def _transpose_weight(initialize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @accept_arrays
    @wraps(initialize)
    def initialize_transposed(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        initialize(tensor.detach().transpose(0, 1), *args, **kwargs)
        return tensor

    return initialize_transposed


kaiming_normal_ = _transpose_weight(init.kaiming_normal_)
kaiming_uniform_ = _transpose_weight(init.kaiming_uniform_)
