"""Prepares a launch of the portable forward kernel."""

from typing import Any

from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address, Launch
from attnbench.impls.tensorized.runtime.params import divider
from attnbench.impls.tensorized.sm80.variant import PortableVariant, choose_variant


def tile_values(
    r: Request, variant: PortableVariant, *, section: int = 0, most_splits: int = 1, wanted_blocks: int = 0
) -> dict[str, Any]:
    """The members of Params in tile.cuh, which the decode kernel takes too."""
    values, row_tiles = r.values(), -(-r.least_rows // variant.tile_rows)
    return {
        **values,
        **{f"{name}_strides": r.layouts[name].byte_strides() for name in "qkv"},
        "parts": Address("workspace"),
        "arrivals": Address("counters"),
        "section": section,
        "most_splits": most_splits,
        "wanted_blocks": wanted_blocks,
        "page_of": divider(values["page_size"] or 1),
        "by_group": divider(r.group),
        "by_row_tiles": divider(row_tiles),
        "by_tiles": divider(row_tiles * r.kv_heads),
        "by_splits": divider(most_splits),
    }


def prepare(r: Request, gpu: GpuSpec) -> Launch:
    variant, rows = choose_variant(r, gpu), r.seq_q * r.group
    if r.packed:
        return Launch(variant, r.device, r.kv_heads * (rows // variant.tile_rows + r.batch), tile_values(r, variant))
    row_tiles, heads = -(-rows // variant.tile_rows), r.batch * r.kv_heads
    # A section's keys and values fit in L2, unless it would then be too narrow to end the launch evenly.
    in_l2 = gpu.l2_bytes // 4 // (4 * r.seq_k * r.head_dim)
    two_waves = -(-2 * variant.resident * gpu.multiprocessors // row_tiles)
    section = min(max(in_l2, two_waves), heads)
    return Launch(variant, r.device, row_tiles * heads, tile_values(r, variant, section=section))
