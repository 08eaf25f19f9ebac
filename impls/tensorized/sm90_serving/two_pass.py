"""Which calls try two_pass.cu, and the room that it gets."""

from dataclasses import dataclass
from typing import NamedTuple

from attnbench.impls.tensorized.common.kv_cache import LATENT_DIMS
from attnbench.impls.tensorized.common.request import Request
from attnbench.impls.tensorized.common.wgmma import PANEL_COLUMNS, wgmma_header
from attnbench.impls.tensorized.runtime.gpu import GpuSpec
from attnbench.impls.tensorized.sm90_serving.variant import LatentVariant, by_tma, is_invariant, most_segments

_MOST_SEQUENCES = 32
"""two_pass_plan.cuh has a lane for each."""
_MOST_TILE_SEGMENTS, _MOST_BLOCKS = 256, 6144
"""They bound the counters and the workspace. A batch with more is quicker in one pass, unless num_splits is small."""

# latent.cu takes as long as a small batch's longest segment, but two passes take time for every segment. Each tile of
# a segment costs _TILE_COST, and reading its keys _READ_COST. They are quicker up to ten for each multiprocessor.
_TILE_COST, _READ_COST = 26, 22


@dataclass(frozen=True, kw_only=True)
class TwoPassVariant(LatentVariant):
    source, entry = "sm90_serving/two_pass.cu", "tensorized_two_pass"

    two_pass: bool = True
    invariant: bool = True
    stretches: bool = False
    block_keys: int = 32
    k_stages: int = 4
    v_stages: int = 16
    q_register_steps: int = LATENT_DIMS[0] // 16

    @property
    def threads(self) -> int:
        return 256

    @property
    def block_weights_bytes(self) -> int:
        """For each row: its weights, the sums of four threads, a factor and a maximum."""
        return self.tile_rows * (2 * self.block_keys + 24)

    @property
    def shared_bytes(self) -> int:
        stage = self.block_keys * 2 * 2 * PANEL_COLUMNS + self.block_weights_bytes
        return 1024 * (self.v_stages * -(-stage // 1024) + 1)

    def _own_macros(self) -> dict[str, int]:
        return {"block_weights_bytes": self.block_weights_bytes, "tile_cost": _TILE_COST, "read_cost": _READ_COST}

    def generated(self) -> dict[str, str]:
        widths = {self.block_keys, PANEL_COLUMNS, PANEL_COLUMNS + 8, 2 * PANEL_COLUMNS}
        return {"generated/wgmma.cuh": wgmma_header(widths, bf16=self.bf16)}


class Room(NamedTuple):
    tile_segments: int
    blocks: int
    """Of weights."""
    suffices: bool
    """Whether two passes suit any lengths. Otherwise the kernel decides, and latent.cu is launched after it."""


def find_room(r: Request, gpu: GpuSpec) -> Room | None:
    """Returns None if the call should not try two passes."""
    if (r.head_dim, r.value_dim) != LATENT_DIMS or not is_invariant(r) or not by_tma(r) or r.batch > _MOST_SEQUENCES:
        return None
    tiling, rows, segments = TwoPassVariant(), r.group * r.seq_q, most_segments(r)
    row_tiles = -(-rows // tiling.tile_rows)
    # Packed rows are those of the whole batch, and each further sequence may start one more tile.
    tiles = r.kv_heads * (row_tiles + r.batch - 1 if r.packed else r.batch * row_tiles)
    tile_segments, blocks = tiles * segments, tiles * (r.most_seen_keys // tiling.block_keys + 1 + segments)
    cost = (_TILE_COST * tiles + _READ_COST * r.batch * r.kv_heads) / (10 * gpu.multiprocessors)
    # That is for one segment in each tile. It may be a little over 1, since most sequences may be short.
    if cost > 1.5:
        return None
    # Segments are at least about this long: see count_latent in segments.cuh.
    length = min(48 * max(r.least_rows, 16), 1664 + 8 * r.least_rows, 3200)
    is_quicker = cost * min(segments, -(-r.most_seen_keys // length)) <= 1
    fits = tile_segments <= _MOST_TILE_SEGMENTS and blocks <= _MOST_BLOCKS
    return Room(min(tile_segments, _MOST_TILE_SEGMENTS), min(blocks, _MOST_BLOCKS), is_quicker and fits)


def covering_set() -> list[TwoPassVariant]:
    return [TwoPassVariant(), TwoPassVariant(bf16=False, left_window=True, softcap=True, write_lse=True)]
