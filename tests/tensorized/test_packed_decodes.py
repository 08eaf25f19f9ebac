"""Packed calls with as many queries as sequences, which the decode kernel takes one token at a time."""

import pytest
import torch
from tensorized.caches import integers
from tensorized.plain_attention import draw
from tensorized.serving_batches import DECODES, Batch

pytestmark = pytest.mark.hopper
# Idle slots make up for the sequences that have several queries. One has more queries than keys.
SHIFTED = [(0, 9000), (0, 0), (3, 5000), (1, 130), (0, 7), (0, 300), (4, 2), (0, 1), (2, 700), (1, 20_000), (0, 50)]


@pytest.mark.parametrize("page_size", [1, 16, 256])
@pytest.mark.parametrize("lengths", [DECODES, SHIFTED], ids=["one each", "shifted"])
def test_every_token_attends_its_own_sequence(lengths, page_size):
    Batch(lengths, page_size).check(causal=True)


@pytest.mark.parametrize(("dim", "heads"), [(64, 32), (96, 14), (256, 2)])
def test_other_dims_and_groups(dim, heads):
    Batch([(queries, min(keys, 600)) for queries, keys in SHIFTED], heads=heads, dim=dim).check(causal=True)


@pytest.mark.parametrize("window", [(-1, -1), (0, 0), (5, 2), (700, -1), (-1, 1)], ids=str)
def test_a_token_keeps_its_place_among_its_sequences_queries(window):
    slopes = draw(len(SHIFTED), 8, dtype=torch.float32).abs() / 64
    batch = Batch(SHIFTED)
    batch.check(window_size=window, softcap=4.0, sinks=draw(8, dtype=torch.float32))
    out, _ = batch.attend(window_size=window, alibi_slopes=slopes)
    own, _ = batch.alone(2, window_size=window, alibi_slopes=slopes[2])
    torch.testing.assert_close(out[:3], own[0], atol=2e-3, rtol=2**-6)


def test_one_graph_serves_any_offsets_and_leaves_padding_alone():
    batch, graph = Batch(DECODES), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.attend(causal=True)
    for batch.starts in ([0, 1, 2, 3, 4, 5, 6, 7], [0, 0, 0, 1, 1, 4, 4, 5], [0, 0, 0, 0, 0, 7, 7, 7]):
        batch.arguments["cu_seqlens_q"].copy_(integers(batch.starts, batch.q))
        result[0].fill_(9)
        graph.replay()
        batch.assert_right(result, causal=True)
        assert (result[0][batch.starts[-1] :] == 9).all()


def test_wild_offsets_stay_inside_the_tensors():
    batch = Batch([(1, 300)] * 4)
    batch.arguments["cu_seqlens_q"] = integers([-(2**31), 2**31 - 1, -5, 100, 2**31 - 1], batch.q)
    assert batch.attend(causal=True)[0].isfinite().all()
