"""A launch, prepared once for each kind of call: running it again only patches addresses."""

import ctypes
import math
import struct
import threading

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.driver import checked, load_kernel, primary_context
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
    if stream and checked(cu.cuStreamIsCapturing(stream)):  # The default stream can't be captured.
        return torch.zeros(2, dtype=torch.int32, device=device)
    key = (device.index, stream)
    if key not in _stream_tickets:
        _stream_tickets.setdefault(key, torch.zeros(2, dtype=torch.int32, device=device))
    return _stream_tickets[key]


class Launch:
    def __init__(self, call: Call, request: Request, variant: Variant) -> None:
        self._device = device = call.q[3]
        self._index = device.index
        self._variant = variant
        self._context = primary_context(device.index)
        self._kernel = None
        self._addresses: tuple[int, ...] = ()
        self._lock = threading.Lock()

        self._memory = ctypes.create_string_buffer(_PARAMS_BYTES + MAP_BYTES)
        start = -ctypes.addressof(self._memory) % MAP_BYTES
        params = ctypes.addressof(self._memory) + start
        self._pointers_at = start + 4 * MAP_BYTES
        self._arguments = ctypes.c_void_p(params)
        self._arguments_at = ctypes.addressof(self._arguments)
        _SCALARS.pack_into(self._memory, self._pointers_at + _POINTERS.size, *_scalars(request))

        shape = call.q[0]
        out_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        key_rows = variant.block_keys
        boxes = [(*call.q[:2], 64), (*call.k[:2], key_rows), (*call.v[:2], key_rows), (shape, out_strides, 16)]
        self._maps = [TensorMap(params + i * MAP_BYTES, *box) for i, box in enumerate(boxes)]

        row_tiles = -(-request.seq_q // variant.tile_rows)
        most_tiles = request.heads * (row_tiles + request.batch - 1 if request.packed else row_tiles * request.batch)
        blocks = min(most_tiles, torch.cuda.get_device_properties(device).multi_processor_count)
        self._geometry = (blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes)
        self._draws_tickets = most_tiles > 2 * blocks

    def __call__(self, *addresses: int) -> None:
        """Takes those of q, k, v, out, lse, slopes, starts_q and starts_k, with 0 for what is absent."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)  # The public call costs more than the launch.
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            tickets = _tickets(self._device, stream) if self._draws_tickets else None
            addresses += (0 if tickets is None else tickets.data_ptr(),)
            with self._lock:
                if addresses != self._addresses:
                    self._point_at(addresses)
                checked(cu.cuLaunchKernel(self._kernel, *self._geometry, stream, self._arguments_at, 0))
        finally:
            cu.cuCtxPopCurrent()

    def _point_at(self, addresses: tuple[int, ...]) -> None:
        if self._kernel is None:
            self._kernel = load_kernel(self._variant, self._index, "tensorized_forward")
        self._addresses = ()
        for tensor_map, address in zip(self._maps, addresses, strict=False):
            if tensor_map.address != address:
                tensor_map.point_at(address)
        _POINTERS.pack_into(self._memory, self._pointers_at, *addresses[3:])
        self._addresses = addresses


def _scalars(r: Request) -> tuple[float, ...]:
    section_keys = SECTION_BYTES // (4 * r.head_dim)
    scale = r.scale / r.softcap if r.softcap else r.scale * _LOG2_E
    sizes = (r.batch, r.heads, r.heads // r.kv_heads, r.head_dim, r.seq_q, r.seq_k)
    return *sizes, r.left, r.right, r.slopes_per_batch, section_keys, scale, r.softcap * _LOG2_E
