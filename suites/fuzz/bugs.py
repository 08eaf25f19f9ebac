"""Tells a new failure from one that is already known."""

import re
from dataclasses import dataclass, field

from attnbench.case import Case
from attnbench.records import Result
from attnbench.suites.fuzz.regions import Region

# How often a known crash may recur while its region is being mapped.
_CRASHES_TO_SPARE = 3
_USUAL_DIMS = (8, 16, 32, 64, 128)


def is_costly(result: Result) -> bool:
    """Whether it may have cost a worker, or a wait."""
    return result.status in ("crashed", "timeout")


def symptom_of(result: Result) -> str:
    """What stays the same while a failure shrinks."""
    if result.status == "crashed":
        return re.sub(r"0x[0-9a-f]+|(?<!signal )\b\d+", "#", result.reason)
    return result.status


def conditions_of(case: Case) -> frozenset[str]:
    """What a case has beyond the simplest. Lengths and values are left out: one bug shows at many."""
    problem = case.problem
    beyond = {
        f"probe {case.probe}": case.probe is not None,
        "batch": problem.batch > 1,
        "heads": problem.heads > 1,
        "head dim": problem.head_dim not in _USUAL_DIMS,
        "values": case.inputs.family != "gaussian",
    }
    return case.features | {name for name, holds in beyond.items() if holds}


def cause_of(result: Result) -> str | None:
    return result.diagnosis.cause if result.diagnosis else None


@dataclass(eq=False)
class Bug:
    symptom: str
    costly: bool
    conditions: frozenset[str]
    cause: str | None
    regions: list[Region] = field(default_factory=list)
    recurrences: int = 0

    def is_avoided(self, traits: int) -> bool:
        if not self.costly:
            return False
        if self.recurrences < _CRASHES_TO_SPARE:
            return any(region.surely_holds(traits) for region in self.regions)
        return self.may_hold(traits)

    def may_hold(self, traits: int) -> bool:
        return any(region.may_hold(traits) for region in self.regions)

    def absorb(self, traits: int) -> bool:
        """Whether a case that failed with this symptom lies where this bug does, or could."""
        absorbed = any(region.absorb(traits) for region in self.regions)
        self.recurrences += absorbed
        return absorbed

    def explains(self, other: "Bug") -> bool:
        """Whether a simplified failure with this symptom is this bug again."""
        if self.cause and other.cause:
            return self.cause == other.cause
        return self.conditions == other.conditions
