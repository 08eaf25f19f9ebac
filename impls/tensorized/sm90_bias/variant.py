"""The compile-time switches of the kernels for a shared bias, and the tuned choices among them."""

from dataclasses import dataclass, replace
from enum import IntEnum

from attnbench.impls.tensorized.common.wgmma import wgmma_header
from attnbench.impls.tensorized.runtime.build import Variant
from attnbench.impls.tensorized.runtime.params import DIVIDER, F32, I32, I64, POINTER, TENSOR_MAP, c_struct

BLOCK = 64
DIMS = (16, 32, 64)
STATISTICS_BYTES, KEY_BITS_BYTES = 16 * BLOCK, 16
"""For each block of queries, and for each block of keys."""
_MOST_SHARED_BYTES = 227 * 1024
_SMALL_MEMBERS_BYTES = 1536
"""Enough for the barriers, the key bits and the targets."""


class Pass(IntEnum):
    FORWARD, DQ, DKV, DBIAS, DQ_DBIAS = range(5)

    @property
    def gives_dbias(self) -> bool:
        return self in (Pass.DBIAS, Pass.DQ_DBIAS)


class Format(IntEnum):
    NONE, BF16, FP16, FP32 = range(4)

    @property
    def tile_bytes(self) -> int:
        return (0, 2, 2, 4)[self] * BLOCK * BLOCK


@dataclass(frozen=True, kw_only=True)
class PackVariant(Variant):
    source, entry = "sm90_bias/pack.cu", "tensorized_pack_bias"
    params = c_struct(
        "Params",
        (POINTER, "bias mask key_mask by_query by_key key_bits"),
        (c_struct("Steps", (I64, "entry head query key")), "bias_steps mask_steps key_mask_steps"),
        (I32, "bias_repeats mask_repeats key_mask_repeats tables table_heads seq_q seq_k left right"),
        (I32, "key_masks key_mask_heads"),
        (F32, "inverse_scale"),
    )

    table: Format
    bias: Format
    has_mask: bool

    def macros(self) -> dict[str, int]:
        return super().macros() | {"bf16": True}


@dataclass(frozen=True, kw_only=True)
class SumVariant(Variant):
    source, entry = "sm90_bias/sum.cu", "tensorized_sum_dbias"
    params = c_struct(
        "Params", (POINTER, "dbias_parts dbias"), (I32, "splits entries entry_tables heads head_tables seq_q seq_k")
    )

    table: Format

    def macros(self) -> dict[str, int]:
        return super().macros() | {"bf16": True}


@dataclass(frozen=True, kw_only=True)
class PassVariant(Variant):
    params = c_struct(
        "Params",
        (TENSOR_MAP, "resident_s resident_dp resident_out streamed_s streamed_dp"),
        (POINTER, "table key_bits statistics lse dlse result dv dbias_parts"),
        (DIVIDER, "by_sharing_heads"),
        (I32, "heads head_dim value_dim resident_rows streamed_rows diagonal before after"),
        (I32, "tables table_heads sharing_sequences sharing_heads key_mask_heads split_members"),
        (F32, "scale inverse_scale"),
    )

    kind: Pass
    dim: int = 32
    """The wider of the head dims, rounded up to 16, 32 or 64. TMA pads with zeros."""
    bf16: bool = True
    table: Format = Format.BF16
    key_mask: bool = False

    # How it is tiled: see problem.cuh.
    strips: int = 2
    teams: int = 2
    step: int = BLOCK
    """How many streamed rows a warpgroup works on at a time."""
    range_blocks: int = 1
    """How many blocks of keys a warpgroup takes in a pass for the bias's gradient."""
    early_chunks: int = 1
    """How many of a step's chunks of biases are loaded before its scores have arrived."""
    streamed_stages: int = 4
    resident_stages: int = 1

    # How the forward's softmax is done, as in sm90_forward.
    write_lse: bool = False
    row_sum: bool = True
    lazy_rescale: bool = True
    polynomial_every: int = 0

    @property
    def warpgroups(self) -> int:
        return self.strips * self.teams

    @property
    def members(self) -> int:
        """How many a round takes."""
        return 1 if self.kind == Pass.DQ_DBIAS else self.teams

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def block_time(self) -> float:
        """For all warpgroups to work on one block each. Fewer hide each other's waits less well."""
        if self.kind == Pass.DQ_DBIAS:
            return {2: 2.7, 3: 3.6}[self.warpgroups] + 1 / self.range_blocks
        return {2: 2.5, 3: 3.2}.get(self.warpgroups, self.warpgroups) * (1.04 if self.strips == 1 else 1)

    @property
    def _bytes_beside_slots(self) -> int:
        resident, streamed = self.resident_stages * self.strips * self.members, self.streamed_stages * self.teams
        operands = {Pass.FORWARD: 1, Pass.DQ: 3, Pass.DQ_DBIAS: 3}.get(self.kind, 2) * resident + 2 * streamed
        statistics = {Pass.DKV: streamed, Pass.DBIAS: resident, Pass.DQ_DBIAS: resident}.get(self.kind, 1)
        lse = 8 * BLOCK * resident * (self.kind not in (Pass.FORWARD, Pass.DKV))
        constants = {Pass.FORWARD: 32 * self.dim, Pass.DKV: 2304, Pass.DQ_DBIAS: 128 + 8 * BLOCK * self.dim}.get(
            self.kind, 128
        )
        return operands * BLOCK * 2 * self.dim + statistics * STATISTICS_BYTES + lse + constants + _SMALL_MEMBERS_BYTES

    @property
    def slots(self) -> int:
        """How many blocks of the table fit in shared memory."""
        if self.kind.gives_dbias or not self.table:
            return self.range_blocks
        return (_MOST_SHARED_BYTES - self._bytes_beside_slots) // (self.strips * self.table.tile_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._bytes_beside_slots + self.slots * self.warpgroups // self.members * self.table.tile_bytes

    def fitted(self) -> "PassVariant":
        """A table that doesn't fit passes through one slot for each stage."""
        fits = self.kind.gives_dbias or not self.table or self.slots >= self.streamed_stages
        return (
            self
            if fits or self.streamed_stages == 1
            else replace(self, streamed_stages=self.streamed_stages - 1).fitted()
        )

    def macros(self) -> dict[str, int]:
        producer, consumer = {2: (40, 232), 3: (32, 160), 4: (32, 112)}[self.warpgroups]
        registers = {"producer_registers": producer, "consumer_registers": consumer}
        derived = {"pass": self.kind, "warpgroups": self.warpgroups, "slots": self.slots, "packed": False}
        return super().macros() | registers | derived | {"checks_by_sum": True}

    def generated(self) -> dict[str, str]:
        inputs = wgmma_header({self.step, self.dim, self.dim + 8}, bf16=self.bf16)
        # The statistics are bf16 whatever the inputs are.
        statistics = wgmma_header({self.step}, bf16=True).replace("Wgmma<", "Bf16Wgmma<")
        return {"generated/wgmma.cuh": f"{inputs}template <int N> struct Bf16Wgmma;\n{statistics}"}


@dataclass(frozen=True, kw_only=True)
class ForwardVariant(PassVariant):
    source, entry = "sm90_bias/forward.cu", "tensorized_bias_forward"
    kind: Pass = Pass.FORWARD


@dataclass(frozen=True, kw_only=True)
class BackwardVariant(PassVariant):
    source, entry = "sm90_bias/backward.cu", "tensorized_bias_backward"


@dataclass(frozen=True, kw_only=True)
class DqDbiasVariant(PassVariant):
    source, entry = "sm90_bias/dq_dbias.cu", "tensorized_dq_dbias"
    kind: Pass = Pass.DQ_DBIAS
    strips: int = 1
    resident_stages: int = 3
    early_chunks: int = 2

    def takes(self, keys: int) -> bool:
        """Only a team's last block may lie past the end."""
        return -(-keys // (BLOCK * self.teams)) == self.range_blocks


def dq_dbias_tilings(dim: int, table: Format, *, key_mask: bool = False) -> list[DqDbiasVariant]:
    """Each has the widest step that its registers allow."""
    half = BLOCK // 2
    shapes = [(2, 1, BLOCK), (3, 1, half), (2, 2, BLOCK), (3, 2, half), (2, 4, half)]
    if dim == 64:
        shapes = [(2, 1, BLOCK), (3, 1, half), (2, 2, half), (2, 3, half)]
    found = []
    for teams, blocks, step in shapes:
        tiling = DqDbiasVariant(dim=dim, table=table, key_mask=key_mask, teams=teams, range_blocks=blocks, step=step)
        deepest_first = (replace(tiling, resident_stages=stages, streamed_stages=stages + 1) for stages in (3, 2, 1))
        found += [each for each in deepest_first if each.shared_bytes <= _MOST_SHARED_BYTES][:1]
    return found


def _tiling(kind: Pass, dim: int, warpgroups: int, *, key_mask: bool) -> PassVariant:
    if kind == Pass.FORWARD:
        return ForwardVariant(resident_stages=2)
    crowded = warpgroups == 4 or dim == 64 or (kind == Pass.DBIAS and key_mask)
    step = BLOCK // 2 if crowded else BLOCK  # Whole blocks need more registers.
    if kind == Pass.DBIAS:
        return BackwardVariant(kind=kind, step=step, range_blocks=2, resident_stages=2)
    return BackwardVariant(kind=kind, step=step, early_chunks=2 if kind == Pass.DKV and warpgroups == 4 else 1)


def tilings(kind: Pass, dim: int, table: Format, *, key_mask: bool = False) -> list[PassVariant]:
    """The arrangements of warpgroups, as strips and teams, among which a pass may choose."""
    shapes = [(3, 1), (2, 1)]
    if kind != Pass.DBIAS:
        shapes = [(2, 2), (1, 4), *shapes] if dim < 64 else [*shapes, (1, 2)]
    own = (
        replace(_tiling(kind, dim, strips * teams, key_mask=key_mask), strips=strips, teams=teams)
        for strips, teams in shapes
    )
    fitted = (replace(each, dim=dim, table=table, key_mask=key_mask).fitted() for each in own)
    return [each for each in fitted if each.streamed_stages >= 3 and each.shared_bytes <= _MOST_SHARED_BYTES]


def covering_set() -> list[Variant]:
    """Each pass at AlphaFold's head dim, and at the other dims with the features that need the most registers."""
    separate, mixes = list(Pass)[: Pass.DQ_DBIAS], ((16, Format.FP32), (32, Format.FP16), (64, Format.BF16))
    usual = [tilings(kind, 32, Format.BF16)[0] for kind in separate] + dq_dbias_tilings(32, Format.BF16)[2:4]
    loaded = [
        replace(tilings(kind, dim, table, key_mask=True)[0], bf16=False, write_lse=kind == Pass.FORWARD)
        for kind in separate
        for dim, table in mixes
    ]
    # Some tilings with more sums spill a few registers, most at dim 16, and are still quicker than two passes.
    loaded += [replace(dq_dbias_tilings(dim, table, key_mask=True)[0], bf16=False) for dim, table in mixes]
    small = PackVariant(table=Format.FP32, bias=Format.FP32, has_mask=True), SumVariant(table=Format.BF16)
    return [*usual, *loaded, *small]
