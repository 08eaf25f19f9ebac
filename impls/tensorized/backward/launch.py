"""The launches of one kind of backward call, prepared once: running them again only patches addresses."""

import ctypes
import math
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu

from attnbench.impls.tensorized.backward.variant import PANEL_COLUMNS, SLOT_ROWS, STRIP_ROWS, Pass, Rows
from attnbench.impls.tensorized.driver import checked, current_stream, in_context, load_kernel
from attnbench.impls.tensorized.request import Call, Layout, Request
from attnbench.impls.tensorized.tensor_map import MAP_BYTES, TensorMap

SECTION_BYTES = 12 * 2**20
"""The passing rows, and their sums, that are worked on at a time. They must stay in L2."""

# Params in cuda/problem.cuh: tensor maps, pointers, the two sides and the scalars, padded to the maps' alignment.
_MAPS = 6
_POINTERS = ("out", "dout", "lse", "dlse", "slopes", "statistics", "sums", "tickets")
_FIELDS = struct.Struct("10Q Q2i Q2i 3q 8i 3f")
_PARAMS_BYTES = (_MAPS + 2) * MAP_BYTES
_TICKET_FLOATS = 4

Addresses = Mapping[str, int]
"""By the tensors' names, with 0 for what is absent."""


def count_slots(request: Request, length: int) -> int:
    """See sequence_of() in cuda/problem.cuh."""
    return length // SLOT_ROWS + request.batch if request.packed else request.batch * -(-length // SLOT_ROWS)


class _Kernel:
    """One launch, with its own copy of the parameters."""

    def __init__(self, variant: Pass | Rows, name: str, blocks: int, *, section_heads: int = 0) -> None:
        self._variant, self._name, self._section_heads = variant, name, section_heads
        self._geometry = (blocks, 1, 1, variant.threads, 1, 1, variant.shared_bytes)
        self._gradient = "dk" if isinstance(variant, Pass) and variant.holds_keys else "dq"
        self._function: Any = None
        self._memory = ctypes.create_string_buffer(_PARAMS_BYTES + MAP_BYTES)
        self._start = -ctypes.addressof(self._memory) % MAP_BYTES
        self._params = ctypes.c_void_p(ctypes.addressof(self._memory) + self._start)
        self._maps: list[tuple[str, TensorMap]] = []

    def add_map(self, name: str, shape: Sequence[int], strides: Sequence[int], box_rows: int) -> None:
        place = ctypes.addressof(self._memory) + self._start + len(self._maps) * MAP_BYTES
        self._maps.append((name, TensorMap(place, shape, strides, box_rows)))

    def run(self, at: Addresses, fields: Sequence[int], scales: Sequence[float], device: int, stream: int) -> None:
        if self._function is None:
            self._function = load_kernel(self._variant, device, self._name)
        for name, tensor_map in self._maps:
            if tensor_map.address != at[name]:
                tensor_map.point_at(at[name])
        values = (at[self._gradient], at["dv"], *fields, self._section_heads, *scales)
        _FIELDS.pack_into(self._memory, self._start + _MAPS * MAP_BYTES, *values)
        checked(cu.cuLaunchKernel(self._function, *self._geometry, stream, ctypes.addressof(self._params), 0))


def _pass_kernel(variant: Pass, layouts: Mapping[str, Layout], r: Request, processors: int) -> _Kernel:
    held, passing, gradients = ("k", "v"), ("q", "dout"), ("dk", "dv")
    heads, held_rows, passing_rows = r.kv_heads, r.seq_k, r.seq_q
    if not variant.holds_keys:
        held, passing, gradients = passing, held, ("dq", "dq")
        heads, held_rows, passing_rows = r.heads, r.seq_q, r.seq_k

    # A section is a whole number of groups, whose passing rows are shared or taken in one go.
    group = 1 if variant.holds_keys else r.heads // r.kv_heads
    head_bytes = passing_rows * r.head_dim * (8 if variant.fused else 4)
    section_heads = min(max(SECTION_BYTES // head_bytes, 1) * group, heads * (1 if r.packed else r.batch))
    blocks = min(count_slots(r, held_rows) * heads, processors)
    kernel = _Kernel(variant, "tensorized_backward", blocks, section_heads=section_heads)
    for names, box_rows in ((held, SLOT_ROWS), (passing, variant.block_rows)):
        for name in names:
            kernel.add_map(name, *layouts[name][:2], box_rows)
    if variant.staged_output:
        shape = layouts[held[0]][0]
        for name in gradients:
            kernel.add_map(name, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], STRIP_ROWS)
    return kernel


class Launches:
    def __init__(self, call: Call, dout: Layout, request: Request, passes: Sequence[Pass]) -> None:
        self._device = device = call.q[3]
        self._lock = threading.Lock()

        r, first = request, passes[0]
        rows = Rows(dim=first.dim, bf16=first.bf16, packed=first.packed)
        slots_q = count_slots(r, r.seq_q)
        layouts = {"q": call.q, "k": call.k, "v": call.v, "dout": dout}
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._kernels = [_Kernel(rows, "tensorized_prepare", slots_q * r.heads)]
        self._kernels += [_pass_kernel(variant, layouts, r, processors) for variant in passes]
        if first.fused:
            self._kernels.append(_Kernel(rows, "tensorized_finish", slots_q * r.heads))

        # The workspace holds the sums, then the statistics, then the tickets.
        padded_rows = r.heads * slots_q * SLOT_ROWS
        self._sum_floats = padded_rows * rows.panels * PANEL_COLUMNS if first.fused else 0
        self.workspace_floats = self._sum_floats + 2 * padded_rows + _TICKET_FLOATS

        self._sides = (r.seq_q, slots_q), (r.seq_k, count_slots(r, r.seq_k))
        sizes = (r.batch, r.heads, r.heads // r.kv_heads, r.head_dim)
        self._integers = (*(0, *dout[1])[-4:-1], *sizes, r.left, r.right, r.slopes_per_batch)
        self._scales = (*r.factors, r.scale)

    def __call__(self, tensors: Addresses, workspace: int) -> None:
        at = {
            **tensors,
            "sums": workspace if self._sum_floats else 0,
            "statistics": workspace + 4 * self._sum_floats,
            "tickets": workspace + 4 * (self.workspace_floats - _TICKET_FLOATS),
        }
        sides = (at["starts_q"], *self._sides[0], at["starts_k"], *self._sides[1])
        fields = (*(at[name] for name in _POINTERS), *sides, *self._integers)
        stream = current_stream(self._device.index)
        with in_context(self._device.index), self._lock:
            for kernel in self._kernels:
                kernel.run(at, fields, self._scales, self._device.index, stream)
