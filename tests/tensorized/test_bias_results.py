"""The kernels for small head dims and shared biases on a Hopper GPU, against FP64 autograd."""

import pytest
import torch
from tensorized import mods
from tensorized.plain_attention import draw
from tensorized.test_flex_results import assert_agree, leaves, widened

from attnbench import assert_attention_close
from attnbench.impls.tensorized import attention, attention_off
from attnbench.impls.tensorized.runtime.launch import Launch

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def on_these_kernels(monkeypatch):
    sources, launch = set(), Launch.__call__
    monkeypatch.setattr(
        Launch, "__call__", lambda own, tensors: sources.add(own.variant.source) or launch(own, tensors)
    )
    yield
    assert {each.partition("/")[0] for each in sources} == {"sm90_bias"}


def attend(inputs, function=attention, **options):
    out, lse = function(*(x.transpose(1, 2) for x in inputs), return_lse=True, **options)
    return out.transpose(1, 2), lse


def exact(inputs, bias=None, mask=None, window_size=(-1, -1)):
    """Returns the output, the LSE and the widened leaves."""
    wide = widened(inputs if bias is None else [*inputs, bias])
    (batch, _, seq_q, _), seq_k = inputs[0].shape, inputs[1].shape[2]
    left, right = (seq_q + seq_k if side < 0 else side for side in window_size)

    def score_mod(score, *_):
        return score if bias is None else score + wide[3].repeat_interleave(batch // len(bias), 0)

    def mask_mod(b, h, q, k):
        inside = (k - q - (seq_k - seq_q) <= right) & (q - k + (seq_k - seq_q) <= left)
        return inside if mask is None else inside & mask.repeat_interleave(batch // len(mask), 0)

    return *mods.exact(*wide[:3], score_mod, mask_mod), wide


def check(inputs, bias=None, function=attention, **options):
    (out, lse), (right, right_lse, wide) = (
        attend(inputs, function, bias=bias, **options),
        exact(inputs, bias, **options),
    )
    torch.testing.assert_close(lse, right_lse.float(), atol=1e-5, rtol=1e-5)
    assert_agree(out, inputs if bias is None else [*inputs, bias], right, wide)


def check_verdict(inputs, bias=None, **options):
    """For rows with few large weights, where rounding the output moves dQ by more than `assert_agree` allows."""
    given = dict(zip("qkv", (x.detach().transpose(1, 2) for x in inputs), strict=True))
    given |= {} if bias is None else {"bias": bias.detach()}
    tracked = {name: x.detach().requires_grad_() for name, x in given.items()}
    result, dout = attention(**tracked, **options, return_lse=True), given["q"]
    gradients = zip(given, torch.autograd.grad(result[0], list(tracked.values()), dout), strict=True)
    assert_attention_close(result, **given, **options, dout=dout, **{f"d{name}": each for name, each in gradients})


def learned(*shape, dtype=torch.bfloat16):
    return draw(*shape, dtype=dtype, seed=5).requires_grad_()


def rows(batch, seq_q, seq_k, heads=2, **options):
    return leaves(seq_q, seq_k, heads, heads, batch=batch, **{"dim": 32} | options)


@pytest.mark.parametrize(
    ("batch", "seq_q", "seq_k"),
    [(150, 384, 384), (7, 201, 333), (1100, 49, 49), (41, 800, 900), (2, 1500, 17)],
    ids=str,
)
def test_any_lengths(batch, seq_q, seq_k):
    """Tables fit in shared memory or don't, and blocks of threads run one round or many."""
    check(rows(batch, seq_q, seq_k), learned(1, 2, seq_q, seq_k))


@pytest.mark.parametrize(
    ("dim", "dtype", "bias_dtype"),
    [(16, torch.float16, torch.float16), (20, torch.bfloat16, torch.float32), (64, torch.float16, torch.float32)],
    ids=str,
)
def test_every_tiling_and_dtype(dim, dtype, bias_dtype):
    inputs = rows(60, 250, 500, dim=dim, dtype=dtype)
    check(inputs, learned(2, 2, 250, 500, dtype=bias_dtype), mask=draw(60, 1, 1, 500, seed=6) > -1)


@pytest.mark.parametrize("seq_k", [49, 128, 150, 256, 260, 384, 400, 512])
@pytest.mark.parametrize(
    ("dim", "dtype", "bias_dtype"),
    [(16, torch.bfloat16, torch.float32), (32, torch.float16, torch.float16), (64, torch.bfloat16, torch.bfloat16)],
    ids=str,
)
def test_one_pass_for_dq_and_the_bias(seq_k, dim, dtype, bias_dtype):
    """These lengths meet each way of sharing out the keys, with and without a block past the end."""
    inputs = rows(90, 200, seq_k, dim=dim, dtype=dtype)
    check_verdict(inputs, learned(1, 2, 200, seq_k, dtype=bias_dtype), mask=draw(90, 1, 1, seq_k, seed=6) > -1)


def test_a_block_past_the_end_adds_nothing_where_delta_overflows_fp16():
    (q, k, v), bias = rows(40, 100, 260, dtype=torch.float16), learned(1, 2, 100, 260, dtype=torch.float16)
    out, _ = attend([q, k, torch.full_like(v, 2048)], bias=bias)
    assert torch.autograd.grad(out, (q, bias), torch.full_like(out, 64))[0].isfinite().all()


def test_narrower_values_without_the_tensorized_row_sum():
    q, k, v = rows(8, 128, 128)
    check([q, k, v[..., :8].detach().requires_grad_()], learned(1, 2, 128, 128), attention_off)


@pytest.mark.parametrize(
    ("bias", "mask"),
    [((1, 1), (1, 1, 128)), ((2, 2), (12, 2, 1)), ((2, 1), (3, 2, 128)), ((12, 1), (2, 1, 1)), (None, (12, 1, 128))],
    ids=str,
)
def test_biases_and_masks_shared_in_any_way(bias, mask):
    strided = bias and learned(*bias, 250, 128).detach().mT.requires_grad_()
    check(rows(12, 128, 250), strided, mask=draw(*mask, 250, seed=6) > -1)


@pytest.mark.parametrize("window_size", [(-1, 0), (70, 5)], ids=str)
@pytest.mark.parametrize(("seq_q", "seq_k"), [(500, 250), (250, 500)])
def test_windows(window_size, seq_q, seq_k):
    check_verdict(rows(40, seq_q, seq_k), learned(1, 2, seq_q, seq_k), window_size=window_size)


@pytest.mark.parametrize("masked", [False, True])
def test_no_bias(masked):
    check(rows(100, 250, 333), mask=draw(100, 1, 1, 333, seed=6) > 0 if masked else None)


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_that_see_nothing_or_only_late_and_rising_scores(bias_dtype):
    bias, mask = learned(1, 2, 250, 500, dtype=bias_dtype).detach(), draw(60, 1, 1, 500, seed=6) > -1
    bias[0, 0] += torch.arange(500, device=bias.device) / 5 - 100
    bias[0, 1, ::3, :200], bias[0, 1, 1::3, :130], bias[0, 1, 7] = -torch.inf, torch.finfo(bias_dtype).min, -torch.inf
    mask[0], mask[1, ..., :300] = False, False
    check_verdict(rows(60, 250, 500), bias, mask=mask)


def test_the_lse_has_a_gradient():
    inputs, bias = rows(7, 201, 333), learned(1, 2, 201, 333)
    (_, lse), (_, right, wide) = attend(inputs, bias=bias), exact(inputs, bias)
    assert_agree(lse.bfloat16(), [*inputs[:2], bias], right, [*wide[:2], wide[3]])


@pytest.mark.parametrize(("dim", "bias_dtype"), [(32, torch.float32), (64, torch.bfloat16)], ids=str)
def test_gradients_repeat_bit_for_bit(dim, bias_dtype):
    """At dim 64 the products keep shared memory busiest, and a stage that is released too early gets overwritten."""
    inputs, bias = rows(800, 384, 384, dim=dim), learned(1, 2, 384, 384, dtype=bias_dtype)
    first, *others = (torch.autograd.grad(attend(inputs, bias=bias)[0], [*inputs, bias], inputs[0]) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("gain", [0.01, 30, 3000])
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32, None], ids=str)
def test_the_verdict_on_flat_and_sharp_scores(gain, bias_dtype):
    (q, k, v), bias = rows(40, 201, 333), bias_dtype and 4 * draw(1, 2, 201, 333, dtype=bias_dtype)
    if bias_dtype:
        bias[..., ::5, :] = bias[..., :100] = -1e4
    check_verdict([gain * q, k, v + 3], bias)
