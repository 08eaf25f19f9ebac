"""Where jobs go: one place for each GPU model, with its options for sbatch."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from attnbench.errors import UsageError
from attnbench.frozen import digest

_DEFAULTS = {"time": "240", "cpus-per-task": "4"}


@dataclass(frozen=True)
class Place:
    # Fit for a folder's name.
    name: str
    sbatch: dict[str, str]


def places(partitions: str | None, constraints: str | None, options: Iterable[str], *, on_cpu: bool) -> list[Place]:
    given = {}
    for option in options:
        key, _, value = option.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z_-]*", key):
            raise UsageError(f"--slurm {option!r} should read NAME=VALUE, as in time=60.")
        given[key.replace("_", "-")] = value
    asks_for_gpu = any(key == "gres" or key.startswith("gpus") for key in given)
    shared = _DEFAULTS | ({} if on_cpu or asks_for_gpu else {"gres": "gpu:1"}) | given
    found = []
    for partition, constraint in itertools.product(_listed(partitions), _listed(constraints)):
        own = {key: value for key, value in (("partition", partition), ("constraint", constraint)) if value}
        name = "-".join(own.values()) or "default"
        if not re.fullmatch(r"\w[\w-]{0,39}", name, re.ASCII):
            name = digest(name, 8)
        found.append(Place(name, shared | own))
    # Each option becomes one line of a shell script.
    if unfit := [value for place in found for value in place.sbatch.values() if not value.isprintable()]:
        raise UsageError(f"The Slurm option {unfit[0]!r} holds a line break or a control character.")
    return found


def _listed(text: str | None) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in (text or "").split(",") if item.strip())) or [""]
