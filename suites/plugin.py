"""The pytest plugin. Loads no torch until a test needs it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from attnbench.suites.benchmark import attention_benchmark

__all__ = ["attention_benchmark"]

_PROPERTY = "attnbench"


@pytest.fixture
def _attnbench_verify(
    request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Callable[..., None]:
    """Runs the test that `attnbench.conformance` makes."""
    # The worker must find whatever the test file finds.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(Path(place).resolve()) for place in sys.path))

    def run(kernel: Callable[..., Any] | str, overrides: dict[str, Any], **options: Any) -> None:
        __tracebackhide__ = True
        from attnbench.errors import UsageError
        from attnbench.suites.conformance import run_conformance, spec_for

        try:
            spec = spec_for(kernel, overrides, request.path, request.node.originalname)
            summary, failure = run_conformance(spec, tmp_path, **options)
        except UsageError as error:
            summary, failure = "", str(error)
        request.node.user_properties.append((_PROPERTY, summary))
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """A pass says what it covered."""
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, summary in getattr(report, "user_properties", ()):
            if name == _PROPERTY and summary:
                terminalreporter.write_line(f"attnbench: {report.nodeid}: {summary}")
