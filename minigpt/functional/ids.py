"""Validation of token ids."""

import numpy as np
from numpy.typing import ArrayLike

from minigpt import kernels
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.kernels import Array

type Ids = Tensor | ArrayLike


def as_id_array(ids: Ids) -> Array:
    if isinstance(ids, Tensor):
        if ids.dtype.kind != "i":
            raise MinigptError(f"ids and targets must be integers, got a {ids.dtype} Tensor")
        return kernels.read_on_host(ids.data)
    try:
        return np.asarray(ids)
    except ValueError:
        raise MinigptError("all rows of ids or targets must have the same length") from None


def validate_ids(ids: Ids, vocab_size: int) -> Array:
    """Return `ids` as an int64 array, all of which must be in [0, vocab_size)."""
    array = as_id_array(ids)
    if array.dtype.kind not in "iu" and array.size:
        raise MinigptError(f"ids must be integers, got {array.dtype}")
    indices = array.astype(np.int64, order="C", copy=False)
    if indices.size and indices.view(np.uint64).max() >= vocab_size:  # negative ids wrap
        invalid_id = array[(array < 0) | (array >= vocab_size)].flat[0]
        raise MinigptError(f"id {invalid_id} is outside the vocabulary of {vocab_size}")
    return indices
