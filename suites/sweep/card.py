"""One device's part in a sweep: its workers, and the verdicts and timings of one case at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from attnbench.case import Case
from attnbench.measure.bench import Bench
from attnbench.measure.figures import Regime
from attnbench.records import Group, Result, Start
from attnbench.store import Run
from attnbench.suites.reproducer import save_failure
from attnbench.suites.runs import Settings
from attnbench.suites.sweep.resume import Fingerprint
from attnbench.suites.sweep.scout import DevicePlan
from attnbench.worker.runner import Runner, open_runners


class Card:
    def __init__(
        self,
        plan: DevicePlan,
        runners: Sequence[Runner],
        bench: Bench,
        run: Run,
    ) -> None:
        self.plan, self.bench = plan, bench
        self._runners, absent = runners, plan.absent
        self._folder = run.folder
        self._reproduced: set[str] = set()
        self.kernels = [*(runner.info for runner in runners), *absent]
        loaded = {runner.info.name: runner.sources for runner in runners}
        self._loaded = {info.name: loaded.get(info.name, {}) for info in self.kernels}
        self._fingerprints = {
            info.name: Fingerprint(run, info, plan.environment, self._loaded[info.name]) for info in self.kernels
        }

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint.id for name, fingerprint in self._fingerprints.items()}

    def run(self, start: Start, case: Case, weight: float) -> Group:
        """Each kernel is verified apart from the others. Only those that pass are timed, side by side."""
        checked = [(runner.info, self._check(runner, case)) for runner in self._runners]
        passed = [(info, result) for info, result in checked if result.status == "ok"]
        timed = self.bench.measure(case, passed) if passed else []
        absent = [
            Result(impl=info.name, status="unavailable", reason=info.unavailable or "") for info in self.plan.absent
        ]
        results = {result.impl: result for result in (*(result for _, result in checked), *timed, *absent)}
        signed = (
            result.but(fingerprint=self._fingerprints[name].covering(self._loaded[name]))
            for name, result in results.items()
        )
        return Group(start=start.id, case=case, weight=weight, results=tuple(signed))

    def _check(self, runner: Runner, case: Case) -> Result:
        result = runner.check(case, shares_device=True)
        # One reproducer for each kernel is enough, and `fuzz` finds a smaller one.
        if result.status == "wrong" and result.impl not in self._reproduced:
            self._reproduced.add(result.impl)
            result = save_failure(runner, case, result, self._folder)
            # That took memory, which the other kernels may need.
            runner.worker.stop()
        return result


@contextmanager
def open_card(plan: DevicePlan, run: Run, settings: Settings, regime: Regime) -> Iterator[Card]:
    with Bench(plan.device, timeout_s=settings.timeout_s, regime=regime) as bench:
        bench.start(plan.specs)
        with open_runners(plan.specs, plan.device, timeout_s=settings.timeout_s, beside_timer=True) as runners:
            if plan.named:
                for runner in runners:
                    runner.require()
            yield Card(plan, runners, bench, run)
