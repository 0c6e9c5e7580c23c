"""Array specs and memory layouts. A failing example of specs prints as shapes, and shrinks fast."""

from dataclasses import dataclass

import numpy as np

from minigpt.functional import IGNORE_INDEX
from minigpt.kernels import QuantizedMatrix


class Normal:
    """Normally distributed floats of this shape."""

    def __init__(self, *shape, std=1.0):
        self.shape, self.std = shape, std

    def __repr__(self):
        return f"{type(self).__name__}{self.shape} * {self.std}"

    def make_array(self, rng, dtype):
        return np.asarray(self.std * rng.standard_normal(self.shape), dtype)


class ColumnMajor(Normal):
    def make_array(self, rng, dtype):
        return make_column_major(super().make_array(rng, dtype))


class FixedPoint(Normal):
    """Rows that int8 products round to themselves: int16 values that reach the limit, scaled."""

    def make_array(self, rng, dtype):
        x = super().make_array(rng, np.float64)
        integers = np.rint(x / np.abs(x).max(axis=-1, keepdims=True) * 32767)
        return np.asarray(integers * 2.0 ** (np.round(np.log2(self.std)) - 14), dtype)


class Permuted(Normal):
    """[B, H, T, D] in the memory order [B, T, H, D], as after splitting heads."""

    def make_array(self, rng, dtype):
        return super().make_array(rng, dtype).swapaxes(1, 2).copy().swapaxes(1, 2)


class Mask(Normal):
    def make_array(self, rng, dtype):
        return np.asarray(rng.random(self.shape) < 0.5)


class NonNegative(Normal):
    def make_array(self, rng, dtype):
        return np.asarray(super().make_array(rng, dtype) ** 2)


class Quantized(Normal):
    """A `QuantizedMatrix` in float16 or int8."""

    def __init__(self, row_count, col_count, weight_dtype, transposed=False):
        super().__init__(row_count, col_count)
        self.weight_dtype, self.transposed = weight_dtype, transposed

    def make_array(self, rng, dtype):
        matrix = super().make_array(rng, dtype)
        return QuantizedMatrix.quantize(matrix, self.weight_dtype, self.transposed)


@dataclass(frozen=True)
class Ids:
    """Uniform token ids. `ignored_fraction` of them are IGNORE_INDEX, but never the last."""

    shape: tuple
    vocab_size: int
    ignored_fraction: float = 0.0

    def make_array(self, rng, dtype=None):
        ids = rng.integers(self.vocab_size, size=self.shape)
        ids.reshape(-1)[:-1][rng.random(ids.size - 1) < self.ignored_fraction] = IGNORE_INDEX
        return ids


def make_arrays(arguments, dtype, seed=0):
    """Return `arguments` with each spec replaced by an array."""
    rng = np.random.default_rng(seed)
    return [x.make_array(rng, dtype) if isinstance(x, Normal | Ids) else x for x in arguments]


def is_float_array(argument):
    return isinstance(argument, np.ndarray) and argument.dtype.kind == "f"


def map_arrays(function, arguments):
    return [function(x) if isinstance(x, np.ndarray) else x for x in arguments]


def cast_floats(arguments, dtype=np.float64):
    return [x.astype(dtype) if is_float_array(x) else x for x in arguments]


# Each layout returns the same values with other strides, alignment or flags.


def make_column_major(array):
    return array.copy(order="F")


def make_strided(array):
    return np.stack([array, np.full_like(array, 99)], axis=-1)[..., 0]


def make_row_padded(array):
    return np.concatenate([array, array], axis=-1)[..., : array.shape[-1]] if array.ndim else array


def make_negative_strided(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def make_read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def make_unaligned(array):
    out = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), offset=1)
    out[...] = array
    return out


ALIGNED_LAYOUTS = [
    make_column_major,
    make_strided,
    make_row_padded,
    make_negative_strided,
    make_read_only,
]
LAYOUTS = [*ALIGNED_LAYOUTS, make_unaligned]
