"""Tries mutants of our CUDA kernel for sm_80 on `verify`'s cases. It is `nox -s mutation -- --cuda`."""

import hashlib
from dataclasses import dataclass, replace

import torch
from conformance_cases import conformance_cases
from mutant_trials import RULES, Outcome, as_floats, in_forks, is_ordinary, passes_rule, size_of, start_case
from mutants import Mutant, cuda_mutants
from zoo_census import rules_for

from attnbench.cases.case import Case
from attnbench.cases.inputs.names import is_far
from attnbench.cases.inputs.values import make_values
from attnbench.cases.tensors import Outputs, Values
from attnbench.impls.in_house import tensorized_portable
from attnbench.impls.tensorized.common.request import Options
from attnbench.impls.tensorized.runtime import build, gpu
from attnbench.impls.tensorized.sm80 import variant
from attnbench.kernels.guards import GuardedCall
from attnbench.kernels.kernel import Kernel
from attnbench.kernels.registry import resolve
from attnbench.kernels.trial import run_trial
from attnbench.store.records import FINDINGS

FILES = ("sm80/forward.cu", "sm80/mainloop.cuh", "sm80/tile.cuh", "sm80/staging.cuh")
GPU = torch.device("cuda", 0)


@dataclass(frozen=True)
class Right:
    """The original kernel's result on one case."""

    digest: bytes
    # The usual rules that it passes, and its LSE for them, as a list because it crosses a pipe.
    rules: tuple[str, ...]
    lse: list | None


def digest_of(found: Outputs) -> bytes:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in as_floats(found).values())).digest()


def order(case: Case) -> tuple[bool, bool, int]:
    """Cases of one build come together, starting with the build that is already compiled."""
    problem = case.problem
    return problem.softmax_scale <= 0 or case.probe == "no-lse", problem.window[0] < 0, size_of(case)


class CudaSubject:
    """`tensorized-portable` in bf16 at head dims up to 64, with causal masks, windows and any scale.

    Only forked processes touch the GPU, since a process that has used CUDA can't fork.
    """

    def __init__(self, most_size: float) -> None:
        spec, wanted = resolve("tensorized-portable"), ("causal", "window", "scale", "gqa", "unequal", "strides")
        lacks = tuple(name for name in Kernel(tensorized_portable, spec).info.features if name not in wanted)
        overrides = {"lacks": (*lacks, "backward", "value-dim"), "dtypes": ("bf16",), "head_dims": (64, 40)}
        self.kernel = Kernel(tensorized_portable, spec.but(overrides=overrides))
        request = replace(variant.sample_request(64, 8192), left=99, options=Options(return_lse=True))
        self.variant = variant.choose_variant(request, gpu.EXAMPLES["H100"])
        self.original = build.build(self.variant).cubin
        cases = conformance_cases(self.kernel.info, "cuda")
        self.cases = sorted((case for case in cases if not is_far(case) and case.problem.batch < 2**16), key=order)
        ordinary = [case for case in self.cases if is_ordinary(case) and size_of(case) <= most_size]
        self.rules = {case: rules_for(case, make_values(case, torch.device("cpu"))) for case in ordinary}
        self.right: dict[Case, Right] = {}

    def record_original(self, jobs: int) -> None:
        """The original must pass every case, or a mutant would be caught for a fault that isn't its own."""
        for _, found in in_forks(self._record, [self.cases[first::jobs] for first in range(jobs)], jobs):
            if isinstance(found, Outcome):
                raise SystemExit(f"The original kernel fails: {found.note}")
            self.right |= found

    def _record(self, cases: list[Case]) -> dict[Case, Right] | Outcome:
        right = {}
        for case in cases:
            start_case()
            result = run_trial(self.kernel, case, GPU, values=(values := make_values(case, GPU)), diagnose=False)
            if result.status in FINDINGS:
                return Outcome("caught", f"{case.label}: {result.reason}")
            if result.status == "ok":
                found = self._results(case, values)
                rules = tuple(name for name, passes in self.rules.get(case, {}).items() if passes(as_floats(found)))
                right[case] = Right(digest_of(found), rules, found.lse.tolist() if rules else None)
        return right

    def _results(self, case: Case, values: Values) -> Outputs:
        found = GuardedCall(self.kernel, case, values).run()
        return Outputs(out=found.out.cpu(), lse=found.lse.cpu())

    def mutants(self) -> list[Mutant]:
        return [mutant for path in FILES for mutant in cuda_mutants(build._shipped(path), path)]

    def compile(self, mutant: Mutant) -> Outcome | None:
        """Makes this process build the mutant in the original's place. Returns why it is void, if it is."""
        shipped = build._shipped
        build._shipped = lambda path: mutant.source if path == mutant.place else shipped(path)
        try:
            is_same = build.build(self.variant).cubin == self.original
        except RuntimeError:
            return Outcome("void", "it doesn't compile")
        return Outcome("void", "it compiles to the same code") if is_same else None

    def test(self, mutant: Mutant) -> Outcome:
        if void := self.compile(mutant):
            return void
        note, failed, changed = "", set(), 0
        for case in filter(self.right.__contains__, self.cases):
            right = self.right[case]
            rules = [name for name in right.rules if name not in failed]
            if note and not rules:
                continue
            start_case()
            values = make_values(case, GPU)
            try:
                found = self._results(case, values)
            except Exception as error:
                # `run_trial` makes the same guarded call, so this is a finding. A CUDA error would end any test.
                note = note or f"on {case.label}: {str(error)[:60]}"
                if "CUDA" in str(error):
                    return Outcome("caught", note, RULES)
                continue
            is_same = digest_of(found) == right.digest
            changed += not is_same
            for name in rules:
                if not passes_rule(self.rules[case][name], found, torch.tensor(right.lse)):
                    failed.add(name)
            if not note and (case.probe or not is_same):
                result = run_trial(self.kernel, case, GPU, values=values, diagnose=False)
                note = f"{result.status} on {case.label}" if result.status in FINDINGS else ""
        if note:
            return Outcome("caught", note, tuple(failed))
        return Outcome("survived", f"its bits differ on {changed} of {len(self.right)} cases", tuple(failed))
