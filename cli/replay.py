"""`attnbench replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from attnbench import errors
from attnbench.cli.options import IMPL_HELP, KernelFlags, RunFlags


def command(
    case: Annotated[Path, Argument(help="A saved case: one of a run's failures/*.json.")],
    *,
    impl: Annotated[str | None, Option(help=f"Try another kernel on the case. {IMPL_HELP}")] = None,
    run: RunFlags,
    kernel: KernelFlags,
) -> None:
    """Run a saved failure again, on the very same values.

    This imports the kernel that the file names, unless --impl names another.
    """
    from attnbench.reports.progress import show_progress
    from attnbench.suites.fuzz.replay import kernel_for, replay
    from attnbench.suites.reproducer.saved import read_case
    from attnbench.suites.runs import new_folder

    if run.seed:
        raise errors.UsageError("replay takes no --seed: a saved case holds its own values.")
    saved = read_case(case)
    spec = kernel_for(saved, impl, kernel.overrides())
    folder = run.out or new_folder("replay", spec.name)
    with show_progress() as observer:
        stored, status = replay(saved, spec, folder, run.settings(observer))

    from attnbench.reports.present import present

    present([stored], folder)
    if status == errors.Exit.USAGE:
        raise errors.UsageError(f"{spec.name} did not run the case: {stored.groups[-1].results[0].reason}")
    raise Exit(status)
