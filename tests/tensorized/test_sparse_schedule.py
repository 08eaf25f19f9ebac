"""How a BlockMask's lists shape the backward pass's schedule, against a mock driver."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized import flex_attention
from attnbench.impls.tensorized.flex.lengths import PendingLengths

TILES = 64
ROW, COLUMN = torch.arange(TILES)[:, None], torch.arange(TILES)
CAUSAL = ROW >= COLUMN
WINDOW = CAUSAL & (ROW - COLUMN < 2)
RANDOM = torch.rand(TILES, TILES, generator=torch.Generator().manual_seed(0)) < 0.25


def backward_pass(visible, launches, kv_heads=2):
    indices = (~visible).int().argsort(stable=True)
    mask = BlockMask.from_kv_blocks(visible.sum(-1).int()[None, None], indices.int()[None, None])
    q, k = (torch.empty(1, n, 128 * TILES, 128, dtype=torch.bfloat16).requires_grad_() for n in (16, kv_heads))
    torch.autograd.grad(flex_attention(q, k, k, block_mask=mask, enable_gqa=True), q, q)
    return next(each for each in launches if each.name == "tensorized_backward")


@pytest.mark.parametrize("visible", [CAUSAL, WINDOW, RANDOM])
def test_the_lengths_are_rounded_by_less_than_a_fifth(visible):
    lengths, counts = PendingLengths(visible.T).read(), visible.sum(0).float()
    right = counts.mean(), counts.max(), (counts + counts.flip(0)).max()
    assert lengths[:3] == pytest.approx(tuple(map(float, right)), rel=0.2)
    assert (lengths.scattered, lengths.falling) == (visible is RANDOM, visible is not RANDOM)


@pytest.mark.parametrize(("visible", "paired"), [(CAUSAL, True), (WINDOW, False), (RANDOM, False)])
def test_only_tiles_that_even_out_are_paired(visible, paired, launches):
    assert backward_pass(visible, launches).params.schedule.paired == paired


@pytest.mark.parametrize(
    ("visible", "kv_heads", "by_head"), [(RANDOM, 2, True), (RANDOM, 16, False), (WINDOW, 2, False)]
)
def test_a_group_goes_head_by_head_under_a_scattered_mask(visible, kv_heads, by_head, launches):
    schedule = backward_pass(visible, launches, kv_heads).params.schedule
    assert schedule.part_by_head == by_head
    assert not by_head or (schedule.first_split, schedule.most_parts, schedule.section_heads) == (0, 8, 1)


def test_a_tile_that_all_queries_see_is_split(launches):
    assert backward_pass(WINDOW | (COLUMN == 0), launches).params.schedule.most_parts >= 8


@pytest.mark.parametrize(("visible", "helped"), [(CAUSAL, True), (WINDOW, False)])
def test_helpers_work_only_where_the_products_leave_them_time(visible, helped, launches):
    assert backward_pass(visible, launches, kv_heads=16).variant.background == helped
