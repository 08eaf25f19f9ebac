"""Whose turn it is, and when the turns end."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field


@dataclass
class Tally:
    """One kernel's turns so far."""

    blocks: list[list[float]] = field(default_factory=list)
    # Wall time, with the rests and the checks.
    seconds: float = 0.0
    # The ways in which each turn times the call: 2 for a kernel that is also timed without its `prepare`.
    ways: int = 1

    def add(self, block: list[float], seconds: float) -> None:
        self.blocks.append(block)
        self.seconds += seconds


# Given every kernel's tally, in order, names those that take part in the next round. Naming nobody ends the turns.
Pacing = Callable[[Sequence[Tally]], Sequence[int]]

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS_EACH = 0.13
# A call this long evens out its own noise, and a third one would cost seconds.
_LONG_CALL_MS, _LONG_CALL_ROUNDS = 1000.0, 2


def survey(tallies: Sequence[Tally]) -> list[int]:
    """A sweep's pacing: each kernel stays until it has used its time, so that a slow one can't starve the rest."""
    rounds = max((len(tally.blocks) for tally in tallies), default=0)

    def stays(tally: Tally) -> bool:
        if rounds >= _LONG_CALL_ROUNDS and all(min(block) > _LONG_CALL_MS for block in tally.blocks):
            return False
        return rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and tally.seconds < _SECONDS_EACH * tally.ways)

    return [seat for seat, tally in enumerate(tallies) if stays(tally)]


def orders(count: int, seed: int) -> Iterator[list[int]]:
    """Each shuffled order is followed by its reverse, so that a steady drift favours nobody."""
    shuffler = random.Random(seed)
    while True:
        order = shuffler.sample(range(count), count)
        yield order
        yield order[::-1]
