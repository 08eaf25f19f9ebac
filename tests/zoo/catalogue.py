"""The list of faults."""

from collections.abc import Callable
from dataclasses import dataclass

KINDS = ("tiles", "masks", "heads", "strides", "limits", "options", "numerics", "memory", "forms", "lse", "state")


@dataclass(frozen=True)
class Fault:
    name: str
    target: str
    kind: str
    gradient_only: bool = False
    gpu: bool = False
    # For a fault that depends on the shape: the least max(seq_q, seq_k) at which it fails.
    smallest: int | None = None
    # The cases on which it can differ from the sound kernel. Tests save time by passing over the others.
    where: Callable = lambda case: True


FAULTS: dict[str, Fault] = {}


def fault(kind, **facts):
    """Turns a subclass of `Attention` into a kernel, and lists it."""
    assert kind in KINDS

    def enter(cls):
        FAULTS[cls.__name__] = Fault(cls.__name__, f"{cls.__module__}:{cls.__name__}", kind, **facts)
        return cls()

    return enter


def gradient_fault(kind, where=lambda case: True, **facts):
    return fault(kind, gradient_only=True, where=lambda case: case.backward and where(case), **facts)


def keys_over(count):
    return lambda case: case.problem.seq_k > count


def queries_over(count):
    return lambda case: case.problem.seq_q > count


def having(*features):
    return lambda case: case.features.issuperset(features)


def probed(*probes):
    return lambda case: case.probe in probes


def laid_out(*layouts):
    return lambda case: bool(set(layouts) & set(dict(case.inputs.layouts).values()))
