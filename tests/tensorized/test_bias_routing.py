"""Which calls reach the kernels for a shared bias, against a mock driver."""

import pytest
import torch

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized import attention
from attnbench.impls.tensorized.sm90_bias.variant import DIMS, Format, Pass, tilings

BIAS = torch.zeros(1, 4, 100, 100, dtype=torch.bfloat16)
KEY_MASK = torch.ones(6, 1, 1, 100, dtype=torch.bool)


def operands(dim=32, kv_heads=4, batch=6):
    return [torch.zeros(batch, 100, heads, dim, dtype=torch.bfloat16) for heads in (4, kv_heads, kv_heads)]


@pytest.mark.parametrize(
    ("sizes", "options", "taken"),
    [
        ({}, {"bias": BIAS, "mask": KEY_MASK, "causal": True}, True),
        ({}, {"bias": BIAS.expand(6, -1, -1, -1)}, True),
        ({"dim": 64}, {"mask": BIAS.bool()}, True),
        ({"dim": 64}, {"mask": KEY_MASK}, True),
        ({"batch": 40}, {}, True),
        ({}, {}, False),
        ({"batch": 40}, {"causal": True}, False),
        ({"batch": 40, "dim": 64}, {}, False),
        ({"dim": 128}, {"bias": BIAS}, False),
        ({"kv_heads": 2}, {"bias": BIAS}, False),
        ({}, {"bias": BIAS.repeat(6, 1, 1, 1)}, False),
        ({}, {"bias": KEY_MASK.float()}, False),
        ({}, {"bias": BIAS.double()}, False),
        ({}, {"bias": BIAS, "softcap": 3.0}, False),
        ({}, {"bias": BIAS, "softmax_scale": 0.0}, False),
    ],
)
def test_only_what_suits_them_is_taken(sizes, options, taken, launches):
    attention(*operands(**sizes), **options)
    assert launches[-1].name == ("tensorized_bias_forward" if taken else "tensorized_forward")


@pytest.mark.parametrize("learns", [True, False])
def test_the_bias_has_a_pass_only_if_it_wants_a_gradient(learns, launches):
    (q, k, v), bias = operands(), BIAS[0].clone().requires_grad_(learns)
    attention(q.requires_grad_(), k, v, bias=bias).sum().backward()
    passes = [each.variant.kind for each in launches if each.name == "tensorized_bias_backward"]
    assert passes == [Pass.DQ, Pass.DKV, Pass.DBIAS][: 2 + learns]
    assert (bias.grad is not None) == learns


def test_every_pass_has_a_tiling_that_fits():
    assert all(tilings(kind, dim, table) for kind in Pass for dim in DIMS for table in Format)
