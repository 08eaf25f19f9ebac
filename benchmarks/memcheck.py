"""Calls tensorized with no oracle beside it, for compute-sanitizer, under which the oracle would take most of the time.

    compute-sanitizer --report-api-errors no --kernel-name kns=tensorized --error-exitcode 1 \\
        python benchmarks/memcheck.py tensorized --every 8

It takes a sample of `verify`'s cases, and the batches below, which are large enough to be split.
"""

import argparse
import os
from collections import Counter

# Each tensor gets an allocation of its own, so that an access past its end is seen.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from attnbench.cases.case import Case
from attnbench.cases.inputs.names import conflict, is_far
from attnbench.cases.inputs.values import make_values
from attnbench.cases.problem import Problem
from attnbench.kernels.call import Call
from attnbench.kernels.failures import REFUSALS
from attnbench.kernels.kernel import load
from attnbench.kernels.registry import resolve
from attnbench.masks.loading import load_functions
from attnbench.masks.mod import TooSmall
from attnbench.store.records import Result
from attnbench.suites.verify.attempts import Attempts
from attnbench.suites.verify.session import Session

MOST_SCORES = 2**26
CACHE = {"batch": 4, "seq_k": 9000, "k_lens": (9000, 1, 700, 3001), "causal": True, "dtype": "bf16"}
GQA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
LATENT = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "v_in_k": True, "page_size": 64}
TRAINING = {"batch": 3, "heads": 16, "seq_q": 2100, "dtype": "bf16"}
LARGE = [
    *(Case(problem=Problem(**CACHE, **LATENT, heads=heads, seq_q=2)) for heads in (16, 128)),
    *(Case(problem=Problem(**CACHE, **GQA, seq_q=300, q_lens=(300, 1, 5, 40), page_size=size)) for size in (1, 16)),
    Case(problem=Problem(**GQA, batch=20, seq_q=32, seq_k=13_000, k_lens=(13_000,) * 20, dtype="bf16", page_size=16)),
    # Packed calls with a token for each sequence go to the decode kernel, whichever sequences the tokens belong to.
    *(
        Case(problem=Problem(**CACHE, **GQA, seq_q=max(own), q_lens=own, page_size=16))
        for own in ((1,) * 4, (0, 0, 1, 3))
    ),
    # So few tiles have their rows halved. The last tile's second half has none.
    *(Case(problem=Problem(**CACHE, heads=4, kv_heads=1, head_dim=128, seq_q=queries)) for queries in (25, 33, 130)),
    # These are gathered row by row, and the last is a chunk that is split to fit one wave.
    *(Case(problem=Problem(**CACHE, **LATENT | {"page_size": size}, heads=128, seq_q=1)) for size in (1, 3)),
    Case(problem=Problem(**CACHE, heads=4, kv_heads=1, head_dim=128, seq_q=200, page_size=3)),
    # So few rows are merged by teams of lanes.
    Case(problem=Problem(**CACHE, heads=8, kv_heads=1, head_dim=128, seq_q=3, page_size=16)),
    # These are cut into stretches. In batch-invariant mode the first and the last have handovers.
    Case(problem=Problem(**GQA, batch=5, seq_q=40, seq_k=9000, k_lens=(9000,) * 5, dtype="bf16", page_size=16)),
    *(
        Case(problem=Problem(**CACHE, **GQA | own, seq_q=20))
        for own in ({"page_size": 1}, {"page_size": 16, "head_dim": 256}, {"page_size": 16, "descale": True})
    ),
    Case(problem=Problem(**LATENT, heads=128, batch=45, seq_q=1, seq_k=5000, k_lens=(5000,) * 45, dtype="bf16")),
    *(
        Case(problem=Problem(**TRAINING, **own), pass_="fwd+bwd")
        for own in (
            {"head_dim": 64, "causal": True},
            {"head_dim": 128, "kv_heads": 2, "causal": True},
            {"head_dim": 128, "mask_mod": "prefix-lm"},
            {"head_dim": 128, "kv_heads": 4, "mask_mod": "random-blocks"},
            {"head_dim": 192, "value_dim": 128},
            {"head_dim": 256, "causal": True},
        )
    ),
]


def runs(kernel, case, device):
    """Returns whether the kernel took the case."""
    try:
        load_functions(case.problem, device)
        call = Call(kernel, case, make_values(case, device))
        returned = call.forward()
        if case.backward:
            call.backward(returned)
    except (*REFUSALS, TooSmall):
        return False
    torch.cuda.synchronize()
    return True


def cases_of(info):
    """`verify`'s cases, as they would be if the kernel declined none."""
    passing = Attempts(lambda case: Result(impl=info.name, status="ok"))
    for case, _ in Session(info, "cuda", None, passing).run():
        problem = case.problem
        scores = problem.batch * problem.heads * problem.seq_q * problem.seq_k
        if scores <= MOST_SCORES and not (is_far(case) or conflict(case, "cuda")):
            yield case


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("impls", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take one case in this many")
    arguments, device = parser.parse_args(), torch.device("cuda", 0)
    for name in arguments.impls:
        kernel = load(resolve(name))
        cases = [
            case
            for case in [*LARGE, *[*cases_of(kernel.info)][:: arguments.every]]
            if not kernel.info.cannot_take(case)
        ]
        ran = Counter()
        for case in cases:
            # Under the sanitizer a run takes minutes, and only this tells a slow one from a hang.
            print(f"{name}: case {ran.total() + 1} of {len(cases)}, {case.id}", flush=True)
            ran[runs(kernel, case, device)] += 1
            # Deterministic mode has a backward of its own.
            if case.backward and ran.total() % 4 == 0:
                torch.use_deterministic_algorithms(True, warn_only=True)
                runs(kernel, case, device)
                torch.use_deterministic_algorithms(False)
        print(f"{name}: ran {ran[True]} cases, and declined {ran[False]}", flush=True)


if __name__ == "__main__":
    main()
