"""The flags that spread a run over several jobs, for `sweep` and `fuzz`."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from attnbench.errors import UsageError, one_of

if TYPE_CHECKING:
    from attnbench.cli.options import RunFlags

_MOST_JOBS = 1000
# These concern the whole run, so the jobs don't get them.
_OWN_FLAGS = ("--executor", "--jobs", "--partition", "--constraint", "--slurm", "--out")


@dataclass(frozen=True, kw_only=True)
class SpreadFlags:
    shard: Annotated[str | None, Option(help="Run only part I of N, from 1/N to N/N.", metavar="I/N")] = None
    executor: Annotated[str, Option(help="local, or slurm to run as jobs.")] = "local"
    jobs: Annotated[int | None, Option(min=1, max=_MOST_JOBS, help="Slurm jobs for each GPU model.")] = None
    partition: Annotated[str | None, Option(help="Slurm partitions, one for each GPU model.")] = None
    constraint: Annotated[str | None, Option(help="Slurm constraints, one for each GPU model.")] = None
    slurm: Annotated[list[str] | None, Option(help="An option for sbatch, as in time=60 or account=ml.")] = None

    def part(self) -> tuple[int, int]:
        if self.shard is None:
            return (1, 1)
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", self.shard, re.ASCII)
        if match is None or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"--shard {self.shard!r} should read I/N, with I from 1 to N, as in 1/4.")
        return int(match[1]), int(match[2])

    def wants_cluster(self) -> bool:
        if one_of("executor", self.executor.lower(), ("local", "slurm")) == "slurm":
            if self.shard is not None:
                raise UsageError("--executor slurm makes its own shards. Use --jobs in place of --shard.")
            return True
        if self.jobs or self.partition or self.constraint or self.slurm:
            raise UsageError("--jobs, --partition, --constraint and --slurm need --executor slurm.")
        return False

    def run_on_cluster(self, run: "RunFlags", folder: Path) -> Exit:
        """Run this very command as jobs, and present what they found."""
        from attnbench.reports.present import present
        from attnbench.reports.progress import show_progress
        from attnbench.suites.cluster.fan_out import fan_out
        from attnbench.suites.cluster.places import places

        with show_progress() as observer:
            targets = places(self.partition, self.constraint, self.slurm or (), on_cpu=run.device == "cpu")
            merged, status = fan_out(_job_words(sys.argv[1:]), targets, self.jobs or 1, folder, run.settings(observer))
        present([merged], folder)
        return Exit(status)


def _job_words(words: list[str]) -> list[str]:
    kept, rest = [], iter(words)
    for word in rest:
        if word in _OWN_FLAGS:
            next(rest, None)
        elif word.partition("=")[0] not in _OWN_FLAGS:
            kept.append(word)
    return kept
