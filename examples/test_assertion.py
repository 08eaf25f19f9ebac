"""Checking results with no reference and no tolerance of your own."""

import buggy_kernel
import pytest
import torch
from my_kernel import attention

from attnbench import assert_attention_close


def inputs(length):
    torch.manual_seed(0)
    return [torch.randn(2, length, 4, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]


def test_forward():
    q, k, v = inputs(200)
    assert_attention_close(attention(q, k, v, causal=True), q, k, v, causal=True)


def test_gradients():
    q, k, v = inputs(200)
    out = attention(q, k, v, softmax_scale=0.2)
    dout = torch.randn_like(out)
    out.backward(dout)
    assert_attention_close(out, q, k, v, softmax_scale=0.2, dout=dout, dq=q.grad, dk=k.grad, dv=v.grad)


def test_one_lost_key_in_a_thousand_is_noticed():
    q, k, v = inputs(1025)
    with pytest.raises(AssertionError, match="Attention is wrong"):
        assert_attention_close(buggy_kernel.attention(q, k, v), q, k, v)
