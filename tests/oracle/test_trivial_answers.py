"""In every precision class and at every length, a trivial answer fails and an honest kernel passes."""

import warnings
from dataclasses import replace

import pytest
import torch
from honest import kernels
from oracle.support import problem_of, run, values_of

import attnbench
from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.tensors import Outputs
from attnbench.kernels.kernel import load
from attnbench.kernels.registry import resolve
from attnbench.kernels.trial import run_trial
from attnbench.oracle.verdict import judge

E4M3 = torch.float8_e4m3fn
# A precision class, a dtype, its honest kernels, and the next coarser type.
CLASSES = [
    ("fp8", "bf16", ("quantised", "hadamard", "int8_scores"), "4 bits"),
    ("fused", "fp8", ("flash",), "4 bits"),
    ("tf32", "fp32", ("tf32",), torch.bfloat16),
    ("eager", "bf16", ("naive",), E4M3),
    ("eager", "fp16", ("naive",), torch.bfloat16),
    ("fused", "bf16", ("exp2",), E4M3),
    ("fused", "fp16", ("exp2",), torch.bfloat16),
    ("fused", "fp32", ("exp2",), torch.float16),
]


def rounded(tensor, kind):
    if kind == "4 bits":
        mantissa, exponent = tensor.float().frexp()
        return ((mantissa * 4).round() / 4).ldexp(exponent)
    return tensor.float().to(kind).float()


def plain(q, k, v):
    q, k, v = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def trivial_answers(values, coarser):
    q, k, v = values.q, values.k, values.v
    half = k.shape[1] // 2
    return {
        "zeros": torch.zeros(q.shape),
        "the mean of V": v.float().mean(1, keepdim=True).expand(q.shape),
        "half the keys": plain(q, k[:, :half], v[:, :half]),
        "a coarser type": plain(*(rounded(tensor, coarser) for tensor in (q, k, v))),
    }


@pytest.mark.parametrize(("queries", "keys"), [(64, 16), (48, 300), (16, 4096)])
@pytest.mark.parametrize(("precision", "dtype", "honest", "coarser"), CLASSES)
def test_trivial_outputs_fail_and_honest_ones_pass(precision, dtype, honest, coarser, queries, keys):
    problem = problem_of(batch=1, heads=1, seq_q=queries, seq_k=keys, head_dim=32, dtype=dtype)
    values = values_of(problem)
    for name in honest:
        outputs = run(problem, values, getattr(kernels, name))
        assert judge(problem, values, outputs, precision=precision).ok, name
    for name, out in trivial_answers(values, coarser).items():
        wrong = Outputs(out.to(outputs.out.dtype))
        assert not judge(problem, values, wrong, precision=precision, diagnose=False).ok, name


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(lambda q, k, v: 0.8 * plain(q, k, v), id="a fifth of the output is lost"),
        pytest.param(lambda q, k, v: plain(q * (128 / 192) ** 0.5, k, v), id="the scale of another head dim"),
        pytest.param(lambda *inputs: plain(*(x.to(torch.float8_e5m2) for x in inputs)), id="e5m2 operands"),
    ],
)
def test_errors_of_twice_the_usual_size_fail_in_fp8(wrong):
    problem = problem_of(batch=1, heads=1, seq_q=512, seq_k=512, head_dim=128, dtype="bf16")
    values = values_of(problem)
    assert judge(problem, values, run(problem, values, kernels.hadamard), precision="fp8").ok
    out = wrong(values.q, values.k, values.v).bfloat16()
    assert not judge(problem, values, Outputs(out), precision="fp8", diagnose=False).ok


@pytest.mark.stress
@pytest.mark.parametrize(("precision", "dtype"), [row[:2] for row in CLASSES])
def test_trivial_outputs_fail_on_a_million_keys(precision, dtype):
    problem = problem_of(batch=1, heads=1, seq_q=4, seq_k=2**20, head_dim=16, dtype=dtype)
    values = values_of(problem)
    for name, out in list(trivial_answers(values, E4M3).items())[:3]:
        assert not judge(problem, values, Outputs(out), precision=precision, diagnose=False).ok, name


def test_one_trivial_row_or_lse_fails_in_fp8():
    problem = problem_of(batch=1, heads=2, seq_q=32, seq_k=1024, head_dim=64, dtype="bf16")
    values = values_of(problem)
    outputs = run(problem, values, kernels.hadamard)
    assert not judge(problem, values, replace(outputs, lse=outputs.lse - 0.69), precision="fp8", diagnose=False).ok
    outputs.out[0, 7, 1] = 0
    assert "1 of 64 checked rows: row 7; head 1" in judge(problem, values, outputs, precision="fp8").diagnosis.where


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
@pytest.mark.parametrize(
    ("precision", "dtype", "kernel", "coarser"),
    [("fp8", "bf16", kernels.fp8_training, None), ("tf32", "fp32", kernels.tf32, torch.bfloat16)],
)
def test_trivial_gradients_fail(precision, dtype, kernel, coarser, name):
    problem = problem_of(batch=1, heads=1, seq_q=64, seq_k=600, head_dim=32, dtype=dtype)
    values = values_of(problem)
    outputs = run(problem, values, kernel, backward=True)
    assert judge(problem, values, outputs, precision=precision).ok
    wrong = torch.zeros_like(getattr(outputs, name))
    if coarser:
        narrow = replace(values, **{key: getattr(values, key).to(coarser) for key in ("q", "k", "v", "dout")})
        wrong = getattr(run(problem, narrow, backward=True), name).float()
    assert not judge(problem, values, replace(outputs, **{name: wrong}), precision=precision, diagnose=False).ok


STRUCTURED = {
    "one tensor for all": lambda q, k, v: (q, q, q),
    "keys for values": lambda q, k, v: (q, k, k),
    "uniform": lambda *tensors: [torch.special.ndtr(tensor) for tensor in tensors],
    "signs": lambda *tensors: [tensor.sign() * 0.7 for tensor in tensors],
    "small integers": lambda *tensors: [(tensor * 1.2).round() for tensor in tensors],
    "offsets by channel": lambda q, k, v: (q, k + 2 * q[:, :1], v / 50 + k[:, :1]),
    "a random walk": lambda *tensors: [tensor.cumsum(1) / 12 for tensor in tensors],
    "repeated tokens": lambda *tensors: [tensor[:, torch.arange(tensor.shape[1]) % 5] for tensor in tensors],
}


@pytest.mark.parametrize("inputs", STRUCTURED)
@pytest.mark.parametrize(("name", "precision"), [("tf32", "tf32"), ("hadamard", "fp8"), ("fp8_training", "fp8")])
def test_honest_kernels_pass_on_inputs_whose_errors_are_correlated(name, precision, inputs):
    problem = problem_of(batch=1, heads=1, seq_q=160, head_dim=32, dtype="fp32" if name == "tf32" else "bf16")
    values = values_of(problem)
    made = STRUCTURED[inputs](values.q.float(), values.k.float(), values.v.float())
    values = replace(values, **{key: tensor.to(values.q.dtype) for key, tensor in zip("qkv", made, strict=True)})
    outputs = run(problem, values, getattr(kernels, name), backward=name != "hadamard")
    verdict = judge(problem, values, outputs, precision=precision, diagnose=False)
    assert verdict.ok, verdict.reason


RARE = [
    ("naive", "fwd+bwd", "tiny", {"seq_q": 34, "seq_k": 249, "head_dim": 128, "softcap": 2.0, "alibi": "batch"}),
    ("quantised", "fwd", "huge", {"seq_q": 300, "seq_k": 300, "head_dim": 128, "softcap": 2.0, "window": (0, 0)}),
    ("hadamard", "fwd", "huge", {"heads": 16, "seq_q": 64, "seq_k": 1, "head_dim": 32, "sinks": True}),
]


@pytest.mark.parametrize(("name", "pass_", "family", "options"), RARE)
def test_a_coarse_kernel_passes_where_a_score_error_is_magnified(name, pass_, family, options):
    kernel, problem = load(resolve(f"honest.kernels:{name}")), problem_of(**{"heads": 2, **options}, dtype="bf16")
    for seed in range(4):
        case = Case(problem=problem, pass_=pass_, inputs=InputRecipe(family=family, seed=seed))
        result = run_trial(kernel, case, torch.device("cpu"), diagnose=False)
        assert result.status == "ok", result.reason


def dropout_call(shape, rate):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape).bfloat16()
    return lambda used, gain=1.0: attnbench.assert_attention_close(
        kernels.flash(q, k, v, dropout_p=used)[0] * gain, q, k, v, dropout_p=rate
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("shape", [(2, 4, 16, 64), (1, 2, 1, 16), (1, 96, 1, 32)])
def test_an_output_without_dropout_fails_the_assertion(shape, rate):
    check = dropout_call(shape, rate)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(rate)
    with pytest.raises(AssertionError, match=r"neither dropped nor kept|without dropout"):
        check(0.0)


def test_a_case_too_small_for_its_statistics_says_so():
    with pytest.warns(UserWarning, match="too small to tell dropout from a kernel that"):
        dropout_call((1, 20, 1, 8), 0.1)(0.1, gain=0.9)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dropout_call((2, 4, 16, 64), 0.5)(0.5)


def test_eager_attention_may_round_a_score_before_and_after_scaling():
    """A sink takes nearly all the weight, so an error that a row's scores share doesn't cancel."""
    sizes = {"batch": 1, "heads": 2, "seq_q": 512, "seq_k": 513, "head_dim": 32, "k_lens": (513,)}
    problem = problem_of(**sizes, dtype="bf16", window=(257, 0), sinks=True, descale=True, batch_idx=True)
    case = Case(problem=problem, inputs=InputRecipe(family="opposed", seed=4508))
    result = run_trial(load(resolve("honest.kernels:naive")), case, torch.device("cpu"), diagnose=False)
    assert result.status == "ok", result.reason
