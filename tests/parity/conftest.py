import numpy as np
import pytest

from minigpt import kernels


@pytest.fixture(params=["float64", "float32-numba", "float32-numpy"])
def dtype(request):
    """Each precision on each of its backends. float64 always runs on the NumPy kernels."""
    name, _, backend = request.param.partition("-")
    with kernels.use_backend(backend or "numba"):
        yield np.dtype(name)
