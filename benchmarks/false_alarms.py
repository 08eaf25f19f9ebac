"""Counts false alarms on the fuzzer's cases: `nox -s benchmark -- false_alarms IMPL ... --cases 2000`.

A failure is real if a stand-alone script, which knows nothing of the budget, fails too: on that case, or on what it
shrinks to. Any other is a false alarm. Each case is a line of --log, and `--read LOG ...` adds logs up.
"""

import argparse
import itertools
import json
import math
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

from attnbench.kernels.registry import resolve
from attnbench.store.records import FINDINGS
from attnbench.suites.fuzz.job import FuzzOptions, space_for
from attnbench.suites.fuzz.pacing import PacedRunner
from attnbench.suites.fuzz.shrink import Shrinker
from attnbench.suites.fuzz.steering import Steering
from attnbench.suites.fuzz.stream import stream
from attnbench.suites.reproducer import TASKS
from attnbench.worker.handle import WorkerLost
from attnbench.worker.runner import environment_of, open_runners

SHRINK_S = 5


def script_for(runner, case, result):
    try:
        return runner.worker.run(f"{TASKS}:script", runner.spec, case, result, runner.worker.timeout_s)
    except WorkerLost:
        return None


def confirm(runner, space, params, result):
    """The case that a script was last tried on, its result, and the script if that fails."""
    tried, deadline = {params: result}, time.monotonic() + SHRINK_S
    # A script for this probe takes a process of its own, and the failure seldom needs the probe.
    if params.probe != "neighbours" and (script := script_for(runner, params.case(space.corner), result)):
        return params.case(space.corner), result, script

    def fails(smaller):
        if smaller not in tried and time.monotonic() < deadline:
            tried[smaller] = runner.check(smaller.case(space.corner), diagnose=False)
        return smaller in tried and tried[smaller].status == result.status

    shrinker = Shrinker(params, space, fails, costly=result.status != "wrong")
    shrinker.simplify_options()
    case, result = shrinker.best.case(space.corner), tried[shrinker.best]
    return case, result, script_for(runner, case, result)


def lines_of(runner, arguments):
    environment = environment_of(runner.worker)
    options = FuzzOptions(
        head_dims=arguments.head_dim, max_length=arguments.max_length, passes=arguments.passes, lacks=arguments.lacks
    )
    space, random = space_for(runner.info, options, on_gpu=environment.device_type == "cuda"), Random(arguments.seed)
    steering, pace = Steering(space, random, arguments.variants, arguments.per_shape), PacedRunner(runner, load_s=0)
    for drawn in stream(space, arguments.seed):
        if (params := steering.steer(drawn.but(seed=random.randrange(10_000)))) is None:
            continue
        case = params.case(space.corner)
        if set(arguments.without) & set(dict(case.inputs.layouts).values()) or not pace.affords(case):
            continue
        result = pace.check(case)
        if result.status not in ("ok", *FINDINGS):
            steering.decline(params)
            continue
        steering.accept(params)
        line = {"impl": runner.info.name, "device": environment.device, "id": case.id, "outcome": "passed"}
        line["call_ms"] = result.first_call_ms
        if result.accuracy:
            line["ratios"] = result.accuracy.tensors | {"row": result.accuracy.row_ratio}
        if result.status != "ok" or (
            result.accuracy and max(line["ratios"]["row"], result.accuracy.error_ratio / 4) > 0.7
        ):
            line |= {"label": case.label, "case": case.model_dump(mode="json", exclude_defaults=True)}
        if result.status != "ok":
            least, its_result, script = confirm(runner, space, params, result)
            line |= {"outcome": "real failures" if script else "false alarms", "reason": result.reason}
            if least != case:
                line |= {
                    "least": least.model_dump(mode="json", exclude_defaults=True),
                    "least reason": its_result.reason,
                }
        yield line


def summarise(lines):
    outcomes, worst = defaultdict(Counter), defaultdict(lambda: defaultdict(float))
    for line in {(line["impl"], line["id"]): line for line in lines}.values():
        key = f"{line['impl']} on {line['device']}"
        outcomes[key][line["outcome"]] += 1
        if line["outcome"] == "passed":
            for name, ratio in line.get("ratios", {}).items():
                worst[key][name] = max(worst[key][name], ratio)
        else:
            print(f"{line['impl']}, {line['outcome']}: {line['label']}: {line['reason']}")
    for key, counts in outcomes.items():
        told = ", ".join(f"{counts[name]} {name}" for name in ("passed", "real failures", "false alarms"))
        print(f"{key}: {counts.total()} cases, {told}. Worst pass:", *(f"{n}={r:.2f}" for n, r in worst[key].items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("impls", nargs="*")
    parser.add_argument("--cases", type=int, help="for each implementation")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for each implementation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", type=int)
    parser.add_argument("--per-shape", type=int, default=1)
    parser.add_argument("--max-length", type=int)
    parser.add_argument("--head-dim", type=int, nargs="+")
    parser.add_argument("--passes", type=lambda text: tuple(text.split(",")))
    parser.add_argument("--lacks", type=lambda text: tuple(text.split(",")), default=(), help="features to leave out")
    parser.add_argument("--without", nargs="+", default=(), help="layouts that are known to cost a process")
    parser.add_argument("--device")
    parser.add_argument("--log", type=argparse.FileType("a"))
    parser.add_argument("--read", type=Path, nargs="+", default=())
    arguments = parser.parse_args()
    lines = [json.loads(line) for path in arguments.read for line in path.read_text().splitlines()]
    for impl in arguments.impls:
        deadline = time.monotonic() + arguments.seconds
        with open_runners([resolve(impl)], arguments.device) as (runner,):
            runner.require()
            for line in itertools.islice(lines_of(runner, arguments), arguments.cases):
                lines.append(line)
                if arguments.log:
                    print(json.dumps(line), file=arguments.log, flush=True)
                if time.monotonic() > deadline:
                    break
        arguments.seed += 1
    summarise(lines)


if __name__ == "__main__":
    main()
