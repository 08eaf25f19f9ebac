"""Long trials of the harness itself. Each prints its figures."""

import random
import subprocess
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from program import TINY, alive, attnbench, launch, rows, wait_until

from attnbench.store import LOG_NAME, read_run

pytestmark = pytest.mark.stress


def test_fifty_kills_lose_and_repeat_nothing(tmp_path):
    lengths = range(8, 208)
    command = f"sweep --impl naive --seq-len {','.join(map(str, lengths))} {TINY} --out run"
    log, moments = tmp_path / "run" / LOG_NAME, random.Random(0)

    def lines():
        return log.read_bytes().count(b"\n") if log.exists() else 0

    for kill in range(50):
        before = lines()
        with launch(command, tmp_path) as sweep:
            # A third of the kills fall in the start-up, and the rest among the cases.
            if kill % 3:
                wait_until(lambda: lines() > before)  # noqa: B023
            with suppress(subprocess.TimeoutExpired):
                sweep.wait(moments.uniform(0, 1 if kill % 3 else 5))
            assert sweep.poll() is None, "the sweep ended before it was killed"
            workers = psutil.Process(sweep.pid).children(recursive=True)
            sweep.kill()
        wait_until(lambda: not any(map(alive, workers)), seconds=10)  # noqa: B023
    print(f"{len(read_run(log).groups)} of {len(lengths)} cases were done between the kills")
    assert attnbench(command, tmp_path).returncode == 0
    assert Counter(group.case.problem.seq_q for group in read_run(log).groups) == Counter(lengths)
    assert [row["status"] for row in rows(tmp_path / "run")] == ["ok"] * len(lengths)
