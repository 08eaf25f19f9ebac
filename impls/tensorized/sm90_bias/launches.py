"""Prepares the launches of a call: one that packs the bias and the masks, and then the passes."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from attnbench.impls.tensorized.common.layouts import Tensors
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address, Launch
from attnbench.impls.tensorized.runtime.params import divider
from attnbench.impls.tensorized.runtime.tensor_map import TensorMap
from attnbench.impls.tensorized.sm90_bias.plan import FORMATS, Plan, Tables, count_blocks, plan_pass, plan_query_passes
from attnbench.impls.tensorized.sm90_bias.variant import (
    BLOCK,
    KEY_BITS_BYTES,
    STATISTICS_BYTES,
    Format,
    PackVariant,
    Pass,
    SumVariant,
)

# The resident and the streamed operands, in the order of the tensor maps in problem.cuh.
_OPERANDS = {
    Pass.FORWARD: (("q",), ("k", "v")),
    Pass.DQ: (("q", "dout", "out"), ("k", "v")),
    Pass.DKV: (("k", "v"), ("q", "dout")),
    Pass.DBIAS: (("q", "dout"), ("k", "v")),
    Pass.DQ_DBIAS: (("q", "dout", "out"), ("k", "v")),
}
_RESULTS = {
    Pass.FORWARD: Address("out"),
    Pass.DQ: Address("dq"),
    Pass.DKV: Address("dk"),
    Pass.DBIAS: None,
    Pass.DQ_DBIAS: Address("dq"),
}


def _shared_values(r: Request, *, backward: bool) -> tuple[dict[str, Any], int]:
    """Returns the parameters that all launches have in common, and the size of the workspace."""
    tables, query_blocks, key_blocks = Tables.of(r), count_blocks(r.seq_q), count_blocks(r.seq_k)
    table_bytes = tables.total * query_blocks * key_blocks * tables.format.tile_bytes
    key_mask_heads = r.layouts["key_mask"].shape[1] if "key_mask" in r.layouts else 0
    sizes = {
        "by_query": table_bytes,
        "by_key": table_bytes * backward,
        "statistics": r.batch * r.heads * query_blocks * STATISTICS_BYTES * backward,
        "key_bits": r.batch * key_mask_heads * key_blocks * KEY_BITS_BYTES,
    }
    *starts, total = itertools.accumulate(sizes.values(), initial=0)
    pointers = {name: Address("workspace", at) if sizes[name] else None for name, at in zip(sizes, starts, strict=True)}
    numbers = {"tables": tables.total, "table_heads": tables.heads, "key_mask_heads": key_mask_heads}
    return r.values() | pointers | numbers | {"scale": r.scale, "inverse_scale": 1 / r.scale}, total


def _pack_launch(r: Request, shared: Mapping[str, Any]) -> Launch | None:
    tables, key_masks = Tables.of(r), r.batch * shared["key_mask_heads"]
    values = {**shared, "key_masks": key_masks}
    for name, entries in (("bias", tables.entries), ("mask", tables.entries), ("key_mask", r.batch)):
        shape, strides = r.layouts[name][:2] if name in r.layouts else ((1,) * 4, (0,) * 4)
        steps = (stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        values[f"{name}_steps"] = dict(zip(("entry", "head", "query", "key"), steps, strict=True))
        values[f"{name}_repeats"] = entries // shape[0]
    copies, key_blocks = sum(shared[name] is not None for name in ("by_query", "by_key")), count_blocks(r.seq_k)
    blocks = copies * tables.total * count_blocks(r.seq_q) * key_blocks + -(-key_masks * key_blocks // 4)
    bias = FORMATS[r.layouts["bias"].dtype] if "bias" in r.layouts else Format.NONE
    variant = PackVariant(table=tables.format, bias=bias, has_mask="mask" in r.layouts)
    return Launch(variant, r.device, blocks, values) if blocks else None


def _pass_launch(r: Request, plan: Plan, shared: Mapping[str, Any]) -> Launch:
    variant, tables, layouts = plan.variant, Tables.of(r), {**r.layouts, "out": r.out_layout}
    values: dict[str, Any] = {**shared, "resident_dp": None, "resident_out": None}
    resident, streamed = _OPERANDS[variant.kind]
    for side, names, rows in (("resident", resident, BLOCK * variant.strips), ("streamed", streamed, BLOCK)):
        for role, name in zip(("s", "dp", "out"), names, strict=False):
            values[f"{side}_{role}"] = TensorMap(name, layouts[name], rows, variant.dim)
        values[f"{side}_rows"] = layouts[names[0]].shape[1]
    by_key = variant.kind == Pass.DKV
    values |= {
        "table": shared["by_key" if by_key else "by_query"],
        "result": _RESULTS[variant.kind],
        "diagonal": values["streamed_rows"] - values["resident_rows"],
        "before": r.right if by_key else r.left,
        "after": r.left if by_key else r.right,
        "sharing_sequences": r.batch // tables.entries,
        "sharing_heads": r.heads // tables.heads,
        "by_sharing_heads": divider(r.heads // tables.heads),
        "split_members": plan.split_rounds * variant.members,
    }
    return Launch(variant, r.device, plan.units * plan.splits, values)


def _sum_launch(r: Request, splits: int) -> Launch:
    tables, (entries, heads, *_) = Tables.of(r), r.layouts["bias"].shape
    values = {"splits": splits, "entries": entries, "heads": heads, "seq_q": r.seq_q, "seq_k": r.seq_k}
    values |= {"entry_tables": tables.entries // entries, "head_tables": tables.heads // heads}
    variant, quads = SumVariant(table=tables.format), entries * heads * r.seq_q * count_blocks(r.seq_k) * BLOCK // 4
    return Launch(variant, r.device, -(-quads // variant.threads), values)


def _in_order(r: Request, plans: list[Plan]) -> Callable[[Tensors], None]:
    shared, workspace_bytes = _shared_values(r, backward=plans[0].variant.kind != Pass.FORWARD)
    sizes = {"workspace": workspace_bytes} if workspace_bytes else {}
    launches = [pack] if (pack := _pack_launch(r, shared)) else []
    for plan in plans:
        launches.append(_pass_launch(r, plan, shared))
        if plan.variant.kind.gives_dbias:
            # The parts are added at once, while they are still in L2.
            launches.append(_sum_launch(r, plan.splits))
            sizes["dbias_parts"] = 4 * plan.splits * Tables.of(r).total * r.seq_q * count_blocks(r.seq_k) * BLOCK

    def launch(tensors: Tensors) -> None:
        for name, size in sizes.items():
            tensors[name] = tensors["q"].new_empty(size, dtype=torch.uint8)
        for each in launches:
            each(tensors)

    return launch


def prepare_forward(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    return _in_order(r, [plan_pass(r, gpu, Pass.FORWARD)])


def prepare_backward(r: Request, gpu: GpuSpec) -> Callable[[Tensors], None]:
    """If the call has the tensor `dbias`, the bias's gradient is written there."""
    return _in_order(r, [*plan_query_passes(r, gpu), plan_pass(r, gpu, Pass.DKV)])
