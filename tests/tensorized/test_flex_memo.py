"""A function is traced again whenever anything that it reads may have changed, and otherwise not."""

import functools
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from tensorized import mods

pytest.importorskip("cuda.bindings")

from attnbench.impls.tensorized.flex import memo
from attnbench.impls.tensorized.flex.tracing import trace

CPU = torch.device("cpu")
WIDTH = 1


@pytest.fixture
def traces(monkeypatch):
    seen = []
    memo._memo.cache_clear()
    monkeypatch.setattr(memo, "trace", lambda *arguments: seen.append(arguments) or trace(*arguments))
    return seen


def assert_as_traced(mask_mod=None, score_mod=None):
    (found, tensors), (right, right_tensors) = (
        each(mask_mod, score_mod, CPU) for each in (memo.trace_or_recall, trace)
    )
    assert repr(found) == repr(right)
    assert [each.data_ptr() for each in tensors] == [each.data_ptr() for each in right_tensors]


@pytest.mark.parametrize("name", [*mods.masks(1, 1, "cpu"), *mods.scores(1, 1, "cpu")])
def test_new_functions_and_tensors_of_the_same_kind_are_not_traced_again(name, traces):
    for _ in range(3):
        assert_as_traced(mods.masks(9, 9, CPU).get(name), mods.scores(9, 9, CPU).get(name, [None])[0])
    assert len(traces) == 1


def test_every_way_to_reach_a_number_is_in_the_key(monkeypatch):
    settings, listed, count = SimpleNamespace(width=1), [1], torch.tensor([1])

    def by_default(s, b, h, q, k, width=1, *, other=1):
        return s + width + other

    def by_attribute(s, b, h, q, k):
        return s + by_attribute.size

    for width in (1, 2, 2.0, True, 0.0, -0.0, 1):
        monkeypatch.setitem(globals(), "WIDTH", width)
        settings.width = listed[0] = count[0] = by_attribute.size = width
        by_default.__defaults__ = (width,)
        assert_as_traced(score_mod=by_default)
        by_default.__defaults__, by_default.__kwdefaults__ = (1,), {"other": width}
        for function in (
            lambda s, b, h, q, k: s + width,  # noqa: B023
            lambda s, b, h, q, k: s + WIDTH,
            lambda s, b, h, q, k: sum(s + WIDTH for _ in range(2)),
            lambda s, b, h, q, k: s + settings.width,
            lambda s, b, h, q, k: s + listed[0],
            lambda s, b, h, q, k: s + int(count),
            lambda s, b, h, q, k: s if count > 1 else -s,
            functools.partial(by_default, width=width),
            by_default,
            by_attribute,
        ):
            assert_as_traced(score_mod=function)
        by_default.__kwdefaults__ = {"other": 1}


def test_layouts_aliases_and_gradients_are_in_the_key():
    square = torch.zeros(4, 4)
    tensors = (square, square.clone(), square.T, square[:3], square.half(), square.clone().requires_grad_())
    for first, second, with_gradients in itertools.product(tensors, tensors, (True, False)):
        with torch.set_grad_enabled(with_gradients):
            assert_as_traced(score_mod=lambda s, b, h, q, k: s + first[q, k] * second[k, q])  # noqa: B023


def test_functions_with_state_are_traced_at_every_call(traces):
    calls, table = 0, torch.zeros(9)

    def counting(s, b, h, q, k):
        nonlocal calls
        calls = 1
        return s

    functions = (
        counting,
        lambda s, b, h, q, k: s + random.random(),
        lambda s, b, h, q, k: s + torch.rand(9)[k],
        lambda s, b, h, q, k: s + (2 * table)[k],
    )
    for function in functions * 2:
        memo.trace_or_recall(None, function, CPU)
    assert len(traces) == 2 * len(functions)
