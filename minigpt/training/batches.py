"""Batches of token ids, and their division into micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigpt.functional import IGNORE_INDEX
from minigpt.kernels import Array

BATCH_STREAM = 0xDA7A  # separates the batches' random numbers from others of the same seed


class Batch(NamedTuple):
    ids: Array  # [B, T]
    targets: Array  # [B, T]: the next token at each position, or IGNORE_INDEX


class MicroBatch(NamedTuple):
    ids: Array
    targets: Array
    first_row: int  # its index among all rows of the step, which selects the dropout masks
    loss_weight: float  # its fraction of the step's counted targets, over all ranks


def count_rows(batches: Sequence[Batch]) -> int:
    return sum(len(batch.ids) for batch in batches)


def count_targets(targets: Array) -> int:
    return int(np.count_nonzero(targets != IGNORE_INDEX))


def select_micro_batches(batches: Sequence[Batch], slices: Sequence[slice]) -> list[MicroBatch]:
    """Return the rows in `slices`, which number the rows of all `batches` consecutively."""
    total_count = sum(count_targets(batch.targets) for batch in batches)
    micro_batches, offset = [], 0
    for ids, targets in batches:
        for rows in slices:
            start, stop = max(rows.start - offset, 0), min(rows.stop - offset, len(ids))
            if start < stop:
                weight = count_targets(targets[start:stop]) / total_count
                micro_batches.append(
                    MicroBatch(ids[start:stop], targets[start:stop], offset + start, weight)
                )
        offset += len(ids)
    return micro_batches
