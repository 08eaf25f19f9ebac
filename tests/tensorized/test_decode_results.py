"""The decode kernel on a GPU, against plain FP64 attention."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensorized.caches import assert_each_right, in_pages, integers, with_nan_after
from tensorized.plain_attention import draw, inputs

from attnbench.impls.tensorized.kvcache import flash_attn_with_kvcache

pytestmark = pytest.mark.gpu
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
LENGTHS = [0, 1, 65, 1100, 3, 256]


def attend(*tensors, **arguments):
    return flash_attn_with_kvcache(*tensors, return_softmax_lse=True, **arguments)


def check(q, k, v, lengths, page_size=None, num_splits=0, **options):
    if page_size:
        *caches, table = in_pages(k, v, lengths, page_size)
    else:
        *caches, table = with_nan_after(k, lengths), with_nan_after(v, lengths), None
    result = attend(q, *caches, cache_seqlens=integers(lengths, q), block_table=table, num_splits=num_splits, **options)
    assert_each_right(result, q, k, v, lengths, **options)


@pytest.mark.parametrize("dim", [8, 64, 120, 128, 192, 256])
@pytest.mark.parametrize(("seq_q", "group"), [(1, 4), (8, 3), (5, 15)])
def test_ragged_lengths_for_every_tiling(seq_q, group, dim):
    check(*inputs(6, seq_q, 1111, 2 * group, 2, dim), LENGTHS, causal=True)


@pytest.mark.parametrize("page_size", [1, 16, 37, 256, 2000])
@pytest.mark.parametrize("seq_q", [2, 70])
def test_pages_of_any_size(seq_q, page_size):
    check(*inputs(6, seq_q, 1111, 4, 2, 128), LENGTHS, page_size, causal=True)


@pytest.mark.parametrize("num_splits", [0, 1, 2, 19, 10_000])
def test_any_number_of_splits(num_splits):
    check(*inputs(2, 1, 5000, 2, 1, 64), [5000, 300], num_splits=num_splits)
    check(*inputs(1, 1, 5000, 2, 1, 64), [4000], num_splits=num_splits)


def test_one_long_sequence_among_many_short_ones():
    check(*inputs(70, 1, 2100, 2, 1, 64), [*range(33), 700, *range(35), 2100])


@pytest.mark.parametrize("kv_heads", [1, 8])
@pytest.mark.parametrize("lengths", [[9000, 4700], [9000, 0, 5000, 130, 2999]], ids=["two", "five"])
def test_a_few_uneven_sequences_are_each_split(lengths, kv_heads):
    check(*inputs(len(lengths), 1, 9000, 2 * kv_heads, kv_heads, 128), lengths)


def test_more_tiles_than_multiprocessors():
    check(*inputs(40, 1, 300, 8, 4, 128), [17 * place % 301 for place in range(40)])


def test_a_fixed_number_of_splits_ignores_the_rest_of_the_batch():
    q, k, v = inputs(3, 1, 3000, 4, 1, 64)
    lengths = integers([2000, 3000, 1], q)
    together, _ = attend(q, k, v, cache_seqlens=lengths, num_splits=4)
    alone, _ = attend(q[:1], k[:1], v[:1], cache_seqlens=lengths[:1], num_splits=4)
    assert torch.equal(together[:1], alone)


@pytest.mark.parametrize("window", [(0, 0), (5, 2), (700, -1), (-1, 1)], ids=str)
def test_windows(window):
    check(*inputs(6, 7, 1111, 4, 2, 64), LENGTHS, 16, window_size=window)


def test_softcap_alibi_and_any_scale():
    q, k, v = inputs(6, 3, 1111, 6, 2, 64, dtype=torch.float16)
    slopes = draw(6, 6, dtype=torch.float32).abs() / 8
    check(q, k, v, LENGTHS, softcap=1.5, alibi_slopes=slopes, softmax_scale=-0.3)
    check(q, k, v, LENGTHS, softmax_scale=0.0, causal=True)


@both_dtypes
@pytest.mark.parametrize("scale", [30.0, 1e9, 1e25])
def test_splits_with_far_apart_peaks(scale, dtype):
    q, k, v = inputs(6, 2, 1111, 4, 2, 64, dtype=dtype)
    check(q.round(), k.round(), v, LENGTHS, softmax_scale=scale, causal=True)


def test_cache_batch_idx_and_leftpad():
    q, k, v = inputs(5, 2, 900, 4, 2, 64)
    entries, starts, lengths = [4, 0, 4], [0, 77, 500], [900, 600, 500]
    cache = {"cache_batch_idx": entries, "cache_leftpad": starts, "cache_seqlens": lengths}
    k[0, :77] = v[0, :77] = torch.nan
    result = attend(q[:3], k, v, causal=True, **{name: integers(numbers, q) for name, numbers in cache.items()})
    assert_each_right(result, q[:3], k[entries], v[entries], lengths, starts, causal=True)


@pytest.mark.parametrize("seq_q", [2, 70])
def test_blocks_that_start_inside_a_large_page(seq_q):
    q, k, v = inputs(2, seq_q, 900, 4, 2, 128)
    lengths, starts = [900, 700], [77, 300]
    check(q, k, v, lengths, 256, window_size=(333, 0))
    *caches, table = in_pages(k, v, lengths, 256)
    cache = {"cache_seqlens": integers(lengths, q), "cache_leftpad": integers(starts, q), "block_table": table}
    assert_each_right(attend(q, *caches, **cache), q, k, v, lengths, starts)


def test_one_length_or_none():
    q, k, v = inputs(2, 1, 700, 4, 2, 64)
    assert_each_right(attend(q, k, v), q, k, v, [700, 700])
    assert_each_right(attend(q, k, v, cache_seqlens=123), q, k, v, [123, 123])


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize(("count", "dim"), [(1, 128), (40, 128), (3, 59)])
def test_appending_writes_the_new_keys_and_nothing_else(count, dim, page_size):
    q, k, v = inputs(3, count, 400, 4, 2, dim)
    before = [0, 47, 400 - count]
    after = [length + count for length in before]
    new = [torch.stack([x[i, at : at + count] for i, at in enumerate(before)]) for x in (k, v)]
    if page_size:
        caches, (*filled, table) = in_pages(k, v, before, page_size)[:2], in_pages(k, v, after, page_size)
    else:
        caches, filled = ([with_nan_after(x, lengths) for x in (k, v)] for lengths in (before, after))
        table = None
    result = attend(q, *caches, *new, cache_seqlens=integers(before, q), block_table=table, causal=True)
    assert_each_right(result, q, k, v, after, causal=True)
    torch.testing.assert_close(list(caches), filled, rtol=0, atol=0, equal_nan=True)


def test_wild_lengths_and_tables_stay_inside_the_tensors():
    q, k, v = inputs(3, 1, 64, 4, 2, 128)
    store = torch.stack([k * torch.nan, k, k * torch.nan])
    lengths, table = integers([-(2**31), 2**31 - 1, 100], q), integers([[-1, 3], [2**31 - 1, -(2**31)], [0, 3]], q)
    out, _ = attend(q, store[1], store[1], k[:, :1], v[:, :1], cache_seqlens=lengths, block_table=table)
    assert out.isfinite().all()
    assert store[::2].isnan().all()
    assert torch.equal(store[1], k)


def test_caches_in_other_layouts():
    q, k, v = inputs(6, 2, 1111, 4, 2, 64)
    heads_first, misaligned = (
        k.transpose(1, 2).contiguous().transpose(1, 2),
        torch.nn.functional.pad(v, (1, 7))[..., 1:-7],
    )
    assert_each_right(attend(q, heads_first, misaligned, cache_seqlens=integers(LENGTHS, q)), q, k, v, LENGTHS)


def test_pages_beyond_32_bits():
    q, k, v = inputs(3, 1, 256, 4, 2, 128)
    far = q.new_empty(2**32 + k.numel()).as_strided(k.shape, (2**31, *k.stride()[1:])).copy_(k)
    assert_each_right(attend(q, far, v, block_table=integers([[0], [1], [2]], q)), q, k, v, [256] * 3)


def test_a_graph_follows_the_lengths():
    q, k, v = inputs(2, 1, 3000, 4, 2, 64)
    lengths, graph = integers([1, 1], q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend(q, k, v, cache_seqlens=lengths)
    for now in ([3000, 5], [700, 2999]):
        lengths.copy_(integers(now, q))
        graph.replay()
        assert_each_right(result, q, k, v, now)


def test_threads_on_streams_of_their_own_repeat_bit_for_bit():
    q, k, v = inputs(1, 1, 8000, 8, 2, 64)
    queries = [q * factor for factor in (1, 2, 3, 4)]
    expected = [attend(query, k, v)[0] for query in queries]
    torch.cuda.synchronize()

    def repeats_agree(query, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return bool((torch.stack([attend(query, k, v)[0] for _ in range(100)]) == right).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats_agree, queries, expected))


def rotated(x, angles, interleaved):
    """Each pair of columns is a complex number, turned by its angle. `angles` is (batch, seq, pairs) and complex."""
    width = 2 * angles.shape[-1]
    real, imaginary = (
        (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(width // 2), slice(width // 2, width))
    )
    turned, result = torch.complex(x[..., real].double(), x[..., imaginary].double()) * angles[:, :, None], x.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


@pytest.mark.parametrize(("interleaved", "causal", "width"), [(True, True, 64), (False, True, 48), (False, False, 64)])
def test_rotary_embeddings(interleaved, causal, width):
    (q, k, v), (_, new_k, new_v) = inputs(2, 3, 200, 4, 2), inputs(2, 3, 3, 4, 2)
    angles = draw(200, width // 2, dtype=torch.float32) * 3
    # With few bits in the tables, every product and sum is exact, and so both sides round alike.
    cos, sin = ((8 * table).round().to(q.dtype) / 8 for table in (angles.cos(), angles.sin()))
    turns, before, steps = torch.complex(cos.double(), sin.double()), integers([0, 150], q), integers([0, 1, 2], q)
    right_k, right_v, positions = k.clone(), v.clone(), before[:, None] + steps
    right_k[[[0], [1]], positions], right_v[[[0], [1]], positions] = (
        rotated(new_k, turns[positions], interleaved),
        new_v,
    )
    result = attend(q, k, v, new_k, new_v, cos, sin, before, causal=causal, rotary_interleaved=interleaved)
    torch.testing.assert_close([k, v], [right_k, right_v], rtol=0, atol=0)
    right_q = rotated(q, turns[before[:, None] + steps * causal], interleaved)
    assert_each_right(result, right_q, k, v, [3, 153], causal=causal)


@pytest.mark.hopper
def test_appending_to_an_fp8_cache_divides_by_the_descales_and_saturates():
    q, new_k, new_v = inputs(2, 1, 1, 4, 2, 128)
    k, v = (q.new_zeros(2, 9, 2, 128).to(torch.float8_e4m3fn) for _ in range(2))
    descale = torch.tensor([[0.3, 0.001], [2.0, 0.05]], device="cuda")
    attend(q, k, v, new_k, new_v, cache_seqlens=5, k_descale=descale, v_descale=2 * descale)
    for cache, new, own in ((k, new_k, descale), (v, new_v, 2 * descale)):
        right = (new[:, 0] / own[..., None]).clamp(-448, 448).to(cache.dtype)
        assert torch.equal(cache.float()[:, 5], right.float())
        assert not cache.float()[:, :5].any()
