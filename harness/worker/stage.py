"""Shows the parent whether a kernel's code is running, so that it can time the kernel out, and whose code it is.

The two share these numbers in memory, since a message would wake the parent in the middle of a timed call.
"""

import ctypes
import itertools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager


class Stage(ctypes.Structure):
    _fields_ = (
        # 0 in our own code. Each stretch of a kernel's code has a new number.
        ("number", ctypes.c_uint64),
        # See `leave_mark`.
        ("mark", ctypes.c_uint64),
    )


STAGE_BYTES = ctypes.sizeof(Stage)

_stage = Stage()
_numbers = itertools.count(1)


def stage_in(descriptor: int) -> Stage:
    """What a file of STAGE_BYTES holds, as every process that maps the file sees it."""
    return Stage.from_buffer(mmap.mmap(descriptor, STAGE_BYTES))


def share_through(descriptor: int) -> None:
    global _stage
    _stage = stage_in(descriptor)


def leave_mark(mark: int) -> None:
    """For a task that runs several kernels: if the worker is lost, `WorkerLost.mark` says where it was."""
    _stage.mark = mark


@contextmanager
def kernel_stage() -> Iterator[None]:
    """The parent's timeout runs from here. Synchronise before leaving. Outside a worker this does nothing."""
    outer, _stage.number = _stage.number, next(_numbers)
    try:
        yield
    finally:
        _stage.number = outer
