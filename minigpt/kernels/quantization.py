"""Weight matrices stored as float16 or int8, in the order in which a GEMM reads them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import FLOAT32, Array, Shape, zeros

PANEL_WIDTH = 48  # columns stored together: a multiple of the tile width on every processor
GROUP_SIZE = 32  # consecutive int8 weights of a column that share one scale
ACTIVATION_LIMIT = 32767  # what multiplies int8 weights is rounded to int16, with a scale per row


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedMatrix:
    """The read-only right operand [K, N] of a matrix product.

    An embedding weight [V, C] is multiplied as its transpose, so it is stored with K = C, N = V
    and `transposed` set. int8 weights are stored in pairs along K, for the multiply instruction.
    """

    panels: Array  # [N / PANEL_WIDTH, K / P, PANEL_WIDTH, P], zero-padded; P is 2 for int8, or 1
    scales: Array  # float16 [N / PANEL_WIDTH, K / GROUP_SIZE, PANEL_WIDTH]; empty for float16
    k: int
    n: int
    transposed: bool = False

    def __post_init__(self) -> None:
        panel_count, group_count = -(-self.n // PANEL_WIDTH), -(-self.k // GROUP_SIZE)
        is_int8 = self.panels.dtype == np.int8
        if not (
            self.panels.shape == _get_panels_shape(panel_count, group_count, is_int8)
            and self.scales.shape == (panel_count, group_count * is_int8, PANEL_WIDTH)
            and self.panels.dtype in (np.float16, np.int8)
            and self.scales.dtype == np.float16
            and self.panels.flags.c_contiguous
            and self.scales.flags.c_contiguous
        ):
            raise MinigptError(f"panels and scales do not describe a {self.k} x {self.n} matrix")

    @classmethod
    def quantize(cls, matrix: Array, weight_dtype: str, transposed: bool = False) -> Self:
        """Convert to `float16` or `int8`, one panel at a time to limit peak memory."""
        matrix = matrix.T if transposed else matrix
        k, n = matrix.shape
        panel_count, group_count = -(-n // PANEL_WIDTH), -(-k // GROUP_SIZE)
        is_int8 = weight_dtype == "int8"
        panels = zeros(_get_panels_shape(panel_count, group_count, is_int8), weight_dtype)
        scales = zeros((panel_count, group_count * is_int8, PANEL_WIDTH), np.float16)
        for index in range(panel_count):
            columns = matrix[:, index * PANEL_WIDTH : (index + 1) * PANEL_WIDTH]
            panel = np.zeros((group_count * GROUP_SIZE, PANEL_WIDTH), FLOAT32)
            panel[:k, : columns.shape[1]] = columns
            if not np.abs(panel).max() <= np.finfo(np.float16).max:
                raise MinigptError(f"a weight is NaN or too large for {weight_dtype}; use float32")
            if is_int8:
                panel, scales[index] = _quantize_groups(panel.reshape(-1, GROUP_SIZE, PANEL_WIDTH))
            panels[index] = panel.reshape(panels.shape[1], -1, PANEL_WIDTH).mT
        panels.flags.writeable = scales.flags.writeable = False
        return cls(panels, scales, k, n, transposed)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that was quantized."""
        return (self.n, self.k) if self.transposed else (self.k, self.n)

    @property
    def weight_dtype(self) -> str:
        return str(self.panels.dtype)

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes + self.scales.nbytes

    def dequantize_columns(self, indices: Array) -> Array:
        """Return the columns `indices` [...] of the [K, N] operand, as float32 [..., K]."""
        panel_indices, offsets = np.divmod(indices, PANEL_WIDTH)
        columns: Array = self.panels[panel_indices, :, offsets].astype(FLOAT32)
        columns = columns.reshape(*indices.shape, math.prod(columns.shape[-2:]))
        if self.scales.size:
            scales = self.scales[panel_indices, :, offsets].astype(FLOAT32)
            columns *= scales.repeat(GROUP_SIZE, axis=-1)
        return columns[..., : self.k]

    def dequantize(self) -> Array:
        """Return a float32 array of shape `shape`."""
        columns = self.dequantize_columns(np.arange(self.n))
        return np.ascontiguousarray(columns if self.transposed else columns.T)


def _get_panels_shape(panel_count: int, group_count: int, is_int8: bool) -> Shape:
    pair_size = 2 if is_int8 else 1
    return panel_count, group_count * GROUP_SIZE // pair_size, PANEL_WIDTH, pair_size


def _quantize_groups(groups: Array) -> tuple[Array, Array]:
    """Symmetric absmax quantization along axis 1. Return integers in [-127, 127] and scales."""
    scales = (np.abs(groups).max(axis=1) / 127).astype(np.float16)
    divisors = np.where(scales == 0, 1, scales).astype(FLOAT32)
    return np.rint(groups / divisors[:, None]).clip(-127, 127), scales
