"""Sinks, other value dims, odd head dims and dropout on a GPU, against plain FP64 attention."""

import pytest
import torch
from tensorized.caches import integers
from tensorized.plain_attention import assert_close, assert_right, draw, exact, exact_gradients, gradients, inputs
from torch.utils.checkpoint import checkpoint

from attnbench.impls.tensorized import attention, attention_portable, flash_attn_func, flash_attn_varlen_func

pytestmark = pytest.mark.hopper
both_kernels = pytest.mark.parametrize("kernel", [attention, attention_portable], ids=["hopper", "portable"])


@both_kernels
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(192, 128), (136, 72), (64, 128), (128, 24), (256, 64), (59, 111), (1, 1)]
)
def test_any_head_dim_and_value_dim(dim, value_dim, kernel):
    for seq_q, seq_k in ((3, 700), (300, 421)):
        tensors = inputs(2, seq_q, seq_k, 4, 2, dim, value_dim)
        assert_right(kernel(*tensors, causal=True, return_lse=True), *tensors, causal=True)
        dout = draw(2, seq_q, 4, value_dim, seed=9)
        assert_close(gradients(kernel, tensors, dout, causal=True), exact_gradients(tensors, dout, causal=True))


@both_kernels
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(2, 3000), (300, 200), (40, 0)])
def test_sinks_and_the_gradients_through_the_lse(seq_q, seq_k, dim, kernel):
    tensors = [*inputs(2, seq_q, seq_k, 6, 2, dim), torch.tensor([0, 5, -4, 9, 1e4, -1e4], device="cuda")]
    douts = (draw(2, seq_q, 6, dim, seed=9), draw(2, 6, seq_q, dtype=torch.float32))

    def ours(q, k, v, sinks):
        return kernel(q, k, v, sinks=sinks, causal=True, return_lse=True)

    def plain(q, k, v, sinks):
        return exact(q, k, v, sinks=sinks, causal=True)[:2]

    assert_right(ours(*tensors), *tensors[:3], sinks=tensors[3], causal=True)
    *found, dsinks = gradients(ours, tensors, douts)
    *right, right_dsinks = gradients(plain, [x.double() for x in tensors], [x.double() for x in douts])
    torch.testing.assert_close(dsinks.double(), right_dsinks, atol=0.05, rtol=0.01)
    if seq_k:
        assert_close(found, right)


def test_a_sink_of_minus_infinity_changes_nothing():
    tensors = inputs(2, 300, 200)
    with_sinks = attention(*tensors, causal=True, return_lse=True, sinks=torch.full((4,), -torch.inf, device="cuda"))
    assert all(map(torch.equal, with_sinks, attention(*tensors, causal=True, return_lse=True)))


def kept_by(seed, q, k, v, rate, **options):
    torch.manual_seed(seed)
    return ~flash_attn_func(q, k, v, rate, **options, return_attn_probs=True)[2].signbit()


@both_kernels
@pytest.mark.parametrize(
    ("dim", "options"),
    [
        (64, {}),
        (128, {"causal": True}),
        (64, {"window_size": (77, 5), "deterministic": True}),
        (192, {}),
        (256, {"softcap": 4.0}),
    ],
    ids=str,
)
def test_dropout_uses_one_mask_in_every_kernel(dim, options, kernel):
    tensors = inputs(2, 300, 421, 4, 2, dim)
    plain = {name: value for name, value in options.items() if name != "deterministic"}
    kept, dout = kept_by(3, *tensors, 0.3, **plain) / 0.7, draw(2, 300, 4, dim, seed=9)
    torch.manual_seed(3)
    assert_right(kernel(*tensors, dropout_p=0.3, **options, return_lse=True), *tensors, **plain, kept=kept)
    torch.manual_seed(3)
    found = gradients(kernel, tensors, dout, dropout_p=0.3, **options)
    assert_close(found, exact_gradients(tensors, dout, **plain, kept=kept))


def test_dropout_has_its_rate_and_no_correlation():
    tensors = inputs(4, 512, heads=8)
    kept = torch.stack([kept_by(seed, *tensors, 0.1) for seed in (0, 1)]).double() - 0.9
    assert kept.mean().abs() < 5 * 0.3 / kept.numel() ** 0.5
    for axis, size in enumerate(kept.shape):
        for lag in (lag for lag in (1, 2, 7, 8, 16, 64, 128) if lag < size):
            products = kept.narrow(axis, lag, size - lag) * kept.narrow(axis, 0, size - lag)
            assert products.mean().abs() < 5 * 0.09 / products.numel() ** 0.5, (axis, lag)


def test_packed_sequences_get_the_mask_of_a_dense_batch():
    tensors, starts = inputs(2, 150), integers([0, 150, 300], torch.empty(0, device="cuda"))
    packed = [x.flatten(0, 1) for x in tensors]
    torch.manual_seed(5)
    weights = flash_attn_varlen_func(*packed, starts, starts, 150, 150, 0.5, return_attn_probs=True)[2]
    assert torch.equal(~weights.signbit(), kept_by(5, *tensors, 0.5))


def test_dropout_survives_checkpointing_and_is_drawn_anew_in_each_replay():
    def layer(*qkv):
        return attention(*qkv, dropout_p=0.5, deterministic=True)

    tensors, results = inputs(), []
    for function in (layer, lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(gradients(function, tensors, tensors[0]))
    assert all(map(torch.equal, *results))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*tensors)
    first, second = (graph.replay() or out.clone() for _ in range(2))
    assert not torch.equal(first, second)
