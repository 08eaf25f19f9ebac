import subprocess
import sys
from importlib import metadata

import pytest

from attnbench import UsageError, register
from attnbench.cases.case import Case
from attnbench.cases.problem import Problem
from attnbench.kernels import registry
from attnbench.kernels.kernel import Kernel, load
from attnbench.kernels.registry import KernelSpec, resolve, resolve_all

PLAIN = Case(problem=Problem(batch=1, heads=2, seq_q=4, head_dim=8, dtype="fp32"))
CAUSAL = PLAIN.but(problem=PLAIN.problem.but(causal=True))


def kernel_of(function, **overrides):
    return Kernel(function, KernelSpec(name="mine", target="mine", overrides=overrides))


def test_the_lacks_flag_adds_to_what_is_declared():
    declared = register(lacks=["backward"])(lambda q, k, v: None)
    assert {"backward", "gqa", "strides"} & set(kernel_of(declared, lacks=("gqa",)).info.features) == {"strides"}


def test_named_keywords_are_the_features():
    named = kernel_of(lambda q, k, v, causal=False, softcap=0.0: None).info
    assert {"causal", "softcap"} <= set(named.features)
    assert "window" not in named.features
    assert kernel_of(lambda q, k, v, **kwargs: None).info.cannot_take(CAUSAL) == "lacks causal"


def test_unused_keywords_are_switched_off_unless_they_default_to_none():
    kernel = kernel_of(lambda q, k, v, softmax_scale, causal=True, softcap=None: None)
    assert kernel.keywords({}, default_scale=0.25) == {"softmax_scale": 0.25, "causal": False}


def test_flags_rename_keywords_and_win_over_the_declaration():
    function = register(layout="bshd", args={"causal": "is_causal"})(lambda q, k, v, is_causal, sm_scale: None)
    kernel = kernel_of(function, layout="bhsd", args={"softmax_scale": "sm_scale"})
    assert kernel.declaration.layout == "bhsd"
    assert kernel.keywords({"causal": True}, default_scale=0.5) == {"is_causal": True, "sm_scale": 0.5}


def test_a_promise_covers_only_its_features():
    kernel = kernel_of(register(supports=["gqa"])(lambda q, k, v, causal=False: None))
    assert kernel.promises(PLAIN)
    assert not kernel.promises(CAUSAL)


def test_another_corner_matters_only_with_unequal_lengths():
    info = kernel_of(lambda q, k, v, causal: None, causal_corner="top-left").info
    assert info.cannot_take(CAUSAL) is None
    assert "top-left" in info.cannot_take(CAUSAL.but(problem=CAUSAL.problem.but(seq_k=9)))


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: kernel_of(lambda q, k: None), "first three arguments"),
        (lambda: kernel_of(lambda q, k, v, sm_scale: None), "--arg softmax_scale=sm_scale"),
        (lambda: kernel_of(lambda q, k, v, alpha: None), "--arg KEYWORD=alpha"),
        (lambda: kernel_of(lambda q, k, v: None, args={"causal": "c"}), "no parameter 'c'"),
        (lambda: kernel_of(register(supports=["causal"])(lambda q, k, v: None)), "names no keyword causal"),
        (lambda: register(lacks=["gqq"]), "Did you mean 'gqa'"),
        (lambda: resolve("cudn"), "Did you mean 'cudnn'"),
        (lambda: resolve("kernel.py"), "Name the function too"),
        (lambda: resolve("absent.py:attention"), "no file absent.py"),
        (lambda: resolve("json:loads", {"layout": "bhsdd"}), "Did you mean 'bhsd'"),
        (lambda: resolve_all(["naive"], {"layout": "bhsd"}), "a kernel of your own"),
        (lambda: load(resolve("json:lods")), "Did you mean 'loads'"),
    ],
)
def test_mistakes_are_named(attempt, complaint):
    with pytest.raises(UsageError, match=complaint):
        attempt()


def test_two_versions_each_get_their_own_neighbours(tmp_path):
    kernels = {}
    for version in ("old", "new"):
        (folder := tmp_path / version).mkdir()
        (folder / "neighbour.py").write_text(f"VERSION = {version!r}")
        (folder / "k.py").write_text("def f(q, k, v):\n    import neighbour\n    return neighbour.VERSION")
        kernels[version] = load(resolve(f"{folder}/k.py:f"))
    for version in ("old", "new", "old"):
        kernels[version].activate()
        assert kernels[version].function(0, 0, 0) == version


def test_other_packages_add_names_but_replace_none(monkeypatch):
    entries = [metadata.EntryPoint(name, "theirs:attention", registry.ENTRY_POINT_GROUP) for name in ("Fast", "naive")]
    monkeypatch.setattr(metadata, "entry_points", lambda group: entries)
    assert resolve("Fast").target == "theirs:attention"
    assert resolve("naive").target.startswith("attnbench.")


def test_the_parent_process_loads_no_torch():
    check = (
        "import sys, attnbench, attnbench.cli.app as app; app.build_app();"
        "assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules), 'help is slow';"
        "import attnbench.suites.sweep.job, attnbench.reports.present; assert 'torch' not in sys.modules"
    )
    finished = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
