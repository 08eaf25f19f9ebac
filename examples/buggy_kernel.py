"""The same kernel with a bug, to try the fuzzer on: `attnbench fuzz examples/buggy_kernel.py:attention`."""

import my_kernel

TILE = 64


def attention(q, k, v, softmax_scale=None, causal=False):
    # Off by one: the last tile is lost when it holds a single key.
    tiles = max(1, (k.shape[1] + TILE - 2) // TILE)
    return my_kernel.attention(q, k[:, : tiles * TILE], v[:, : tiles * TILE], softmax_scale, causal)
