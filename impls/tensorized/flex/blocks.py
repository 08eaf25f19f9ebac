"""Turns a BlockMask into the lists of tiles that the kernels visit. mods.cuh describes their layout."""

import math
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attnbench.impls.tensorized.flex.lengths import PendingLengths
from attnbench.impls.tensorized.flex.tracing import Mod

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

TILE = 128
HIDDEN, PARTIAL, FULL = range(3)


class BlockLists(NamedTuple):
    key_lists: Tensor
    """For each tile of queries."""
    query_lists: Tensor
    """For each tile of keys, over all query heads of a KV head."""
    states: Tensor | None
    """The state of each of the BlockMask's own blocks, if a tile may cover several."""
    lengths: PendingLengths | None
    """Of the query lists."""


_planned: "weakref.WeakKeyDictionary[BlockMask, tuple[Any, BlockLists]]" = weakref.WeakKeyDictionary()


def _sources(mask: "BlockMask") -> list[tuple[int, Tensor, Tensor]]:
    kinds = ((PARTIAL, mask.kv_num_blocks, mask.kv_indices), (FULL, mask.full_kv_num_blocks, mask.full_kv_indices))
    return [(state, counts, indices) for state, counts, indices in kinds if counts is not None and indices is not None]


def _block_states(mask: "BlockMask", seq_k: int) -> Tensor:
    """(batch or 1, heads or 1, query blocks, key blocks)."""
    columns, rows = -(-seq_k // mask.BLOCK_SIZE[1]), mask.kv_num_blocks.shape
    # The spare last column takes the entries that aren't in use.
    states = mask.kv_indices.new_zeros((*rows, columns + 1), dtype=torch.uint8)
    for state, counts, indices in _sources(mask):
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        states.scatter_(-1, indices.long().where(used, columns).clamp(0, columns), state)
    return states[(None,) * (3 - len(rows))][..., :columns]


def _merged(states: Tensor, axis: int) -> Tensor:
    """The state of a tile that covers all blocks along `axis`."""
    lowest, highest = states.aminmax(dim=axis)
    return lowest.masked_fill(lowest != highest, PARTIAL)


def _in_tiles(states: Tensor, axis: int, block: int, length: int) -> Tensor:
    step, tiles = math.gcd(block, TILE), -(-length // TILE)
    positions = torch.arange(0, tiles * TILE, step, device=states.device).clamp(max=length - 1)
    return _merged(states.index_select(axis, positions // block).unflatten(axis, (tiles, -1)), axis + 1)


def _lists(states: Tensor) -> Tensor:
    hidden, order = (states == HIDDEN).sort(stable=True)
    # A row that sees nothing keeps one hidden tile, for which the kernels write zeros.
    counts = (~hidden).sum(-1, keepdim=True).clamp(min=1)
    return torch.cat([counts, 4 * TILE * order + states.gather(-1, order)], -1).int().contiguous()


def _plan(mask: "BlockMask", seq_q: int, seq_k: int, group: int, *, kept: bool) -> BlockLists:
    (block_q, block_k), states = mask.BLOCK_SIZE, _block_states(mask, seq_k)
    tiles = _in_tiles(_in_tiles(states, 2, block_q, seq_q), 3, block_k, seq_k)
    merges_heads = group > 1 and states.shape[1] > 1
    by_kv_head = _merged(tiles.unflatten(1, (-1, group)), 2) if merges_heads else tiles
    finer = merges_heads or block_q % TILE or block_k % TILE
    lengths = PendingLengths(by_kv_head.mT != HIDDEN) if kept and tiles.numel() else None
    return BlockLists(_lists(tiles), _lists(by_kv_head.mT), states if finer else None, lengths)


def block_lists(mask: "BlockMask", q: Tensor, k: Tensor) -> BlockLists:
    """They are kept while the mask's tensors are unchanged. q and k are (batch, seq, heads, dim)."""
    (batch, seq_q, heads, _), (_, seq_k, kv_heads, _) = q.shape, k.shape
    mask_batch, mask_heads = (1, 1, *mask.kv_num_blocks.shape)[-3:-1]
    if mask_batch not in (1, batch) or mask_heads not in (1, heads) or tuple(mask.seq_lengths) != (seq_q, seq_k):
        raise ValueError(
            f"block_mask was made for {tuple(mask.shape)}, but the scores are {(batch, heads, seq_q, seq_k)}"
        )
    if mask.kv_indices.device != q.device:
        raise ValueError(f"q is on {q.device}, but block_mask is on {mask.kv_indices.device}")
    # A CUDA graph must make the lists anew in each replay, and inference tensors don't count their changes.
    tensors = [tensor for _, *pair in _sources(mask) for tensor in pair]
    if (q.is_cuda and torch.cuda.is_current_stream_capturing()) or any(each.is_inference() for each in tensors):
        # The lengths from a call that warmed the graph up are the best guess there is.
        earlier = _planned[mask][1].lengths if mask in _planned else None
        return _plan(mask, seq_q, seq_k, heads // kv_heads, kept=False)._replace(lengths=earlier)
    key = (heads // kv_heads, [(each.data_ptr(), each._version) for each in tensors])
    if mask not in _planned or _planned[mask][0] != key:
        with torch.inference_mode(False):
            _planned[mask] = key, _plan(mask, seq_q, seq_k, heads // kv_heads, kept=True)
    return _planned[mask][1]


def mask_in_tiles(mask: "BlockMask", lists: BlockLists) -> Mod:
    """The mask function for partial tiles. If they cover several blocks, some of those may be hidden or full."""
    states, (block_q, block_k), mask_mod = lists.states, mask.BLOCK_SIZE, mask.mask_mod
    if states is None:
        return mask_mod

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        state = states[batch * (len(states) > 1), head * (states.shape[1] > 1), query // block_q, key // block_k]
        return (state == FULL) | ((state == PARTIAL) & mask_mod(batch, head, query, key))

    return visible
