"""Compiles variants of every kernel here, and fails if any came out slower than it was written. Needs no GPU.

python -m attnbench.impls.tensorized.check [--all]
"""

import argparse
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from attnbench.impls.tensorized.decode import decode
from attnbench.impls.tensorized.flex import kernels as flex
from attnbench.impls.tensorized.runtime.build import Variant, build
from attnbench.impls.tensorized.sm80 import backward as sm80_backward
from attnbench.impls.tensorized.sm80 import variant as sm80
from attnbench.impls.tensorized.sm90_backward import backward as sm90_backward
from attnbench.impls.tensorized.sm90_bias import variant as sm90_bias
from attnbench.impls.tensorized.sm90_forward import variant as sm90_forward
from attnbench.impls.tensorized.sm90_fp8 import variant as sm90_fp8
from attnbench.impls.tensorized.sm90_serving import two_pass
from attnbench.impls.tensorized.sm90_serving import variant as sm90_serving
from attnbench.worker.process import usable_cores

_OTHERS = (sm90_backward, sm90_bias, sm90_fp8, sm90_serving, two_pass, sm80, sm80_backward, decode, flex)
_FLAWS = re.compile(r"\b[1-9]\d* bytes (?:spill stores|stack frame)|Potential Performance Loss: .*")


def flaws(variant: Variant) -> list[str]:
    """What the compiler reports of errors, spills, serialised wgmma and ignored register budgets."""
    try:
        return _FLAWS.findall(build(variant).log)
    except RuntimeError as error:
        return [str(error)]


def report(variants: Sequence[Variant]) -> int:
    """Prints the flawed variants, and returns the exit status."""
    flawed = 0
    with ThreadPoolExecutor(usable_cores()) as pool:
        for variant, found in zip(variants, pool.map(flaws, variants), strict=True):
            if found:
                flawed += 1
                print(variant, *found, sep="\n    ", flush=True)
    print(f"{len(variants)} variants compiled, {flawed} flawed")
    return 1 if flawed else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.check", description=__doc__.partition("\n")[0])
    parser.add_argument("--all", action="store_true", help="every variant of the Hopper forward kernel")
    forward = sm90_forward.every_variant() if parser.parse_args().all else sm90_forward.covering_set()
    variants = [*forward, *(each for kernel in _OTHERS for each in kernel.covering_set())]
    return report(variants)


if __name__ == "__main__":
    sys.exit(main())
