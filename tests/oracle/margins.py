"""How close correct kernels come to the limits: `python tests/oracle/margins.py [IMPL ...] --cases 2000`."""

import argparse
import random
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

from attnbench import kernel as kernels
from attnbench.case import Case, Inputs, Layouts
from attnbench.inputs.names import FAMILIES, WIDE_SCORE_FAMILIES
from attnbench.problem import Problem
from attnbench.registry import resolve
from attnbench.trial import run_trial

HONEST = Path(__file__).parents[1] / "honest" / "kernels.py"


def draw_case(rng, info, longest, dims):
    """A case that crosses the options that the kernel names."""

    def use(feature, chance):
        return feature in info.features and rng.random() < chance

    def length():
        return round(longest ** rng.random() ** 0.6)

    batch, kv_heads, dim, seq_q = rng.choice((1, 1, 2, 3)), rng.choice((1, 2)), rng.choice(dims), length()
    seq_k = length() if use("unequal", 0.5) else seq_q
    options = {
        "heads": kv_heads * (rng.choice((2, 3, 4)) if use("gqa", 0.3) else 1),
        "value_dim": rng.choice(dims) if use("value-dim", 0.15) else dim,
        "dtype": rng.choice(info.dtypes or ("fp32", "fp16", "bf16", "fp16", "bf16", "fp8")),
        "causal": use("causal", 0.5),
        "window": (rng.choice((-1, 0, length())), rng.choice((-1, 0, length()))) if use("window", 0.2) else (-1, -1),
        "scale": rng.choice((0.0, -0.5, 0.01, 0.3, 1.0, 4.0)) if use("scale", 0.25) else None,
        "softcap": rng.choice((0.5, 5.0, 30.0)) if use("softcap", 0.15) else 0.0,
        "alibi": rng.choice(("head", "batch")) if use("alibi", 0.15) else None,
        "sinks": use("sinks", 0.15),
    }
    if packed := use("varlen", 0.1):
        options["q_lens"] = (seq_q, *(rng.randint(0, seq_q) for _ in range(batch - 1)))
    if packed or use("cache", 0.1):
        options["k_lens"] = (*(rng.randint(0, seq_k) for _ in range(batch - 1)), seq_k)
    for name in ("bias", "mask"):
        if not packed and use(name, 0.15):
            options[name] = "".join(rng.choice((axis, "1")) for axis in "bhq") + "k"
    problem = Problem(
        batch=batch, kv_heads=kv_heads, seq_q=seq_q, seq_k=seq_k, head_dim=dim, corner=info.causal_corner, **options
    )
    families = [name for name in FAMILIES if info.precision != "eager" or name not in WIDE_SCORE_FAMILIES]
    backward = use("backward", 0.6) and problem.dtype != "fp8"
    layouts = Layouts(dout="scalar") if backward and use("strides", 0.15) else Layouts()
    inputs = Inputs(family=rng.choice(families), seed=rng.randrange(2**31), layouts=layouts)
    return Case(problem=problem, pass_="bwd" if backward else "fwd", inputs=inputs)


def main():
    sys.path.insert(0, str(HONEST.parents[1]))
    from honest.kernels import FUSED, LOOSER

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("impls", nargs="*", default=[f"{HONEST}:{name}" for name in FUSED + LOOSER])
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest", type=int, default=400)
    parser.add_argument("--dims", default="1,2,8,16,40,64,128")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--show-above", type=float, default=1.0, help="print the cases above this share of a limit")
    args = parser.parse_args()
    loaded = [kernels.load(resolve(name)) for name in args.impls]
    rng, dims, end = random.Random(args.seed), [int(dim) for dim in args.dims.split(",")], time.time() + args.seconds
    worst, counts = defaultdict(lambda: defaultdict(float)), defaultdict(lambda: defaultdict(int))
    for number in range(args.cases):
        if time.time() > end:
            break
        kernel = loaded[number % len(loaded)]
        name, case = kernel.info.name, draw_case(rng, kernel.info, args.longest, dims)
        result = run_trial(kernel, case, args.device)
        counts[name][result.status] += 1
        figures = {**result.accuracy.tensors, "row": result.accuracy.row_ratio} if result.accuracy else {}
        near = figures and max(result.accuracy.error_ratio / 4, figures["row"]) > args.show_above
        if near or result.status not in ("ok", "unsupported"):
            ratios = " ".join(f"{tensor}={ratio:.2f}" for tensor, ratio in figures.items())
            print(
                f"{name} {result.status} {case.label} seed={case.inputs.seed} | {ratios} | {result.reason}", flush=True
            )
        for tensor, ratio in figures.items() if result.status == "ok" else ():
            worst[name][tensor] = max(worst[name][tensor], ratio)
    for name, statuses in counts.items():
        print(name, dict(statuses), *(f"{tensor}={ratio:.2f}" for tensor, ratio in worst[name].items()))


if __name__ == "__main__":
    main()
