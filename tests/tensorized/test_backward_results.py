"""The backward kernels on a GPU, against autograd through plain FP64 attention."""

import gc
import itertools
from dataclasses import replace

import pytest
import torch
from tensorized.caches import integers
from tensorized.plain_attention import assert_close, draw, exact, exact_gradients, gradients, inputs

from attnbench.impls.tensorized import attention, attention_portable
from attnbench.impls.tensorized.runtime import dispatch, gpu

pytestmark = pytest.mark.hopper
both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["fused", "deterministic"])
DEEPSEEK = (192, 128)


def each_of_dims(*dims):
    """A pair is a head dim and a narrower value dim."""
    return pytest.mark.parametrize("dims", [dim if isinstance(dim, tuple) else (dim, dim) for dim in dims], ids=str)


@pytest.fixture(autouse=True)
def short_sequences_reach_the_fused_pass(monkeypatch):
    monkeypatch.setattr("attnbench.impls.tensorized.sm90_backward.backward.FUSED_WIDE_KEYS", 0)


def check(tensors, deterministic=False, kernel=attention, **options):
    dout = draw(*tensors[0].shape[:-1], tensors[2].shape[-1], dtype=tensors[0].dtype, seed=9)
    found = gradients(kernel, tensors, dout, deterministic=deterministic, **options)
    assert_close(found, exact_gradients(tensors, dout, **options))


@both_modes
@each_of_dims(24, 64, 72, 96, 128, 192, 256, DEEPSEEK)
def test_lengths_around_the_tiles(dims, deterministic):
    lengths = [(1, 300), (64, 128), (97, 81), (200, 63), (129, 321), (700, 700)]
    for (seq_q, seq_k), causal in itertools.product(lengths, (False, True)):
        check(inputs(2, seq_q, seq_k, 4, 2, *dims), deterministic, causal=causal)


@both_modes
@each_of_dims(64, 128, 256, DEEPSEEK)
def test_windows_softcap_and_alibi_in_fp16(dims, deterministic):
    tensors = inputs(2, 400, 530, 6, 2, *dims, dtype=torch.float16)
    for window in ((100, 0), (30, 200), (-1, 17)):
        check(tensors, deterministic, window_size=window)
    check(tensors, deterministic, softcap=3.0, alibi_slopes=torch.rand(2, 6, device="cuda") / 8, causal=True)


@both_modes
@each_of_dims(64, 128, 256, DEEPSEEK)
@pytest.mark.parametrize("kernel", [attention, attention_portable])
def test_packed_sequences(kernel, dims, deterministic):
    lengths_q, lengths_k = [300, 0, 5, 129, 40, 128], [300, 7, 260, 129, 0, 500]
    q, k, v = (x[0] for x in inputs(1, sum(lengths_q), sum(lengths_k), 4, 2, *dims))
    dout = draw(*q.shape[:-1], dims[1], seed=9)
    offsets_q, offsets_k = (integers([0, *itertools.accumulate(lengths)], q) for lengths in (lengths_q, lengths_k))
    options = {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k, "deterministic": deterministic}
    found = gradients(kernel, (q, k, v), dout, causal=True, **options)
    pieces = zip(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), dout.split(lengths_q), strict=True)
    right = [exact_gradients([x[None] for x in piece[:3]], piece[3][None], causal=True) for piece in pieces]
    assert_close(found, [torch.cat(parts, dim=1)[0] for parts in zip(*right, strict=True)])


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_tiles_agree_and_the_deterministic_mode_repeats_bit_for_bit(dim):
    tensors = inputs(3, 1500, 1500, 16, 4, dim)
    dout = draw(*tensors[0].shape, seed=9)
    right = exact_gradients(tensors, dout, causal=True)
    assert_close(gradients(attention, tensors, dout, causal=True), right)
    first, *others = (gradients(attention, tensors, dout, causal=True, deterministic=True) for _ in range(5))
    assert_close(first, right)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_the_lse_has_a_gradient_too():
    tensors = inputs(2, 200, 333)
    douts = (draw(*tensors[0].shape, seed=9), draw(2, 4, 200, dtype=torch.float32))
    right = gradients(lambda *qkv: exact(*qkv)[:2], [x.double() for x in tensors], [x.double() for x in douts])
    assert_close(gradients(attention, tensors, douts, return_lse=True), right)


def test_strided_inputs_and_a_broadcast_gradient():
    tensors = draw(2, 300, 3, 4, 64).unbind(2)
    dout = torch.ones((), dtype=torch.bfloat16, device="cuda").expand(2, 300, 4, 64)
    assert_close(gradients(attention, tensors, dout), exact_gradients(tensors, dout))


@both_modes
def test_memory_is_linear_in_length(deterministic):
    def peak(length):
        tensors = inputs(1, length, length, 2, 2, 128)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(attention, tensors, tensors[0], causal=True, deterministic=deterministic)
        return torch.cuda.max_memory_allocated() - before

    assert peak(32768) <= 4.2 * peak(8192)


@both_modes
@each_of_dims(64, 80, 128, 256, DEEPSEEK)
@pytest.mark.parametrize("causal", [False, True])
def test_few_long_tiles_are_split_and_dk_and_dv_still_repeat(causal, dims, deterministic):
    for sizes in ((1, 1100, 1100, 14, 2), (1, 3000, 200, 3, 1), (1, 70, 5000, 2, 1), (1, 2200, 2200, 8, 8)):
        tensors = inputs(*sizes, *dims)
        check(tensors, deterministic, causal=causal)
        dout = tensors[0][..., : dims[1]]
        first, second = (gradients(attention, tensors, dout, causal=causal)[1:] for _ in range(2))
        assert all(map(torch.equal, first, second))


@each_of_dims(64, 72, 128, DEEPSEEK)
@pytest.mark.parametrize("causal", [False, True])
def test_many_heads_whose_rows_are_done_in_the_background(causal, dims):
    tensors = inputs(6, 1900, 1900, 12, 12, *dims)
    dout = draw(*tensors[2].shape, seed=9)
    right = exact_gradients(tensors, dout, causal=causal)
    for _ in range(3):
        assert_close(gradients(attention, tensors, dout, causal=causal), right)


@each_of_dims(64, 128, DEEPSEEK)
def test_uneven_documents_are_split_and_done_in_the_background(dims):
    lengths = [1900, 3, 0, 700, 129, *[450] * 20, 2100]
    q, k, v = (x[0] for x in inputs(1, sum(lengths), sum(lengths), 24, 12, *dims))
    dout, starts = draw(*q.shape[:-1], dims[1], seed=9), integers([0, *itertools.accumulate(lengths)], q)
    found = gradients(attention, (q, k, v), dout, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
    pieces = zip(*(x.split(lengths) for x in (q, k, v, dout)), strict=True)
    right = [exact_gradients([x[None] for x in piece[:3]], piece[3][None], causal=True) for piece in pieces]
    assert_close(found, [torch.cat(parts, dim=1)[0] for parts in zip(*right, strict=True)])


@both_modes
@pytest.mark.parametrize("dim", [40, 96, 128, 192, 256])
@pytest.mark.parametrize("name", ["A100", "A10"])
def test_the_portable_backward_in_the_tilings_of_other_gpus(name, dim, deterministic, monkeypatch):
    other = replace(gpu.EXAMPLES[name], architecture="sm_90")
    monkeypatch.setattr("attnbench.impls.tensorized.sm80.backward.SCALAR_ATOMICS", ("sm_90",))
    monkeypatch.setattr(dispatch, "gpu_spec", lambda device: other)
    monkeypatch.setattr(dispatch, "_plan", dispatch._plan.__wrapped__)
    for (seq_q, seq_k), causal in itertools.product([(97, 81), (129, 321), (900, 900)], (False, True)):
        check(inputs(2, seq_q, seq_k, 4, 2, dim), deterministic, attention_portable, causal=causal)


def test_the_portable_backward_with_a_window_softcap_and_alibi():
    options = {"window_size": (100, 30), "softcap": 3.0, "alibi_slopes": torch.rand(2, 6, device="cuda") / 8}
    check(inputs(2, 400, 530, 6, 2, 128, dtype=torch.float16), kernel=attention_portable, **options)
