"""A seeded covering design: weighted random rows, then rows for each pair of levels that those missed."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from random import Random
from typing import Any

from attnbench.suites.verify.factors import Factors, Level, Row, clashes
from attnbench.suites.verify.rows import pick, work_of

Item = tuple[str, Hashable]
Pair = tuple[Item, Item]

# How often an option is on. Sparse rows reach a kernel's fast paths, and dense ones its rare combinations.
_DENSITIES = (0.12, 0.3, 0.3, 0.5)
_SIZES = ("batch", "heads", "dims")
_REDRAWS = 12
# What of each factor a kernel is likely to be compiled for.
_COMPILED: dict[str, Callable[[Any], Hashable]] = {
    "dtype": str,
    "dims": tuple,
    "form": lambda form: form[0],
    **dict.fromkeys(("causal", "window", "softcap", "alibi", "bias", "mask", "sinks"), bool),
}


class Design:
    """With `variants`, rows reuse that many combinations of compile-time options, and add one only if they must."""

    def __init__(self, factors: Factors, *, variants: int | None = None) -> None:
        self.factors, self._most_variants = factors, variants
        self._variants: list[dict[str, Hashable]] = []
        self._dice = Random(0)
        self._serial = itertools.count()

    def draw(self, pinned: Row, most_work: float, *, density: float | None = None) -> Row:
        """A whole row. Sizes that aren't pinned are drawn again while it is too much work."""
        row = {"seed": next(self._serial), **pinned}
        density = pick(self._dice, _DENSITIES) if density is None else density
        variant = self._variant_for(row)
        for name in self.factors:
            if name not in row:
                row[name] = self._member(name, row, density, variant)
        for _ in range(_REDRAWS):
            if work_of(row) <= most_work:
                break
            resized = {name: self._member(name, row, density, variant) for name in _SIZES if name not in pinned}
            row = min(row, row | resized, key=work_of)
        if self._most_variants and (own := _variant_of(row)) not in self._variants:
            self._variants.append(own)
        return row

    def cover(self, random_rows: int, most_work: float) -> list[Row]:
        rows = [self.draw({}, most_work) for _ in range(random_rows)]
        missing = dict.fromkeys(self.possible_pairs())
        for row in rows:
            self._strike(missing, row)
        while missing:
            rows.append(self.draw(self._pins(list(missing), most_work), most_work))
            self._strike(missing, rows[-1])
        return rows

    def possible_pairs(self) -> Iterator[Pair]:
        for (one, first), (other, second) in itertools.combinations(self.factors.items(), 2):
            for ours, theirs in itertools.product(first.levels, second.levels):
                if self._allows({one: ours.members[0], other: theirs.members[0]}):
                    yield (one, ours.members[0]), (other, theirs.members[0])

    def pairs_of(self, row: Row) -> list[Pair]:
        items = [(name, factor.level_of(row[name])) for name, factor in self.factors.items()]
        return list(itertools.combinations(items, 2))

    def _strike(self, missing: dict[Pair, None], row: Row) -> None:
        for pair in self.pairs_of(row):
            missing.pop(pair, None)

    def _allows(self, partial: Row) -> bool:
        """Only the pass and the dtype can be left with no member to take."""
        free = [[partial[name]] if name in partial else self.factors[name].members for name in ("pass", "dtype")]
        return any(not clashes({**partial, "pass": pass_, "dtype": dtype}) for pass_, dtype in itertools.product(*free))

    def _pins(self, missing: Sequence[Pair], most_work: float) -> Row:
        """One missing pair, and as many others as go with it."""
        start = int(self._dice.random() * len(missing))
        levels: Row = {}
        pins: Row = {}
        for (one, ours), (other, theirs) in (*missing[start:], *missing[:start]):
            if levels.get(one, ours) != ours or levels.get(other, theirs) != theirs:
                continue
            more = {one: pick(self._dice, self._level(one, ours).members)}
            more |= {other: pick(self._dice, self._level(other, theirs).members), **pins}
            if not pins or (self._allows(more) and self._is_cheap(more, most_work) and self._is_known(more, pins)):
                pins, levels = more, {**levels, one: ours, other: theirs}
        return pins

    def _is_cheap(self, pins: Row, most_work: float) -> bool:
        least = {"batch": 1, "heads": (1, 1), "dims": (32, 32), "length": 32, "relation": "equal", "pass": "fwd"}
        return work_of({**least, "form": ("dense", None), "probe": None, "seed": 0, **pins}) <= most_work

    def _is_known(self, pins: Row, before: Row) -> bool:
        """More pins must not force a new variant where the earlier ones didn't."""
        return not self._most_variants or bool(self._fitting(pins)) or not self._fitting(before)

    def _level(self, name: str, first: Hashable) -> Level:
        return next(level for level in self.factors[name].levels if level.members[0] == first)

    def _fitting(self, partial: Row) -> list[dict[str, Hashable]]:
        own = _variant_of(partial).items()
        fitting = [variant for variant in self._variants if own <= variant.items()]
        return [variant for variant in fitting if self._allows({**partial, "dtype": variant["dtype"]})]

    def _variant_for(self, partial: Row) -> dict[str, Hashable]:
        if not self._most_variants or len(self._variants) < self._most_variants:
            return {}
        fitting = self._fitting(partial)
        variant: dict[str, Hashable] = pick(self._dice, fitting) if fitting else {}
        return variant

    def _member(self, name: str, row: Row, density: float, variant: dict[str, Hashable]) -> Any:
        factor = self.factors[name]
        weights = [level.weight for level in factor.levels]
        if factor.eagerness and len(weights) > 1:
            chance = min(max(density * factor.eagerness, 1e-9), 0.9)
            weights[0] = sum(weights[1:]) * (1 - chance) / chance
        options = []
        for level, weight in zip(factor.levels, weights, strict=True):
            members = [m for m in level.members if name not in variant or _COMPILED[name](m) == variant[name]]
            if members and self._allows({**row, name: members[0]}):
                options.append((members, weight))
        point = self._dice.random() * sum(weight for _, weight in options)
        for members, weight in options:
            if (point := point - weight) <= 0:
                return pick(self._dice, members)
        return factor.members[0]


def _variant_of(row: Row) -> dict[str, Hashable]:
    return {name: key(row[name]) for name, key in _COMPILED.items() if name in row}
