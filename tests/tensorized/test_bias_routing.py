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


@pytest.mark.parametrize(
    ("keys", "learns", "passes"),
    [
        (100, False, [Pass.DQ, Pass.DKV]),
        (100, True, [Pass.DQ_DBIAS, Pass.DKV]),
        (600, True, [Pass.DQ, Pass.DBIAS, Pass.DKV]),
    ],
)
def test_the_bias_has_a_pass_of_its_own_only_for_a_gradient_over_many_keys(keys, learns, passes, launches):
    q, k = (torch.zeros(6, length, 4, 32, dtype=torch.bfloat16) for length in (100, keys))
    bias = torch.zeros(4, 100, keys, dtype=torch.bfloat16, requires_grad=learns)
    attention(q.requires_grad_(), k, k, bias=bias).sum().backward()
    assert [each.variant.kind for each in launches if hasattr(each.variant, "kind")] == [Pass.FORWARD, *passes]
    assert (bias.grad is not None) == learns


@pytest.mark.parametrize("batch", [2, 7, 131, 384, 1000])
def test_the_splits_take_every_member_and_none_is_empty(batch, launches):
    q = torch.zeros(batch, 130, 4, 16, dtype=torch.bfloat16, requires_grad=True)
    attention(q, q, q, bias=q.new_zeros(4, 130, 130).requires_grad_()).sum().backward()
    passes = [each for each in launches if hasattr(each.variant, "kind")]
    assert len(passes) >= 3
    for each in passes:
        ranges = -(-3 // each.variant.range_blocks) if each.variant.kind == Pass.DBIAS else 1
        units = 4 * -(-3 // each.variant.strips) * ranges
        assert each.blocks == units * -(-batch // each.params.split_members)
        assert each.params.split_members % each.variant.members == 0


def test_every_pass_has_a_tiling_that_fits():
    needed = [kind for kind in Pass if kind != Pass.DQ_DBIAS]
    assert all(tilings(kind, dim, table) for kind in needed for dim in DIMS for table in Format)
