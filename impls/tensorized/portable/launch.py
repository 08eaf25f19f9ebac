"""A launch, prepared once for each kind of call: running it again only packs addresses."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attnbench.impls.tensorized.counters import counters_for
from attnbench.impls.tensorized.driver import current_stream, start
from attnbench.impls.tensorized.portable.job import Job
from attnbench.impls.tensorized.portable.variant import Variant

# Params in cuda/tile.cuh.
_POINTERS = struct.Struct("14Q")
_SCALARS = struct.Struct("9q12i2I4i2f8I")


@dataclass(frozen=True, kw_only=True)
class Grid:
    variant: Variant
    blocks: int
    section: int = 0
    most_splits: int = 1
    wanted_blocks: int = 0
    parts_bytes: int = 0
    """Room for the unfinished results of split keys."""


def divider(divisor: int) -> tuple[int, int]:
    """A 32-bit factor and a shift that divide any number under 2^31 exactly."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(2**shift) // divisor), shift


class Launch:
    def __init__(self, job: Job, grid: Grid, device: torch.device) -> None:
        self._device, self._grid = device, grid
        r = job.request
        sizes = (r.batch, r.kv_heads, job.group, r.head_dim, r.seq_q, r.seq_k, r.left, r.right, r.slopes_per_batch)
        cache = (job.cache_entries, job.page_size, job.table_width, *divider(job.page_size or 1), job.appended)
        order = (grid.section, grid.most_splits, grid.wanted_blocks)
        row_tiles = -(-job.rows // grid.variant.tile_rows)
        divisors = (job.group, row_tiles, row_tiles * r.kv_heads, grid.most_splits)
        dividers = [field for divisor in divisors for field in divider(divisor)]
        self._scalars = _SCALARS.pack(*job.strides, *sizes, *cache, *order, *r.factors, *dividers)

    def __call__(self, addresses: Sequence[int]) -> None:
        """Takes the first twelve pointers of Params, 0 for what is absent."""
        device, grid, scratch = self._device, self._grid, (0, 0)
        if grid.parts_bytes:
            parts = torch.empty(grid.parts_bytes, dtype=torch.uint8, device=device)
            counters = counters_for(device, current_stream(device.index))
            scratch = (parts.data_ptr(), counters.data_ptr())
        start(grid.variant, device, grid.blocks, _POINTERS.pack(*addresses, *scratch) + self._scalars)
