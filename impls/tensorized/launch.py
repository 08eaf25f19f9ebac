"""A launch, prepared once for each kind of call: running it again only patches addresses."""

import ctypes
import functools
import math
import struct
import threading
from typing import Protocol

import torch

from attnbench.impls.tensorized.counters import counters_for
from attnbench.impls.tensorized.driver import Launchable, PreparedLaunch, current_stream, in_context
from attnbench.impls.tensorized.request import Call, Request
from attnbench.impls.tensorized.tensor_map import MAP_BYTES, PlainAddress, TensorMap

SECTION_BYTES = 16 * 2**20
"""The keys and values that are worked on at a time. They must stay in L2 beside the queries and the output."""

# Params in cuda/problem.cuh: four tensor maps, six pointers and the scalars, padded to the maps' alignment.
_POINTERS = struct.Struct("6Q")
_SCALARS = struct.Struct("10i2f")
_PARAMS_BYTES = 5 * MAP_BYTES


class Persistent(Launchable, Protocol):
    @property
    def tile_rows(self) -> int: ...

    @property
    def box_rows(self) -> tuple[int, int, int] | None:
        """How many rows of q, k and v are copied at a time. None if they come as plain runs of bytes."""


class Launch:
    def __init__(self, call: Call, request: Request, variant: Persistent) -> None:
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
        places = [params + i * MAP_BYTES for i in range(4)]
        self._maps: list[TensorMap | PlainAddress] = [
            TensorMap(places[i], *layout[:2], variant.box_rows[i]) if variant.box_rows else PlainAddress(places[i])
            for i, layout in enumerate((call.q, call.k, call.v))
        ]
        self._maps.append(TensorMap(places[3], shape, out_strides, 16))

        row_tiles = -(-request.seq_q // variant.tile_rows)
        most_tiles = request.heads * (row_tiles + request.batch - 1 if request.packed else row_tiles * request.batch)
        blocks = min(most_tiles, torch.cuda.get_device_properties(device).multi_processor_count)
        self._prepare = functools.partial(PreparedLaunch, variant, device.index, blocks, params)
        self._draws_tickets = most_tiles > 2 * blocks

    def __call__(self, q: int, k: int, v: int, out: int, *optional: int) -> None:
        """Takes addresses. The optional ones are of lse, slopes, starts_q and starts_k, with 0 for what is absent."""
        stream = current_stream(self._index)
        tickets = counters_for(self._device, stream) if self._draws_tickets else None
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
    sizes = (r.batch, r.heads, r.heads // r.kv_heads, r.head_dim, r.seq_q, r.seq_k)
    return *sizes, r.left, r.right, r.slopes_per_batch, section_keys, *r.factors
