"""The FP8 kernel's results. `attnbench verify tensorized-fp8` judges it against the budget."""

import math

import pytest
import torch
from tensorized.plain_attention import draw, exact, inputs

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized import attention_fp8, quantize_fp8

hopper = pytest.mark.hopper


def relative_error(out, right):
    """Of the worst row."""
    return ((out.double() - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-30)).max().item()


@hopper
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"seq_q": 1000}, {}),
        ({"seq_q": 1000, "dtype": torch.float16}, {"causal": True}),
        ({"seq_q": 1, "seq_k": 5000, "heads": 8, "kv_heads": 2}, {}),
        ({"seq_q": 700, "seq_k": 129, "dim": 72}, {"causal": True}),
        ({"seq_q": 900, "dim": 64}, {"window_size": (200, 31)}),
        ({"seq_q": 300}, {"softcap": 2.0}),
        ({"seq_q": 300}, {"softmax_scale": -0.05, "causal": True}),
        ({"seq_q": 300, "batch": 40}, {"causal": True}),
    ],
)
def test_it_is_as_close_as_e4m3_allows(shape, options):
    q, k, v = inputs(**{"dim": 128} | shape)
    out, lse = attention_fp8(q, k, v, return_lse=True, **options)
    right, right_lse, _ = exact(q, k, v, **options)
    # Rounding each of Q, K, V and the weights costs 2.7%.
    assert (out - right).norm() < 0.06 * right.norm()
    assert relative_error(out, right) < 0.2
    torch.testing.assert_close(lse, right_lse.float(), atol=0.2, rtol=0)


@hopper
def test_each_block_has_its_own_scale():
    q, k, v = inputs(1, 512, dim=128)
    v[:, 256:] *= 2.0**30
    q[:, :256] *= 2.0**-20
    k[:, :256] *= 2.0**20
    q[:, 256:] = 0
    assert relative_error(attention_fp8(q, k, v, causal=True), exact(q, k, v, causal=True)[0]) < 0.2


@hopper
def test_a_channel_of_outliers_is_spread():
    q, k, v = inputs(1, 1024, dim=128)
    q[..., 5] *= 6
    k[..., 5] *= 6
    right = exact(q, k, v)[0]
    unrotated = exact(q.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn), v)[0]
    assert (attention_fp8(q, k, v) - right).norm() < (unrotated - right).norm()


@hopper
def test_the_widest_gap_between_scores_does_not_overflow():
    """One channel becomes 128 equal ones, each at the top of its range."""
    q, k, v = inputs(1, 128, dim=128)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[:, ::2, :, 0], k[:, 1::2, :, 0] = 1.75, 1.75, -1.75
    assert relative_error(attention_fp8(q, k, v), exact(q, k, v)[0]) < 0.1


@hopper
def test_a_long_sum_of_one_sign_does_not_stall():
    q, k, v = inputs(1, 64, 2**17, heads=1, dim=128)
    v = v.abs() + 1
    assert relative_error(attention_fp8(q, k, v), exact(q, k, v)[0]) < 0.01


@hopper
@pytest.mark.parametrize("share", [0.3, 0.95])
def test_a_planted_key_is_found_among_128k(share):
    """With its true share of the weight: the faint keys that are taken after it still count."""
    q, k, v = inputs(1, 128, 2**17, heads=2, dim=128)
    places = torch.linspace(0, 2**17 - 1, 128, device="cuda").long()
    q, k = q * (math.sqrt(128) / q.norm(dim=-1, keepdim=True)), k / 8
    k[:, places] = q * (math.log(2**17 * share / (1 - share)) / math.sqrt(128))
    v[:, places] = draw(1, 128, 2, 128, seed=7).sign() * 4
    out, right = attention_fp8(q, k, v).double(), exact(q, k, v)[0]
    found = torch.einsum("bqhd,bkhd->bhqk", out, v[:, places].double()).argmax(-1)
    assert (found == torch.arange(128, device="cuda")).all()
    assert relative_error(out, right) < 0.25


@hopper
def test_quantised_inputs_can_be_kept_and_mixed():
    q, k, v = inputs(2, 300, dim=128)
    other = draw(2, 77, 4, 128, seed=9)
    kept = quantize_fp8(q, k, v)
    assert torch.equal(attention_fp8(*kept), attention_fp8(q, k, v))
    assert torch.equal(attention_fp8(quantize_fp8(other, k[:, :0], v[:, :0])[0], *kept[1:]), attention_fp8(other, k, v))
    with pytest.raises(ValueError, match="in their order"):
        attention_fp8(kept[0], kept[2], kept[1])


@hopper
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(3))
def test_what_is_not_finite_shows(which, value):
    for row in range(130, 138):
        tensors = inputs(1, 400, heads=1, dim=128)
        tensors[which][0, row, 0, 3] = value
        assert not attention_fp8(*tensors)[0, row].isfinite().all()


@hopper
def test_no_keys_give_zeros():
    out, lse = attention_fp8(*inputs(1, 5, 0), return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (inputs(dim=192, device="cpu"), "head dims up to 128"),
        ([tensor.requires_grad_() for tensor in inputs(device="cpu")], "no backward pass"),
        (inputs(device="cpu"), "needs an H100 or H200"),
    ],
)
def test_refusals_name_their_cause(tensors, cause):
    with pytest.raises(NotImplementedError, match=cause):
        attention_fp8(*tensors)
