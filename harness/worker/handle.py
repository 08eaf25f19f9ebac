"""The parent's side of a worker. Loads no torch."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from attnbench.errors import UsageError
from attnbench.failures import DETAIL_LIMIT
from attnbench.records import Result, Status
from attnbench.worker.stage import STAGE_BYTES, stage_in

DEFAULT_TIMEOUT_S = 120.0
# Our own code, such as the oracle on a long case, gets far longer than a kernel.
_HARNESS_TIMEOUT_S = 3600.0
_POLL_S = 0.2


class WorkerLost(Exception):
    """The worker died, hung or failed in a task."""

    def __init__(self, status: Status, reason: str, detail: str = "", *, mark: int = 0) -> None:
        super().__init__(reason)
        self.status, self.reason, self.detail = status, reason, detail
        # The last that the task left with `stage.leave_mark`.
        self.mark = mark
        # Most likely from outside, as by a scheduler.
        self.killed = False

    def result(self, impl: str) -> Result:
        return Result(impl=impl, status=self.status, reason=self.reason, detail=self.detail)


class Worker:
    """A process that runs tasks on one device. After it is lost, the next task starts another."""

    def __init__(
        self,
        device: str | None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        python: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`variables` are for its environment, unless the user has set them."""
        self.device, self.timeout_s, self.python = device, timeout_s, python or sys.executable
        self._defaults = variables or {}
        # Called with each file that a watched kernel loads, and its signature.
        self.on_source: Callable[[str, str], object] = lambda path, signature: None
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Returns at once, so that several workers can import torch side by side."""
        if self._process is not None:
            return
        self._connection, theirs = Pipe()
        # Never written to: the worker ends itself when this closes, even if we are killed.
        their_lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed in stop
        stage_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed below
        stage_file.write(bytes(STAGE_BYTES))
        self._stage = stage_in(stage_file.fileno())
        self._oom_kills = _recent_oom_kills(int(time.monotonic()))
        descriptors = (theirs.fileno(), their_lifeline, stage_file.fileno())
        try:
            self._process = subprocess.Popen(
                [self.python, "-P", "-u", "-m", "attnbench.worker.serve", *map(str, descriptors), self.device or ""],
                pass_fds=descriptors,
                env={**self._defaults, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,
            )
        except OSError as error:
            self._close()
            raise UsageError(f"Can't start {self.python}: {error.strerror}.") from None
        finally:
            theirs.close()
            stage_file.close()
            os.close(their_lifeline)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            # The whole group, since a kernel may have started a compiler.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._close()

    def run(self, task: str, *arguments: Any) -> Any:
        """Call the function `task` ("module:function") there, with the `torch.device` and then `arguments`."""
        self.submit(task, *arguments)
        return self.answer()

    def run_or_retry(self, task: str, *arguments: Any) -> Any:
        """For a task that needs no earlier one. A kill from outside is no fault of the kernel's, unless it recurs."""
        try:
            return self.run(task, *arguments)
        except WorkerLost as lost:
            if not lost.killed:
                raise
        return self.run(task, *arguments)

    def submit(self, task: str, *arguments: Any) -> None:
        """The first half of `run`; `answer` is the second."""
        if self._process is not None and self._process.poll() is not None:
            self.stop()
        self.start()
        self._oom_kills = _recent_oom_kills(int(time.monotonic()))
        self._output.truncate(0)
        self._stage.mark = 0
        self.enqueue(task, *arguments)

    def enqueue(self, task: str, *arguments: Any) -> None:
        """Add a small task behind those that were submitted. `answer` gives their answers in order."""
        # If it has just died, `answer` finds out how.
        with suppress(OSError):
            self._connection.send((task, arguments))

    def answer(self) -> Any:
        self._seen_stage, self._seen_at = 0, time.monotonic()
        while True:
            kind, payload = self._receive()
            if kind == "source":
                self.on_source(*payload)
            elif kind == "usage":
                raise UsageError(payload)
            elif kind == "failed":
                self.stop()
                raise WorkerLost(*payload, mark=self._stage.mark)
            else:
                if kind == "poisoned":
                    self.stop()
                return payload

    def _receive(self) -> tuple[str, Any]:
        assert self._process is not None
        connection: Connection = self._connection
        with suppress(EOFError, OSError):
            # Polled, because a child of the kernel can hold the pipe open after the worker has died.
            while not connection.poll(_POLL_S):
                if self._process.poll() is not None:
                    raise EOFError
                self._check_the_time()
            message: tuple[str, Any] = connection.recv()
            return message
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            raise self._lose("oom", "the system ran out of memory and killed the worker")
        lost = self._lose("crashed", f"the worker {_manner_of_death(code)}")
        lost.killed = code in (-signal.SIGKILL, -signal.SIGTERM)
        raise lost

    def _check_the_time(self) -> None:
        stage, now = self._stage.number, time.monotonic()
        if stage != self._seen_stage:
            self._seen_stage, self._seen_at = stage, now
        limit = self.timeout_s if stage else _HARNESS_TIMEOUT_S
        if now - self._seen_at > limit:
            raise self._lose("timeout", f"no answer in {limit:g} s (see --timeout)")

    def _lose(self, status: Status, reason: str) -> WorkerLost:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - DETAIL_LIMIT))
        last_words = self._output.read(DETAIL_LIMIT).decode(errors="replace")
        self.stop()
        return WorkerLost(status, reason, last_words, mark=self._stage.mark)

    def _close(self) -> None:
        self._connection.close()
        self._output.close()
        os.close(self._lifeline)


def _manner_of_death(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    return f"died of signal {-code} ({signal.strsignal(-code)})"


@functools.lru_cache(maxsize=1)
def _recent_oom_kills(second: int) -> int:
    """Read once a second, since reading costs more than many a task."""
    return _oom_kills()


def _oom_kills() -> int:
    """How many processes Linux has killed for memory."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    return 0
