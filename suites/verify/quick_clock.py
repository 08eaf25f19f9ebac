"""Tells when `verify --quick` has run out of time."""

import time

from attnbench.store.records import Result

# A run ends after this long if the time goes to the kernel, as when it compiles for every case. If a CPU is only busy,
# the same cases should run as on an idle one, so then it has several times as long.
_LIMIT_S, _BUSY_LIMIT_S = 20.0, 90.0
# However slow the kernel, the plain case and the commonest bug are judged, unless this many cases fail to get so far.
_LEAST_JUDGED, _MOST_TRIES = 2, 6


class QuickClock:
    def __init__(self, device_type: str) -> None:
        self._began, self._on_cpu = time.monotonic(), device_type == "cpu"
        self.elapsed_s = self._in_kernel_s = 0.0
        self._cases = self._judged = 0
        self.is_up = False

    def is_up_after(self, result: Result) -> bool:
        """Call this after each case."""
        step_s = time.monotonic() - self._began - self.elapsed_s
        self.elapsed_s += step_s
        # A call that failed has no time of its own, and may have spent the whole step compiling.
        self._in_kernel_s += step_s if result.status == "crashed" else (result.first_call_ms or 0) / 1000
        self._cases, self._judged = self._cases + 1, self._judged + result.judged
        is_busy = self._on_cpu and self._in_kernel_s <= self.elapsed_s / 2
        has_begun = self._judged >= _LEAST_JUDGED or self._cases >= _MOST_TRIES
        self.is_up = has_begun and self.elapsed_s > (_BUSY_LIMIT_S if is_busy else _LIMIT_S)
        return self.is_up
