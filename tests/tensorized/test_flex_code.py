"""The traced code of mask and score functions, compiled for the CPU and set against torch."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from tensorized import mods

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized.flex import kernels
from attnbench.impls.tensorized.flex.gradients import Summing, empty_sums, fraction_bits, to_floats
from attnbench.impls.tensorized.flex.tracing import trace
from attnbench.impls.tensorized.runtime.build import sources

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
SIZES = (3, 4, 150, 140)
# What CUDA and the included headers give the traced code. The approximate instructions are two ulps off.
PRELUDE = """
#include <algorithm>
#include <bit>
#include <math.h>
using std::min, std::max; using u32 = unsigned; using i64 = long long; using u64 = unsigned long long;
#define __builtin_assume(condition) void(0)
#define UNROLL
#define DQ 1
#define INF INFINITY
#define __ldg(from) (*(from))
#define __uint_as_float std::bit_cast<float>
#define rsqrtf(x) (1 / sqrtf(x))
#define atomicAdd(to, x) (*(to) += (x))
#define atomicMax(to, x) (*(to) = max(*(to), x))
#define __float_as_uint std::bit_cast<u32>
#define __double_as_longlong(x) std::bit_cast<i64>(double(x))
#define __longlong_as_double std::bit_cast<double>
#define __umul64hi(a, b) u64((unsigned __int128)(a) * (b) >> 64)
#define reciprocal(x) (0.9999998f / float(x))
#define divide_approx(a, b) ((a) / (b) * 1.0000002f)
#define sqrt_approx(x) (sqrtf(x) * 0.9999998f)
#define asm(...)
int half_of(int), column_of(int);
struct Divider { u32 factor, shift; u32 operator()(u32 n) const { return (unsigned long long)n * factor >> shift; } };
#define DEVICE inline
"""
DRIVER = """
extern "C" void evaluate(const FlexParams* f, int count, const Position* at, float* scores, float* slopes) {
  for (int i = 0; i < count; ++i) {
#if SCORE_MOD
    slopes[i] = score_mod<true>(*f, scores[i], at[i], [&](float modified) { return scores[i] = modified, 1.f; });
#else
    scores[i] = mask_mod(*f, at[i]);
#endif
  }
}
"""


def on_the_cpu(folder, mask_mod, score_mod, at, scores, summing=Summing.FLOATS, gradients=None):
    """Returns the function's values, its slopes, and the gradient of the values' sum for each captured tensor."""
    traced, tensors = trace(mask_mod, score_mod, scores.device)
    variant = kernels.FlexForwardVariant(dim=64, code=traced.code, mask_mod=traced.has_mask, score_mod=traced.has_score)
    files = sources(replace(variant, summing=summing))
    for name, own in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("" if name.startswith(("common/", "flex/approximate")) else own)
    text = PRELUDE + files["generated/config.cuh"] + '#include "flex/mods.cuh"' + DRIVER
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-I", folder, "-x", "c++", "-", "-o", folder / "mod.so"]
    subprocess.run(command, input=text, text=True, check=True)

    gradients = gradients or [torch.zeros(tensor.shape, dtype=torch.float64) for tensor in tensors]
    params = variant.params().flex
    params.fraction_bits = fraction_bits(len(at))
    params.integers, params.floats = traced.integers, traced.floats
    for place, (tensor, gradient) in enumerate(zip(tensors, gradients, strict=True)):
        setattr(params, f"tensor_{place}", tensor.data_ptr())
        setattr(params, f"gradient_{place}", gradient.data_ptr())
    arrays = (at.int().contiguous(), scores.detach().clone(), torch.zeros(len(at)))
    pointers = (ctypes.c_void_p(array.data_ptr()) for array in arrays)
    ctypes.CDLL(folder / "mod.so").evaluate(ctypes.byref(params), len(at), *pointers)
    return *arrays[1:], gradients


@pytest.fixture
def sample():
    generator = torch.Generator().manual_seed(0)
    at = torch.stack([torch.randint(size, (20_000,), generator=generator) for size in SIZES], 1)
    return at, 2 * torch.randn(len(at), generator=generator).requires_grad_()


@pytest.mark.parametrize("name", mods.masks(1, 1, "cpu"))
def test_masks(name, sample, tmp_path):
    (at, scores), mask_mod = sample, mods.masks(*SIZES[2:], "cpu")[name]
    visible, _, _ = on_the_cpu(tmp_path, mask_mod, None, at, scores)
    assert torch.equal(visible.bool(), mask_mod(*at.T))


@pytest.mark.parametrize("name", mods.scores(1, 1, "cpu"))
def test_score_functions_and_their_derivatives(name, sample, tmp_path):
    (at, scores), (score_mod, learned) = sample, mods.scores(*SIZES[2:], "cpu")[name]
    values, slopes, gradients = on_the_cpu(tmp_path, None, score_mod, at, scores)
    right = score_mod(scores, *at.T)
    right_slopes, *right_gradients = torch.autograd.grad(right.sum(), [scores, *learned])
    torch.testing.assert_close([values, slopes], [right, right_slopes])
    torch.testing.assert_close(gradients, right_gradients, rtol=1e-4, atol=1e-3, check_dtype=False)


def test_fixed_point_sums_are_exact_in_any_order(sample, tmp_path):
    (at, scores), table = sample, torch.zeros(SIZES[2], requires_grad=True)
    # The elements' sums differ in size by far more than any one fixed point could span.
    terms = scores.detach() * 2.0 ** (at[:, 2] - 100)

    def gradient(order, folder):
        sums = [empty_sums(table)]
        for summing in (Summing.FIND_LARGEST, Summing.FIXED_POINT):
            given = (at[order], terms[order], summing, sums)
            on_the_cpu(folder / summing.name, None, lambda s, b, h, q, k: s * table[q], *given)
        return to_floats(sums[0], fraction_bits(len(at)))

    order = torch.arange(len(at))
    found = gradient(order, tmp_path / "forwards")
    assert torch.equal(found, gradient(order.flip(0), tmp_path / "backwards"))
    right = torch.zeros(len(table), dtype=torch.float64).index_add(0, at[:, 2], terms.double())
    torch.testing.assert_close(found, right.float(), rtol=2**-23, atol=0)


SPECIAL = torch.tensor(
    [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -2.5, 49, 7, 1e-30, 1e20, torch.inf, -torch.inf, torch.nan]
)


@pytest.mark.parametrize(
    ("operation", "ulps"),
    [
        (torch.div, 0),
        (torch.pow, 1),
        (lambda x, y: x.sqrt(), 0),
        (lambda x, y: (x * y).clamp(-1e20, 1e20).sin(), 2),
        (lambda x, y: (x * y).clamp(-1e20, 1e20).cos(), 2),
    ],
    ids=["div", "pow", "sqrt", "sin", "cos"],
)
def test_the_arithmetic_without_branches_is_accurate(operation, ulps, tmp_path):
    drawn = torch.randn(2, 100, generator=torch.Generator().manual_seed(0))
    values = torch.cat([SPECIAL, drawn[0] * (3 * drawn[1]).exp()]).bfloat16().float()
    at = torch.cartesian_prod(*(torch.arange(size) for size in (1, 1, len(values), len(values))))
    found, _, _ = on_the_cpu(
        tmp_path, None, lambda s, b, h, q, k: operation(values[q], values[k]), at, at[:, 0].float()
    )
    right = operation(values.double()[at[:, 2]], values.double()[at[:, 3]]).float()
    small = (values[at[:, 2]] * values[at[:, 3]]).abs() < 1e20 if ulps else slice(None)
    torch.testing.assert_close(found[small], right[small], rtol=ulps * 2**-23, atol=1e-38 * bool(ulps), equal_nan=True)


@pytest.mark.parametrize("divisor", [1, 7, -7, 64, 2**31 - 1])
def test_wide_integers_divide_as_in_torch(divisor, tmp_path):
    numbers = torch.tensor([0, 1, -1, 6, 7, -7, -8, 2**31, 2**62 + 3, 2**63 - 1, 1 - 2**63])
    quotients, remainders = numbers // divisor, numbers % divisor
    at = torch.arange(len(numbers))[:, None].expand(-1, 4)

    def agrees(b, h, q, k):
        return (numbers[q] // divisor == quotients[q]) & (numbers[q] % divisor == remainders[q])

    assert on_the_cpu(tmp_path, agrees, None, at, torch.zeros(len(at)))[0].all()
