"""How many mutants of correct kernels `verify` catches, beside the usual tolerance rules: `nox -s mutation`.

Each mutant runs in a forked process on `verify`'s own cases, cheapest first, until one finds it wrong. A survivor must
be listed in equivalent_mutants.toml, with the reason why it is still a correct kernel. `--cuda` mutates our kernel for
sm_80 instead, and needs a GPU.
"""

import argparse
import math
import os
import random
import resource
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path

import torch
from conformance_cases import conformance_cases
from cuda_mutation import CudaSubject
from honest import tiled
from mutant_trials import RULES, Outcome, as_floats, in_forks, is_ordinary, passes_rule, size_of, start_case
from mutants import Mutant
from zoo_census import rules_for

from attnbench.cases.inputs.names import is_far
from attnbench.cases.inputs.values import make_values
from attnbench.cases.tensors import Outputs
from attnbench.kernels.call import Call
from attnbench.kernels.kernel import Kernel
from attnbench.kernels.registry import resolve
from attnbench.kernels.trial import run_trial
from attnbench.store.records import FINDINGS

CPU = torch.device("cpu")
# Each mutated function, and the kernel that calls it.
SUBJECTS = {"forward": "forward", "backward": "training", "paged": "paged"}
EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent_mutants.toml").read_text())


class TorchSubject:
    """One function of tests/honest/tiled.py. Its right results are kept, so that equal ones needn't be judged."""

    def __init__(self, function: str, most_size: float) -> None:
        self.function, self.source = function, Path(tiled.__file__).read_text()
        self.original = self.kernel(self.source)
        cases = [
            case for case in conformance_cases(self.original.info, "cpu") if case.backward == (function == "backward")
        ]
        cases = sorted((case for case in cases if size_of(case) <= most_size and not is_far(case)), key=size_of)
        self.prepared = []
        for case in cases:
            values = make_values(case, CPU)
            try:
                call = Call(self.original, case, values)
                right = results_of(call)
            except NotImplementedError:
                continue
            rules = rules_for(case, values) if is_ordinary(case) else {}
            rules = {name: passes for name, passes in rules.items() if passes(as_floats(right))}
            self.prepared.append((call, values, right, rules))

    def kernel(self, source: str) -> Kernel:
        names = {"__name__": tiled.__name__}
        exec(compile(source, tiled.__file__, "exec"), names)
        name = SUBJECTS[self.function]
        return Kernel(names[name], resolve(f"honest.tiled:{name}"))

    def mutants(self) -> list[Mutant]:
        # Only this needs mutmut.
        from python_mutants import python_mutants

        return python_mutants(self.source, self.function)

    def test(self, mutant: Mutant) -> Outcome:
        # A mutant may ask for any amount of memory.
        resource.setrlimit(resource.RLIMIT_DATA, (16 << 30, 16 << 30))
        kernel, note, failed, changed, ran = self.kernel(mutant.source), "", set(), 0, 0
        for call, values, right, rules in self.prepared:
            rules = {name: passes for name, passes in rules.items() if name not in failed}
            if note and not rules and ran:
                continue
            start_case()
            call.kernel = kernel
            try:
                found = results_of(call)
            except Exception:
                found = None
            ran += found is not None
            # Unwritten memory may hold the right values by chance, until `run_trial` fills it with NaN.
            if found is not None and same_bits(found, right) and "empty" not in mutant.after:
                continue
            changed += 1
            failed |= {name for name, passes in rules.items() if not passes_rule(passes, found, right.lse)}
            if (
                not note
                and (result := run_trial(kernel, call.case, CPU, values=values, diagnose=False)).status in FINDINGS
            ):
                note = f"{result.status} on {call.case.label}"
            if note and not ran and changed >= 40:
                return Outcome("void", "it raises on every case")
        if note:
            return Outcome("caught", note, tuple(failed))
        return Outcome("survived", f"its bits differ on {changed} of {len(self.prepared)} cases", tuple(failed))


def results_of(call: Call) -> Outputs:
    returned = call.forward()
    return call.outputs(returned, call.backward(returned) if call.case.backward else ())


def same_bits(found: Outputs, right: Outputs) -> bool:
    return found.repeats(right) and right.repeats(found)


def reason_for(mutant: Mutant) -> str | None:
    return next((group["because"] for group in EQUIVALENT.get("group", ()) if mutant.key in group["mutants"]), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--sample", type=int, help="try only this many mutants of each kernel")
    parser.add_argument("--only", default="", help="try only the mutants whose changed line holds this text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--most-size", type=float, default=2e6, help="leave out cases with more scores than about this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no mutant after this time")
    parser.add_argument("--verbose", action="store_true", help="print every mutant's outcome")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not arguments.cuda:
        # With a GPU in sight, autograd starts threads, after which it can't run in a fork.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    deadline, total = time.monotonic() + arguments.seconds, Counter()
    for name in ["cuda"] if arguments.cuda else arguments.functions:
        subject = CudaSubject(arguments.most_size) if arguments.cuda else TorchSubject(name, arguments.most_size)
        if arguments.cuda:
            subject.record_original(arguments.jobs)
        mutants = [mutant for mutant in subject.mutants() if arguments.only in mutant.key]
        random.Random(arguments.seed).shuffle(mutants)
        counts = Counter()
        for mutant, outcome in in_forks(subject.test, mutants[: arguments.sample], arguments.jobs, deadline):
            status = "equivalent" if outcome.status == "survived" and reason_for(mutant) else outcome.status
            counts.update([status, *outcome.rules * (status in ("caught", "survived"))])
            if status in ("survived", "error") or arguments.verbose:
                print(
                    f"{status}, line {mutant.line}: {mutant.key}\n    was {mutant.before}; {outcome.note}", flush=True
                )
        print(name, dict(counts), flush=True)
        total += counts
    faulty = total["caught"] + total["survived"]
    print(f"{faulty + total['equivalent']} mutants ran; {total['equivalent']} are equivalent. Of the other {faulty}:")
    for name, count in {"verify": total["caught"], **{rule: total[rule] for rule in RULES}}.items():
        print(f"  {name} catches {count} ({count / max(faulty, 1):.1%})")
    sys.exit(total["survived"] + total["error"] > 0)


if __name__ == "__main__":
    main()
