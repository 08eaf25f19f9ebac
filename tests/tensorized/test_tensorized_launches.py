"""Layouts, sizes, streams, graphs and threads on a Hopper GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensorized.plain_attention import assert_right, draw, inputs

from attnbench.impls.tensorized import attention

pytestmark = pytest.mark.hopper


def surrounded_by_nan(x, before, after):
    padded = torch.nn.functional.pad(x, (before, after, 1, 1, 2, 200), value=torch.nan)
    return padded[:, 2:-200, 1:-1, before:-after]


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sequence first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "gapped": lambda x: surrounded_by_nan(x, 8, 16),
    "odd strides": lambda x: surrounded_by_nan(x, 0, 1),
    "misaligned": lambda x: surrounded_by_nan(x, 1, 7),
    "dim not innermost": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "broadcast": lambda x: x[:1, :, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_input_in_a_layout_of_its_own(layout):
    for which in range(3):
        tensors = inputs(dim=40)
        tensors[which] = LAYOUTS[layout](tensors[which])
        assert_right(attention(*tensors), *tensors)


def test_packed_qkv_is_read_in_place():
    q, k, v = draw(2, 256, 3, 4, 64).unbind(2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    assert_right(out, q, k, v)


def test_offsets_beyond_32_bits():
    q, k, v = inputs(batch=3)
    far = q.new_empty(2**32 + k.numel()).as_strided(k.shape, (2**31, *k.stride()[1:])).copy_(k)
    assert_right(attention(q, far, v), q, k, v)


@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_more_than_65535_batches_or_heads(batch, heads):
    q, k, v = inputs(batch, 4, heads=heads, dim=16)
    assert_right(attention(q, k, v, causal=True), q, k, v, causal=True)


def test_no_queries_or_no_keys():
    assert attention(*inputs(seq_q=0, seq_k=5)).shape == (2, 0, 4, 64)
    out, lse = attention(*inputs(seq_q=5, seq_k=0), return_lse=True)
    assert not out.any()
    assert torch.equal(lse, torch.full((2, 4, 5), -torch.inf, device="cuda"))


def test_wild_cu_seqlens_stay_inside_the_tensors():
    q, k, v = (x[0] for x in inputs())
    starts = torch.tensor([0, 100, -(2**31), -5, 2**31 - 1, 7], dtype=torch.int32, device="cuda")
    assert attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts).shape == q.shape
    torch.cuda.synchronize()


def test_graph_replays_on_new_values():
    q, k, v = inputs(batch=11, seq_q=640, heads=8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, k, v, causal=True)
    for seed in (5, 6):
        q.copy_(draw(*q.shape, seed=seed))
        graph.replay()
        assert_right(out, q, k, v, causal=True)


def test_threads_on_streams_of_their_own():
    q, k, v = inputs(batch=12, seq_q=640, heads=8)
    queries = [q * factor for factor in (1, 2, 3, 4)]
    expected = [attention(query, k, v, causal=True) for query in queries]
    torch.cuda.synchronize()

    def repeats_agree(query, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            late = query.clone()
            outs = [attention(late, k, v, causal=True) for _ in range(20)]
            return all(torch.equal(out, right) for out in outs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats_agree, queries, expected))
