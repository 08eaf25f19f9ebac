import pytest
import torch
from sweep.test_grid import problems
from torch.nn.attention.flex_attention import create_block_mask
from zoo import sparse

from attnbench import UsageError, assert_attention_close
from attnbench.cases.case import Case
from attnbench.cases.problem import Problem
from attnbench.kernels.kernel import load
from attnbench.kernels.registry import resolve
from attnbench.kernels.trial import run_trial
from attnbench.masks import MASKS, planning
from attnbench.masks.arguments import mask_arguments, sparsity_of
from attnbench.masks.loading import mask_of
from attnbench.masks.spec import parse_spec

CPU = torch.device("cpu")


def problem_with(**fields):
    return Problem(**{"batch": 1, "heads": 1, "seq_q": 6, "head_dim": 8, "dtype": "fp32", **fields})


def dense(problem):
    return planning.dense_mask(mask_of(problem, CPU).function, problem.shape_of("bhqk"), CPU)


@pytest.mark.parametrize(
    ("spec", "seq_q", "rows"),
    [
        ("causal", 2, "111110 111111"),
        ("prefix-lm:50%", 6, "111000 111000 111000 111100 111110 111111"),
        ("chunked:4", 6, "100000 110000 111000 111100 000010 000011"),
        ("streaming:2:1", 3, "101100 100110 100011"),
        ("neighbourhood-2d:2:3", 6, "110110 110110 011011 110110 110110 011011"),
        ("causal@2", 6, "110000 110000 111100 111100 111111 111111"),
    ],
)
def test_a_built_in_mask(spec, seq_q, rows):
    mask = dense(problem_with(mask_mod=spec, seq_q=seq_q, seq_k=6))[0, 0]
    assert " ".join("".join(map(str, row)) for row in mask.int().tolist()) == rows


def test_the_random_masks_have_their_structure():
    def mask(spec):
        return dense(problem_with(mask_mod=spec, seq_q=64, heads=2))[0]

    assert set(mask("random-blocks:25%:8").sum(-1).flatten().tolist()) == {16}
    top = mask("top-k-blocks:2:8")
    assert (top[:, 15::8].sum(-1) == 16).all()
    assert not top[0].equal(top[1])
    for spec in ("documents:4", "tree:16"):
        visible = mask(spec)[0].float()
        # Each is causal and transitive, and hides some earlier keys.
        assert (visible @ visible > 0).equal(visible.tril() > 0)
        assert 64 <= visible.sum() < 64 * 65 / 2
    assert not mask("irregular:1").any(-1).all()


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in MASKS), ("documents", True)])
def test_the_planned_blocks_are_those_of_torch(name, compiled, monkeypatch):
    monkeypatch.setattr(planning, "compiles", lambda shape, device: compiled)
    monkeypatch.setattr(planning, "_COMPILED_COUNTS", 512)
    problem = problem_with(mask_mod=name, batch=2, heads=2, seq_q=70, seq_k=100)
    function, shape = mask_of(problem, CPU).function, problem.shape_of("bhqk")
    ours, theirs = (
        planning.block_mask(function, shape, CPU, (16, 32)),
        create_block_mask(function, *shape, CPU, (16, 32)),
    )
    for field in (
        "kv_num_blocks",
        "kv_indices",
        "full_kv_num_blocks",
        "full_kv_indices",
        "q_indices",
        "full_q_indices",
    ):
        assert getattr(ours, field).equal(getattr(theirs, field)), field


def test_work_counts_what_is_visible():
    problem = problem_with(mask_mod="chunked:4", heads=4, kv_heads=2, seq_q=3, seq_k=8, window=(1, -1))
    sparsity = sparsity_of(problem, None, load(resolve("zoo.sparse:sound")), CPU)
    assert sparsity.picture == ("00009900", "00000990", "00000099")
    assert (sparsity.pairs, sparsity.seen_keys, sparsity.density) == (4 * 6, 2 * 4, 6 / 24)
    assert problem.flops("fwd", sparsity.pairs) == 24 * 4 * 8
    assert sparsity.plan_ms > 0


@pytest.mark.parametrize(
    ("impl", "spec", "bias_rows", "keyword"),
    [
        ("tensorized", "padding", 4, "mask"),
        ("tensorized", "padding", None, "block_mask"),
        ("tensorized", "causal", 4, "block_mask"),
        ("flex", "padding", 4, "block_mask"),
    ],
)
def test_a_pair_biases_key_mask_is_a_tensor_for_a_kernel_that_names_no_function(impl, spec, bias_rows, keyword):
    problem = problem_with(batch=4, mask_mod=spec, bias="bhqk", bias_rows=bias_rows)
    given = mask_arguments(problem, load(resolve(impl)), CPU)
    assert given.keys() == {"mask_mod", keyword}
    assert keyword != "mask" or given["mask"].equal(dense(problem)[:, :, :1])


def test_flags_name_masks_and_score_functions():
    cells = problems(mask="none,b11k,Prefix_LM:2k", score="softcap:20", seq_len="64", causal="false")
    assert [(p.mask, p.mask_mod) for p in cells] == [(None, None), ("b11k", None), (None, "prefix-lm:2048")]
    assert {p.score_mod for p in cells} == {"softcap:20"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("prefixlm", "Did you mean 'prefix-lm'"),
        ("random-blocks:0.1", "as in 25%"),
        ("chunked:4:4", "Too many numbers for chunked:CHUNK"),
        ("absent.py:mask", "no file absent.py"),
    ],
)
def test_a_bad_spec_is_named(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_spec(text, MASKS, "mask")


OWN = """
import torch
from torch.nn.attention.flex_attention import create_block_mask
FLAGS = torch.rand(8) < 0.5
def table(b, h, q_idx, kv_idx): return FLAGS[kv_idx]
def made(seq_k): return (lambda flags: lambda b, h, q, kv: flags[kv])(torch.rand(seq_k) < 0.5)
def branches(b, h, q_idx, kv_idx): return q_idx > 0 if kv_idx > 0 else q_idx == 0
def number(b, h, q_idx, kv_idx): return q_idx - kv_idx
def shifts(b, h, q_idx, kv_idx): return q_idx.add_(2) > kv_idx
def blocks(): return create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 8, 8, "cpu", 8)
def gated(seq_k):
    gates, slope = torch.randn(seq_k, requires_grad=True).sigmoid().cumsum(0), torch.rand(2, requires_grad=True)[0]
    return lambda score, b, h, q_idx, kv_idx: score + slope * (gates[q_idx] - gates[kv_idx])
def two(q_idx, kv_idx): return q_idx > kv_idx
"""


def test_a_users_own_mask(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def trial(name, length=6):
        case = Case(problem=problem_with(mask_mod=f"{tmp_path}/own.py:{name}", seq_q=length))
        return run_trial(load(resolve("zoo.sparse:dense_mask")), case, CPU)

    assert trial("table").status == trial("made", 20).status == "ok"
    assert (trial("table", 20).status, trial("table", 20).reason[-34:]) == (
        "unsupported",
        ": it reads item 19 of a tensor's 8",
    )
    assert (trial("blocks").status, trial("blocks", 20).status) == ("ok", "unsupported")
    complaints = {"branches": "control flow", "number": "not torch.int64", "shifts": "in place", "two": "It must take"}
    for name, complaint in complaints.items():
        with pytest.raises(UsageError, match=complaint):
            trial(name)


@pytest.mark.parametrize("probe", [None, "accumulate", "checkpoint"])
def test_a_table_that_is_computed_from_parameters_gets_its_gradient(probe, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    case = Case(problem=problem_with(score_mod=f"{tmp_path}/own.py:gated"), pass_="fwd+bwd", probe=probe)
    result = run_trial(load(resolve("zoo.sparse:sound")), case, CPU)
    assert result.status == "ok", result.reason
    assert "dcaptured" in result.accuracy.tensors


PLACES = torch.arange(40) * 0.1


def is_near(b, h, q_idx, kv_idx):
    """Many of the distances lie at the threshold, and FP64 would put some on its other side."""
    return (PLACES[q_idx] - PLACES[kv_idx]).abs() <= 0.3


def hides_far_keys(score, b, h, q_idx, kv_idx):
    return torch.where(is_near(b, h, q_idx, kv_idx), score, -torch.inf)


def adds_in_place(score, b, h, q_idx, kv_idx):
    score += 0.01 * (q_idx - kv_idx)
    return score


@pytest.mark.parametrize("function", [is_near, hides_far_keys, adds_in_place])
def test_a_function_means_what_it_does_in_its_own_dtypes(function):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 40, 2, 16, requires_grad=True) for _ in "qkv")
    blocks = create_block_mask(is_near, None, None, 40, 40, CPU, 16)
    keywords = {"block_mask": blocks} if function is is_near else {"score_mod": function}
    out, dout = sparse.sound(q, k, v, **keywords), torch.randn(q.shape)
    assert_attention_close(out, q, k, v, **keywords, dout=dout, dq=torch.autograd.grad(out, q, dout)[0])
    with pytest.raises(AssertionError):
        assert_attention_close(sparse.sound(q, k, v), q, k, v, **keywords)


def test_the_assertion_takes_functions_and_their_gradients():
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 2, 40, 2, 16)
    gates = torch.randn(2, 40, requires_grad=True)

    def forget(score, b, h, q_idx, kv_idx):
        return torch.where(kv_idx == 3, -torch.inf, score + (gates[h, q_idx] - gates[h, kv_idx]).sigmoid())

    blocks = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx + b >= kv_idx, 2, None, 40, 40, CPU, 16)
    out = sparse.sound(q, k, v, block_mask=blocks, score_mod=forget)
    [gradient] = torch.autograd.grad(out, gates, dout)
    assert_attention_close(out, q, k, v, mask_mod=blocks.mask_mod, score_mod=forget)
    keywords = {"block_mask": blocks, "score_mod": forget, "dout": dout}
    assert_attention_close(out, q, k, v, **keywords, dcaptured={gates: gradient})
    with pytest.raises(AssertionError, match="dcaptured"):
        assert_attention_close(out, q, k, v, **keywords, dcaptured={gates: gradient * 1.01})
    with pytest.raises(AssertionError, match="the score function is ignored"):
        assert_attention_close(sparse.sound(q, k, v), q, k, v, score_mod=forget)


def test_a_16_bit_table_gets_a_rounding_for_each_score():
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 2, 40, 1, 16)
    table = torch.randn(40, 40, dtype=torch.bfloat16, requires_grad=True)

    def biased(score, b, h, q_idx, kv_idx):
        return score + table[q_idx + 0 * b, kv_idx]

    out = sparse.sound(q, k, v, score_mod=biased)
    [gradient] = torch.autograd.grad(out, table, dout)
    assert_attention_close(out, q, k, v, score_mod=biased, dout=dout, dcaptured={table: gradient})
    with pytest.raises(AssertionError, match="dcaptured"):
        assert_attention_close(out, q, k, v, score_mod=biased, dout=dout, dcaptured={table: gradient * 1.1})
