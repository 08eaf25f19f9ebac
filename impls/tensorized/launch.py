"""A launch, prepared once for each kind of call: running it again only patches addresses."""

import ctypes
import functools
import math
import struct
import threading

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.driver import PreparedLaunch, checked, in_context
from attnbench.impls.tensorized.request import Call, Request
from attnbench.impls.tensorized.tensor_map import MAP_BYTES, TensorMap
from attnbench.impls.tensorized.variant import Variant

SECTION_BYTES = 16 * 2**20
"""The keys and values that are worked on at a time. They must stay in L2 beside the queries and the output."""

# Params in cuda/problem.cuh: four tensor maps, six pointers and the scalars, padded to the maps' alignment.
_POINTERS = struct.Struct("6Q")
_SCALARS = struct.Struct("10i2f")
_PARAMS_BYTES = 5 * MAP_BYTES
_LOG2_E = math.log2(math.e)

_stream_tickets: dict[tuple[int, int], torch.Tensor] = {}


def _tickets(device: torch.device, stream: int) -> torch.Tensor:
    """The scheduler's counters. Launches on one stream can share them, but a graph may be replayed on any stream."""
    if stream:  # The default stream can't be captured.
        with in_context(device.index):
            if checked(cu.cuStreamIsCapturing(stream)):
                return torch.zeros(2, dtype=torch.int32, device=device)
    key = (device.index, stream)
    if key not in _stream_tickets:
        _stream_tickets.setdefault(key, torch.zeros(2, dtype=torch.int32, device=device))
    return _stream_tickets[key]


class Launch:
    def __init__(self, call: Call, request: Request, variant: Variant) -> None:
        self._device = device = call.q[3]
        self._index = device.index
        self._start: PreparedLaunch | None = None
        self._lock = threading.Lock()

        self._memory = ctypes.create_string_buffer(_PARAMS_BYTES + MAP_BYTES)
        start = -ctypes.addressof(self._memory) % MAP_BYTES
        params = ctypes.addressof(self._memory) + start
        self._pointers_at = start + 4 * MAP_BYTES
        _SCALARS.pack_into(self._memory, self._pointers_at + _POINTERS.size, *_scalars(request))

        shape = call.q[0]
        out_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        key_rows = variant.block_keys
        boxes = [(*call.q[:2], 64), (*call.k[:2], key_rows), (*call.v[:2], key_rows), (shape, out_strides, 16)]
        self._maps = [TensorMap(params + i * MAP_BYTES, *box) for i, box in enumerate(boxes)]

        row_tiles = -(-request.seq_q // variant.tile_rows)
        most_tiles = request.heads * (row_tiles + request.batch - 1 if request.packed else row_tiles * request.batch)
        blocks = min(most_tiles, torch.cuda.get_device_properties(device).multi_processor_count)
        self._prepare = functools.partial(
            PreparedLaunch, variant, "tensorized_forward", device.index, blocks, variant.threads, params
        )
        self._draws_tickets = most_tiles > 2 * blocks

    def __call__(self, q: int, k: int, v: int, out: int, *optional: int) -> None:
        """Takes addresses. The optional ones are of lse, slopes, starts_q and starts_k, with 0 for what is absent."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)  # The public call costs more than the launch.
        tickets = _tickets(self._device, stream) if self._draws_tickets else None
        with self._lock:
            if self._start is None:
                with in_context(self._index):
                    self._point_maps_at(q, k, v, out)
                    self._start = self._prepare()
            self._point_maps_at(q, k, v, out)
            counters = 0 if tickets is None else tickets.data_ptr()
            _POINTERS.pack_into(self._memory, self._pointers_at, out, *optional, counters)
            self._start(stream)

    def _point_maps_at(self, *addresses: int) -> None:
        for tensor_map, address in zip(self._maps, addresses, strict=True):
            if tensor_map.address != address:
                tensor_map.point_at(address)


def _scalars(r: Request) -> tuple[float, ...]:
    section_keys = SECTION_BYTES // (4 * r.head_dim)
    scale = r.scale / r.softcap if r.softcap else r.scale * _LOG2_E
    sizes = (r.batch, r.heads, r.heads // r.kv_heads, r.head_dim, r.seq_q, r.seq_k)
    return *sizes, r.left, r.right, r.slopes_per_batch, section_keys, scale, r.softcap * _LOG2_E
