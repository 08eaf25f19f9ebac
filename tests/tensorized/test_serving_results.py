"""The Hopper serving kernels on a GPU, against plain FP64 attention."""

import itertools
import random

import pytest
import torch
from feature_cases import trial
from tensorized.caches import integers
from tensorized.plain_attention import draw, exact
from tensorized.serving_batches import DECODES, LATENT, MIXED, PAIRED, Batch, assert_within_rounding

from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.problem import Problem
from attnbench.impls.tensorized import attention, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.hopper
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.parametrize("page_size", [1, 8, 16, 37, 48, 256, 2000])
def test_a_mixed_batch_over_pages_of_any_size(page_size):
    Batch(MIXED, page_size).check(causal=True)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (64, 64), (96, 96), (192, 128), (192, 192), (256, 256), (64, 136)]
)
def test_every_tiling(dim, value_dim):
    Batch(MIXED, dim=dim, value_dim=value_dim).check(causal=True)


@pytest.mark.parametrize("page_size", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{"dim": 24}, {"dim": 96}, {"dim": 192, "value_dim": 128}, {"dim": 256}, {"fp8": True}, {"fp8": True, "dim": 48}],
    ids=str,
)
def test_every_tiling_gathers_pages_that_do_not_suit_tma(options, page_size):
    batch = Batch(MIXED, page_size, **options)
    batch.check(causal=True)
    batch.check(window_size=(300, 0))


def with_page_stride(cache, stride):
    spread = cache.new_empty(stride * (len(cache) - 1) + cache.stride(0))
    return spread.as_strided(cache.shape, (stride, *cache.stride()[1:])).copy_(cache)


@pytest.mark.parametrize("page_size", [1, 5])
def test_gathered_pages_may_lie_any_distance_apart(page_size):
    batch = Batch(MIXED, page_size)
    expected, _ = batch.attend(causal=True)
    batch.k, batch.v = (with_page_stride(x, x.stride(0) + gap) for x, gap in ((batch.k, 8), (batch.v, 1024)))
    assert torch.equal(batch.attend(causal=True)[0], expected)


def test_gathered_pages_whose_distance_does_not_fit_in_32_bits():
    q, k, v = draw(1, 40, 8, 128), draw(2, 1, 2, 128, seed=1), draw(2, 1, 2, 128, seed=2)
    table = torch.arange(300, device="cuda").int()[None] % 3 // 2
    out = flash_attn_with_kvcache(q, k, with_page_stride(v, 2**31), block_table=table, causal=True)
    right, _, size = exact(q, k[table, 0], v[table, 0], causal=True)
    assert_within_rounding(out, right, size)


@pytest.mark.parametrize("seed", range(16))
def test_chunks_with_fewer_tiles_than_the_gpu_has_blocks(seed):
    source = random.Random(seed)
    sizes = [source.randint(130, 700) for _ in range(source.randint(1, 4))]
    chunks = [(size, source.choice([size, size // 3, size + int(2 ** source.uniform(6, 15))])) for size in sizes]
    lengths = chunks + [(1, source.randrange(900)) for _ in range(source.choice([0, 5, 60, 140]))]
    source.shuffle(lengths)
    Batch(lengths, heads=source.choice([2, 6])).check(window_size=source.choice([(-1, 0), (-1, -1), (1000, 0)]))


@pytest.mark.parametrize("options", [{}, {"page_size": 1}, {"dim": 64}, {"dim": 256}, {"fp8": True}], ids=str)
@pytest.mark.parametrize("count", [1, 2, 5, 16, 31, 32, 33])
def test_small_batches_of_any_mix(count, options):
    source = random.Random(count)
    queries = [source.choice([0, 1, 2, 7, 12, 20, 45]) for _ in range(count - 1)] + [17]
    batch = Batch([(each, int(2 ** source.uniform(0, 12))) for each in queries], kv_heads=1, **options)
    batch.check(causal=True)
    batch.assert_invariant([count - 1], causal=True)


def test_a_small_batch_in_which_no_sequence_has_a_query_writes_nothing():
    batch = Batch([(40, 3000), (40, 500)])
    batch.arguments["cu_seqlens_q"].zero_()
    cu_q, lengths, table = batch.arguments.values()
    out = torch.ones_like(batch.q)
    flash_attn_varlen_func(
        batch.q, batch.k, batch.v, cu_q, None, 40, 3000, block_table=table, seqused_k=lengths, out=out
    )
    assert (out == 1).all()


@pytest.mark.parametrize("options", [{}, {"softcap": 6.0}, {"window_size": (900, 0)}], ids=str)
@pytest.mark.parametrize(("count", "queries"), [(9, 17), (20, 22), (40, 24), (7, 33), (12, 48), (70, 41)])
def test_speculation_in_tiles_of_192_rows(count, queries, options):
    source = random.Random(count)
    lengths = [(queries, int(source.lognormvariate(9, 1) / count**0.5)) for _ in range(count)]
    Batch(lengths, heads=16, dim=64).check(**{"window_size": (-1, 0)} | options)


def test_tiles_of_192_rows_take_sequences_that_only_seem_equal():
    batch = Batch([(1, 9000), (0, 5), (8, 4000), (79, 700)] * 9, heads=16, dim=64)
    batch.assert_right(batch.attend(causal=True, max_seqlen_q=22), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (7, 1), (48, 3), (130, 1)])
def test_any_group(heads, kv_heads):
    Batch(MIXED, heads=heads, kv_heads=kv_heads).check(causal=True)


@pytest.mark.parametrize("seed", range(4))
def test_more_sequences_than_one_round_of_the_plan(seed):
    draw_from = random.Random(seed)
    lengths = [
        (draw_from.choice([0, 1, 1, 1, 4, 40]), int(draw_from.lognormvariate(5, 1.3))) for _ in range(150 + 70 * seed)
    ]
    Batch(lengths, dim=64).check(causal=True)


@pytest.mark.parametrize(
    "lengths", [[(2, 70_000)], [(32, 30_000)], [(2300, 4000)], [(32, 3000)] * 40], ids=lambda x: str(x[0])
)
def test_batches_that_must_be_split_to_fill_the_gpu(lengths):
    Batch(lengths, 256).check(causal=True)


@pytest.mark.parametrize(
    "options",
    [{"dim": 64}, {"dim": 128}, {"dim": 192}, {"dim": 256}, {"fp8": True}, LATENT],
    ids=["64", "128", "192", "256", "fp8", "latent"],
)
@pytest.mark.parametrize("queries", [2, 5, 23])
def test_a_few_rows_with_many_parts_beside_rows_with_few(queries, options):
    lengths = [(queries, 40_000), (queries, 1500), (queries, 4000)]
    Batch(lengths, **{"kv_heads": 1} | options).check(causal=True)


@pytest.mark.parametrize("count", [140, 400])
def test_many_unpacked_decodes_with_a_long_one_near_the_end(count):
    lengths = [(1, 9000 if place == count - 3 else 7 * place % 600) for place in range(count)]
    batch = Batch(lengths)
    batch.assert_right(batch.attend_unpacked())


@pytest.mark.parametrize("count", [3, 40, 300])
@pytest.mark.parametrize(
    ("queries", "options"),
    [((1, 4), {}), ((1, 32), {}), ((40, 64), {}), ((2, 2), LATENT | {"heads": 64}), ((2, 2), PAIRED), ((1, 3), PAIRED)],
    ids=["decodes", "one tile", "two tiles", "latent", "paired", "paired, one to three tiles"],
)
def test_uneven_sequences_that_have_the_same_tiles(queries, options, count):
    draw_from = random.Random(count)
    lengths = [(draw_from.randint(*queries), int(draw_from.lognormvariate(9, 1) / count**0.7)) for _ in range(count)]
    Batch([(0, 50), *lengths, (queries[0], 0), (0, 0)], **options).check(causal=True)


@pytest.mark.parametrize("count", [1, 5, 9])
@pytest.mark.parametrize(
    "options",
    [{"page_size": 1}, {"page_size": 3, "dim": 64}, {"dim": 192, "value_dim": 128}, {"dim": 256}]
    + [{"fp8": True, "dim": dim} for dim in (64, 128, 256)],
    ids=str,
)
def test_speculation_is_stretched_in_every_tiling(options, count):
    draw_from = random.Random(count)
    lengths = [(draw_from.randint(9, 14), int(draw_from.lognormvariate(8, 1))) for _ in range(count)]
    batch = Batch([(0, 50), *lengths], heads=32, **options)
    batch.check(causal=True)
    batch.check(window_size=(1500, 0))
    # Over an FP8 cache the decode goes to another launch, and the rest are stretched without it.
    Batch([*lengths[:3], (1, 2000), (9, 0)], heads=32, **options).check(causal=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_short_tiles_of_every_height_among_taller_ones(dim):
    Batch([(queries, 200 + 9 * queries) for queries in [*range(1, 20), 64, 65, 130] * 3], 16, 8, 8, dim).check()


@pytest.mark.parametrize("window", [(-1, -1), (0, 0), (5, 2), (700, -1), (-1, 1), (2500, 0)], ids=str)
def test_windows(window):
    Batch(MIXED).check(window_size=window)


def test_pages_behind_the_window_may_hold_nan():
    batch = Batch([(40, 3000), (1, 1000)])
    expected, _ = batch.attend(window_size=(100, 0))
    for slots, (queries, keys) in zip(batch.slots, batch.lengths, strict=True):
        for cache in (batch.k, batch.v):
            cache.flatten(0, 1)[slots[: keys - queries - 100]] = torch.nan
    assert torch.equal(batch.attend(window_size=(100, 0))[0], expected)


@pytest.mark.parametrize("cap", [1e-3, 1.5, 50.0, 1e30])
@pytest.mark.parametrize("options", [{}, {"fp8": True}, LATENT], ids=["bf16", "fp8", "latent"])
def test_softcap_with_sinks_over_split_keys(options, cap):
    Batch(MIXED, **options).check(causal=True, softcap=cap, sinks=torch.linspace(-3, 12, 8, device="cuda"))


@pytest.mark.parametrize("scale", [0.05, 0.0, -0.05])
def test_a_cap_far_above_the_scores_keeps_the_mask_under_any_scale(scale):
    Batch(MIXED).check(window_size=(700, 0), softcap=30.0, softmax_scale=scale)


# Scores in the thousands have fp32 roundings near the size of fp16's, so those cases are in bf16.
@pytest.mark.parametrize(
    ("cap", "scale", "dtype"),
    [(50.0, scale, dtype) for scale in (0.1, 0.7) for dtype in (torch.bfloat16, torch.float16)]
    + [(cap, scale, torch.bfloat16) for cap, scale in ((2000.0, 30.0), (1e4, 100.0), (1e30, 1.0))],
    ids=str,
)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_capped_scores_with_a_few_large_ones_and_rising_maxima(cap, scale, dim, dtype):
    batch = Batch([(150, 5000), (33, 9000)], dim=dim, dtype=dtype)
    batch.q, batch.k = batch.q.round(), batch.k.round()
    # The last keys are taken first, so these meet a guess that scores are small, and maxima that are too low.
    batch.k.flatten(0, 1)[torch.cat(batch.slots)[::701]] *= 8
    batch.check(causal=True, softcap=cap, softmax_scale=scale)
    batch.assert_invariant(range(2), (1, 20), causal=True, softcap=cap, softmax_scale=scale)


def test_softcap_alibi_sinks_and_any_scale():
    batch = Batch(MIXED, dtype=torch.float16)
    sinks = torch.tensor([0, 3, -torch.inf, 1e4, 8, -5, 1, 12], device="cuda")
    batch.check(softcap=1.5, alibi_slopes=draw(8, dtype=torch.float32).abs() / 8, softmax_scale=-0.3, sinks=sinks)
    batch.check(causal=True, sinks=sinks)


@both_dtypes
@pytest.mark.parametrize("scale", [30.0, 1e25])
def test_parts_with_far_apart_maxima(scale, dtype):
    batch = Batch(MIXED, dtype=dtype)
    batch.q, batch.k = batch.q.round(), batch.k.round()
    batch.check(softmax_scale=scale, causal=True)


def test_sequences_that_share_a_prefix():
    batch = Batch([(40, 1000), (1, 700), (2, 512)])
    batch.arguments["block_table"][1:, :32] = batch.arguments["block_table"][0, :32]
    for slots in batch.slots[1:]:
        slots[:512] = batch.slots[0][:512]
    batch.check(causal=True)


@both_dtypes
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("lengths", [MIXED, DECODES], ids=["mixed", "decodes"])
def test_an_fp8_cache(lengths, dim, dtype):
    Batch(lengths, dim=dim, dtype=dtype, fp8=True).check(causal=True)


@both_dtypes
def test_every_e4m3_number_is_widened_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn)
    v = codes.float().nan_to_num(0).to(codes.dtype).view(2, 1, 1, 128)
    assert torch.equal(flash_attn_with_kvcache(torch.zeros_like(v, dtype=dtype), v, v), v.to(dtype))


def test_tiny_weights_count_where_the_other_values_are_zero():
    problem = Problem(batch=1, heads=12, seq_q=16, head_dim=128, dtype="bf16", causal=True, alibi="head", descale=True)
    case = Case(problem=problem, inputs=InputRecipe(family="masked", seed=1613))
    result = trial("tensorized-invariant", case, "cuda:0")
    assert result.status == "ok", result.reason


@both_dtypes
@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 64), (20, 1), (128, 8), (256, 3)])
def test_latent_attention(heads, page_size, dtype):
    lengths = [(2, 5000), (1, 1), (2, 64), (0, 9), (1, 777), (9, 300), (2, 0)]
    Batch(lengths, page_size, heads, 1, 576, 512, dtype).check(causal=True)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("exponent", [-90, -20, 0, 20, 60])
def test_split_latent_rows_keep_values_of_any_size_and_small_columns_beside_large_ones(exponent, invariant):
    batch = Batch([(1, 20_000), (2, 9000), (1, 300)], 64, **PAIRED)
    # Powers of two change no rounding, so the result must scale with the values.
    sizes = 2.0 ** (exponent - torch.arange(512, device="cuda") % 21)
    batch.q[..., :512] = 0
    plain = batch.attend(batch_invariant=invariant)[0]
    batch.v *= sizes.bfloat16()
    torch.testing.assert_close(batch.attend(batch_invariant=invariant)[0] / sizes, plain.float(), atol=2e-5, rtol=2**-7)


def test_splitting_latent_rows_adds_little_to_the_rounding_error():
    batch = Batch([(1, 30_000)], 64, **PAIRED)
    right = exact(*batch.sequence(0))[0][0]
    places = {name: batch.arguments[name] for name in ("cache_seqlens", "block_table")}
    split, whole = (flash_attn_with_kvcache(batch.q[None], batch.k, batch.v, **places, num_splits=n) for n in (0, 1))
    assert (split[0] - right).norm() < 1.05 * (whole[0] - right).norm()


@pytest.mark.parametrize(("heads", "queries"), [(64, 2), (16, 8), (1, 384)])
def test_latent_queries_of_one_length_whose_tiles_span_several_queries(heads, queries):
    batch = Batch([(queries, keys) for keys in (3000, 33, 0, 700)], 64, heads, **LATENT)
    options = {"window_size": (1000, 0), "softcap": 3.0}
    batch.assert_right(batch.attend_unpacked(**options), **options)


def test_latent_attention_needs_v_inside_k():
    batch = Batch([(1, 10)], dim=576, value_dim=512)
    batch.v = batch.v.clone()
    with pytest.raises(NotImplementedError, match=r"k\[\.\.\., :512\]"):
        batch.attend()


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"dim": 64, "page_size": 1}, {"fp8": True}, {"fp8": True, "dim": 256, "heads": 6}], ids=str
)
def test_sequences_may_have_more_or_fewer_queries_than_max_seqlen_q_says(options, invariant):
    # The last batch has 20 queries for each sequence, so its lengths seem equal under that hint.
    for lengths in (MIXED, [(40, 30_000)] * 30 + DECODES, [(1, 9000), (0, 5), (76, 4000), (3, 700)]):
        batch = Batch(lengths, **options)
        for most in (1, 20):
            batch.assert_right(batch.attend(causal=True, max_seqlen_q=most, batch_invariant=invariant), causal=True)


def test_one_graph_serves_every_step():
    batch, graph = Batch(MIXED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.attend(causal=True)
    for q_lens in ([1] * 10 + [440], [200, 0, 0, 1, 5, 100, 144, 0, 0, 0, 0]):
        batch.starts = [0, *itertools.accumulate(q_lens)]
        batch.slots = [slots[: len(slots) * 3 // 4] for slots in batch.slots]
        batch.arguments["cu_seqlens_q"].copy_(integers(batch.starts, batch.q))
        batch.arguments["cache_seqlens"].copy_(integers(list(map(len, batch.slots)), batch.q))
        graph.replay()
        batch.assert_right(result, causal=True)


@pytest.mark.parametrize(
    ("lengths", "options", "invariant"),
    [
        (MIXED, {}, False),
        (DECODES, PAIRED, False),
        ([(40, 7000)] * 21, {}, True),
        ([(1, 5000)] * 45, PAIRED, True),
        ([(1, 5000)] * 3, PAIRED, True),
    ],
    ids=["mixed", "paired", "handovers", "paired handovers", "two passes"],
)
def test_launches_on_several_streams_never_wait_for_each_other(lengths, options, invariant):
    batch = Batch(lengths, **options)
    expected, results = batch.attend(causal=True, batch_invariant=invariant)[0], []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 30:
        with torch.cuda.stream(stream):
            results.append(batch.attend(causal=True, batch_invariant=invariant)[0])
    torch.cuda.synchronize()
    assert (torch.stack(results) == expected).all()


def test_the_varlen_call_of_an_engine():
    batch = Batch(MIXED)
    expected, _ = batch.attend(causal=True)
    cu_q, lengths, table = batch.arguments.values()
    cu_k = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    for out in (torch.empty_like(expected), torch.empty_like(expected).repeat(1, 1, 2)[..., ::2]):
        options = {"causal": True, "block_table": table, "seqused_k": lengths, "out": out}
        assert flash_attn_varlen_func(batch.q, batch.k, batch.v, cu_q, None, 300, 9000, **options) is out
        assert torch.equal(out, expected)
    paged = flash_attn_varlen_func(batch.q, batch.k, batch.v, cu_q, cu_k, 300, 9000, causal=True, block_table=table)
    assert torch.equal(paged, expected)


def test_seqused_k_shortens_packed_keys():
    q, k, v = draw(50, 4, 64), draw(900, 2, 64, seed=1), draw(900, 2, 64, seed=2)
    v[250:333] = torch.nan
    cu_q, cu_k, used = integers([0, 20, 50], q), integers([0, 333, 900], q), integers([250, 567], q)
    out = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 30, 567, causal=True, seqused_k=used)
    for rows, keys in ((slice(0, 20), slice(0, 250)), (slice(20, 50), slice(333, 900))):
        right, _, size = exact(q[None, rows], k[None, keys], v[None, keys], causal=True)
        assert_within_rounding(out[rows], right, size)


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_wild_offsets_lengths_and_tables_stay_inside_the_tensors(page_size):
    batch = Batch([(40, 300)] * 4, page_size)
    batch.k, batch.v = batch.k.nan_to_num(0), batch.v.nan_to_num(0)
    batch.arguments["cu_seqlens_q"] = integers([-(2**31), 2**31 - 1, -5, 100, 7], batch.q)
    batch.arguments["cache_seqlens"] = integers([2**31 - 1, -(2**31), 300, 5], batch.q)
    batch.arguments["block_table"][:, ::2] = -(2**31)
    assert batch.attend()[0].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"fp8": True}, LATENT], ids=["bf16", "fp8", "latent"])
def test_sequences_that_overlap_do_not_overrun_the_slots_of_batch_invariant_mode(options):
    # Every other sequence has the only query, and the same keys.
    batch = Batch([(1, 40_000)], **options)
    places = {name: each[[0] * 600] for name, each in batch.arguments.items()}
    places["cu_seqlens_q"] = integers([0, 1] * 300 + [1], batch.q)
    batch.assert_right(attention(batch.q, batch.k, batch.v, **places, batch_invariant=True, return_lse=True))
