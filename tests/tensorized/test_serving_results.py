"""The Hopper serving kernels on a GPU, against plain FP64 attention."""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch
from feature_cases import trial
from tensorized.caches import integers
from tensorized.plain_attention import draw, exact

from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.problem import Problem
from attnbench.impls.tensorized import attention, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.hopper
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
# The queries and keys of each sequence: decodes, chunks, speculation, an idle slot, and more queries than keys.
MIXED = [(1, 700), (300, 1500), (0, 40), (1, 1), (5, 129), (33, 6000), (1, 9000), (70, 70), (3, 0), (20, 7), (16, 256)]
LATENT = {"kv_heads": 1, "dim": 576, "value_dim": 512}
# With a multiple of 128 heads, a pair of blocks shares each tile of a latent batch.
PAIRED = LATENT | {"heads": 128}
DECODES = [(1, keys) for keys in (0, 1, 128, 129, 20_000, 900, 3000)]


@dataclass
class Batch:
    """Packed queries over shuffled pages. Unused slots hold NaN, and unused entries of the table point far outside."""

    lengths: list
    page_size: int = 16
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    value_dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False

    def __post_init__(self):
        self.value_dim = self.value_dim or self.dim
        q_lens, k_lens = zip(*self.lengths, strict=True)
        self.starts = [0, *itertools.accumulate(q_lens)]
        self.q = draw(self.starts[-1], self.heads, self.dim, dtype=self.dtype)
        counts = [-(-keys // self.page_size) for keys in k_lens]
        pages = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0))[1:].split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=2**30)
        self.slots = [
            (own[:, None] * self.page_size + torch.arange(self.page_size)).flatten()[:keys].cuda()
            for own, keys in zip(pages, k_lens, strict=True)
        ]
        self.k = self._cache(sum(counts) + 1, self.dim, seed=1)
        self.v = self.k[..., :512] if self.dim == 576 else self._cache(len(self.k), self.value_dim, seed=2)
        self.arguments = {
            "cu_seqlens_q": integers(self.starts, self.q),
            "cache_seqlens": integers(k_lens, self.q),
            "block_table": table.int().cuda(),
        }
        if self.fp8:
            shape = (len(k_lens), self.kv_heads)
            descales = (2.0 ** draw(*shape, dtype=torch.float32, seed=seed) / 30 for seed in (3, 4))
            self.arguments |= dict(zip(("k_descale", "v_descale"), descales, strict=True))

    def _cache(self, pages, dim, seed):
        cache = draw(pages * self.page_size, self.kv_heads, dim, dtype=self.dtype, seed=seed)
        unused = torch.ones(len(cache), dtype=torch.bool, device="cuda").index_fill(0, torch.cat(self.slots), False)
        cache[unused] = torch.nan
        return ((30 * cache).to(torch.float8_e4m3fn) if self.fp8 else cache).unflatten(0, (pages, -1))

    def attend(self, **options):
        return attention(self.q, self.k, self.v, **self.arguments, return_lse=True, **options)

    def alone(self, i, copies=1, **options):
        """The outputs and LSEs of an unpacked batch of `copies` copies of sequence i."""
        own = {name: each[[i] * copies] for name, each in self.arguments.items() if name != "cu_seqlens_q"}
        q = self.q[self.starts[i] : self.starts[i + 1]].expand(copies, -1, -1, -1)
        return attention(q, self.k, self.v, **own, return_lse=True, **options)

    def assert_invariant(self, sequences, copies=(1,), **options):
        out, lse = self.attend(batch_invariant=True, **options)
        self.assert_right((out, lse), **options)
        for i, count in itertools.product(sequences, copies):
            rows = slice(self.starts[i], self.starts[i + 1])
            own_out, own_lse = self.alone(i, count, batch_invariant=True, **options)
            assert (own_out == out[rows]).all(), f"{count} of {self.lengths[i]}"
            assert (own_lse == lse[:, rows]).all(), f"{count} of {self.lengths[i]}"

    def sequence(self, i):
        """Its q, k and v, as a batch of one."""
        k, v = (cache.flatten(0, 1).double()[self.slots[i]] for cache in (self.k, self.v))
        if self.fp8:
            k, v = k * self.arguments["k_descale"][i, :, None], v * self.arguments["v_descale"][i, :, None]
        return self.q[None, self.starts[i] : self.starts[i + 1]], k[None], v[None]

    def assert_right(self, result, sinks=None, **options):
        out, lse = result
        assert (out.shape, out.dtype) == ((*self.q.shape[:2], self.value_dim), self.dtype)
        for i, rows in enumerate(itertools.starmap(slice, itertools.pairwise(self.starts))):
            right, right_lse, size = (each[0] for each in exact(*self.sequence(i), **options))
            if sinks is not None:
                with_sink = torch.logaddexp(right_lse, sinks[:, None])
                right, right_lse = right * (right_lse - with_sink).exp().nan_to_num(0).T[..., None], with_sink
            allowed = 1.5 * torch.finfo(self.dtype).eps * size + 1e-6
            assert ((out[rows] - right).abs() <= allowed).all(), f"sequence {i}, {self.lengths[i]}"
            torch.testing.assert_close(lse[:, rows], right_lse.float(), atol=1e-4, rtol=1e-5)

    def check(self, **options):
        self.assert_right(self.attend(**options), **options)


@pytest.mark.parametrize("page_size", [1, 8, 16, 37, 48, 256, 2000])
def test_a_mixed_batch_over_pages_of_any_size(page_size):
    Batch(MIXED, page_size).check(causal=True)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (64, 64), (96, 96), (192, 128), (192, 192), (256, 256), (64, 136)]
)
def test_every_tiling(dim, value_dim):
    Batch(MIXED, dim=dim, value_dim=value_dim).check(causal=True)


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
    "lengths", [[(1, 70_000)], [(32, 30_000)], [(2300, 4000)], [(32, 3000)] * 40], ids=lambda x: str(x[0])
)
def test_batches_that_must_be_split_to_fill_the_gpu(lengths):
    Batch(lengths, 256).check(causal=True)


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


@pytest.mark.parametrize("dim", [64, 128])
def test_short_tiles_of_every_height_among_taller_ones(dim):
    Batch([(queries, 200 + 9 * queries) for queries in [*range(1, 20), 64, 65, 130] * 3], 16, 8, 8, dim).check()


@pytest.mark.parametrize("window", [(-1, -1), (0, 0), (5, 2), (700, -1), (-1, 1), (2500, 0)], ids=str)
def test_windows(window):
    Batch(MIXED).check(window_size=window)


def test_pages_behind_the_window_are_never_read():
    batch = Batch([(40, 3000), (1, 1000)])
    expected, _ = batch.attend(window_size=(100, 0))
    for slots, (queries, keys) in zip(batch.slots, batch.lengths, strict=True):
        batch.v.flatten(0, 1)[slots[: keys - queries - 100]] = torch.nan
    assert torch.equal(batch.attend(window_size=(100, 0))[0], expected)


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


@pytest.mark.parametrize(("heads", "queries"), [(64, 2), (16, 8), (1, 384)])
def test_latent_queries_of_one_length_whose_tiles_span_several_queries(heads, queries):
    batch = Batch([(queries, keys) for keys in (3000, 33, 0, 700)], 64, heads, **LATENT)
    places = {name: batch.arguments[name] for name in ("cache_seqlens", "block_table")}
    options = {"window_size": (1000, 0), "softcap": 3.0}
    out, lse = attention(batch.q.unflatten(0, (4, -1)), batch.k, batch.v, **places, **options, return_lse=True)
    batch.assert_right((out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), **options)


def test_latent_attention_needs_v_inside_k():
    batch = Batch([(1, 10)], dim=576, value_dim=512)
    batch.v = batch.v.clone()
    with pytest.raises(NotImplementedError, match=r"k\[\.\.\., :512\]"):
        batch.attend()


@pytest.mark.parametrize("options", [{}, {"fp8": True}, LATENT, PAIRED], ids=["bf16", "fp8", "latent", "paired"])
def test_a_sequence_gets_the_same_bits_alone_and_in_a_batch(options):
    Batch(MIXED + DECODES * 8, **options).assert_invariant(range(len(MIXED)), causal=True)


# From one copy to 150, the plan goes from a part for each segment to whole tiles.
COPIES = (1, 3, 9, 20, 50, 150)
SPECULATION = [(32, 70_000), (5, 9000), (32, 8192), (33, 12_100), (64, 25_000), (16, 4100), (3, 5000)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dim": 64, "dtype": torch.float16},
        {"dim": 192, "value_dim": 128},
        {"dim": 256},
        {"page_size": 3},
        {"fp8": True},
        {"fp8": True, "dim": 64},
        {"fp8": True, "dim": 256},
        {"heads": 24, "kv_heads": 6},
    ],
    ids=str,
)
def test_the_bits_do_not_depend_on_how_far_the_batch_has_keys_split(options):
    Batch(SPECULATION, **options).assert_invariant(range(len(SPECULATION)), COPIES, causal=True)


@pytest.mark.parametrize("scale", [None, 30.0, 1e25])
def test_segments_with_far_apart_maxima_sinks_and_a_window(scale):
    batch, sinks = Batch(SPECULATION[1:]), torch.linspace(-3, 12, 8, device="cuda")
    batch.q, batch.k = batch.q.round(), batch.k.round()
    batch.assert_invariant(range(5), COPIES, softmax_scale=scale, sinks=sinks, window_size=(8500, 0))


@pytest.mark.parametrize("options", [LATENT | {"heads": 16}, PAIRED], ids=["latent", "paired"])
def test_latent_parts_are_merged_alike_in_batches_of_any_size(options):
    Batch([(1, 30_000), (2, 13_000), (1, 5000)], 64, **options).assert_invariant(range(3), COPIES, causal=True)


@pytest.mark.parametrize("decodes", [0, 90])
@pytest.mark.parametrize("chunk", [(1100, 5000), (1100, 7000), (1400, 9000), (4500, 9000)], ids=str)
def test_a_chunk_that_fills_the_gpu_gets_the_same_bits_in_a_batch(chunk, decodes):
    batch = Batch([chunk, (200, 900), *[(1, 16_000)] * decodes], heads=16)
    batch.assert_invariant([0], (1, 2), causal=True)


@pytest.mark.parametrize("seed", range(24))
def test_drawn_batches_give_each_sequence_its_own_bits(seed):
    source = random.Random(seed)
    kv_heads, group = source.choice([1, 2, 3, 8]), source.choice([1, 4, 7])
    lengths = [(int(2 ** source.uniform(0, 10)), int(2 ** source.uniform(9, 14.5))) for _ in range(6)]
    decodes = [(1, source.randrange(20_000)) for _ in range(source.choice([0, 140]))]
    batch = Batch(lengths + decodes, source.choice([16, 48, 256]), group * kv_heads, kv_heads)
    window = source.choice([-1, source.randrange(3000, 9000)]), source.choice([-1, 0, 200])
    batch.assert_invariant(range(6), (1, 5, 23), window_size=window)


# Each has the range of its sequences' queries, within which they all have the same tiles.
SAME_TILES = {
    "half a tile": ((5, 16), {}),
    "one tile": ((17, 32), {"heads": 32, "kv_heads": 8}),
    "two tiles": ((19, 36), {"heads": 28, "kv_heads": 4}),
    "four tiles, dim 64": ((97, 128), {"dim": 64, "dtype": torch.float16}),
    "latent, few rows": ((1, 3), LATENT | {"heads": 8}),
    "latent": ((1, 1), LATENT | {"heads": 40}),
    "latent, three tiles": ((3, 3), LATENT | {"heads": 64, "dtype": torch.float16}),
    "paired": ((2, 2), PAIRED),
}


def batch_of_the_same_tiles(kind, seed):
    (queries, options), source = SAME_TILES[kind], random.Random(f"{kind} {seed}")
    count = source.randint(3, 14) * 8 // max(options.get("kv_heads", 2), 2)
    median, spread = source.uniform(2000, 9000), source.choice([0, 0.1, 1])
    keys = [min(int(median * source.lognormvariate(0, spread)), 30_000) for _ in range(count)]
    return Batch([(source.randint(*queries), each) for each in keys] + [(0, 9), (queries[0], 2)][: seed % 3], **options)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", SAME_TILES)
def test_stretches_are_right_and_handovers_change_no_bit(kind, seed):
    batch, options = batch_of_the_same_tiles(kind, seed), {"window_size": (5000 if seed == 5 else -1, 0)}
    batch.check(**options)
    batch.assert_invariant([i for i, (queries, _) in enumerate(batch.lengths) if queries], **options)


@pytest.mark.parametrize("scale", [1.0, 30.0, 1e25])
@pytest.mark.parametrize("kind", ["two tiles", "paired"])
def test_a_resumed_softmax_raises_its_maxima_as_an_unbroken_one_does(kind, scale):
    batch = batch_of_the_same_tiles(kind, seed=0)
    batch.q, batch.k = batch.q.round(), batch.k.round()
    batch.v = batch.k[..., :512] if kind == "paired" else batch.v
    batch.assert_invariant(range(len(batch.lengths)), softmax_scale=scale)


@pytest.mark.parametrize(("count", "queries", "options"), [(45, 40, {}), (90, 1, PAIRED)], ids=["bf16", "paired"])
def test_unsplit_sequences_that_are_handed_over_get_the_same_bits(count, queries, options):
    batch = Batch([(queries, 2000 + 37 * i) for i in range(count)], **options)
    q, lengths, table = (
        batch.q.unflatten(0, (count, -1)),
        batch.arguments["cache_seqlens"],
        batch.arguments["block_table"],
    )

    def attend(own):
        places = {"cache_seqlens": lengths[own], "block_table": table[own]}
        return flash_attn_with_kvcache(q[own], batch.k, batch.v, **places, causal=True, num_splits=1)

    assert torch.equal(attend(slice(count)), torch.cat([attend(slice(i, i + 1)) for i in range(count)]))


def test_a_thousand_launches_of_clusters_with_a_cold_l2_all_end_with_the_same_bits():
    batch, other_data = Batch([(1, 5000)] * 101, 64, **PAIRED), torch.empty(2**25, device="cuda")
    expected = batch.attend(batch_invariant=True)[0]
    for _ in range(1000):
        other_data.zero_()
        assert torch.equal(batch.attend(batch_invariant=True)[0], expected)


def test_outputs_without_an_lse_get_the_same_bits_in_any_batch():
    batch = Batch([(32, 17_000)] * 70)
    q, places = batch.q.unflatten(0, (70, -1)), [batch.arguments[name] for name in ("cache_seqlens", "block_table")]

    def first(count):
        own = {"cache_seqlens": places[0][:count], "block_table": places[1][:count]}
        return attention(q[:count], batch.k, batch.v, **own, batch_invariant=True)

    right, _, size = exact(*batch.sequence(0))
    assert ((first(1) - right).abs() <= 1.5 * torch.finfo(q.dtype).eps * size).all()
    assert all(torch.equal(first(count), first(70)[:count]) for count in (1, 12, 30, 41))


@both_dtypes
def test_unsplit_rows_get_the_same_bits_in_any_chunking(dtype):
    batch = Batch([(700, 700)], dtype=dtype)
    # Sharp scores make some rows raise their maxima while their neighbours don't.
    q, table = 8 * batch.q[None], batch.arguments["block_table"]

    def in_chunks(*ends):
        options = {"block_table": table, "causal": True, "num_splits": 1}
        chunks = itertools.pairwise((0, *ends))
        return torch.cat(
            [flash_attn_with_kvcache(q[:, a:b], batch.k, batch.v, cache_seqlens=b, **options) for a, b in chunks], 1
        )

    assert torch.equal(in_chunks(700), in_chunks(1, 130, 131, 257, 699, 700))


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
    [(MIXED, {}, False), (DECODES, PAIRED, False), ([(40, 7000)] * 21, {}, True), ([(1, 5000)] * 45, PAIRED, True)],
    ids=["mixed", "paired", "handovers", "paired handovers"],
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
        assert ((out[rows] - right).abs() <= 1.5 * torch.finfo(q.dtype).eps * size).all()


def test_wild_offsets_lengths_and_tables_stay_inside_the_tensors():
    batch = Batch([(40, 300)] * 4)
    batch.k, batch.v = batch.k.nan_to_num(0), batch.v.nan_to_num(0)
    batch.arguments["cu_seqlens_q"] = integers([-(2**31), 2**31 - 1, -5, 100, 7], batch.q)
    batch.arguments["cache_seqlens"] = integers([2**31 - 1, -(2**31), 300, 5], batch.q)
    batch.arguments["block_table"][:, ::2] = -(2**31)
    assert batch.attend()[0].isfinite().all()
