"""The conformance suite, in one line."""

from my_kernel import attention

import attnbench

test_attention = attnbench.conformance(attention, dtypes=["bf16"])
