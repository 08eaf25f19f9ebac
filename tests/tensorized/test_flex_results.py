"""flex_attention, biases and masks on a Hopper GPU, against FP64 autograd."""

import pytest
import torch
from feature_cases import trial
from tensorized import mods
from tensorized.plain_attention import draw
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask

from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.problem import Problem
from attnbench.impls.tensorized import attention, flex_attention, scaled_dot_product_attention
from attnbench.impls.tensorized.runtime import driver

pytestmark = pytest.mark.hopper
MASKS, SCORES = list(mods.masks(1, 1, "cpu")), list(mods.scores(1, 1, "cpu"))


def leaves(seq_q=500, seq_k=700, heads=4, kv_heads=2, dim=64, batch=3, dtype=torch.bfloat16):
    sizes = ((heads, seq_q), (kv_heads, seq_k), (kv_heads, seq_k))
    return [draw(batch, *size, dim, dtype=dtype, seed=seed).requires_grad_() for seed, size in enumerate(sizes)]


def widened(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_agree(out, inputs, right, right_inputs):
    """Each row is held to the limit, since a wrong score would be lost in a whole tensor's error."""
    dout = draw(*out.shape, dtype=out.dtype, seed=9)
    found, wanted = torch.autograd.grad(out, inputs, dout), torch.autograd.grad(right, right_inputs, dout.double())
    for place, (ours, exact) in enumerate(zip((out, *found), (right, *wanted), strict=True)):
        error, size = (ours - exact).norm(dim=-1), exact.norm(dim=-1)
        assert (error <= 3 * torch.finfo(out.dtype).eps * (size + size.mean())).all(), f"result {place}"


def check(inputs, mask=None, score=None, block_size=128):
    (batch, heads, seq_q, _), seq_k = inputs[0].shape, inputs[1].shape[2]
    mask_mod = mask and mods.masks(seq_q, seq_k, "cuda")[mask]
    block_mask = mask and create_block_mask(
        mask_mod, batch, heads if "head" in mask else None, seq_q, seq_k, BLOCK_SIZE=block_size
    )
    (score_mod, learned), (exact_mod, exact_learned) = (
        mods.scores(seq_q, seq_k, "cuda", dtype)[score] if score else (None, [])
        for dtype in (torch.float32, torch.float64)
    )
    out, aux = flex_attention(*inputs, score_mod, block_mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    right, right_lse = mods.exact(*(wide := widened(inputs)), exact_mod, mask_mod)
    torch.testing.assert_close(aux.lse, right_lse.float(), atol=1e-4, rtol=1e-5)
    assert_agree(out, [*inputs, *learned], right, [*wide, *exact_learned])


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    check(leaves(), mask)


@pytest.mark.parametrize("score", SCORES)
def test_score_functions(score):
    check(leaves(dim=128), score=score)


@pytest.mark.parametrize(("dim", "seq_q"), [(16, 500), (36, 500), (128, 1300), (128, 40), (256, 500)])
def test_every_tiling(dim, seq_q):
    check(leaves(seq_q, dim=dim, dtype=torch.float16), "table for each head", "relative bias")


@pytest.mark.parametrize("mask", ["causal", "table for each head"])
def test_more_tiles_than_multiprocessors(mask):
    check(leaves(4200, 4200, 8, 8, 128, batch=1), mask)


@pytest.mark.parametrize("block_size", [48, 256, (64, 128)], ids=str)
def test_any_block_size(block_size):
    check(leaves(), "documents", block_size=block_size)


def test_a_block_mask_hides_what_it_does_not_list():
    inputs, listed = leaves(512, 512, batch=1), torch.tensor([[[[0, 5], [7, 2]] * 4]], dtype=torch.int32, device="cuda")
    indices = torch.nn.functional.pad(listed, (0, 6))
    block_mask = BlockMask.from_kv_blocks(torch.full_like(listed[..., 0], 2), indices, BLOCK_SIZE=64)
    for _ in range(2):
        right, _ = mods.exact(
            *(wide := widened(inputs)),
            None,
            lambda b, h, q, k: (indices[0, 0, q // 64, :2] == k[..., None] // 64).any(-1),
        )
        assert_agree(flex_attention(*inputs, block_mask=block_mask, enable_gqa=True), inputs, right, wide)
        indices[..., 0] += 1 - 2 * (indices[..., 0] == 7).int()


def test_new_numbers_tensors_and_lengths_need_no_compilation():
    def run(length, width):
        q, k, v = (x.detach() for x in leaves(length, length, 2, 2))
        offsets = draw(length, dtype=torch.float32, seed=width)

        def score_mod(s, b, h, q, k):
            return torch.where((q - k).abs() < width, s * (width / 50) + offsets[k], -torch.inf)

        right, _ = mods.exact(*widened((q, k, v)), score_mod)
        assert (flex_attention(q, k, v, score_mod) - right).norm() < 2**-8 * right.norm()
        return driver._load_module.cache_info().currsize

    assert run(300, 20) == run(777, 90)


@pytest.mark.parametrize("shape", [(4, 4, 200, 330), (2, 4, 200, 330), (200, 330), (4, 1, 1, 330)], ids=str)
def test_a_bias_and_a_mask_in_any_broadcast(shape):
    inputs = leaves(200, 330, batch=4, dim=32)
    bias, mask = draw(*shape, seed=5).requires_grad_(), draw(4, 1, 1, 330, seed=6) > -1
    out = attention(*(x.transpose(1, 2) for x in inputs), bias=bias, mask=mask, causal=True, softcap=4.0)
    *wide, wide_bias = widened([*inputs, bias])
    whole = wide_bias.repeat_interleave(2, 0) if shape[0] == 2 else wide_bias
    right, _ = mods.exact(*wide, lambda s, *_: 4 * (s / 4).tanh() + whole, lambda b, h, q, k: mask & (k <= q + 130))
    assert_agree(out.transpose(1, 2), [*inputs, bias], right, [*wide, wide_bias])


@pytest.mark.parametrize("shape", [(2, 1, 4, 90, 90), (2, 3, 1, 1, 90), (1, 3, 1, 90, 90), (90, 90)], ids=str)
@pytest.mark.parametrize("boolean", [True, False])
def test_sdpa_takes_an_attn_mask_with_more_leading_axes(shape, boolean):
    inputs = [x.detach().unflatten(0, (2, 3)).requires_grad_() for x in leaves(90, 90, 4, 4, 32, batch=6)]
    given = draw(*shape, seed=5) > -1 if boolean else draw(*shape, seed=5)
    right = torch.nn.functional.scaled_dot_product_attention(
        *(wide := widened(inputs)), given if boolean else given.double()
    )
    assert_agree(scaled_dot_product_attention(*inputs, given), inputs, right, wide)


def test_torch_compile_runs_it_unchanged():
    q, k, v = leaves(200, 200, 2, 2)

    def attend(q, k, v):
        return 2 * flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 8)

    assert torch.equal(torch.compile(attend, backend="eager")(q, k, v), attend(q, k, v))


@pytest.mark.parametrize("shape", [(1, 4, 200, 330), (3, 1, 1, 330)], ids=str)
def test_a_traced_bias_has_a_deterministic_gradient(shape):
    inputs, bias = leaves(200, 330, dim=128), draw(*shape, dtype=torch.float32, seed=5).requires_grad_()
    out = attention(*(x.transpose(1, 2) for x in inputs), bias=bias, deterministic=True).transpose(1, 2)
    first, *others = (torch.autograd.grad(out, bias, inputs[0], retain_graph=True)[0] for _ in range(4))
    *wide, wide_bias = widened([*inputs, bias])
    assert_agree(out, [*inputs, bias], mods.exact(*wide, lambda s, *_: s + wide_bias)[0], [*wide, wide_bias])
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("mask", "kv_heads"), [("prefix-lm", 16), ("causal", 2), ("random-blocks:10%", 4), ("documents:40", 2)]
)
def test_a_sparse_backward_over_an_odd_number_of_tiles(mask, kv_heads):
    """Causal tiles are paired, and the middle one has no partner."""
    problem = Problem(batch=3, heads=16, kv_heads=kv_heads, seq_q=2100, head_dim=128, dtype="bf16", mask_mod=mask)
    result = trial("tensorized", Case(problem=problem, pass_="fwd+bwd"), "cuda:0")
    assert result.status == "ok", result.reason


@pytest.mark.parametrize(
    ("mask", "kv_heads"),
    [
        ("random-blocks:15%", 2),
        ("random-blocks:20%", 8),
        ("top-k-blocks:12", 1),
        ("streaming:1000:4", 1),
        ("streaming:1000:4", 8),
        ("streaming:1500:0", 2),
    ],
)
def test_each_schedule_of_the_sparse_backward(mask, kv_heads):
    """A group head by head, a split last wave, long tiles among short ones, and a window that wraps around."""
    problem = Problem(batch=2, heads=8, kv_heads=kv_heads, seq_q=8300, head_dim=128, dtype="bf16", mask_mod=mask)
    result = trial("tensorized", Case(problem=problem, pass_="fwd+bwd"), "cuda:0")
    assert result.status == "ok", result.reason


@pytest.mark.parametrize("warmed", [False, True])
def test_a_graph_takes_a_block_mask_whose_lengths_may_be_unknown(warmed):
    inputs, mask_mod = leaves(1300, 1300, dim=128), mods.masks(1300, 1300, "cuda")["documents"]
    first, second = (create_block_mask(mask_mod, None, None, 1300, 1300) for _ in range(2))

    def gradients(block_mask):
        own = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(flex_attention(*own, block_mask=block_mask, enable_gqa=True), own, inputs[0])

    wanted, graph = gradients(first), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients(first if warmed else second)
    graph.replay()
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)


def test_a_captured_number_gets_all_of_its_67_million_terms():
    problem = Problem(batch=1, heads=1, seq_q=8200, head_dim=32, dtype="fp16", score_mod="temperature")
    case = Case(problem=problem, pass_="fwd+bwd", inputs=InputRecipe(family="coherent", seed=5787))
    result = trial("tensorized", case, "cuda:0")
    assert result.status == "ok", result.reason
    assert "dcaptured" in result.accuracy.tensors
