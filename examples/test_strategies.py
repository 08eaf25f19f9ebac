"""The fuzzer's inputs in a Hypothesis test of your own."""

from hypothesis import given, settings
from my_kernel import attention

from attnbench import assert_attention_close, strategies


@settings(deadline=None, max_examples=50)
@given(strategies.inputs(features=["causal", "scale", "gqa", "unequal", "strides"], head_dims=[32, 64]))
def test_attention(x):
    out = attention(x.q, x.k, x.v, **x.keywords)
    assert_attention_close(out, x.q, x.k, x.v, **x.keywords)
