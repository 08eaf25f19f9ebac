"""On a GPU, a sequence gets the same bits from the serving kernels in any batch, however its keys are split."""

import itertools
import random

import pytest
import torch
from tensorized.plain_attention import exact
from tensorized.serving_batches import DECODES, LATENT, MIXED, PAIRED, Batch, assert_within_rounding

from attnbench.impls.tensorized import attention, flash_attn_with_kvcache

pytestmark = pytest.mark.hopper
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.parametrize("options", [{}, {"fp8": True}, LATENT, PAIRED], ids=["bf16", "fp8", "latent", "paired"])
def test_a_sequence_gets_the_same_bits_alone_and_in_a_batch(options):
    Batch(MIXED + DECODES * 8, **options).assert_invariant(range(len(MIXED)), causal=True)


@pytest.mark.parametrize("options", [{}, {"dim": 64, "page_size": 3}, {"fp8": True}, LATENT], ids=str)
def test_packed_decodes_get_the_same_bits_with_and_without_max_seqlen_q(options):
    batch = Batch([*DECODES, (0, 50), (2, 1700), (2, 5000)], **options)
    batch.assert_invariant([*range(len(DECODES)), 8, 9], (1, 30), causal=True)
    # Without the hint, the call has a kernel that takes chunks too.
    hinted, unhinted = (batch.attend(batch_invariant=True, max_seqlen_q=most) for most in (2, None))
    assert all(map(torch.equal, hinted, unhinted))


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


@pytest.mark.parametrize("dim", [64, 128])
def test_the_bits_do_not_depend_on_the_size_of_the_pages(dim):
    paged, results = Batch(MIXED + SPECULATION[1:], 16, dim=dim), []
    for page_size in (16, 1, 3):
        batch = Batch(paged.lengths, page_size, dim=dim)
        for own, source in ((batch.k, paged.k), (batch.v, paged.v)):
            own.flatten(0, 1)[torch.cat(batch.slots)] = source.flatten(0, 1)[torch.cat(paged.slots)]
        results.append(batch.attend(causal=True, batch_invariant=True)[0])
    assert all(torch.equal(each, results[0]) for each in results[1:])


@pytest.mark.parametrize("cap", [6.0, 50.0])
def test_capped_segments_and_handovers_change_no_bit(cap):
    # Under the lower cap, some blocks of scores take the short way through tanh and others the long one.
    for batch in (Batch(SPECULATION[1:]), batch_of_the_same_tiles("two tiles", seed=0)):
        batch.assert_invariant(range(3), (1, 20), causal=True, softcap=cap)


@pytest.mark.parametrize("scale", [None, 30.0, 1e25])
def test_segments_with_far_apart_maxima_sinks_and_a_window(scale):
    batch, sinks = Batch(SPECULATION[1:]), torch.linspace(-3, 12, 8, device="cuda")
    batch.q, batch.k = batch.q.round(), batch.k.round()
    batch.assert_invariant(range(5), COPIES, softmax_scale=scale, sinks=sinks, window_size=(8500, 0))


@pytest.mark.parametrize("options", [LATENT | {"heads": 16}, PAIRED], ids=["latent", "paired"])
def test_latent_parts_are_merged_alike_in_batches_of_any_size(options):
    Batch([(1, 30_000), (2, 13_000), (1, 5000)], 64, **options).assert_invariant(range(3), COPIES, causal=True)


@pytest.mark.parametrize("window", [-1, 8000])
@pytest.mark.parametrize(("heads", "queries"), [(64, 2), (16, 24), (1, 128), (64, 150)])
def test_clusters_give_the_bits_that_single_blocks_give_in_a_packed_batch(heads, queries, window):
    # The two halves of a cluster's tile see different blocks of keys if their queries straddle a multiple of 32.
    batch = Batch([(queries, keys) for keys in (9601, 12_800, 4097, 700)], 64, heads, **LATENT)
    batch.assert_invariant(range(4), (1, 9), window_size=(window, 0))


@pytest.mark.parametrize("decodes", [0, 90])
@pytest.mark.parametrize("chunk", [(1100, 5000), (1100, 7000), (1400, 9000), (4500, 9000)], ids=str)
def test_a_chunk_that_fills_the_gpu_gets_the_same_bits_in_a_batch(chunk, decodes):
    batch = Batch([chunk, (200, 900), *[(1, 16_000)] * decodes], heads=16)
    batch.assert_invariant([0], (1, 2), causal=True)


@pytest.mark.parametrize("chunk", [(500, 22_000), (350, 17_000)], ids=["8 segments", "6 segments"])
def test_a_small_chunk_over_a_long_context_gets_the_same_bits_in_a_batch(chunk):
    batch = Batch([chunk, *[(1, 6000)] * 60], heads=16)
    batch.assert_invariant([0], (1, 2, 5), causal=True)


@pytest.mark.parametrize(
    "options", [{}, {"dim": 64}, {"dim": 256}, {"page_size": 1}, {"fp8": True}], ids=["128", "64", "256", "1", "fp8"]
)
@pytest.mark.parametrize("keys", [60, 700, 5000])
def test_tiles_whose_rows_are_halved_in_a_small_batch_get_the_same_bits(keys, options):
    # With three heads in a group, these are odd and even tiles, and last tiles whose second half has one row or none.
    for queries in (22, 23, 42, 43, 64, 65, 150):
        batch = Batch([(queries, keys), (queries, keys + 77), (queries, 0)], heads=6, **options)
        batch.check(causal=True)
        batch.assert_invariant([0, 1], (1, 40), causal=True)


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
    "two tiles, pages of 1": ((19, 36), {"heads": 28, "kv_heads": 4, "page_size": 1}),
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


@pytest.mark.parametrize("count", [9, 12, 14, 19, 27])
@pytest.mark.parametrize("keys", [14_500, 30_000])
def test_handovers_within_runs_of_eight_segments_change_no_bit(count, keys):
    batch = Batch([(30, keys + 131 * i) for i in range(count)], 256, heads=28, kv_heads=4)
    batch.assert_invariant(range(count), causal=True)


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
    assert_within_rounding(first(1), right, size)
    whole = first(70)
    assert all(torch.equal(first(count), whole[:count]) for count in (1, 12, 30, 41))


@both_dtypes
@pytest.mark.parametrize("softcap", [0.0, 50.0])
def test_unsplit_rows_get_the_same_bits_in_any_chunking(softcap, dtype):
    batch = Batch([(700, 700)], dtype=dtype)
    # Sharp scores make some rows raise their maxima while their neighbours don't, or come near the cap.
    q, table = 8 * batch.q[None], batch.arguments["block_table"]

    def in_chunks(*ends):
        options = {"block_table": table, "causal": True, "num_splits": 1, "softcap": softcap}
        chunks = itertools.pairwise((0, *ends))
        return torch.cat(
            [flash_attn_with_kvcache(q[:, a:b], batch.k, batch.v, cache_seqlens=b, **options) for a, b in chunks], 1
        )

    assert torch.equal(in_chunks(700), in_chunks(1, 130, 131, 257, 699, 700))
