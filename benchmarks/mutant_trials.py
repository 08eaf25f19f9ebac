"""What the torch and CUDA mutation runs share: a process for each mutant, and the usual tolerance rules."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch

from attnbench.cases.case import Case, InputRecipe
from attnbench.cases.tensors import Outputs

RULES = ("allclose", "flash-attn's rule")
CASE_TIMEOUT_S = 40


@dataclass(frozen=True)
class Outcome:
    # "caught", "survived", or "void" for a mutant that can't run at all or compiles to the same code.
    status: str
    note: str = ""
    # The usual rules that it fails.
    rules: tuple[str, ...] = ()


def size_of(case: Case) -> int:
    problem = case.problem
    blocks = problem.batch * (problem.seq_q // 128 + 1) * (problem.seq_k // 64 + 1)
    return math.prod(problem.shape_of("bhqk")) + 3000 * blocks


def is_ordinary(case: Case) -> bool:
    """Whether a usual test might hold the case: Gaussian, contiguous and called once."""
    return case.inputs == InputRecipe(seed=case.inputs.seed) and case.probe is None


def as_floats(outputs: Outputs) -> dict[str, torch.Tensor]:
    return {name: tensor.float() for name, tensor in vars(outputs).items() if isinstance(tensor, torch.Tensor)}


def passes_rule(passes: Callable, found: Outputs | None, right_lse: torch.Tensor | None) -> bool:
    """Neither rule says anything of the LSE, so both get allclose for it."""
    if found is None:
        return False
    lse_is_close = right_lse is None or torch.allclose(found.lse.float(), right_lse, atol=2e-2, rtol=1e-2)
    return lse_is_close and passes(as_floats(found))


def start_case() -> None:
    """Ends this process if the case hangs. The limit is for one case, so a slow survivor never counts as caught."""
    signal.alarm(CASE_TIMEOUT_S)


def in_forks(work: Callable, items: list, jobs: int, deadline: float = math.inf) -> Iterator[tuple]:
    """Yields each item with its result. A mutant that kills its process or hangs is caught, as it is in a worker."""
    context, pending, running = multiprocessing.get_context("fork"), items[::-1], {}

    def child(item, pipe):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        start_case()
        pipe.send(work(item))
        os._exit(0)

    while running or (pending and time.monotonic() < deadline):
        while pending and len(running) < jobs and time.monotonic() < deadline:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=child, args=(pending[-1], theirs))
            process.start()
            theirs.close()
            running[ours] = pending.pop(), process
        for pipe in wait(running, timeout=1):
            item, process = running.pop(pipe)
            try:
                result = pipe.recv()
            except EOFError:
                process.join()
                cause = "timeout" if process.exitcode == -signal.SIGALRM else "its process died"
                # An exception outside the kernel's call shows nothing of the mutant.
                result = Outcome("caught", cause, RULES) if process.exitcode < 0 else Outcome("error")
            yield item, result
