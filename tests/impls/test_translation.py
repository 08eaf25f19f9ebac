"""The adapters of backends that need a GPU, judged on the CPU over stand-ins."""

import os
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from feature_cases import CACHE_OPTIONS, OPTIONS, case_of, trial
from stand_ins import flash, fmha
from stand_ins import sage as sage_1

from attnbench.impls import backends, fa2, fa4, flash_infer, flash_packages, sage
from attnbench.impls import fmha as xformers
from attnbench.kernels.declaration import declaration_of

MODULES = {
    "flash_attn.flash_attn_interface": flash.VERSION_2,
    "sageattention": sage_1,
    "xformers.ops.fmha": fmha,
    "xformers.ops.fmha.attn_bias": fmha,
}
CACHES = [fa4._backend, xformers._backend, flash_infer._plan]
CACHES += [flash_packages._version_2, sage._backend, sage._smooths_in_place]
# Cases that use only features which the adapter names, and that its backend still can't do.
DECLINED = {
    "fa2": set(),
    "flash-attn": {"paged"},
    "xformers": {"packed-empty-rows"},
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(fa2, "_forward", flash.in_torch)
    monkeypatch.setattr(fa2, "_TAKES_PAGES", True)
    for cache in CACHES:
        cache.cache_clear()
    yield
    for cache in CACHES:
        cache.cache_clear()


@pytest.mark.parametrize("impl", DECLINED)
def test_every_convention_is_translated(impl):
    results = {name: trial(impl, case_of(name)) for name in OPTIONS}
    not_ok = {name: r for name, r in results.items() if r.status != "ok" and not r.reason.startswith("lacks")}
    found = {name: r.status if r.status == "unsupported" else r.reason + r.detail for name, r in not_ok.items()}
    assert found == dict.fromkeys(DECLINED[impl], "unsupported")
    assert results["causal"].status == "ok"


@pytest.mark.parametrize(
    ("impl", "taken"),
    [
        ("fa2", {"serving", "serving-window"}),
        ("flash-attn", {"serving", "serving-window", "serving-alibi", "batch-idx", "leftpad", "leftpad-alibi"}),
        ("xformers", {"serving", "latent"}),
    ],
)
def test_each_takes_the_caches_that_its_backend_does(impl, taken):
    results = {name: trial(impl, case_of(name)) for name in CACHE_OPTIONS}
    judged = {name: r.status + r.reason + r.detail for name, r in results.items() if r.status != "unsupported"}
    assert judged == dict.fromkeys(taken, "ok")


@pytest.mark.parametrize("impl", ["fa2", "flash-attn", "xformers"])
@pytest.mark.parametrize("name", ["few-queries", "odd-dim", "packed-causal"])
def test_gradients_pass_through(impl, name):
    assert trial(impl, case_of(name, "bwd")).status == "ok"


@pytest.mark.parametrize("impl", ["fa2", "flash-attn"])
def test_backward_over_a_cache_is_declined(impl):
    result = trial(impl, case_of("cache", "bwd"))
    assert result.status == "unsupported"
    assert "KV cache" in result.reason


@pytest.fixture
def flashinfer_plan(monkeypatch):
    package = mock.MagicMock()
    monkeypatch.setattr(flash_infer, "_backend", lambda: package)
    monkeypatch.setattr(flash_infer, "_WORKSPACE_BYTES", 16)
    return package.BatchDecodeWithPagedKVCacheWrapper.return_value.plan


def test_a_plan_is_made_once_and_again_when_the_lengths_change(flashinfer_plan):
    q, (k, v) = torch.randn(2, 1, 2, 16).bfloat16(), torch.randn(2, 2, 8, 2, 16).bfloat16()
    lengths = torch.tensor([8, 3], dtype=torch.int32)
    for _ in range(2):
        flash_infer.flashinfer(q, k, v, cache_seqlens=lengths)
    lengths[1] = 8
    flash_infer.flashinfer(q, k, v, cache_seqlens=lengths)
    assert [call.args[2].tolist() for call in flashinfer_plan.call_args_list] == [[8, 3], [8, 8]]


def test_flashinfer_gets_a_contiguous_cache_in_small_pages(flashinfer_plan):
    """It splits a sequence's keys between blocks only at page boundaries."""
    q, (k, v) = torch.randn(2, 1, 2, 16).bfloat16(), torch.randn(2, 2, 512, 2, 16).bfloat16()
    flash_infer.flashinfer(q, k, v, cache_seqlens=torch.tensor([512, 70], dtype=torch.int32))
    assert flashinfer_plan.call_args.args[0].diff().tolist() == [8, 2]


def test_flashinfer_without_a_compiler_is_unavailable(monkeypatch):
    monkeypatch.setattr(flash_infer.shutil, "which", lambda name: None)
    assert flash_infer._missing_compiler().startswith("needs nvcc")


@pytest.mark.parametrize("name", ["plain", "packed"])
def test_sageattention_1_does_not_write_to_k(name):
    result = trial("sageattention", case_of(name))
    assert (result.status, result.reason) == ("ok", "")


def test_xformers_without_mslk_says_where_to_get_it(tmp_path, monkeypatch):
    """Version 0.0.36 imports its attention from mslk, which installing it doesn't bring."""
    (tmp_path / "xformers" / "ops").mkdir(parents=True)
    (tmp_path / "xformers" / "ops" / "fmha.py").write_text("import mslk.attention")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xformers.ops.fmha")
    monkeypatch.setitem(sys.modules, "mslk", None)
    monkeypatch.setattr(metadata, "version", lambda name: "0.0.36")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with mock.patch.dict(sys.modules):
        reason = declaration_of(xformers.xformers).unavailable(torch.device("cuda"))
    assert reason.startswith("xformers is installed, but importing it raised ModuleNotFoundError")
    assert "mslk from the index that your PyTorch came from" in reason


def test_fa4_notices_that_flash_attn_overwrote_it(tmp_path, monkeypatch):
    for name, record in (("flash_attn_4-4.0", "flash_attn/cute/interface.py,,1000"), ("flash_attn-2.8.3", "")):
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info" / "RECORD").write_text(record)
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "cute" / "interface.py").write_text("old = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="overwritten"):
        fa4._backend()


@pytest.mark.parametrize(("before", "during"), [(None, "1"), ("0", "0")])
def test_fa4_caches_on_disk_unless_told_not_to(monkeypatch, before, during):
    monkeypatch.delenv(fa4._DISK_CACHE, raising=False)
    if before:
        monkeypatch.setenv(fa4._DISK_CACHE, before)
    monkeypatch.setattr(fa4, "import_module", lambda name: os.environ[fa4._DISK_CACHE])
    assert fa4._backend() == during
    assert os.environ.get(fa4._DISK_CACHE) == before


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("FlashAttention forward only supports head dimension at most 256", "unsupported"),
        ("Input tensor must have contiguous last dimension", "unsupported"),
        ("CUDA error: invalid configuration argument", "crashed"),
        ("CUDA error: operation not supported", "crashed"),
        ("shape '[4, 2, 2, 64]' is invalid for input of size 768", "crashed"),
        ("CUDA out of memory.", "oom"),
        ("the CUDA driver reported CUDA_ERROR_OUT_OF_MEMORY", "oom"),
    ],
)
def test_only_a_clean_refusal_declines(monkeypatch, message, status):
    def fail(*arguments, **keywords):
        raise RuntimeError(message)

    monkeypatch.setattr(fa2, "_forward", fail)
    result = trial("fa2", case_of("plain"))
    assert result.status == status
    assert message in result.reason


def test_packages_are_found_by_distribution_not_by_import_name(monkeypatch):
    def version(name):
        if name != "flash-attn-4":
            raise metadata.PackageNotFoundError(name)
        return "4.0.0"

    def broken():
        raise ImportError("undefined symbol")

    monkeypatch.setattr(metadata, "version", version)
    cpu, importable = torch.device("cpu"), flash_packages._version_2
    assert backends.needs_package("flash-attn", "get it", importable)(cpu) == "needs the flash-attn package: get it"
    assert backends.needs_package("flash-attn-4", "get it", importable)(cpu) is None
    assert "undefined symbol" in backends.needs_package("flash-attn-4", "get it", broken)(cpu)
