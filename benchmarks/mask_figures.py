"""tensorized against its peers under masks and biases. docs/masks.md quotes these.

    nox -s benchmark -- mask_figures                           # the first four rows
    nox -s benchmark -- mask_figures triangle --passes fwd     # one row
    nox -s benchmark -- mask_figures triangle --compile-only   # fills the compilers' caches, and times nothing
    nox -s benchmark -- mask_figures triangle --ablation       # the forward's softmax, with each switch turned

All kernels of a row take turns under the harness's timer, after their results have been compared with tensorized's.
A peer is timed in each of its settings, and its fastest one counts.
"""

import argparse
import contextlib
import fcntl
import itertools
import math
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from tensorized.plain_attention import draw
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex
from turns import median_microseconds

from attnbench.impls import tensorized
from attnbench.impls.tensorized.runtime import dispatch
from attnbench.impls.tensorized.sm90_bias import launches
from attnbench.masks import planning

ROUNDS, QUEUE_MS = 5, 1.5
BLOCK = 128
MOST_DENSE_MASK = 2**28


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    heads: int
    dim: int
    mask: object = None
    """Makes the mask function from the length. A row without one has one bias, which all sequences share."""
    counts: bool = True
    """Whether the row is part of the geometric mean."""
    group: int = 1
    """How many query heads share a KV head."""
    score_mod: object = None


def causal(length):
    return lambda b, h, q, k: q >= k


def prefix_lm(length):
    return lambda b, h, q, k: (q >= k) | (k < length // 4)


def random_blocks(length):
    blocks = length // BLOCK
    order = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)).argsort(-1)
    chosen = (order < round(0.1 * blocks)).cuda()
    return lambda b, h, q, k: chosen[q // BLOCK, k // BLOCK]


def window(length):
    return lambda b, h, q, k: (q >= k) & (q - k < 1024)


def streaming(length):
    return lambda b, h, q, k: (q >= k) & ((q - k < 1024) | (k < 4))


def documents(length):
    document = (torch.rand(length, generator=torch.Generator().manual_seed(0)) < 1 / 2000).cumsum(0).cuda()
    return lambda b, h, q, k: (q >= k) & (document[q] == document[k])


def neighbourhood(length):
    width = math.isqrt(length)
    return lambda b, h, q, k: ((q // width - k // width).abs() <= 6) & ((q % width - k % width).abs() <= 6)


def alibi(score, b, h, q, k):
    return score + torch.exp2(-(h + 1) / 2) * (k - q)


def softcap(score, b, h, q, k):
    return 30 * torch.tanh(score / 30)


ROWS = {
    "triangle": Row(384, 384, 4, 32),
    "prefix-lm": Row(1, 8192, 16, 128, prefix_lm),
    "random-blocks": Row(1, 16384, 16, 128, random_blocks),
    "causal": Row(1, 8192, 16, 128, causal, counts=False),
    "triangle-256": Row(256, 256, 4, 32, counts=False),
    "triangle-700": Row(700, 700, 4, 32, counts=False),
    "triangle-dim-16": Row(384, 384, 4, 16, counts=False),
    "random-blocks-gqa": Row(1, 16384, 16, 128, random_blocks, counts=False, group=4),
    "documents": Row(1, 16384, 32, 128, documents, counts=False, group=4),
    "streaming": Row(1, 16384, 32, 128, streaming, counts=False, group=4),
    "window": Row(2, 8192, 16, 64, window, counts=False),
    "neighbourhood": Row(2, 96 * 96, 16, 64, neighbourhood, counts=False),
    "alibi": Row(1, 8192, 16, 128, causal, counts=False, score_mod=alibi),
    "softcap": Row(2, 4096, 16, 64, causal, counts=False, score_mod=softcap),
}


class Inputs:
    """Tensors are (batch, heads, seq, dim), and contiguous, which is the peers' own layout."""

    def __init__(self, row):
        heads = (row.heads, row.heads // row.group, row.heads // row.group, row.heads)
        *self.tensors, self.dout = (draw(row.batch, n, row.length, row.dim, seed=seed) for seed, n in enumerate(heads))
        self.row = row
        self.block_mask = None
        if row.mask is None:
            self.tensors.append(draw(1, row.heads, row.length, row.length, seed=4))
            return
        self.mask_mod = row.mask(row.length)
        self.block_mask = planning.block_mask(self.mask_mod, (1, 1, row.length, row.length), self.dout.device)


def in_our_layout(q, k, v, **options):
    return tensorized.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def ours(given):
    if given.block_mask is None:
        return lambda q, k, v, bias: in_our_layout(q, k, v, bias=bias)
    return partial(
        tensorized.flex_attention, score_mod=given.row.score_mod, block_mask=given.block_mask, enable_gqa=True
    )


def our_dense(given):
    return partial(in_our_layout, causal=True)


def flex(given, kernel_options=None, mode=None):
    def attend(q, k, v, bias=None):
        score_mod = given.row.score_mod if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
        return torch_flex.flex_attention(
            q, k, v, score_mod, given.block_mask, enable_gqa=given.row.group > 1, kernel_options=kernel_options
        )

    # Dynamo keeps its graphs on the code object, and limits their number.
    attend.__code__ = attend.__code__.replace()
    return torch.compile(attend, dynamic=False, fullgraph=True, mode=mode)


def cudnn(given):
    mask, length = None, given.row.length
    if given.row.score_mod:
        raise NotImplementedError("it takes no score function")
    if given.block_mask is not None:
        if length**2 > MOST_DENSE_MASK:
            raise NotImplementedError("it needs a dense mask, which is too large")
        at = torch.arange(length, device="cuda")
        visible = given.mask_mod(0, 0, at[:, None], at)[None, None]
        mask = torch.zeros_like(visible, dtype=given.dout.dtype).masked_fill(~visible, -torch.inf)

    def attend(q, k, v, bias=mask):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=given.row.group > 1)

    return attend


def cuequivariance(given):
    if given.block_mask is not None:
        raise NotImplementedError("it takes only a pair bias and a key mask")
    from cuequivariance_torch import triangle_attention

    return lambda q, k, v, bias: triangle_attention(q[None], k[None], v[None], bias[None])[0]


KERNELS = {
    "tensorized": ours,
    "flex": flex,
    "flex-tuned": partial(flex, mode="max-autotune-no-cudagraphs"),
    "flex-fa4": partial(flex, kernel_options={"BACKEND": "FLASH"}),
    "cudnn": cudnn,
    "cuequivariance": cuequivariance,
}
DENSE = {"tensorized": ours, "tensorized-dense": our_dense}


def call_of(kernel, direction, given):
    """Returns what is timed, which returns a tuple of results."""
    leaves = [x.detach().requires_grad_(direction != "fwd") for x in given.tensors]
    if direction == "fwd":
        return lambda: (kernel(*leaves),)
    return lambda: torch.autograd.grad(kernel(*leaves), leaves, given.dout)


def ready_calls(direction, given, kernels):
    """Compiles each kernel and runs it once. Returns those that take the row, and why the others don't."""
    calls, skipped, expected = {}, {}, None
    for name, make in kernels.items():
        try:
            call = call_of(make(given), direction, given)
            results = [each.float() for each in call()]
        except Exception as error:  # Each peer's compiler has errors of its own.
            if name == "tensorized":
                raise
            skipped[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
            continue
        expected = expected or results
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(results, expected, strict=True))
        if error < 0.02:
            calls[name] = call
        else:
            skipped[name] = f"its results differ by {error:.3f}"
    return calls, skipped


SWITCHES = {
    "as shipped": {},
    "row sum on the vector units": {"row_sum": False},
    "eager rescaling": {"lazy_rescale": False},
    "every 8th exp2 a polynomial": {"polynomial_every": 8},
}


def ablation(title):
    """For the rows that the kernels for a shared bias run."""
    given, plan_pass = Inputs(ROWS[title]), launches.plan_pass
    for name, switches in SWITCHES.items():

        def switched(*arguments, switches=switches):
            plan = plan_pass(*arguments)
            return plan._replace(variant=replace(plan.variant, **switches))

        dispatch._plan.cache_clear()
        with mock.patch.object(launches, "plan_pass", switched):
            calls, _ = ready_calls("fwd", given, {"tensorized": ours})
        times = median_microseconds(calls, ROUNDS, QUEUE_MS)
        print(f"{title}, {name}: microseconds {times['tensorized']:.0f}", flush=True)


@contextlib.contextmanager
def holding(lock):
    with contextlib.ExitStack() as stack:
        if lock:
            fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default the first four")
    parser.add_argument("--passes", nargs="+", choices=("fwd", "fwd+bwd"), default=("fwd", "fwd+bwd"))
    parser.add_argument("--peers", nargs="*", choices=list(KERNELS)[1:], default=list(KERNELS)[1:])
    parser.add_argument("--compile-only", action="store_true", help="run each kernel once, and time nothing")
    parser.add_argument("--ablation", action="store_true", help="time the softmax's switches on triangle rows")
    parser.add_argument("--lock", type=Path, help="a file to lock while timing, if processes share the GPU")
    arguments, ratios = parser.parse_args(), []
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    print(torch.cuda.get_device_name())
    if arguments.ablation:
        if any(ROWS[title].mask for title in arguments.rows):
            parser.error("--ablation takes only the triangle rows")
        with holding(arguments.lock):
            for title in arguments.rows or ("triangle", "triangle-dim-16"):
                ablation(title)
        return
    for title, direction in itertools.product(arguments.rows or list(ROWS)[:4], arguments.passes):
        row = ROWS[title]
        kernels = DENSE if title == "causal" else {name: KERNELS[name] for name in ("tensorized", *arguments.peers)}
        calls, skipped = ready_calls(direction, Inputs(row), kernels)
        if arguments.compile_only:
            print(f"{title}, {direction}: compiled {', '.join(calls)}", skipped or "", flush=True)
            continue
        with holding(arguments.lock):
            times = median_microseconds(calls, ROUNDS, QUEUE_MS)
        own, *peers = times.values()
        ratios += [min(peers) / own] if peers and row.counts else []
        ratio = f"{min(peers) / own:.3f}" if peers else "no peer"
        figures = " ".join(f"{name}={us:.0f}" for name, us in times.items())
        print(f"{title}, {direction}: {ratio}; microseconds {figures}", skipped or "", flush=True)
    if ratios:
        print(f"geometric mean of {len(ratios)} rows {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")


if __name__ == "__main__":
    main()
