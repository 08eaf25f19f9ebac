"""Tracing mask and score functions, and listing a BlockMask's tiles. None of it needs a GPU."""

import pytest
import torch
from tensorized import mods
from torch.nn.attention.flex_attention import create_block_mask, create_mask

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized import flex_attention
from attnbench.impls.tensorized.flex.blocks import FULL, HIDDEN, TILE, block_lists
from attnbench.impls.tensorized.flex.tracing import trace

CPU = torch.device("cpu")


def test_only_what_a_function_does_is_in_its_code():
    def traced(length, width, slope):
        table = torch.zeros(length)
        return trace(lambda b, h, q, k: q // width == k // width, lambda s, b, h, q, k: s + slope * table[k], CPU)

    (first, _), (second, captured) = traced(10, 4, 0.5), traced(999, 77, -2.0)
    assert first.code == second.code
    assert (999 in second.integers, second.floats, [len(each) for each in captured]) == (True, (-2.0,), [999])


def test_indices_may_come_one_at_a_time():
    table = torch.zeros(4, 9, dtype=torch.bool)
    chained, together = (lambda b, h, q, k: table[h][k]), (lambda b, h, q, k: table[h, k])
    assert trace(chained, None, CPU)[0] == trace(together, None, CPU)[0]


@pytest.mark.parametrize(
    ("score_mod", "name"),
    [
        (lambda s, b, h, q, k: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, q, k: s.add_(1), "add_"),
        (lambda s, b, h, q, k: s.max(), "max"),
        (lambda s, b, h, q, k: torch.add(s, q, alpha=2), "alpha"),
        (lambda s, b, h, q, k: s if q > k else -s, "a branch"),
        (lambda s, b, h, q, k: s * [1.0, 2.0][h], "not a list"),
        (lambda s, b, h, q, k: s + torch.ones(3, 3)[q], "unindexed"),
        (lambda s, b, h, q, k: s + torch.dot(torch.ones(3, 3)[q], torch.ones(3, 3)[k]), "dot"),
        (lambda s, b, h, q, k: s + (torch.ones(3, 3)[q] * torch.ones(3, 3)[k]).sum(), "unindexed"),
        (lambda s, b, h, q, k: s + torch.ones(3, 3)[q].sum(), "sum"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(score_mod, name):
    with pytest.raises(NotImplementedError, match=name):
        trace(None, score_mod, CPU)


@pytest.mark.parametrize("block_size", [128, 48, 256])
@pytest.mark.parametrize("mask", ["table for each head", "empty rows and tiles", "causal"])
def test_the_lists_miss_nothing_and_call_only_full_tiles_full(mask, block_size):
    mask_mod, sizes = mods.masks(300, 520, CPU)[mask], (1, 4, 300, 520)
    visible = create_mask(mask_mod, *sizes, device="cpu")
    block_mask = create_block_mask(mask_mod, *sizes, device="cpu", BLOCK_SIZE=block_size)
    lists = block_lists(block_mask, torch.empty(1, 300, 4, 8), torch.empty(1, 520, 2, 8))
    for listed, by_head in (
        (lists.key_lists[0], visible[0, :, None]),
        (lists.query_lists[0], visible[0].mT.unflatten(0, (2, 2))),
    ):
        for head, rows in enumerate(listed.tolist()):
            for row, (count, *entries) in enumerate(rows):
                states = {entry // (4 * TILE): entry % 4 for entry in entries[:count]}
                assert states
                for column, tile in enumerate(by_head[head].split(TILE, 1)[row].split(TILE, 2)):
                    state = states.get(column, HIDDEN)
                    assert tile.all() if state == FULL else state != HIDDEN or not tile.any()


def test_a_call_reaches_both_kernels_with_its_lists_and_tensors(launches):
    q = torch.zeros(2, 4, 300, 64, dtype=torch.bfloat16, requires_grad=True)
    block_mask = create_block_mask(mods.masks(300, 300, CPU)["documents"], None, None, 300, 300, device="cpu")
    score_mod, (table,) = mods.scores(300, 300, CPU)["relative bias"]
    out = flex_attention(q, q, q, score_mod, block_mask)
    assert torch.autograd.grad(out, table, out)[0].shape == table.shape
    forward, backward = (each.params.flex for each in launches if hasattr(each.params, "flex"))
    lists = block_lists(block_mask, q.transpose(1, 2), q.transpose(1, 2))
    assert (forward.tiles.lists, backward.tiles.lists) == (lists.key_lists.data_ptr(), lists.query_lists.data_ptr())
    assert forward.tensor_1 == backward.tensor_1 == table.data_ptr()
    assert (forward.gradient_1, backward.gradient_0, bool(backward.gradient_1)) == (None, None, True)
