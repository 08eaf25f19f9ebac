"""A launch, prepared once for each kind of call: running it again only packs addresses."""

import ctypes
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.driver import checked, in_context, load_kernel
from attnbench.impls.tensorized.portable.job import Job
from attnbench.impls.tensorized.portable.variant import Variant

MOST_SPLIT_TILES = 8192
"""Each tile whose keys may be split needs a counter."""

# Params in cuda/tile.cuh.
_POINTERS = struct.Struct("14Q")
_SCALARS = struct.Struct("9q16i2f")
_LOG2_E = math.log2(math.e)

_stream_counters: dict[tuple[int, int], torch.Tensor] = {}


@dataclass(frozen=True, kw_only=True)
class Grid:
    variant: Variant
    blocks: int
    section: int = 0
    most_splits: int = 1
    wanted_blocks: int = 0
    parts_bytes: int = 0
    """Room for the unfinished results of split keys."""


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # The public call costs more than the launch.


def start(variant: Variant, device: torch.device, blocks: int, params: bytes) -> None:
    """Launches on the current stream."""
    arguments = ctypes.c_char_p(params)
    geometry = (blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes)
    with in_context(device.index):
        kernel = load_kernel(variant, device.index, variant.kernel)
        checked(cu.cuLaunchKernel(kernel, *geometry, _stream(device), ctypes.addressof(arguments), 0))


def _counters(device: torch.device) -> torch.Tensor:
    """Launches on one stream can share them, but a graph may be replayed on any stream."""
    stream = _stream(device)
    key = (device.index, stream)
    capturing = stream and checked(cu.cuStreamIsCapturing(stream))  # The default stream can't be captured.
    if capturing or key not in _stream_counters:
        fresh = torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)
        return fresh if capturing else _stream_counters.setdefault(key, fresh)
    return _stream_counters[key]


class Launch:
    def __init__(self, job: Job, grid: Grid, device: torch.device) -> None:
        self._device, self._grid = device, grid
        r = job.request
        sizes = (r.batch, r.kv_heads, job.group, r.head_dim, r.seq_q, r.seq_k, r.left, r.right, r.slopes_per_batch)
        cache = (job.cache_entries, job.page_size, job.table_width, job.appended)
        order = (grid.section, grid.most_splits, grid.wanted_blocks)
        factors = (r.scale / r.softcap if r.softcap else r.scale * _LOG2_E, r.softcap * _LOG2_E)
        self._scalars = _SCALARS.pack(*job.strides, *sizes, *cache, *order, *factors)

    def __call__(self, addresses: Sequence[int]) -> None:
        """Takes the first twelve pointers of Params, 0 for what is absent."""
        device, grid, scratch = self._device, self._grid, (0, 0)
        if grid.parts_bytes:
            parts, counters = torch.empty(grid.parts_bytes, dtype=torch.uint8, device=device), _counters(device)
            scratch = (parts.data_ptr(), counters.data_ptr())
        start(grid.variant, device, grid.blocks, _POINTERS.pack(*addresses, *scratch) + self._scalars)
