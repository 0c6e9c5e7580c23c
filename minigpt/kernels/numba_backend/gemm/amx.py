"""The microkernel for Intel AMX, whose eight tile registers hold 16 rows of 16 bfloat16 pairs.

Tiles 0 to 3 accumulate 32 x 32 of C, tiles 4 and 5 hold rows of A, and 6 and 7 columns of B.
"""

import ctypes
import struct
import sys
from typing import Any

from llvmlite import ir
from numba import types

from minigpt.kernels.numba_backend.gemm.macrokernel import GemmOperands
from minigpt.kernels.numba_backend.gemm.partition import GemmShape
from minigpt.kernels.numba_backend.gemm.prefetch import open_prefetch_queue
from minigpt.kernels.numba_backend.runtime import (
    Float32Ptr,
    Int64Ptr,
    RowMajorView,
    jitable,
    load,
    null,
    offset_rows,
    store,
)
from minigpt.kernels.numba_backend.runtime.cpu_features import FEATURES
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    ADDRESS,
    INT8,
    IRBuilder,
    IRInt,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type
from minigpt.kernels.numba_backend.runtime.pointer import FLOAT32_PTR, INT64_PTR, IRPointer

TILE_DIM = 16
BLOCK_DIM = 2 * TILE_DIM
PREFETCHES_PER_STEP = 4
FMAS_PER_PREFETCH = BLOCK_DIM**3 // PREFETCHES_PER_STEP
TILE_OFFSETS = [(0, 0), (0, TILE_DIM), (TILE_DIM, 0), (TILE_DIM, TILE_DIM)]  # of tiles 0 to 3
_VIEW = get_numba_type(RowMajorView)


def is_available() -> bool:
    """Linux requires a process to request permission to use AMX."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if "amx-bf16" not in FEATURES or sys.platform != "linux":
        return False
    return not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def _emit_tile_transfer(instruction: str, tile: int, pointer: IRPointer, row_stride: IRInt) -> None:
    address = pointer.cast_for_access(INT8, row_stride * (TILE_DIM - 1) + TILE_DIM)
    byte_stride = (row_stride * pointer.itemsize).value
    pointer.builder.call(f"llvm.x86.{instruction}64", None, INT8(tile), address, byte_stride)


@intrinsic(types.none())
def _configure_tiles(builder: IRBuilder) -> None:
    """Load the tile configuration: palette 1, each tile's bytes per row, then its row count."""
    config = struct.pack("<B15x8H16x8B8x", 1, *[4 * TILE_DIM] * 8, *[TILE_DIM] * 8)
    address = builder.alloca(ir.ArrayType(INT8, len(config))(bytearray(config)))
    builder.call("llvm.x86.ldtilecfg", None, builder.llvm.bitcast(address, ADDRESS))


@intrinsic(types.none())
def _release_tiles(builder: IRBuilder) -> None:
    builder.call("llvm.x86.tilerelease", None)


@intrinsic(types.none(FLOAT32_PTR, FLOAT32_PTR, types.int64, _VIEW, _VIEW, INT64_PTR))
def _multiply_tiles_32x32(
    builder: IRBuilder,
    a: IRPointer,
    b: IRPointer,
    pair_count: IRInt,
    c: Any,
    c_in: Any,
    queue: IRPointer,
) -> None:
    """c [32, 32] = c_in + a [32, pair_count] @ b [pair_count, 32]."""
    with builder.llvm.if_else(c_in.pointer.is_not_null()) as (has_addend, has_no_addend):
        with has_addend:
            for tile, (row, col) in enumerate(TILE_OFFSETS):
                pointer = c_in.pointer + (c_in.row_stride * row + col)
                _emit_tile_transfer("tileloadd", tile, pointer, c_in.row_stride)
        with has_no_addend:
            for tile in range(4):
                builder.call("llvm.x86.tilezero", None, INT8(tile))
    with (
        open_prefetch_queue(queue) as emit_prefetch_slots,
        builder.for_range(pair_count // TILE_DIM) as step,
    ):
        emit_prefetch_slots(PREFETCHES_PER_STEP)
        for tile, (row, col) in enumerate(TILE_OFFSETS):
            a_tile, b_tile = 4 + row // TILE_DIM, 6 + col // TILE_DIM
            if col == 0:
                pointer = a + (pair_count * row + step * TILE_DIM)
                _emit_tile_transfer("tileloadd", a_tile, pointer, pair_count)
            if row == 0:  # the t1 hint keeps B out of L1, where A should stay
                pointer = b + (step * TILE_DIM * BLOCK_DIM + col)
                _emit_tile_transfer("tileloaddt1", b_tile, pointer, builder.as_int(BLOCK_DIM))
            builder.call("llvm.x86.tdpbf16ps", None, INT8(tile), INT8(a_tile), INT8(b_tile))
    for tile, (row, col) in enumerate(TILE_OFFSETS):
        _emit_tile_transfer(
            "tilestored", tile, c.pointer + (c.row_stride * row + col), c.row_stride
        )


@jitable
def run_microkernels(
    shape: GemmShape, operands: GemmOperands, queue: Int64Ptr, scratch: Float32Ptr
) -> None:
    """c = c_in + a @ b, for up to 32 rows."""
    (m, n, pair_count), a = shape, operands.a.pointer
    _configure_tiles()
    for col in range(0, n, BLOCK_DIM):
        c, c_in = offset_rows(operands.c, 0, col), offset_rows(operands.c_in, 0, col)
        panel = operands.b.pointer + col * pair_count
        if m == BLOCK_DIM and col + BLOCK_DIM <= n:
            _multiply_tiles_32x32(a, panel, pair_count, c, c_in, queue)
            continue
        edge_block, no_addend = RowMajorView(scratch, BLOCK_DIM), RowMajorView(null(), 0)
        _multiply_tiles_32x32(a, panel, pair_count, edge_block, no_addend, queue)
        for row in range(m):
            for i in range(0, BLOCK_DIM, TILE_DIM):
                count, result = n - col - i, load(scratch + (row * BLOCK_DIM + i), TILE_DIM)
                if c_in.pointer:
                    result += load(offset_rows(c_in, row, i).pointer, count)
                store(offset_rows(c, row, i).pointer, result, count)
    _release_tiles()
