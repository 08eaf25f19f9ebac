"""On a GPU, small latent batches get the same bits from two passes as from the kernel of large batches."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from tensorized.caches import integers
from tensorized.plain_attention import draw
from tensorized.serving_batches import LATENT, PAIRED, Batch, general_plan

from attnbench.impls.tensorized import attention, flash_attn_with_kvcache

pytestmark = pytest.mark.hopper
SMALL = [(1, 5000), (3, 1025), (0, 40), (2, 33), (1, 0), (9, 4), (1, 64)]


@contextlib.contextmanager
def only_two_passes():
    """Takes them even for batches that need several waves of items, and never launches the other kernel."""
    from attnbench.impls.tensorized.runtime import dispatch
    from attnbench.impls.tensorized.sm90_serving import two_pass

    with (
        mock.patch.object(two_pass, "find_room", return_value=two_pass.Room(512, 30_000, suffices=True)),
        mock.patch.object(dispatch, "_plan", dispatch._plan.__wrapped__),
    ):
        yield


def same_bits(call):
    """Returns the output and the LSE, once both kernels and the usual choice between them have given the same."""
    with only_two_passes():
        result = call()
    with general_plan():
        assert all(map(torch.equal, call(), result))
    assert all(map(torch.equal, call(), result))
    return result


def check(batch, **options):
    batch.assert_right(same_bits(lambda: batch.attend(batch_invariant=True, **options)), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("page_size", [8, 24, 64])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (16, 1), (40, 1), (128, 1), (48, 2)])
def test_any_heads_pages_and_lengths(heads, kv_heads, page_size, dtype):
    check(Batch(SMALL, page_size, heads, kv_heads, 576, 512, dtype), causal=True)


@pytest.mark.parametrize("seed", range(30))
def test_drawn_batches_and_windows(seed):
    source = random.Random(seed)
    queries, keys = source.choice([1, 4, 70]), 2 ** source.uniform(6, 14)
    lengths = [(source.randint(1, queries), int(keys * source.random())) for _ in range(source.choice([1, 2, 5, 32]))]
    heads = source.choice([1, 3] if queries > 4 else [16, 64])
    window = source.choice([-1, source.randrange(3000)]), source.choice([-1, 0, 50])
    check(Batch(lengths, 16, heads, **LATENT), window_size=window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("large_keys", [[0], [-1], [-3], [-40], [2500], [0, 700, 1900, 3300, 4200]], ids=str)
def test_keys_that_raise_the_maxima_of_some_rows(large_keys, dtype):
    # The first key is in a segment's last run, and the last keys in its opening blocks. Others make later runs stale.
    batch = Batch([(3, 4993), (1, 9000)], 64, 40, **LATENT, dtype=dtype)
    for size, key in enumerate(reversed(large_keys), 2):
        batch.k.flatten(0, 1)[batch.slots[0][key]] *= 8 * size
    check(batch, causal=True)


@pytest.mark.parametrize("scale", [1.0, 1e25, 0.0, -0.5])
def test_maxima_that_rise_all_the_time(scale):
    batch = Batch(SMALL, 64, **PAIRED)
    batch.q = batch.q.round()
    batch.k.round_()
    check(batch, causal=True, softmax_scale=scale)


def test_softcap_alibi_and_sinks():
    batch, slopes = Batch(SMALL, **LATENT), draw(8, dtype=torch.float32).abs() / 64
    check(batch, causal=True, softcap=4.0, sinks=torch.linspace(-3, 12, 8, device="cuda"))
    check(batch, alibi_slopes=slopes)


def test_slices_whose_columns_differ_in_size_by_more_than_fp16_spans():
    batch = Batch([(1, 9000)], 64, **PAIRED)
    batch.q[..., :512] = 0
    batch.v *= (2.0 ** -(torch.arange(512, device="cuda") // 8 % 40)).bfloat16()
    check(batch)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_an_unpaged_cache_with_left_padding_descales_and_a_set_number_of_splits(num_splits):
    q, k = draw(2, 2, 16, 576), draw(3, 5003, 1, 576, seed=1)
    lists = {"cache_seqlens": [5003, 2000], "cache_leftpad": [45, 0], "cache_batch_idx": [2, 0]}
    options = {name: integers(values, q) for name, values in lists.items()}
    options |= {name: torch.tensor([[0.7], [1.5]], device="cuda") for name in ("k_descale", "v_descale")}
    out, _ = same_bits(
        lambda: flash_attn_with_kvcache(q, k, k[..., :512], **options, num_splits=num_splits, return_softmax_lse=True)
    )
    torch.testing.assert_close(out, flash_attn_with_kvcache(q, k, k[..., :512], **options), atol=2e-3, rtol=2**-6)


def test_one_graph_takes_either_kernel_as_the_lengths_change():
    batch, graph = Batch([(1, 30_000)] * 6, 64, **PAIRED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.attend(batch_invariant=True)
    for keys in (500, 30_000, 4000, 20_000, 0, 7000):
        batch.arguments["cache_seqlens"].fill_(keys)
        graph.replay()
        with general_plan():
            assert all(map(torch.equal, batch.attend(batch_invariant=True), result))


def test_a_thousand_launches_that_take_turns_with_the_other_kernel_leave_the_counters_clean():
    batches = [Batch(lengths, 64, **PAIRED) for lengths in (SMALL, [(1, 30_000)] * 4, [(2, 7000)] * 2)]
    batches[2].k.flatten(0, 1)[batches[2].slots[0][1000]] *= 30
    expected = [batch.attend(batch_invariant=True)[0] for batch in batches]
    other_data = torch.empty(2**25, device="cuda")
    for launch in range(1000):
        other_data.zero_()
        assert torch.equal(batches[launch % 3].attend(batch_invariant=True)[0], expected[launch % 3])


def test_wild_offsets_lengths_and_tables_stay_inside_the_tensors():
    batch = Batch([(40, 3000)] * 4, **LATENT)
    expected = batch.attend(batch_invariant=True)[0]
    for offsets in ([-(2**31), 2**31 - 1, -5, 100, 7], [0, 160, 0, 160, 0]):
        wild = {"cu_seqlens_q": integers(offsets, batch.q), "block_table": batch.arguments["block_table"] - 2**30}
        wild["cache_seqlens"] = integers([2**31 - 1, -(2**31), 3000, 5], batch.q)
        attention(batch.q, batch.k, batch.v, **wild, batch_invariant=True, return_lse=True)
    assert torch.equal(batch.attend(batch_invariant=True)[0], expected)
