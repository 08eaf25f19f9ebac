"""Which calls the kernels for a shared bias take, and how a pass is dealt out to blocks of threads.

A call's tensors may include a `bias`, a `mask` and a `key_mask`, each with the four axes of the scores.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from attnbench.impls.tensorized.common.request import OFF, OPEN, PORTABLE, Request
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.sm90_bias.variant import (
    BLOCK,
    DIMS,
    Format,
    Pass,
    PassVariant,
    dq_dbias_tilings,
    tilings,
)

FORMATS = {torch.bfloat16: Format.BF16, torch.float16: Format.FP16, torch.float32: Format.FP32}
_START_BLOCKS = 6
"""Starting a block of threads takes about as long as working on this many blocks of rows."""
_LEAST_PLAIN_STRIPS = 256
"""A call without a bias or mask needs this many strips of rows. The dense kernels are better at splitting fewer."""


def count_blocks(rows: int) -> int:
    return -(-rows // BLOCK)


class Tables(NamedTuple):
    """The bias and the mask are merged into a table for each entry and head. Consecutive sequences share an entry."""

    entries: int
    heads: int
    format: Format

    @classmethod
    def of(cls, r: Request) -> Self:
        shapes = [r.layouts[name].shape for name in ("bias", "mask") if name in r.layouts]
        if not shapes:
            return cls(1, 1, Format.NONE)
        own = FORMATS[r.layouts["bias"].dtype] if "bias" in r.layouts else Format.BF16
        return cls(math.lcm(*(shape[0] for shape in shapes)), max(shape[1] for shape in shapes), own)

    @property
    def total(self) -> int:
        return self.entries * self.heads


def has_modifiers(r: Request) -> bool:
    return not r.layouts.keys().isdisjoint(("bias", "mask", "key_mask"))


def serves(r: Request, gpu: GpuSpec) -> bool:
    """A bias or mask that doesn't suit these kernels has been made a traced function before it gets here."""
    if has_modifiers(r):
        require_mask_kernels(r, gpu)
    return has_modifiers(r) or (gpu.is_hopper and suits(r))


def require_mask_kernels(r: Request, gpu: GpuSpec) -> None:
    if not gpu.is_hopper or r.options.impl == PORTABLE:
        raise NotImplementedError("tensorized takes masks, biases and their functions only on an H100 or H200")


def suits(r: Request) -> bool:
    """Whether these kernels can run the request, and are the faster choice."""
    options, dim = r.options, max(r.head_dim, r.value_dim)
    lacking = r.packed or r.cache or r.alibi or r.sinks or options.softcap or options.dropout_p or options.mods
    # The kernels divide by the scale, and count the elements of a few hundred rows in 32 bits.
    in_range = dim <= DIMS[-1] and r.group == 1 and 2**-20 < r.scale < 2**20 and r.heads < 2**16
    if lacking or not in_range or r.empty or options.impl == PORTABLE:
        return False
    merged = [r.layouts[name] for name in ("bias", "mask") if name in r.layouts]
    if not merged:
        # A table is also what applies a window. A few queries are decoding, which has kernels of its own.
        plain = dim <= 32 and r.batch * r.heads * count_blocks(min(r.seq_q, r.seq_k)) >= _LEAST_PLAIN_STRIPS
        return r.left == r.right == OPEN and r.seq_q > 16 and (plain or has_modifiers(r))
    if "bias" in r.layouts and r.layouts["bias"].dtype not in FORMATS:
        return False
    # The tables must not take much more memory than what they are made from, and must be used more than once.
    tables, whole = Tables.of(r), all(each.shape[2:] == (r.seq_q, r.seq_k) for each in merged)
    small = min(r.seq_q, r.seq_k) >= 16 and tables.total <= 8 * max(math.prod(each.shape[:2]) for each in merged)
    return whole and small and r.batch * r.heads >= 2 * tables.total


class Plan(NamedTuple):
    variant: PassVariant
    units: int
    """The parts of the tables."""
    splits: int
    """Among how many blocks of threads each unit's members are dealt out."""
    split_rounds: int
    """The rounds of each split but the last, which takes the rest."""
    time: float
    """An estimate, in the units of PassVariant.block_time."""


def plan_variant(r: Request, gpu: GpuSpec, variant: PassVariant) -> Plan:
    resident, streamed = map(count_blocks, (r.seq_k, r.seq_q) if variant.kind == Pass.DKV else (r.seq_q, r.seq_k))
    tables, blocks = Tables.of(r), min(variant.range_blocks, streamed) if variant.kind.gives_dbias else streamed
    ranges = -(-streamed // blocks) if variant.kind == Pass.DBIAS else 1
    units = tables.total * -(-resident // variant.strips) * ranges
    rounds = -(-r.batch * r.heads // tables.total // variant.members)

    def duration(each: int) -> int:
        """The last split's blocks of threads are the shortest, and start where the others leave room."""
        earlier, processors = (rounds - 1) // each, gpu.multiprocessors
        long, short = (own * blocks + _START_BLOCKS for own in (each, rounds - earlier * each))
        waves, busy = divmod(units * earlier, processors)
        beside, after = (-(-units // free) * short for free in (processors - busy, processors))
        return waves * long + (min(max(long, beside), long + after) if busy else after)

    most_splits = min(rounds, 4 * gpu.multiprocessors // units + 2)
    # Halves of splits are tried too: with 24 units, five and a half fill 132 multiprocessors.
    choices = (-(-2 * rounds // halves) for halves in range(2, 2 * most_splits + 1))
    each = min(choices, key=duration)
    return Plan(replace(variant, bf16=r.bf16), units, -(-rounds // each), each, duration(each) * variant.block_time)


def _tile_dim(r: Request) -> int:
    return next(each for each in DIMS if each >= max(r.head_dim, r.value_dim))


def plan_pass(r: Request, gpu: GpuSpec, kind: Pass) -> Plan:
    choices = tilings(kind, _tile_dim(r), Tables.of(r).format, key_mask="key_mask" in r.layouts)
    plan = min((plan_variant(r, gpu, tiling) for tiling in choices), key=lambda each: each.time)
    if kind != Pass.FORWARD:
        return plan
    return plan._replace(variant=replace(plan.variant, write_lse=r.options.return_lse, row_sum=r.options.impl != OFF))


def plan_query_passes(r: Request, gpu: GpuSpec) -> list[Plan]:
    """The passes for dQ and, if the call wants it, the bias's gradient."""
    if "dbias" not in r.layouts:
        return [plan_pass(r, gpu, Pass.DQ)]
    single = dq_dbias_tilings(_tile_dim(r), Tables.of(r).format, key_mask="key_mask" in r.layouts)
    choices = [[plan_variant(r, gpu, tiling)] for tiling in single if tiling.takes(r.seq_k)]
    choices.append([plan_pass(r, gpu, kind) for kind in (Pass.DQ, Pass.DBIAS)])
    return min(choices, key=lambda plans: sum(each.time for each in plans))
