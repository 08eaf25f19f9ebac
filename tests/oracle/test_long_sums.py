"""Tensor cores truncate their fp32 sums, which biases a long row of fp16 values of one sign."""

import pytest
import torch
from feature_cases import trial

from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.inputs.values import make_values
from attnbench.cases.problem import Problem
from attnbench.cases.tensors import Outputs
from attnbench.oracle.verdict import judge


def case_of(queries, keys, dim, pass_="fwd"):
    problem = Problem(batch=1, heads=2, seq_q=queries, seq_k=keys, head_dim=dim, dtype="fp16")
    return Case(problem=problem, pass_=pass_, inputs=InputRecipe(family="same-sign"))


def truncating_attention(values, terms):
    """Its sum of weighted values is truncated to fp32 after every `terms` keys."""
    q, k, v = (tensor[0].transpose(0, 1).double() for tensor in (values.q, values.k, values.v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    total = torch.zeros_like(q)
    for some, rows in zip(weights.half().double().split(terms, -1), v.split(terms, -2), strict=True):
        total = ((total + some @ rows).view(torch.int64) & -(1 << 29)).view(torch.float64)
    return Outputs((total / weights.sum(-1, keepdim=True)).transpose(0, 1)[None].half())


@pytest.mark.parametrize(("terms", "ok"), [(4, True), (1, False)])
def test_a_tensor_cores_truncation_passes_and_more_of_it_fails(terms, ok):
    """Truncating after every four keys gives about the bias that an H200 does."""
    case = case_of(64, 65536, 128)
    values = make_values(case, torch.device("cpu"))
    verdict = judge(case.problem, values, truncating_attention(values, terms), diagnose=False)
    assert verdict.ok == ok, verdict.reason


@pytest.mark.hopper
@pytest.mark.parametrize("impl", ["cudnn", "tensorized"])
@pytest.mark.parametrize("case", [case_of(64, 65536, 128, "fwd+bwd"), case_of(32768, 64, 128, "fwd+bwd")], ids="kq")
def test_real_tensor_cores_pass(impl, case):
    result = trial(impl, case, "cuda:0")
    assert result.status == "ok", result.reason
