"""Tells the parent whose code is running, so that it can time a kernel out and blame the right one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_announce: Callable[[str | None], None] | None = None


def announce_with(announce: Callable[[str | None], None]) -> None:
    global _announce
    _announce = announce


@contextmanager
def kernel_stage(impl: str) -> Iterator[None]:
    """The parent's timeout runs from here. Synchronise before leaving. Outside a worker this does nothing."""
    if _announce is None:
        yield
        return
    _announce(impl)
    try:
        yield
    finally:
        _announce(None)
