"""Prepares a launch of the Hopper serving kernels. Nothing here depends on the lengths, which stay on the device."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS, CacheLayout
from attnbench.impls.tensorized.common.layouts import Layout, Tensors
from attnbench.impls.tensorized.common.request import PORTABLE, Request
from attnbench.impls.tensorized.decode import decode
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address, Launch
from attnbench.impls.tensorized.runtime.params import divider
from attnbench.impls.tensorized.runtime.tensor_map import TensorMap
from attnbench.impls.tensorized.sm90_forward.forward import SECTION_BYTES
from attnbench.impls.tensorized.sm90_serving import two_pass
from attnbench.impls.tensorized.sm90_serving.variant import (
    LATENT_SLOTS,
    SHORT_ROWS,
    LatentVariant,
    ServingVariant,
    choose_tilings,
    most_segments,
    specialise,
)

_MOST_OWN_PLANS = 1024
_PLAN_BYTES, _SPLIT_ROW_BYTES = 64, 32  # SequencePlan in sequence_plan.cuh, and SplitRow in problem.cuh


def _only_here(r: Request, cache: CacheLayout) -> str | None:
    """What the request has that no other kernel takes."""
    wanted = {
        "an FP8 cache or descales": cache.fp8 or cache.descaled,
        "latent attention": (r.head_dim, r.value_dim) == LATENT_DIMS,
        "batch_invariant": r.options.batch_invariant,
    }
    return next((what for what, is_wanted in wanted.items() if is_wanted), None)


def _suits_decode_kernel(r: Request, cache: CacheLayout, gpu: GpuSpec) -> bool:
    """The decode kernel starts sooner, but balances its blocks coarsely, and merges a tile's parts in one of them."""
    if r.least_rows > SHORT_ROWS or not decode.serves(r, gpu):
        return False
    tiles = r.batch * r.kv_heads
    most_mib = 2 * (r.head_dim + r.value_dim) * tiles * r.most_seen_keys / 2**20
    if max(r.head_dim, r.value_dim) > 128:
        return most_mib <= 16
    # A short window leaves little to balance, and makes ragged blocks, which the serving kernel loads slowly.
    if r.left <= 1024 or (r.batch <= 16 and tiles <= 32):
        return True
    # Tiles of equal length that fill one wave need no balancing, and over large pages the decode kernel then wins.
    if 0.95 <= tiles / gpu.multiprocessors <= 1 and cache.page_size % 128 == 0:
        return True
    return most_mib <= 256 and tiles <= 2 * gpu.multiprocessors


def serves(r: Request, gpu: GpuSpec) -> bool:
    if r.cache is None:
        return False
    available, needed = gpu.is_hopper and r.options.impl != PORTABLE, _only_here(r, r.cache)
    if not available and (needed or r.packed):
        what = "packed queries over a KV cache" if r.packed else needed
        raise NotImplementedError(f"tensorized takes {what} only with its kernels for an H100 or H200")
    return available and bool(needed or r.options.num_splits or not _suits_decode_kernel(r, r.cache, gpu))


def _optional_slots(r: Request, gpu: GpuSpec, variant: ServingVariant) -> int:
    """The slots for splits that only balance the work. The plan splits fewer tiles if they run out."""
    return gpu.multiprocessors // variant.cluster * min(16 * r.seq_q * r.group, 4 * variant.consumer_rows)


def _needed_slots(r: Request, gpu: GpuSpec, variant: ServingVariant, segments: int) -> int:
    """The slots for tiles whose every segment is a part, by the limits in segments.cuh."""
    all_rows = r.heads * r.seq_q * (1 if r.packed else r.batch)
    if not isinstance(variant, LatentVariant):
        return segments * min(all_rows, r.batch * r.kv_heads * SHORT_ROWS)
    # Beyond LATENT_SLOTS, a tall sequence splits only its last wave, or its one wave in two.
    last_waves = min(3 * all_rows, r.batch * gpu.multiprocessors // variant.cluster * variant.tile_rows)
    # A sequence's last tile takes as many slots as its others, which may double its rows.
    return min(2 * all_rows * segments, r.batch * r.kv_heads * LATENT_SLOTS + last_waves)


def _in_pairs(layout: Layout) -> Layout:
    """Tensor maps count 16-bit elements, so they see two e4m3 numbers as one."""
    if layout.dtype.itemsize == 2:
        return layout
    shape, strides = (*layout.shape[:-1], layout.shape[-1] // 2), (*(step // 2 for step in layout.strides[:-1]), 1)
    return layout._replace(shape=shape, strides=strides)


def _row_indexing(layout: Layout) -> dict[str, int]:
    """RowIndexing in problem.cuh."""
    (pages, rows), strides = layout.shape[:2], layout.byte_strides()
    page, row = strides["batch"] * (pages > 1), strides["row"] * (rows > 1)
    unit = math.gcd(page, row) or 1
    if max(unit, ((pages - 1) * page + (rows - 1) * row) // unit) >= 2**32:
        return {"unit": 0, "page": 0, "row": 0}
    return {"unit": unit, "page": page // unit, "row": row // unit}


def _arguments(r: Request, variant: ServingVariant, queries: range) -> dict[str, Any]:
    """The parameters that don't depend on how the work is planned."""
    q, k, paged = r.layouts["q"], r.layouts["k"], "block_table" in r.layouts
    page_size = k.shape[1]
    box_rows = math.gcd(page_size, variant.block_keys) if paged else variant.block_keys
    return r.values() | {
        **{f"{name}_map": TensorMap(name, _in_pairs(r.layouts[name]), box_rows) for name in "kv"},
        **{f"{name}_strides": r.layouts[name].byte_strides() for name in "qkv"},
        **{f"{name}_indexing": _row_indexing(r.layouts[name]) for name in "kv"},
        "out_strides": q._replace(shape=(*q.shape[:-1], r.value_dim)).contiguous().byte_strides(),
        "page_size": page_size,
        "box_rows": box_rows,
        "least_q": queries[0],
        "most_q": queries[-1],
        "section_keys": SECTION_BYTES // (k.dtype.itemsize * (r.head_dim + r.value_dim)),
        "most_segments": most_segments(r),
        "by_group": divider(r.group),
        "by_page_size": divider(page_size),
    }


def _launch(r: Request, gpu: GpuSpec, tiling: ServingVariant, queries: range) -> Launch:
    variant, segments = specialise(tiling, r), most_segments(r)
    cuts = variant.invariant and segments > 1
    is_tall = variant.tall_tiles and queries[-1] * r.group > SHORT_ROWS
    sums = cuts and is_tall and not isinstance(variant, LatentVariant)
    optional_slots = _optional_slots(r, gpu, variant) if sums or not variant.invariant else 0
    slots = optional_slots + (_needed_slots(r, gpu, variant, segments) if cuts else 0)
    # Blocks that write the same plans to the same place hold one another up.
    own_plans = r.batch if r.batch <= _MOST_OWN_PLANS else 0
    plans_end = -(-max(own_plans * gpu.multiprocessors, r.batch) * _PLAN_BYTES // 128) * 128
    # A split row has at least two parts.
    rows_end = plans_end + slots // 2 * _SPLIT_ROW_BYTES
    slots_end = -(-(rows_end + slots * variant.slot_bytes) // 128) * 128
    stacks_end = slots_end + (gpu.multiprocessors * variant.stack_bytes if sums else 0)
    values = _arguments(r, variant, queries) | {
        "plans": Address("workspace"),
        "split_rows": Address("workspace", plans_end),
        "slots": Address("workspace", rows_end),
        "stacks": Address("workspace", slots_end),
        "handovers": Address("workspace", stacks_end),
        "optional_slots": optional_slots,
        "all_slots": slots,
        "own_plans": own_plans,
        "all_weights": 0,
    }
    hands_over = variant.invariant and variant.stretches
    workspace_bytes = stacks_end + (gpu.multiprocessors * variant.handover_bytes if hands_over else 0)
    blocks = gpu.multiprocessors // variant.cluster * variant.cluster
    return Launch(variant, r.device, blocks, values, counters=True, workspace_bytes=workspace_bytes)


def _launch_two_passes(r: Request, gpu: GpuSpec, room: two_pass.Room) -> Launch:
    tiling = two_pass.TwoPassVariant()
    variant, slots = specialise(tiling, r), room.tile_segments * tiling.tile_rows
    slots_end = slots * variant.slot_bytes
    values = _arguments(r, variant, range(1, r.seq_q + 1)) | {
        "slots": Address("workspace"),
        "weights": Address("workspace", slots_end),
        "optional_slots": 0,
        "all_slots": slots,
        "own_plans": 0,
        "all_weights": room.blocks,
    }
    workspace_bytes = slots_end + room.blocks * tiling.block_weights_bytes
    return Launch(variant, r.device, gpu.multiprocessors, values, counters=True, workspace_bytes=workspace_bytes)


def prepare(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    room = two_pass.find_room(r, gpu)
    launches = [_launch_two_passes(r, gpu, room)] if room else []
    if not (room and room.suffices):
        launches += [_launch(r, gpu, *choice) for choice in choose_tilings(r, gpu)]
    latent = (r.head_dim, r.value_dim) == LATENT_DIMS

    def launch_all(tensors: Tensors) -> None:
        keys, values = tensors["k"], tensors["v"]
        if latent and (keys.data_ptr(), keys.stride()) != (values.data_ptr(), values.stride()):
            raise NotImplementedError("at head dims 576 and 512, tensorized needs an aligned k, and v = k[..., :512]")
        if room and not room.suffices:
            tensors["took_two_passes"] = keys.new_empty(1, dtype=torch.bool)
        for launch in launches:
            launch(tensors)

    return launch_all
