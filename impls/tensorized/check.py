"""Compiles variants of every kernel here, and fails if any came out slower than it was written. Needs no GPU.

python -m attnbench.impls.tensorized.check [--all]
"""

import argparse
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from attnbench.impls.tensorized import tuning
from attnbench.impls.tensorized.build import Buildable, build
from attnbench.worker.process import usable_cores

_FLAWS = re.compile(r"\b[1-9]\d* bytes (?:spill stores|stack frame)|Potential Performance Loss: .*")


def flaws(variant: Buildable) -> list[str]:
    """What the compiler reports of errors, spills, serialised wgmma and ignored register budgets."""
    try:
        return _FLAWS.findall(build(variant).log)
    except RuntimeError as error:
        return [str(error)]


def report(variants: Sequence[Buildable]) -> int:
    """Prints the flawed variants, and returns the exit status."""
    flawed = 0
    with ThreadPoolExecutor(usable_cores()) as pool:
        for variant, found in zip(variants, pool.map(flaws, variants), strict=True):
            if found:
                flawed += 1
                print(f"{variant.main}: {variant}", *found, sep="\n    ", flush=True)
    print(f"{len(variants)} variants compiled, {flawed} flawed")
    return 1 if flawed else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.check", description=__doc__.partition("\n")[0])
    parser.add_argument("--all", action="store_true", help="every variant of the Hopper forward kernel")
    variants: list[Buildable] = [*(tuning.every_variant() if parser.parse_args().all else tuning.covering_set())]
    for path in sorted(Path(__file__).parent.glob("*/tuning.py")):
        variants += import_module(f"{__package__}.{path.parent.name}.tuning").covering_set()
    return report(variants)


if __name__ == "__main__":
    sys.exit(main())
