"""The loop of `attnbench fuzz`: draw a case, run it, and shrink it if it fails in a new way."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Protocol

from attnbench.case import Case
from attnbench.observer import Observer
from attnbench.records import FINDINGS, Result
from attnbench.space import Sketch, Space
from attnbench.suites.fuzz.bugs import Bug, cause_of, conditions_of, is_costly, symptom_of
from attnbench.suites.fuzz.regions import Atlas, Region
from attnbench.suites.fuzz.shrink import Shrinker
from attnbench.suites.fuzz.steering import Steering, plain_sketches
from attnbench.suites.fuzz.stream import stream

# The search ends after this many cases in a row that are declined or avoided.
_MOST_IDLE = 400
_SAMPLE = 200
# A shrink ends at whichever comes first. Crashes and hangs are counted, and their time is not.
_SHRINK_SECONDS, _SHRINK_CRASHES = 30.0, 8
_SEEDS = 10_000
_RAN = ("ok", *FINDINGS)
_STATEFUL_PROBES = ("neighbours", "refill", "repeat")


class Subject(Protocol):
    """The kernel, as the search sees it."""

    def check(self, case: Case, *, impatient: bool = False, diagnose: bool = False) -> Result: ...

    def affords(self, case: Case) -> bool: ...

    def forget(self) -> None:
        """Drop whatever the kernel has kept from earlier calls."""


@dataclass(frozen=True)
class Finding:
    """A distinct failure, in its simplest form."""

    case: Case
    result: Result
    # The form with the largest error, if that is another.
    clearest: tuple[Case, Result] | None


@dataclass(frozen=True)
class Step:
    """A case that was drawn and run, and the new failure that it led to, if any."""

    case: Case
    result: Result
    finding: Finding | None = None

    @property
    def ran(self) -> bool:
        return self.result.status in _RAN


class _OutOfEffort(Exception):
    pass


class Search:
    """Everything here follows from the seed and the kernel's answers, unless a shrink runs out of time."""

    def __init__(
        self,
        space: Space,
        subject: Subject,
        *,
        seed: int,
        variants: int | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._space, self._subject, self._observer = space, subject, observer or Observer()
        self._random = Random(seed)
        self._steering = Steering(space, self._random, variants)
        self._atlas = Atlas()
        self._bugs: list[Bug] = []
        self._sketches = stream(space, seed)

    def run(self) -> Iterator[Step]:
        """Ends only when nothing is left to try."""
        sample = list(itertools.islice(self._sketches, _SAMPLE))
        self._atlas.sample = [self._atlas.traits(self._case(sketch)) for sketch in sample]
        idle, plain = 0, plain_sketches(self._space)
        for drawn in itertools.chain(sample, self._sketches):
            # Until the kernel has taken something, there is nothing to steer towards.
            first = next(plain, None) if idle else None
            sketch = first or self._steering.steer(drawn.but(seed=self._random.randrange(_SEEDS)))
            idle += 1
            if idle > _MOST_IDLE:
                return
            if sketch is None or self._is_avoided(case := self._case(sketch)):
                continue
            self._observer.working_on(case.label)
            result = self._subject.check(case)
            if result.status in _RAN:
                idle, plain = 0, iter(())
                self._steering.accept(sketch, drawn=first is None)
            elif first is None:
                self._steering.decline(sketch)
            if result.status == "ok":
                self._note_pass(case)
            yield Step(case, result, self._investigate(sketch, result) if result.status in FINDINGS else None)

    def _case(self, sketch: Sketch) -> Case:
        return sketch.case(self._space.corner)

    def _is_avoided(self, case: Case) -> bool:
        traits = self._atlas.traits(case)
        return any(bug.is_avoided(traits) for bug in self._bugs) or not self._subject.affords(case)

    def _note_pass(self, case: Case) -> None:
        self._atlas.passed.append(traits := self._atlas.traits(case))
        for bug in self._bugs:
            for region in bug.regions:
                region.note_pass(traits)

    def _investigate(self, sketch: Sketch, result: Result) -> Finding | None:
        symptom, costly, found = symptom_of(result), is_costly(result), self._case(sketch)
        alike = [bug for bug in self._bugs if bug.symptom == symptom]
        if any(bug.absorb(self._atlas.traits(found)) for bug in alike):
            return None
        # Shrinking must not slide into another bug, though a wrong result may show itself to be a known one.
        off_limits = [bug for bug in self._bugs if bug.costly]
        tried = {found: result}
        shrinker = Shrinker(sketch, self._space, self._tester(result, tried, off_limits), costly=costly)

        def recognise() -> tuple[Bug, Case]:
            case = self._case(shrinker.best)
            tried[case] = self._diagnosed(case, tried[case])
            new = Bug(symptom, costly, conditions_of(case), cause_of(tried[case]))
            return next((bug for bug in alike if bug.explains(new)), new), case

        with suppress(_OutOfEffort):
            shrinker.simplify_options()
            if not alike or recognise()[0] not in alike:
                off_limits += alike
                shrinker.finish()
        bug, case = recognise()
        failing = {one: outcome for one, outcome in tried.items() if symptom_of(outcome) == symptom}
        bug.regions.append(region := Region(self._atlas, [self._atlas.traits(case)]))
        for one in reversed(failing):
            region.absorb(self._atlas.traits(one))
        if bug in alike:
            bug.recurrences += 1
            return None
        self._bugs.append(bug)
        clearest = max(failing.items(), key=lambda item: item[1].accuracy.error_ratio if item[1].accuracy else 0)
        shown = (case, tried[case]) if costly else self._standing_alone(shrinker.best, tried[case])
        return Finding(*shown, None if clearest[0] == case else clearest)

    def _standing_alone(self, sketch: Sketch, result: Result) -> tuple[Case, Result]:
        """A form of the failure that needs no earlier call, since a replay will have none."""
        probes = (sketch.probe, *(probe for probe in _STATEFUL_PROBES if probe in self._space.probes))
        for case in dict.fromkeys(self._case(sketch.but(probe=probe)) for probe in probes):
            self._subject.forget()
            if (again := self._subject.check(case, diagnose=True)).status == result.status:
                return case, again
        return self._case(sketch), result.but(reason=f"{result.reason} (not on every call: it passed in a new process)")

    def _diagnosed(self, case: Case, result: Result) -> Result:
        if result.accuracy is None or result.diagnosis is not None:
            return result
        again = self._subject.check(case, diagnose=True)
        return again if again.status == result.status else result

    def _tester(self, found: Result, tried: dict[Case, Result], off_limits: list[Bug]) -> Callable[[Sketch], bool]:
        seconds, crashes = 0.0, 0

        def fails(sketch: Sketch) -> bool:
            nonlocal seconds, crashes
            if (case := self._case(sketch)) not in tried:
                traits = self._atlas.traits(case)
                if any(bug.may_hold(traits) for bug in off_limits):
                    return False
                if seconds > _SHRINK_SECONDS or crashes >= _SHRINK_CRASHES:
                    raise _OutOfEffort
                self._observer.working_on(f"shrinking: {case.label}")
                began = time.monotonic()
                tried[case] = result = self._subject.check(case, impatient=found.status == "timeout")
                crashes += is_costly(result)
                seconds += 0 if is_costly(result) else time.monotonic() - began
                if result.status == "ok":
                    self._note_pass(case)
            return symptom_of(tried[case]) == symptom_of(found)

        return fails
