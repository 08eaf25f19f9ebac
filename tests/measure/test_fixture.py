"""The pytest-benchmark fixture."""

import json
import os
import subprocess
import sys

import pytest
from program import PLAIN_KERNEL

TESTS = """
import time

def test_slow(attention_benchmark):
    def slow(q, k, v):
        time.sleep(0.02)
        return attention(q, k, v)

    result = attention_benchmark(slow, seq_len=32, heads=2, device="cpu")
    with open("median", "w") as file:
        print(result.timing.time_ms, file=file)

def test_wrong(attention_benchmark):
    attention_benchmark(lambda q, k, v: v.clone(), seq_len=32, device="cpu")

def test_unsupported(attention_benchmark):
    attention_benchmark(attention, seq_len=32, causal=True, device="cpu")
"""


def test_pytest_benchmark_saves_our_samples(tmp_path):
    (tmp_path / "test_speed.py").write_text(PLAIN_KERNEL + TESTS)
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:xdist", "--benchmark-save=first"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, env=without_xdist())
    assert "1 failed, 1 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
    assert "wrong: " in done.stdout
    (saved,) = json.loads(next(tmp_path.glob(".benchmarks/*/*_first.json")).read_text())["benchmarks"]
    assert saved["stats"]["median"] * 1e3 == pytest.approx(float((tmp_path / "median").read_text()))
    assert saved["stats"]["min"] >= 0.02
    assert saved["extra_info"]["method"] == "host clock, warm caches"


def without_xdist():
    """pytest-benchmark turns itself off where it sees signs of xdist."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
