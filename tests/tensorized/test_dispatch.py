"""From a call to the parameters of its launches, against a mock driver."""

import pytest
import torch
from tensorized.plain_attention import inputs
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized import (
    attention,
    attention_portable,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from attnbench.impls.tensorized.runtime import driver


def on_cpu(*sizes, **options):
    return inputs(*sizes, **options, device="cpu")


def test_the_table_picks_the_kernel(launches):
    attention(*on_cpu(2, 300))
    attention_portable(*on_cpu(2, 1, 300))
    attention_portable(*on_cpu(2, 300))
    assert [each.name for each in launches] == ["tensorized_forward", "tensorized_decode", "tensorized_portable"]


def test_calls_over_a_cache_reach_the_kernel_that_suits_them(launches):
    def over_pages(batch, queries, dim=128, dtype=torch.bfloat16, **options):
        q, k = torch.zeros(batch, queries, 8, dim, dtype=torch.bfloat16), torch.zeros(4, 16, 2, dim).to(dtype)
        table = torch.zeros(batch, 512, dtype=torch.int32)
        attention(q, k, k[..., :512], cache_seqlens=table[:, 0], block_table=table, **options)
        return launches[-1].name.removeprefix("tensorized_")

    assert [over_pages(2, 1), over_pages(64, 1), over_pages(2, 9)] == ["decode", "serving", "serving"]
    assert over_pages(2, 1, batch_invariant=True) == "serving"
    assert [over_pages(2, queries, dtype=torch.float8_e4m3fn) for queries in (1, 9)] == ["fp8_decode", "serving"]
    assert over_pages(2, 1, 576) == "latent"


@pytest.mark.parametrize(
    ("batch", "keys", "dim", "kernel"),
    [
        (4, 131072, 128, "decode"),
        (5, 131072, 128, "serving"),
        (16, 2048, 128, "decode"),
        (34, 128, 128, "serving"),
        (1, 2048, 256, "decode"),
        (1, 4096, 256, "serving"),
    ],
)
def test_decodes_go_to_the_serving_kernel_if_there_may_be_much_to_balance(batch, keys, dim, kernel, launches):
    q, k = torch.zeros(batch, 32, dim, dtype=torch.bfloat16), torch.zeros(1, 16, 8, dim, dtype=torch.bfloat16)
    table = torch.zeros(batch, keys // 16, dtype=torch.int32)
    places = {"cache_seqlens": table[:, 0], "block_table": table}
    attention(q[:, None], k, k, **places)
    attention(q, k, k, **places, cu_seqlens_q=torch.arange(batch + 1, dtype=torch.int32))
    assert [launch.name for launch in launches] == [f"tensorized_{kernel}"] * 2


@pytest.mark.parametrize(
    ("batch", "keys", "key_warps"), [(16, 512, 8), (64, 512, 4), (64, 4096, 8), (33, 4096, 8), (17, 4096, 4)]
)
def test_decodes_in_several_waves_take_wide_blocks_only_if_long_and_full(batch, keys, key_warps, launches):
    q, k = (torch.empty(batch, *sizes, 128, dtype=torch.bfloat16) for sizes in ((1, 32), (keys, 8)))
    attention(q, k, k)
    assert [launch.variant.key_warps for launch in launches] == [key_warps]


@pytest.mark.parametrize(("page_size", "kernel"), [(256, "decode"), (16, "serving")])
def test_one_full_wave_of_decodes_over_large_pages_stays_on_the_decode_kernel(page_size, kernel, launches):
    q, k, _ = inputs(16, 1, page_size, 32, 8, dim=128, device="cpu")
    table = torch.zeros(16, 8192 // page_size, dtype=torch.int32)
    attention(q, k, k, cache_seqlens=table[:, 0], block_table=table)
    assert [launch.name for launch in launches] == [f"tensorized_{kernel}"]


@pytest.mark.parametrize(("window", "kernel"), [(128, "decode"), (4096, "serving")])
def test_many_decodes_stay_on_the_decode_kernel_under_a_short_window(window, kernel, launches):
    q, k, _ = inputs(128, 1, 16, 64, 8, dim=64, device="cpu")
    table = torch.zeros(128, 512, dtype=torch.int32)
    attention(q, k, k, cache_seqlens=table[:, 0], block_table=table, window_size=(window, 0))
    assert [launch.name for launch in launches] == [f"tensorized_{kernel}"]


def test_a_serving_kernel_has_only_the_tiles_that_its_call_can_have(launches):
    k, lengths = torch.zeros(1, 64, 2, 128, dtype=torch.bfloat16), torch.tensor([64], dtype=torch.int32)
    for queries in (4, 5):
        q, offsets = k.new_zeros(queries, 8, 128), torch.tensor([0, queries], dtype=torch.int32)
        attention(q[None], k, k, cache_seqlens=lengths, batch_invariant=True)
        attention(q, k, k, cache_seqlens=lengths, cu_seqlens_q=offsets, batch_invariant=True)
    flash_attn_with_kvcache(k.new_zeros(1, 1, 8, 128), k, k, num_splits=1)
    kinds = [(each.variant.short_tiles, each.variant.tall_tiles) for each in launches]
    assert kinds == [(True, False), (True, False), (False, True), (True, True), (False, True)]


def test_a_single_packed_sequence_is_expected_to_have_all_the_queries(launches):
    k, lengths = torch.zeros(1, 64, 2, 128, dtype=torch.bfloat16), torch.tensor([64], dtype=torch.int32)
    for queries in (4, 5):
        offsets = torch.tensor([0, queries], dtype=torch.int32)
        attention(k.new_zeros(queries, 8, 128), k, k, cache_seqlens=lengths, cu_seqlens_q=offsets)
    assert [(each.variant.short_tiles, each.variant.tall_tiles) for each in launches] == [(True, False), (False, True)]


def test_stretches_are_chosen_only_where_one_pass_plans_the_whole_batch(launches):
    for batch in (128, 129):
        q, k, v = inputs(batch, 32, 64, 4, 1, dim=128, device="cpu")
        attention(q, k, v, cache_seqlens=torch.zeros(batch, dtype=torch.int32))
    assert [launch.variant.stretches for launch in launches] == [True, False]


def test_in_batch_invariant_mode_only_a_single_sequence_goes_without_stretches(launches):
    for batch in (1, 2):
        attention(*inputs(batch, 128, 8192, 64, 8, dim=128, device="cpu"), batch_invariant=True)
    assert [launch.variant.stretches for launch in launches] == [False, True]


def launch_over_pages(batch, queries, keys, kv_heads, dim=128, **options):
    """With eight rows for each query."""
    q, k = (torch.zeros(*sizes, dim).bfloat16() for sizes in ((batch, queries, 8 * kv_heads), (1, 16, kv_heads)))
    attention(q, k, k, block_table=torch.zeros(batch, keys // 16, dtype=torch.int32), **options)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "kv_heads", "is_small"),
    [
        (2, 16, 2**17, 8, True),
        (2, 17, 2**17, 8, False),
        (4, 16, 2**14, 8, True),
        (5, 16, 2**13, 8, False),
        (16, 16, 2048, 8, True),
        (17, 16, 256, 8, False),
        (32, 4, 1024, 1, True),
        (33, 4, 1024, 1, False),
        (1, 500, 1024, 4, True),
    ],
)
def test_a_batch_is_small_if_one_wave_suits_any_lengths_that_fit(batch, queries, keys, kv_heads, is_small, launches):
    for invariant in (False, True):
        launch_over_pages(batch, queries, keys, kv_heads, batch_invariant=invariant)
    assert [launch.variant.small_batch for launch in launches] == [is_small] * 2


def test_speculation_at_dim_64_gets_tiles_of_192_rows_if_they_need_no_more_padding(launches):
    for queries in (16, 17, 24, 25, 48, 49, 240):
        launch_over_pages(40, queries, 8192, 4, dim=64)
    launch_over_pages(40, 24, 8192, 4, dim=64, batch_invariant=True)
    launch_over_pages(40, 24, 8192, 4)
    assert [launch.variant.tile_rows for launch in launches] == [128, 192, 192, 128, 192, 128, 128, 128, 128]


def launch_packed(tokens, most, dtype=torch.bfloat16, **options):
    """Eight sequences, with four rows for each query."""
    q, k, _ = inputs(8, tokens, 8192, 32, 8, dim=128, device="cpu")
    offsets, k = torch.zeros(9, dtype=torch.int32), k.to(dtype)
    attention(q[0], k, k, cu_seqlens_q=offsets, max_seqlen_q=most, cache_seqlens=offsets[1:], **options)


@pytest.mark.parametrize(
    ("tokens", "most", "stretches"),
    [(127, None, True), (256, 32, True), (256, 33, False), (256, None, False), (8 * 129, 129, False), (32, 4, False)],
)
def test_packed_queries_are_stretched_if_the_sequences_may_all_have_the_same_few(tokens, most, stretches, launches):
    launch_packed(tokens, most)
    assert [launch.variant.stretches for launch in launches] == [stretches]


@pytest.mark.parametrize(
    ("tokens", "most", "invariant", "kinds"),
    [
        (30, 4, False, "short"),
        (30, 4, True, "short"),
        (30, 5, False, "short tall"),
        (40, 5, False, "tall"),
        (40, 5, True, "short tall"),
        *((30, most, False, "short tall") for most in (None, 0, -1, 2**40, torch.tensor(4))),
    ],
)
def test_max_seqlen_q_leaves_out_the_tiles_that_a_packed_call_does_not_need(tokens, most, invariant, kinds, launches):
    launch_packed(tokens, most, batch_invariant=invariant)
    launch_packed(tokens, most, torch.float8_e4m3fn, batch_invariant=invariant)
    both, *fp8 = (launch.variant for launch in launches)
    assert (both.short_tiles, both.tall_tiles) == ("short" in kinds, "tall" in kinds)
    assert sorted("tall" if each.tall_tiles else "short" for each in fp8) == kinds.split()


@pytest.mark.parametrize(
    ("page_size", "gap", "indexing"),
    [(1, 0, (512, 1, 0)), (1, 8, (528, 1, 0)), (3, 0, (512, 3, 1)), (3, 8, (16, 97, 32))],
)
def test_gathered_rows_are_counted_in_the_largest_unit_that_reaches_them_all(page_size, gap, indexing, launches):
    q, table = torch.zeros(1, 40, 8, 128, dtype=torch.bfloat16), torch.zeros(1, 9, dtype=torch.int32)
    k = q.new_zeros(9, page_size * 256 + gap)[:, : page_size * 256].unflatten(1, (page_size, 2, 128))
    attention(q, k, k, cache_seqlens=table[:, 0], block_table=table)
    assert [(own.unit, own.page, own.row) for own in (each.params.k_indexing for each in launches)] == [indexing]


@pytest.mark.parametrize(("kv_heads", "cluster"), [(1, 2), (2, 1)])
def test_invariant_latent_queries_share_a_cluster_only_over_one_kv_head(kv_heads, cluster, launches):
    q, k, _ = inputs(40, 2, 64, 64 * kv_heads, kv_heads, dim=576, device="cpu")
    attention(q, k, k[..., :512], cache_seqlens=torch.zeros(40, dtype=torch.int32), batch_invariant=True)
    assert [launch.variant.cluster for launch in launches] == [cluster]


@pytest.mark.parametrize(
    ("batch", "keys", "options", "kernels"),
    [
        (2, 8192, {}, ["two_pass"]),
        (2, 131072, {}, ["two_pass", "latent"]),
        (2, 131072, {"window_size": (4096, 0)}, ["two_pass"]),
        (1, 8192, {"num_splits": 1}, ["two_pass"]),
        (20, 1024, {}, ["two_pass", "latent"]),
        (32, 1024, {}, ["latent"]),
        (2, 8192, {"page_size": 4}, ["latent"]),
        (2, 8192, {"batch_invariant": False}, ["latent"]),
    ],
    ids=str,
)
def test_small_invariant_latent_batches_take_two_passes_or_let_the_device_decide(
    batch, keys, options, kernels, launches
):
    options = {"batch_invariant": True} | options
    page_size = options.pop("page_size", 64)
    q, k = torch.zeros(batch, 1, 128, 576).bfloat16(), torch.zeros(1, page_size, 1, 576).bfloat16()
    table = torch.zeros(batch, keys // page_size, dtype=torch.int32)
    flash_attn_with_kvcache(q, k, k[..., :512], cache_seqlens=table[:, 0], block_table=table, **options)
    assert [each.name.removeprefix("tensorized_") for each in launches] == kernels
    # Both kernels have the same flag, and a single one has none.
    assert [bool(flag) for flag in {each.params.took_two_passes for each in launches}] == [len(kernels) == 2]


def test_paged_keys_that_want_gradients_fail_only_in_the_backward(launches):
    q, k, v = (x.requires_grad_() for x in on_cpu(2, 16))
    offsets = torch.tensor([0, 16], dtype=torch.int32)
    out = flash_attn_varlen_func(q[0], k, v, offsets, offsets, 16, 16, block_table=offsets[None, :1])
    with pytest.raises(NotImplementedError, match="KV cache"):
        out.sum().backward()


def test_a_second_call_launches_on_its_own_addresses(launches):
    calls = [on_cpu(2, 300, 500, 6, 2) for _ in range(2)]
    results = [attention(*tensors, window_size=(7, 3), return_lse=True) for tensors in calls]
    for launch, tensors, (out, lse) in zip(launches, calls, results, strict=True):
        p = launch.params
        assert [p.q[0], p.k[0], p.v[0], p.o[0], p.lse] == [x.data_ptr() for x in (*tensors, out, lse)]
        assert (p.batch, p.heads, p.group, p.seq_q, p.seq_k, p.left, p.right) == (2, 6, 3, 300, 500, 7, 3)
        assert p.alibi_slopes is None


def test_only_inputs_that_cannot_be_read_in_place_are_copied(launches):
    q, k, v = on_cpu(2, 300, dim=72)
    q, k, v = q[..., :64], k[..., 1:65], v[:1, ..., :64].expand(2, -1, -1, -1)
    attention(q, k, v)
    p = launches[0].params
    assert [p.q[0] == q.data_ptr(), p.k[0] == k.data_ptr(), p.v[0] == v.data_ptr()] == [True, False, False]


def test_the_backward_launches_share_a_workspace_and_write_the_gradients(launches):
    leaves = [x.requires_grad_() for x in on_cpu(2, 300)]
    out = attention(*leaves)
    dq, dk, dv = torch.autograd.grad(out, leaves, out)
    _, prepare, main, *_, finish = (each.params for each in launches)
    assert prepare.dq_accum == main.dq_accum == finish.dq_accum < main.statistics < main.counters
    assert (finish.dq, main.grad_s, main.dv) == (dq.data_ptr(), dk.data_ptr(), dv.data_ptr())


def test_an_eager_backward_still_shows_its_operator_to_those_who_watch(launches):
    leaves = [x.requires_grad_() for x in on_cpu()]
    out = attention(*leaves)
    assert "EagerAttention" in out.grad_fn.name()
    traced = make_fx(lambda dout: torch.autograd.grad(out, leaves, dout, retain_graph=True))(out.detach())
    assert "attnbench.tensorized_backward" in traced.code

    launches.clear()
    douts = out.detach().repeat(3, 1, 1, 1, 1)
    dq, _, _ = torch.autograd.grad(out, leaves, douts, retain_graph=True, is_grads_batched=True)
    assert len(dq) == [each.name for each in launches].count("tensorized_backward") == 3

    dq, _, _ = torch.autograd.grad(out, leaves, out.detach(), create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


def test_wide_heads_take_one_backward_pass_only_where_queries_see_many_keys(launches):
    def passes(length, **options):
        leaves = [x.requires_grad_() for x in on_cpu(1, length, heads=1, dim=192, value_dim=128)]
        launches.clear()
        attention(*leaves, **options).sum().backward()
        return sum(each.name in ("tensorized_backward", "tensorized_dk_dv") for each in launches)

    assert [passes(2048), passes(4096, causal=True)] == [1, 1]
    assert [passes(1024), passes(2048, causal=True), passes(4096, window_size=(500, 0))] == [2, 2, 2]


def test_a_window_may_be_integer_tensors(launches):
    flash_attn_func(*on_cpu(), window_size=torch.tensor([7, 3]))
    assert (launches[0].params.left, launches[0].params.right) == (7, 3)
    with pytest.raises(ValueError, match="two integers"):
        flash_attn_func(*on_cpu(), window_size=torch.tensor([7.5, 3]))


TRACERS = {
    "make_fx": lambda function, tensors: make_fx(function)(*tensors),
    "make_fx before dispatch": lambda function, tensors: make_fx(function, pre_dispatch=True)(*tensors),
    "jit.trace": lambda function, tensors: torch.jit.trace(function, tensors, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_launches_the_kernel_and_a_cache_is_refused(tracer, launches):
    traced = TRACERS[tracer](lambda q, k, v: attention(q, k, v, causal=True), on_cpu())
    launches.clear()
    tensors = [x.requires_grad_() for x in on_cpu()]
    traced(*tensors).sum().backward()
    assert (launches[0].params.q[0], launches[0].params.right) == (tensors[0].data_ptr(), 0)
    assert "tensorized_backward" in [each.name for each in launches]
    with pytest.raises(NotImplementedError, match=tracer.split()[0]):
        TRACERS[tracer](lambda q, k, v: flash_attn_with_kvcache(q, k, v), on_cpu())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused_and_not_dropped(launches):
    q, k, v = on_cpu()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attention(q, forward_ad.make_dual(k, k.clone()), v)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))
    assert not launches


def test_an_nvrtc_that_is_newer_than_the_driver_is_named(monkeypatch):
    monkeypatch.setattr(driver.nvrtc, "nvrtcVersion", lambda: (0, 13, 0))
    monkeypatch.setattr(driver.cu, "cuDriverGetVersion", lambda: (0, 13000))
    assert driver.version_problem() is None
    monkeypatch.setattr(driver.cu, "cuDriverGetVersion", lambda: (0, 12080))
    with pytest.raises(RuntimeError, match=r"NVRTC 13\.0 .* CUDA 12 driver .*==12"):
        driver.primary_context.__wrapped__(0)
