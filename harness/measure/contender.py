"""One kernel on one case, from its warm-up through its turns to its figures."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnbench.call import BadResult, Call
from attnbench.case import Case
from attnbench.device import synchronize
from attnbench.failures import result_of_error
from attnbench.kernel import Kernel
from attnbench.measure.audit import Audit
from attnbench.measure.figures import Memory, Regime, Timing
from attnbench.measure.floor import floor_ms
from attnbench.measure.isolation import Cheat, Settings, isolated
from attnbench.measure.memory import Kept, counting_kept, peak_memory
from attnbench.measure.sustained import Stint, run_stint
from attnbench.measure.timers import Lap, timer_for
from attnbench.records import Result
from attnbench.tensors import Values
from attnbench.worker.stage import kernel_stage

# A block holds as many calls as fit in this time, up to the limit.
_BLOCK_MS, _BLOCK_CALLS = 3.0, 3
# Beyond this, one more call to warm up would cost more than it could change.
_SLOW_MS = 50.0
_HOLD_MISSES = 2
# Warm caches can make a call in a loop faster than a lone one, but not by this much.
_LOOP_GAIN, _LOOP_GAIN_MS = 4.0, 0.05

T = TypeVar("T")
# What `Call.forward` and `Call.backward` returned.
Returned = tuple[Any, tuple[Tensor | None, ...]]


@dataclass
class History:
    """What a kernel carries from case to case."""

    settings: Settings = field(default_factory=dict)
    kept: Kept = field(default_factory=Kept)


def timed_call(kernel: Kernel, case: Case, values: Values) -> Call:
    """The call as a model would make it: without the LSE or a bias's gradient, which cost some kernels extra."""
    return Call(kernel, case, values, lse=False, wanted=("q", "k", "v"))


def attempt(step: Callable[[], T]) -> T | Result:
    """A kernel's failure becomes a result, which has no name yet."""
    try:
        return step()
    except (Cheat, BadResult) as error:
        return Result(impl="", status="wrong", reason=str(error))
    except (Exception, SystemExit) as error:
        return result_of_error("", error, may_decline=False)


class Contender:
    def __init__(self, kernel: Kernel, case: Case, values: Values, history: History, regime: Regime) -> None:
        self._kernel, self._case, self._history, self._regime = kernel, case, history, regime
        self._device = values.q.device
        self._timer = timer_for(self._device)
        self._call = timed_call(kernel, case, values)
        self._audit = Audit(self._call, values)
        self._forward: Any = None
        self._laps: list[Lap[None]] = []
        self._stints: list[Stint] = []
        self._blocks: list[list[float]] = []
        self._clocks: list[int] = []
        self._throttles: set[str] = set()
        self._queue_ms, self._misses = 0.0, 0

    def warm_up(self) -> None:
        """Make the first calls, which also give the time to compile and the peak memory."""
        self._audit.negate_queries()
        with self._running():
            with kernel_stage(), counting_kept(self._history.kept, self._device):
                began = perf_counter()
                self._whole_call()
                synchronize(self._device)
                self._first_call_ms = (perf_counter() - began) * 1e3
            began = perf_counter()
            with kernel_stage():
                self._memory = peak_memory(self._whole_call, self._device, self._history.kept)
            self._call_ms = (perf_counter() - began) * 1e3
            if self._call_ms < _SLOW_MS:
                self._call_ms = min(self._sample().ms for _ in range(2))
        self._audit.negate_queries()
        self._audit.check_inputs()
        self._timer.rest(self._call_ms)

    def take_turn(self) -> list[float]:
        """One block of samples, in milliseconds."""
        calls = max(1, min(_BLOCK_CALLS, math.floor(_BLOCK_MS / self._call_ms)))
        with self._running():
            block = [self._audited(self._sample()) for _ in range(calls)]
            if self._regime == "sustained":
                block = self._sustain()
            else:
                self._read_card()
        self._timer.rest(sum(block) if self._regime == "burst" else 0.0)
        self._blocks.append(block)
        return block

    def finish(self) -> tuple[Timing, Memory]:
        """Raises Cheat if the times can't be trusted."""
        laps = self._laps
        lone_ms = statistics.median(lap.ms for lap in laps)
        host = [lap.host_ms for lap in laps if lap.host_ms is not None]
        joules = [stint.joules for stint in self._stints if stint.joules is not None]
        held = 2 * sum(lap.held for lap in laps) > len(laps)
        timing = Timing(
            regime=self._regime,
            method=self._timer.loop_method if self._stints else self._timer.method(held=held),
            blocks_ms=self._blocks,
            host_ms=statistics.median(host) if host else None,
            first_call_ms=self._first_call_ms,
            sm_clock_mhz=statistics.median(self._clocks) if self._clocks else None,
            throttle_reasons=tuple(sorted(self._throttles)),
            joules=statistics.median(joules) if joules else None,
        )
        self._audit.check_inputs()
        self._audit.check_results()
        if any(lap.late for lap in laps):
            raise Cheat("work on another stream goes on writing its result after the call's own stream is done")
        if timing.time_ms < (floor := floor_ms(self._case, self._kernel.declaration.precision, self._device)):
            raise Cheat(f"its {timing.time_ms:.3g} ms is under the roofline: the device needs at least {floor:.3g} ms")
        if timing.time_ms < lone_ms / _LOOP_GAIN - _LOOP_GAIN_MS:
            raise Cheat(f"it takes {lone_ms:.3g} ms on fresh inputs, but {timing.time_ms:.3g} ms on repeated ones")
        return timing, self._memory

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._kernel.activate()
        with isolated(self._history.settings):
            yield

    def _whole_call(self) -> Returned:
        returned = self._call.forward()
        return returned, self._call.backward(returned) if self._case.backward else ()

    def _prepare(self) -> None:
        self._audit.refresh()
        if self._case.pass_ == "bwd":
            self._forward = self._call.forward()

    def _timed_part(self) -> Returned:
        if self._case.pass_ == "bwd":
            return self._forward, self._call.backward(self._forward)
        return self._whole_call()

    def _sample(self) -> Lap[Returned]:
        with kernel_stage():
            lap = self._timer.time(self._prepare, self._timed_part, self._queue_ms)
        self._forward = None
        # A kernel that waits for the device outlasts any hold, so after a few misses it gets no longer one.
        self._misses = 0 if lap.held else self._misses + 1
        if self._misses <= _HOLD_MISSES:
            self._queue_ms = lap.queue_ms
        return lap

    def _audited(self, lap: Lap[Returned]) -> float:
        self._keep(lap.result)
        self._laps.append(replace(lap, result=None))  # type: ignore[arg-type]
        return lap.ms

    def _keep(self, result: Returned) -> None:
        returned, gradients = result
        for tensor in (*(returned if isinstance(returned, tuple | list) else (returned,)), *gradients):
            if isinstance(tensor, Tensor) and type(tensor) not in (Tensor, torch.nn.Parameter):
                raise Cheat(f"it returns a {type(tensor).__name__}, a kind of tensor that can put off its work")
        self._audit.keep(self._call.outputs(returned, gradients))

    def _sustain(self) -> list[float]:
        with kernel_stage():
            self._prepare()
        stint = run_stint(self._timer, self._timed_part, self._laps[-1].ms, self._read_card)
        with kernel_stage():
            self._keep(self._timed_part())
        self._forward = None
        self._stints.append(stint)
        return stint.samples_ms

    def _read_card(self) -> None:
        if card := self._timer.card:
            self._clocks.extend(filter(None, [card.sm_clock_mhz()]))
            self._throttles |= card.throttle_reasons()
