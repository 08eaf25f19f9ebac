import pytest

from attnbench.oracle.findings import Accuracy
from attnbench.store.records import Result
from attnbench.suites.verify import quick_clock

ACCURACY = Accuracy(error_ratio=0, checked_share=1, max_abs_error=0, rmse=0)


@pytest.mark.parametrize(
    ("device", "steps", "cases"),
    [
        pytest.param("cuda", [("crashed", 25), ("ok", 1), ("wrong", 1), ("ok", 1)], 3, id="it lacks the first dtype"),
        pytest.param("cuda", [("crashed", 25)] * 9, 6, id="it compiles for long and always fails"),
        pytest.param("cuda", [("wrong", 7)] * 20, 3, id="the time goes to diagnoses"),
        pytest.param("cpu", [("ok", 7)] * 20, 13, id="the machine is busy"),
    ],
)
def test_when_it_stops(device, steps, cases, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(quick_clock.time, "monotonic", lambda: now[0])
    clock, ends = quick_clock.QuickClock(device), []
    for status, seconds in steps:
        now[0] += seconds
        result = Result(impl="mine", status=status, accuracy=None if status == "crashed" else ACCURACY)
        ends.append(clock.is_up_after(result))
    assert ends.index(True) + 1 == cases
