"""Prepares a launch of the Hopper serving kernels. Nothing here depends on the lengths, which stay on the device."""

import math
from collections.abc import Callable

from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS
from attnbench.impls.tensorized.common.layouts import Layout, Tensors
from attnbench.impls.tensorized.common.request import PORTABLE, Request
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address, Launch
from attnbench.impls.tensorized.runtime.params import divider
from attnbench.impls.tensorized.runtime.tensor_map import TensorMap
from attnbench.impls.tensorized.sm90_forward.forward import SECTION_BYTES
from attnbench.impls.tensorized.sm90_serving.variant import (
    INVARIANT_SLOTS,
    ServingVariant,
    choose_tilings,
    specialise,
)

_MOST_INVARIANT_PARTS = 32
_MOST_OWN_PLANS = 1024
_PLAN_BYTES, _SPLIT_ROW_BYTES = 64, 32  # SequencePlan in plan.cuh, and SplitRow in problem.cuh
_LEAST_BOX_ROWS = 8
"""A TMA box starts at a multiple of the swizzle's eight rows."""


def _only_here(r: Request) -> str | None:
    """What the request has that no other kernel takes."""
    if r.cache is None:
        return None
    wanted = {
        "packed queries over a KV cache": r.packed,
        "an FP8 cache or descales": r.cache.fp8 or r.cache.descaled,
        "latent attention": (r.head_dim, r.value_dim) == LATENT_DIMS,
        "batch_invariant": r.options.batch_invariant,
    }
    return next((what for what, is_wanted in wanted.items() if is_wanted), None)


def serves(r: Request, gpu: GpuSpec) -> bool:
    available, needed = gpu.is_hopper and r.options.impl != PORTABLE, _only_here(r)
    if needed and not available:
        raise NotImplementedError(f"tensorized takes {needed} only with its kernels for an H100 or H200")
    if not available or r.cache is None:
        return False
    # The decode kernel starts sooner, and keeps up with HBM if the rows are few. But it balances many sequences badly
    # if some of them may be long.
    may_be_uneven = r.cache.ragged and r.batch > 16 and r.batch * r.seq_k > 2**18
    suits_decode = r.seq_q * r.group <= 16 and not may_be_uneven
    return bool(needed or r.options.num_splits or not suits_decode)


def _slots(r: Request, gpu: GpuSpec, variant: ServingVariant, invariant_parts: int) -> int:
    """How many partial results of one row the launch has room for."""
    all_rows = r.heads * r.seq_q * (1 if r.packed else r.batch)
    clusters = gpu.multiprocessors // variant.cluster
    if invariant_parts:
        parts = min(invariant_parts, -(-r.seq_k // variant.invariant_keys))
        # Beyond INVARIANT_SLOTS, a tall sequence splits only its last wave, or its one wave in two.
        last_waves = min(3 * all_rows, r.batch * clusters * variant.tile_rows)
        # A sequence's last tile takes as many slots as its others, which may double its rows.
        return min(2 * all_rows * parts, r.batch * r.kv_heads * INVARIANT_SLOTS + last_waves) if parts > 1 else 0
    # The plan splits fewer tiles if these run out.
    return clusters * min(16 * r.seq_q * r.group, 4 * variant.tile_rows)


def _in_pairs(layout: Layout) -> Layout:
    """Tensor maps count 16-bit elements, so they see two e4m3 numbers as one."""
    if layout.dtype.itemsize == 2:
        return layout
    shape, strides = (*layout.shape[:-1], layout.shape[-1] // 2), (*(step // 2 for step in layout.strides[:-1]), 1)
    return layout._replace(shape=shape, strides=strides)


def _by_tma(r: Request) -> bool:
    return "block_table" not in r.layouts or r.layouts["k"].shape[1] % _LEAST_BOX_ROWS == 0


def _launch(r: Request, gpu: GpuSpec, tiling: ServingVariant, queries: range) -> Launch:
    q, k, paged = r.layouts["q"], r.layouts["k"], "block_table" in r.layouts
    page_size = k.shape[1]
    variant = specialise(tiling, r)
    box_rows = math.gcd(page_size, variant.block_keys) if paged else variant.block_keys
    invariant_parts = min(
        r.options.num_splits or r.options.batch_invariant * _MOST_INVARIANT_PARTS, _MOST_INVARIANT_PARTS
    )
    slots = _slots(r, gpu, variant, invariant_parts)
    # Blocks that write the same plans to the same place hold one another up.
    own_plans = r.batch if r.batch <= _MOST_OWN_PLANS else 0
    plans_end = -(-max(own_plans * gpu.multiprocessors, r.batch) * _PLAN_BYTES // 128) * 128
    # A split row has at least two parts.
    rows_end = plans_end + slots // 2 * _SPLIT_ROW_BYTES
    values = {
        **{f"{name}_map": TensorMap(name, _in_pairs(r.layouts[name]), box_rows) for name in "kv"},
        **{f"{name}_strides": r.layouts[name].byte_strides() for name in "qkv"},
        "out_strides": q._replace(shape=(*q.shape[:-1], r.value_dim)).contiguous().byte_strides(),
        "plans": Address("workspace"),
        "split_rows": Address("workspace", plans_end),
        "slots": Address("workspace", rows_end),
        "page_size": page_size,
        "box_rows": box_rows if _by_tma(r) else 0,
        "least_q": queries[0],
        "most_q": queries[-1],
        "section_keys": SECTION_BYTES // (k.dtype.itemsize * (r.head_dim + r.value_dim)),
        "slot_count": slots,
        "own_plans": own_plans,
        # The same bits in any chunking, which num_splits promises, need the same arithmetic for tiles of any height.
        "short_tiles": not r.options.num_splits,
        "invariant_parts": invariant_parts,
        "by_group": divider(r.group),
        "by_page_size": divider(page_size),
    }
    workspace_bytes = rows_end + slots * variant.slot_bytes
    blocks = gpu.multiprocessors // variant.cluster * variant.cluster
    return Launch(variant, r.device, blocks, r.values() | values, counters=True, workspace_bytes=workspace_bytes)


def prepare(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    launches = [_launch(r, gpu, *choice) for choice in choose_tilings(r, by_tma=_by_tma(r))]
    latent = (r.head_dim, r.value_dim) == LATENT_DIMS

    def launch_all(tensors: Tensors) -> None:
        keys, values = tensors["k"], tensors["v"]
        if latent and (keys.data_ptr(), keys.stride()) != (values.data_ptr(), values.stride()):
            raise NotImplementedError("at head dims 576 and 512, tensorized needs an aligned k, and v = k[..., :512]")
        for launch in launches:
            launch(tensors)

    return launch_all
