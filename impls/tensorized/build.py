"""Compiles a variant with NVRTC, which needs no GPU, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Protocol

from cuda.bindings import nvrtc


class Buildable(Protocol):
    """One variant of a kernel. It must be frozen and hashable."""

    @property
    def package(self) -> str:
        """The files in its cuda/ folder are added to the shared headers."""

    @property
    def main(self) -> str:
        """The name of the .cu file."""

    @property
    def architecture(self) -> str:
        """Such as sm_90a."""

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of one block."""

    def headers(self) -> dict[str, str]:
        """Generated files, by name."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str
    """The compiler's report of registers, spills and serialised products."""


def config_header(settings: Mapping[str, int]) -> str:
    """A macro for each setting, of the same name in capitals."""
    return "".join(f"#define {name.upper()} {int(value)}\n" for name, value in settings.items())


@functools.cache
def _shipped(package: str, suffix: str) -> dict[str, str]:
    files = (resources.files(package) / "cuda").iterdir()
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(suffix)}


def sources(variant: Buildable) -> dict[str, str]:
    main = {variant.main: _shipped(variant.package, ".cu")[variant.main]}
    return _shipped(__package__, ".cuh") | _shipped(variant.package, ".cuh") | main | variant.headers()


def _options(variant: Buildable) -> list[bytes]:
    return [f"--gpu-architecture={variant.architecture}".encode(), b"--std=c++17", b"--ptxas-options=--verbose"]


def _compile(main: str, files: dict[str, str], options: list[bytes]) -> Build:
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    status, program = nvrtc.nvrtcCreateProgram(files[main].encode(), main.encode(), len(files), texts, names)
    if status:
        raise RuntimeError(f"NVRTC could not create a program: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {main}: {status.name}\n{report}")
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


def build(variant: Buildable) -> Build:
    files, options = sources(variant), _options(variant)
    key = hashlib.sha256(repr((sorted(files.items()), options, nvrtc.nvrtcVersion()[1:])).encode())
    entry = cache_folder() / f"{key.hexdigest()}.bin"
    if (built := _read(entry)) is None:
        built = _compile(variant.main, files, options)
        _write(entry, built)
    return built
