"""Compiles a variant with NVRTC, which needs no GPU, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from cuda.bindings import nvrtc

from attnbench.impls.tensorized.instructions import widths_header
from attnbench.impls.tensorized.variant import PANEL_COLUMNS, Variant

_MAIN = "forward.cu"
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=--verbose")


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str
    """The compiler's report of registers, spills and serialised products."""


@functools.cache
def _shipped_sources() -> dict[str, str]:
    files = (resources.files(__package__) / "cuda").iterdir()
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}


def sources(variant: Variant) -> dict[str, str]:
    widths = {variant.block_keys, variant.dim, PANEL_COLUMNS + 8, variant.dim - PANEL_COLUMNS, 8, variant.dim + 8}
    return _shipped_sources() | {
        "config.cuh": "".join(f"#define {name} {value}\n" for name, value in variant.macros().items()),
        "widths.cuh": widths_header((width for width in widths if 0 < width <= 256), bf16=variant.bf16),
    }


def compile_sources(files: dict[str, str]) -> Build:
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    status, program = nvrtc.nvrtcCreateProgram(files[_MAIN].encode(), _MAIN.encode(), len(files), texts, names)
    if status:
        raise RuntimeError(f"NVRTC could not create a program: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile tensorized: {status.name}\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Build(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    if own := os.environ.get("ATTNBENCH_CACHE_DIR"):
        return Path(own) / "tensorized"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "attnbench" / "tensorized"  # noqa: PTH111 (Path.home raises without a home)


def _read(entry: Path) -> Build | None:
    """An entry is the SHA-256 of the rest, the log, a zero byte and the cubin."""
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    log, _, cubin = data[32:].partition(b"\0")
    return Build(cubin, log.decode())


def _write(entry: Path, built: Build) -> None:
    body = built.log.encode() + b"\0" + built.cubin
    # A cache that can't be written only costs the next process a compilation.
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder) / entry.name
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            draft.replace(entry)


def build(variant: Variant) -> Build:
    files = sources(variant)
    key = hashlib.sha256(repr((sorted(files.items()), _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode())
    entry = cache_folder() / f"{key.hexdigest()}.bin"
    if (built := _read(entry)) is None:
        built = compile_sources(files)
        _write(entry, built)
    return built
