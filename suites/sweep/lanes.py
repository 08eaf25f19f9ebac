"""Runs several cards at once, while one thread writes the log."""

import queue
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def merged(lanes: Sequence[Iterator[Item]]) -> Iterator[Item]:
    """Every lane's items, as they come. After an interrupt nothing more is taken, so no torn result is kept."""
    if len(lanes) == 1:
        yield from lanes[0]
        return
    arrivals: queue.SimpleQueue[tuple[Item] | BaseException | None] = queue.SimpleQueue()
    stopping = threading.Event()

    def drive(lane: Iterator[Item]) -> None:
        try:
            for item in lane:
                arrivals.put((item,))
                if stopping.is_set():
                    break
            arrivals.put(None)
        except BaseException as error:
            arrivals.put(error)

    for lane in lanes:
        threading.Thread(target=drive, args=(lane,), daemon=True).start()
    try:
        for _ in lanes:
            while (arrival := arrivals.get()) is not None:
                if isinstance(arrival, BaseException):
                    raise arrival
                yield arrival[0]
    finally:
        stopping.set()
