"""`watch` finds one bad call in a running program, and leaves a sound program as it is."""

import json
import math
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from program import attnbench as run_attnbench
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from watch.programs import BAD_LAYER, BAD_STEP, LAYERS, Model, train

import attnbench
from attnbench.cases.inputs.captures import list_layers
from attnbench.errors import UsageError
from attnbench.suites.reproducer.saved import read_case
from attnbench.suites.sweep.points import cases_at
from attnbench.suites.sweep.suite import read_suite
from attnbench.suites.watch import share, tasks, watcher

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GENUINE = torch._C._nn.scaled_dot_product_attention
THE_BAD_CALL = [(f"layers.{BAD_LAYER}", BAD_STEP)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A busy machine must not use up the time for screening.
    monkeypatch.setattr(share, "_LEAST_S", {"cpu": 60.0, "cuda": 60.0})


def failed(seen):
    rows = seen.table[seen.table.status != "ok"]
    return list(zip(rows.module, rows.step, strict=True))


def scaled_gradient(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


FAULTS = {
    "no mask": lambda q, k, v: GENUINE(q, k, v),
    "1% too large": lambda q, k, v: GENUINE(q, k, v, is_causal=True) * 1.01,
    "NaN": lambda q, k, v: GENUINE(q, k, v, is_causal=True).index_fill(2, torch.tensor([5]), math.nan),
    "no dk": lambda q, k, v: GENUINE(q, k.detach(), v, is_causal=True),
    "half of dv": lambda q, k, v: GENUINE(q, k, scaled_gradient(v, 0.5), is_causal=True),
}


def with_drop_in(fault, monkeypatch):
    """A program's attention, which installs a kernel over torch's as drop-ins do."""
    state = {}

    def drop_in(q, k, v, is_causal):
        return fault(q, k, v) if state["spoilt"] else GENUINE(q, k, v, is_causal=is_causal)

    def attend(q, k, v, spoilt):
        state["spoilt"] = spoilt
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return attend, lambda: monkeypatch.setattr(F, "scaled_dot_product_attention", drop_in)


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_call_is_named_and_fails_again_as_saved(fault, monkeypatch):
    attend, install = with_drop_in(FAULTS[fault], monkeypatch)
    install()
    with attnbench.watch(model := Model(attend)) as seen:
        train(model)
    assert (seen.ok, failed(seen)) == (False, THE_BAD_CALL)
    (failure,) = seen.failures
    assert (failure.impl, failure.location.partition(":")[0]) == ("sdpa (drop_in)", "test_watch.py")
    assert ("dk" in failure.reason, "dv" in failure.reason) == (fault == "no dk", fault == "half of dv")
    saved = read_case(failure.saved_case)
    assert tasks.judge_recorded(CPU, saved).reason in failure.reason
    monkeypatch.setattr(F, "scaled_dot_product_attention", GENUINE)
    assert tasks.run_kernel(CPU, saved.kernel, saved).status == "ok"


def test_a_wrong_gradient_is_found_in_a_call_too_large_to_recompute(monkeypatch):
    attend, install = with_drop_in(FAULTS["half of dv"], monkeypatch)
    install()
    with attnbench.watch() as seen:
        train(Model(attend), steps=3, length=200)
    assert failed(seen) == THE_BAD_CALL


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_bad_input_is_told_from_a_bad_kernel(name):
    def poisoned(tensor):
        tensor = tensor.clone()
        tensor[1, 0, 7, 3] = math.nan
        return tensor

    def attend(q, k, v, spoilt):
        inputs = (poisoned(t) if spoilt and own == name else t for own, t in zip("qkv", (q, k, v), strict=True))
        out = imported_earlier(*inputs, is_causal=True).clone()
        if spoilt and name == "dout":
            out.register_hook(poisoned)
        return out

    with attnbench.watch() as seen:
        train(Model(attend))
    assert failed(seen) == THE_BAD_CALL
    (failure,) = seen.failures
    assert failure.impl == "input of sdpa"
    assert f"not a bad kernel: {name} is nan at sequence 1, token 7, head 0, channel 3" in failure.reason


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_sound_program_runs_as_it_would_unwatched(reentrant, autocast):
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        alone = train(Model(reentrant=reentrant), steps=2)
        with attnbench.watch(share=1) as seen:
            assert train(Model(reentrant=reentrant), steps=2) == alone
    assert seen.ok
    rows = seen.table[seen.table["pass"] == "fwd+bwd"]
    assert sorted(zip(rows.step, rows.module, strict=True)) == [
        (s, f"layers.{n}") for s in (0, 1) for n in range(LAYERS)
    ]
    assert set(rows.dtype) == {"bf16" if autocast else "fp32"}


def test_gradients_of_a_tensor_that_is_given_twice_keep_their_bits():
    def gradient():
        torch.manual_seed(0)
        x = torch.randn(2, 2, 30, 16, requires_grad=True)
        y = 2 * x
        return torch.autograd.grad((F.scaled_dot_product_attention(y, y, y) + y.sin()).square().sum(), x)[0]

    with attnbench.watch(share=1) as seen:
        watched = gradient()
    assert watched.equal(gradient())
    assert list(seen.table["pass"]) == ["fwd+bwd"]


def two_partial_backward_passes(q, k, v):
    out = F.scaled_dot_product_attention(q, k, v)
    torch.autograd.grad(out.sum(), q, retain_graph=True)
    torch.autograd.grad(out.square().sum(), (k, v))


def mask_reused_before_the_backward_pass(q, k, v):
    out = F.scaled_dot_product_attention(q, k, v, mask := torch.ones(5, 5, dtype=torch.bool).tril())
    mask.fill_(True)
    out.square().sum().backward()


def batched_gradients(q, k, v):
    torch.autograd.functional.jacobian(lambda q: F.scaled_dot_product_attention(q, k, v), q, vectorize=True)


def fp16_under_bf16_autocast(q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        F.scaled_dot_product_attention(q.half(), k.half(), v.half()).square().sum().backward()


@pytest.mark.parametrize(
    "program",
    [two_partial_backward_passes, mask_reused_before_the_backward_pass, batched_gradients, fp16_under_bf16_autocast],
)
def test_an_unusual_program_raises_no_alarm(program):
    with attnbench.watch(share=1) as seen:
        program(*(torch.randn(1, 2, 5, 8, requires_grad=True) for _ in "qkv"))
    assert not seen.failures
    assert len(seen.table) or "changed the call's tensors in place" in seen.to_json()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_hooked_sdpa_can_be_pickled_scripted_and_compiled():
    q, k, bias = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 9, 8), causal_lower_right(4, 9)

    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k)

    with attnbench.watch():
        pickled, scripted = pickle.dumps(F.scaled_dot_product_attention), torch.jit.script(attend)(q, k)
        compiled = torch.compile(lambda: F.scaled_dot_product_attention(q, k, k, bias), backend="eager")()
    assert pickle.loads(pickled) is GENUINE
    assert scripted.equal(attend(q, k))
    assert compiled.equal(GENUINE(q, k, k, bias))


def test_gradients_are_checked_when_two_forward_passes_share_a_loss(monkeypatch):
    attend, install = with_drop_in(FAULTS["half of dv"], monkeypatch)
    install()
    with attnbench.watch(model := Model(attend), share=1) as seen:
        model.layers[BAD_LAYER].spoilt = True
        first = model(torch.randn(2, 8, 32))
        model.layers[BAD_LAYER].spoilt = False
        (first * model(torch.randn(2, 8, 32))).sum().backward()
    assert failed(seen) == [(f"layers.{BAD_LAYER}", 0)]


def test_a_nan_is_reported_again_after_a_sound_step_of_another_model():
    first, second, x = Model(), Model(), torch.randn(1, 4, 32)
    with attnbench.watch() as seen, torch.no_grad():
        for model in (first, second):
            for factor in (1, 1, math.nan):
                model(x * factor)
    assert failed(seen) == [("layers.0", 2), ("Model#1.layers.0", 2)]


def test_with_dropout_a_bad_call_is_found_and_the_run_says_what_was_judged(monkeypatch):
    def drop_in(q, k, v, dropout_p, is_causal):
        return GENUINE(q, k, v, None, dropout_p, is_causal and not state["spoilt"])

    def attend(q, k, v, spoilt):
        state["spoilt"] = spoilt
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)

    state = {}
    monkeypatch.setattr(F, "scaled_dot_product_attention", drop_in)
    with attnbench.watch(share=1e-9) as seen:
        train(Model(attend))
    assert failed(seen) == THE_BAD_CALL
    assert "Judged in part (1 of the calls): sdpa (drop_in): with dropout, only the statistics" in seen.to_json()
    assert "Judged in part: 1." in repr(seen)


def test_calls_that_the_share_leaves_out_are_counted(monkeypatch):
    monkeypatch.setattr(share, "_LEAST_S", {})
    with attnbench.watch(share=1e-9) as seen:
        train(Model(), steps=2)
    assert f"Not checked ({2 * LAYERS - 1} of the calls): sdpa: --share left no time" in seen.to_json()


def test_everything_is_put_back_even_after_an_error():
    before = dict(vars(F)), type(F), torch.compile, list(sys.meta_path)
    with pytest.raises(ZeroDivisionError), attnbench.watch() as seen:
        train(Model(), steps=1) and 1 / 0
    assert (dict(vars(F)), type(F), torch.compile, sys.meta_path) == before
    assert imported_earlier is GENUINE
    assert seen.ok


@pytest.mark.parametrize("device", DEVICES)
def test_every_way_to_call_sdpa_is_read(device):
    def draw(*shape):
        return torch.randn(*shape, device=device, requires_grad=True)

    q, k, v = draw(2, 4, 5, 8), draw(2, 4, 9, 8), draw(2, 4, 9, 8)
    padding = torch.arange(9, device=device) < torch.tensor([9, 4], device=device)[:, None, None, None]
    lowest = torch.zeros(5, 9, device=device).index_fill(0, torch.tensor([0], device=device), torch.finfo().min)
    calls = [
        lambda: F.scaled_dot_product_attention(q, k, v, None, 0.0, True, scale=0.3),
        lambda: F.scaled_dot_product_attention(query=q, key=k[:, :2], value=v[:, :2, :, :4], enable_gqa=True),
        lambda: F.scaled_dot_product_attention(q, k, v, padding),
        lambda: F.scaled_dot_product_attention(q, k, v, draw(4, 5, 9)),
        lambda: F.scaled_dot_product_attention(q, k, v, lowest),
        lambda: F.scaled_dot_product_attention(q, k, v, causal_lower_right(5, 9)),
        lambda: F.scaled_dot_product_attention(q[0], k[0], v[0]),
        lambda: F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], padding[:, None]),
        lambda: F.scaled_dot_product_attention(q[:1], k, v),
        lambda: F.scaled_dot_product_attention(k, k, k),
        lambda: torch.nn.MultiheadAttention(8, 2, device=device)(q[0], q[0], q[0], need_weights=False)[0],
    ]
    with attnbench.watch(share=1) as seen:
        for call in calls:
            call().square().sum().backward()
    # A call whose output looks suspect to the screen has a row for that too.
    assert set(seen.table.status) == {"ok"}, seen
    assert list(seen.table["pass"]).count("fwd+bwd") == len(calls), seen


def test_what_cannot_be_checked_is_said_and_is_no_pass():
    with attnbench.watch() as seen:
        F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8, dtype=torch.float64)] * 3)
    assert not seen.ok
    assert "float64" in json.loads(seen.to_json())["notes"][0]
    with attnbench.watch() as seen:
        pass
    assert "No attention call was seen" in seen.to_json()


def test_a_compiled_model_still_compiles_whole():
    torch._dynamo.reset()
    with attnbench.watch() as seen:
        train(torch.compile(Model(), backend="eager", fullgraph=True), steps=1)
    assert "TORCHDYNAMO_DISABLE" in seen.to_json()


def test_the_oracle_takes_only_its_share_and_goes_round_the_modules(monkeypatch):
    clock, judge = [0.0], watcher.judge_call

    def slow_judge(*arguments):
        clock[0] += 1.0
        return judge(*arguments)

    def attend(q, k, v, spoilt):
        clock[0] += 1.0
        return F.scaled_dot_product_attention(q, k, v)

    monkeypatch.setattr(share, "time", type(time)("clock"))
    share.time.perf_counter = lambda: clock[0]
    monkeypatch.setattr(watcher, "judge_call", slow_judge)
    with attnbench.watch(share="10%") as seen:
        train(Model(attend), steps=24)
    assert 6 <= len(seen.table) <= 0.1 * 24 * LAYERS
    assert seen.table.module.nunique() == LAYERS


def test_shapes_become_a_suite_and_tensors_a_capture():
    with attnbench.watch(model := Model(), capture="real.safetensors") as seen:
        train(model, steps=3)
        with torch.no_grad():
            model(torch.randn(2, 10, 32))
    grids = read_suite(seen.path / "shapes.toml").grids.values()
    points = [{axis: value for axis, (value,) in grid.items()} for grid in grids]
    assert [(cases_at(point, 0)[0].label, point["weight"]) for point in points] == [
        ("fwd+bwd fp32 batch=2 heads=2 seq=24 dim=16 causal", 3 * LAYERS),
        ("fwd fp32 batch=2 heads=2 seq=10 dim=16 causal", LAYERS),
    ]
    assert [(problem.seq_q, problem.causal) for problem, _ in list_layers("real.safetensors")] == [(24, True)] * LAYERS


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"model": "gpt2"}, "takes a torch.nn.Module"),
        ({"share": 5}, "at most 100%"),
        ({"precision": "exact"}, "precision"),
        ({"capture": __file__}, "won't be replaced"),
    ],
)
def test_bad_arguments_fail_before_the_program_runs(keywords, complaint):
    with pytest.raises(UsageError, match=complaint), attnbench.watch(**keywords):
        pytest.fail("the block ran")


def test_the_command_watches_a_script_and_its_saved_call_replays(tmp_path):
    ended = run_attnbench(f"watch {Path(__file__).parents[2]}/examples/train.py --lr 0 --out run", tmp_path)
    assert ended.returncode == 1, ended.stderr
    assert "layers.2, step 7" in " ".join(ended.stdout.split())
    assert ended.stdout.count("arguments: lr=0.0") == 1
    (saved,) = (tmp_path / "run" / "failures").iterdir()
    replayed = run_attnbench(f"replay {saved}", tmp_path)
    assert replayed.returncode == 1, replayed.stderr
    assert "sdpa is right on the same values" in replayed.stdout
