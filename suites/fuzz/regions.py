"""Where a known failure lives, learned from the cases that show it and those that pass."""

from collections.abc import Iterator

from attnbench.case import Case
from attnbench.declaration import FEATURES

_STEPS = (2, 8, 16, 32, 64, 128, 256)
_BOUNDS = sorted({2**power + extra for power in range(1, 17) for extra in (0, 1)})


def _traits(case: Case) -> Iterator[tuple[object, ...]]:
    """Everything true of the case that a bug might depend on."""
    problem, features = case.problem, case.features
    for feature in FEATURES:
        yield feature, feature in features
    layouts = dict(case.inputs.layouts)
    for tensor, layout in layouts.items():
        yield from ((tensor, layout), (tensor, layout == "contiguous"), ("some tensor", layout))
    yield from (("dtype", problem.dtype), ("fp32", problem.dtype == "fp32"), ("probe", case.probe))
    yield from (("family", case.inputs.family), ("gaussian", case.inputs.family == "gaussian"))
    yield from (("alibi", problem.alibi), ("bias", problem.bias), ("mask", problem.mask))
    yield from (("scale > 0", problem.softmax_scale > 0), ("scale", problem.scale))
    lengths = set(problem.lengths)
    yield "empty sequence", any(0 in pair for pair in lengths)
    yield "more queries", any(queries > keys for queries, keys in lengths)
    yield "more keys", any(queries < keys for queries, keys in lengths)
    sizes = ("batch", "heads", "kv_heads", "group", "seq_q", "seq_k", "head_dim", "value_dim", "page_size")
    numbers = {name: getattr(problem, name) for name in sizes} | dict(
        zip(("left", "right"), problem.window, strict=True)
    )
    for name, number in numbers.items():
        if number is None or number < 0:
            yield name, None
            continue
        yield from ((name, "set"), (name, "power of two", number.bit_count() == 1))
        yield from ((name, ">=", bound, number >= bound) for bound in _BOUNDS)
        for step in _STEPS:
            yield from ((name, "%", step, number % step), (name, "multiple", step, number % step == 0))


class Atlas:
    """The cases seen so far, each as a set of traits. Sets are bits of an integer."""

    def __init__(self) -> None:
        self._bits: dict[tuple[object, ...], int] = {}
        self.passed: list[int] = []
        # Cases as they are drawn, by which to tell a wide region from a narrow one.
        self.sample: list[int] = []

    def traits(self, case: Case) -> int:
        return sum({self._bits.setdefault(trait, 1 << len(self._bits)) for trait in _traits(case)})

    def passes_with(self, traits: int) -> int:
        return sum(_has(case, traits) for case in self.passed)

    def widest_rule(self, common: int) -> int:
        """A few of the traits `common` that no passing case has together, chosen to cover as much as they can."""
        # The nearest misses come first, since they point at the conditions that matter.
        misses = sorted(
            filter(None, {common & ~case for case in self.passed}), key=lambda miss: (miss.bit_count(), miss)
        )
        rule, covered = 0, self.sample
        for miss in misses:
            if not rule & miss:
                rule |= max(_each(miss), key=lambda trait: sum(1 for case in covered if case & trait))
                covered = [case for case in covered if _has(case, rule)]
        for trait in _each(rule):
            if all(rule & ~trait & miss for miss in misses):
                rule &= ~trait
        return rule


class Region:
    """Lies between two bounds: all that its failing cases have in common, and the widest rule that nothing refutes."""

    def __init__(self, atlas: Atlas, failing: list[int]) -> None:
        self._atlas = atlas
        self._common = failing[0]
        for traits in failing:
            self._common &= traits
        self._rule = atlas.widest_rule(self._common)

    def surely_holds(self, traits: int) -> bool:
        return _has(traits, self._common)

    def may_hold(self, traits: int) -> bool:
        return _has(traits, self._rule)

    def note_pass(self, traits: int) -> None:
        if self.may_hold(traits) and not self.surely_holds(traits):
            self._rule = self._atlas.widest_rule(self._common)

    def absorb(self, traits: int) -> bool:
        """Grow to hold a failing case, unless that would take in one that passed."""
        common = self._common & traits
        if common != self._common:
            if self._atlas.passes_with(common) > self._atlas.passes_with(self._common):
                return False
            self._common, self._rule = common, self._atlas.widest_rule(common)
        return True


def _has(case: int, traits: int) -> bool:
    return case & traits == traits


def _each(traits: int) -> Iterator[int]:
    while traits:
        yield (lowest := traits & -traits)
        traits ^= lowest
