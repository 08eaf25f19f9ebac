"""More workers, which check the suite's small cases ahead of the main one. On a GPU, those wait mostly for the host."""

import os
from collections import deque
from collections.abc import Iterable, Sequence

from attnbench.case import Case
from attnbench.records import Environment, Result
from attnbench.suites.verify.attempts import returned
from attnbench.worker.runner import Runner

_USUAL_WORKERS = 4
# Each worker has a CUDA context and a cache of its own.
_BYTES_EACH = 6 * 2**30


def usual_workers(environment: Environment) -> int:
    """With the main one. On a CPU, that one has every core already."""
    if environment.device_type != "cuda":
        return 1
    return max(1, min(_USUAL_WORKERS, len(os.sched_getaffinity(0)), environment.memory_bytes // _BYTES_EACH))


class Crew:
    """Which worker gets a case follows from the order of the cases alone."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._runners = runners
        self._idle = deque(runners)
        self._busy: deque[tuple[Case, Runner]] = deque()
        self._waiting: deque[Case] = deque()
        self._promised: set[Case] = set()
        self._proven: set[Runner] = set()
        self._results: dict[Case, Result] = {}

    @property
    def at_work(self) -> bool:
        return bool(self._idle or self._busy)

    def expect(self, cases: Iterable[Case]) -> None:
        """These will be asked for in this order, with others between them."""
        if self._idle:
            self._waiting = deque(case for case in dict.fromkeys(cases) if not self._idle[0].info.cannot_take(case))
            self._promised = set(self._waiting)

    def result_of(self, case: Case) -> Result | None:
        """None if the main worker must check it."""
        while case in self._promised:
            while self._idle and self._waiting:
                self._busy.append((self._waiting.popleft(), self._idle.popleft()))
                self._busy[-1][1].begin(self._busy[-1][0])
            self._collect_oldest()
        return self._results.pop(case, None)

    def dismiss(self) -> None:
        """Frees the workers' memory. What they haven't finished is left to the main worker."""
        for runner in self._runners:
            runner.worker.stop()
        for held in (self._idle, self._busy, self._waiting, self._promised):
            held.clear()

    def _collect_oldest(self) -> None:
        case, runner = self._busy.popleft()
        self._promised.remove(case)
        result = runner.collect()
        if result is not None and returned(result):
            self._proven.add(runner)
        # Running out of memory may be the crew's doing. So may a failure at the start: some cards take one process.
        if result is not None and result.status != "oom" and (runner in self._proven or result.status == "unsupported"):
            self._results[case] = result
        self._idle.append(runner)
        # The main worker learns to avoid the cases that cost it, and the crew can't.
        if case not in self._results or not runner.worker.running or not self._promised:
            self.dismiss()
