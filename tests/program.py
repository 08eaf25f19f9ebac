"""Runs the installed `attnbench` program as a user would."""

import csv
import subprocess
import sys
import time

import psutil

PROGRAM = [sys.executable, "-m", "attnbench.cli"]
TINY = "--device cpu --batch 1 --heads 2 --head-dim 8 --causal false"

PLAIN_KERNEL = """
import torch

def attention(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
"""


def attnbench(words, cwd, **options):
    return subprocess.run([*PROGRAM, *words.split()], cwd=cwd, capture_output=True, text=True, timeout=900, **options)


def launch(words, cwd, **options):
    return subprocess.Popen(
        [*PROGRAM, *words.split()], cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def rows(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
