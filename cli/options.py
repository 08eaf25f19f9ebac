"""The options that several commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnbench.errors import UsageError

if TYPE_CHECKING:
    from attnbench.observer import Observer
    from attnbench.suites.runs import Settings

IMPL_HELP = "A registered name, path/file.py:function or module:function."

Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, else the CPU.")]
Out = Annotated[Path | None, Option(help="The run's folder. By default, one under attnbench-runs/.")]
Timeout = Annotated[float | None, Option(help="Seconds before a kernel counts as hung. By default 120.")]
Seed = Annotated[int, Option(min=0, max=2**62, help="Seeds the inputs.")]
DTypes = Annotated[str | None, Option(help="Any of fp32,fp16,bf16,fp8.")]

Layout = Annotated[str | None, Option(help="Your kernel's axis order: bshd (default) or bhsd.")]
Arg = Annotated[list[str] | None, Option(help="Your kernel's name for a keyword, as in softmax_scale=sm_scale.")]
CausalCorner = Annotated[str | None, Option(help="Your kernel's causal corner: bottom-right (default) or top-left.")]
LseBase = Annotated[str | None, Option(help="The base of your kernel's LSE: e (default) or 2.")]
Precision = Annotated[str | None, Option(help="Your kernel's rounding class: fused (default), eager, tf32 or fp8.")]
Lacks = Annotated[str | None, Option(help="Features not to try on your kernel, as in gqa,strides.")]


def overrides(
    layout: str | None,
    arg: list[str] | None,
    causal_corner: str | None,
    lse_base: str | None,
    precision: str | None,
    lacks: str | None,
) -> dict[str, Any]:
    """The flags that describe a kernel, as fields of its declaration."""
    words = {"layout": layout, "causal_corner": causal_corner, "lse_base": lse_base, "precision": precision}
    fields: dict[str, Any] = {name: word.strip().lower() for name, word in words.items() if word is not None}
    if lacks is not None:
        fields["lacks"] = tuple(feature.strip().lower() for feature in lacks.split(","))
    for pair in ",".join(arg).split(",") if arg else ():
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        if not theirs.isidentifier():
            raise UsageError(f"--arg {pair!r} should read OURS=YOURS, as in softmax_scale=sm_scale.")
        fields.setdefault("args", {})[ours] = theirs
    return fields


def settings(
    device: str | None, out: Path | None, timeout: float | None, seed: int, observer: "Observer"
) -> "Settings":
    from attnbench.failures import storable
    from attnbench.suites.runs import Settings
    from attnbench.worker.handle import DEFAULT_TIMEOUT_S

    if timeout is not None and not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout:g}.")
    return Settings(
        device=device and device.strip().lower(),
        out=out,
        timeout_s=timeout or DEFAULT_TIMEOUT_S,
        seed=seed,
        command=("attnbench", *map(storable, sys.argv[1:])),
        observer=observer,
    )
