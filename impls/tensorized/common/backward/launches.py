"""Prepares the launches of a backward call: the work on rows, the passes, and what adds up their parts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from attnbench.impls.tensorized.common.backward.schedule import Schedule, count_slots, plan_background, plan_schedule
from attnbench.impls.tensorized.common.backward.variant import MAPS, STRIP_ROWS, PassVariant, RowsVariant
from attnbench.impls.tensorized.common.layouts import Tensors
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.runtime.launch import Address, Launch
from attnbench.impls.tensorized.runtime.params import divider


def _workspace(r: Request, first: PassVariant, parts: int, units: int) -> tuple[dict[str, Address | None], int]:
    """Returns the pointers into the workspace, and its size."""
    padded_rows = r.heads * count_slots(r, r.seq_q, first.slot_rows) * first.slot_rows
    sizes = {
        "dq_accum": 4 * padded_rows * first.dim * first.fused,
        "parts": 4 * parts * first.slot_rows * (first.dim + first.value_dim),
        "statistics": 8 * padded_rows,
        "converted": 4 * padded_rows // STRIP_ROWS,
        "split_tiles": 16 * parts,
        "counters": 16,
        "progress": 8 * units,
    }
    *starts, total = itertools.accumulate(sizes.values(), initial=0)
    return {
        name: Address("workspace", at) if sizes[name] else None for name, at in zip(sizes, starts, strict=True)
    }, total


def _call_values(r: Request, first: PassVariant) -> dict[str, Any]:
    slots_q, slots_k = count_slots(r, r.seq_q, first.slot_rows), count_slots(r, r.seq_k, first.resident_rows)
    head_strips = slots_q * first.slot_rows // STRIP_ROWS // (1 if r.packed else r.batch)
    return {
        **r.values(),
        **dict.fromkeys((*MAPS, "schedule", "grad_heads")),
        **{f"{name}_data": Address(name) for name in "qkv"},
        **{f"{name}_strides": r.layouts[name].byte_strides() for name in "qkv"},
        **{f"dout_{axis}_step": step // 2 for axis, step in r.layouts["dout"].byte_strides().items()},
        "q": {"cu_seqlens": Address("cu_seqlens_q"), "length": r.seq_q, "slots": slots_q},
        "k": {"cu_seqlens": Address("cu_seqlens_k"), "length": r.seq_k, "slots": slots_k},
        "by_unit_strips": divider(head_strips * r.group),
        "by_head_strips": divider(head_strips),
        "by_heads": divider(r.heads),
        "grad_s_scale": r.scale / (1 - r.options.dropout_p),
        "dv_scale": 1 / (1 - r.options.dropout_p),
    }


def _pass_values(r: Request, variant: PassVariant, schedule: Schedule) -> dict[str, Any]:
    return {
        "grad_s": Address("dk" if variant.dk else "dq") if variant.dq or variant.dk else None,
        "dv": Address("dv") if variant.dv else None,
        "grad_heads": r.kv_heads if variant.keys_resident else r.heads,
        "schedule": schedule.values(),
    }


def prepare_passes(
    r: Request,
    gpu: GpuSpec,
    passes: Sequence[PassVariant],
    own_values: Callable[[PassVariant], dict[str, Any]] = lambda _: {},
) -> Callable[[Tensors], None]:
    """`own_values` gives the members of Params that only some kernels have."""
    first, schedules = passes[0], [plan_schedule(r, variant, gpu.multiprocessors) for variant in passes]
    most_parts = max(schedule.split_tiles * schedule.most_parts for schedule in schedules)
    pointers, workspace_bytes = _workspace(r, first, most_parts, units=schedules[0].heads)
    shared = _call_values(r, first) | pointers | plan_background(r, first, schedules[0])

    rows, slots = RowsVariant.beside(first), count_slots(r, r.seq_q, first.slot_rows) * r.heads
    launches = [Launch(rows, r.device, slots, shared, workspace_bytes=workspace_bytes)]
    for variant, schedule in zip(passes, schedules, strict=True):
        values = shared | _pass_values(r, variant, schedule)
        launches.append(
            Launch(variant, r.device, schedule.blocks, own_values(variant) | values | variant.tensor_maps(r))
        )
        if blocks := schedule.split_tiles * (rows.dim + rows.value_dim) // 16:
            combine = replace(rows, slot_rows=variant.resident_rows)
            launches.append(Launch(combine, r.device, blocks, values, entry="tensorized_combine"))
    if first.fused:
        launches.append(Launch(rows, r.device, slots, shared, entry="tensorized_finish"))

    def launch_all(tensors: Tensors) -> None:
        for launch in launches:
            launch(tensors)

    return launch_all
