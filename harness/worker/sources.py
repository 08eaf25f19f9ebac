"""Which files a kernel is made of. Each is reported as it is opened, so even a kernel that crashes has a list."""

import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_SOURCE = re.compile(r"\.(py|so[.\d]*|dylib|cuh?|c|cc|cpp|h|hpp|inl|ptx|cubin|fatbin|json|toml|ya?ml)$")
# Compilers' output follows from the sources, and comes and goes.
_GENERATED = re.compile(r"/(\.cache|\.triton|torchinductor_[^/]*|flash_attention_cute_dsl_cache)/|^/(proc|sys|dev)/")
_HASHED_UP_TO = 64 << 20
_CACHES_BYTECODE = not sys.dont_write_bytecode

_report: Callable[[str, str], None] | None = None
_seen: set[str] = set()
_versioned: tuple[str, ...] = ()
_library_size: bytes | None = None


def signature(path: str) -> str | None:
    """Changes when the file does; None if it is gone."""
    try:
        status = Path(path).stat()
        if status.st_size > _HASHED_UP_TO:
            return f"{status.st_size}@{status.st_mtime_ns}"
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def report_with(report: Callable[[str, str], None]) -> None:
    global _report
    _report = report


def watch() -> None:
    """Report the files that this process loads from now on."""
    global _versioned
    if _versioned:
        return
    # The environment's versions speak for these.
    torch = Path(sys.modules["torch"].__path__[0])
    _versioned = (f"{torch}/", f"{torch.parent}/nvidia/", f"{torch.parent}/sympy/")
    _seen.update(_mapped_files())
    sys.addaudithook(_audit)


def note_libraries() -> None:
    """Report the native libraries that were loaded behind Python's back."""
    global _library_size
    # Listing them takes milliseconds, and reading their size does not.
    size = _read_library_size()
    if size is None or size != _library_size:
        _library_size = size
        for path in _mapped_files():
            _note(path)


def _read_library_size() -> bytes | None:
    with suppress(OSError):
        if found := re.search(rb"\nVmLib:.*", Path("/proc/self/status").read_bytes()):
            return found[0]
    return None


def _mapped_files() -> set[str]:
    with suppress(OSError):
        return set(re.findall(r" r-xp [^/\n]*(/.*)", Path("/proc/self/maps").read_text(errors="replace")))
    return set()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 - resolving links would cost a call each
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _seen.add(path)
        elif "__pycache__" in path:
            with suppress(ValueError):
                _note(importlib.util.source_from_cache(path))
        else:
            _note(path)
            if path.endswith(".py") and _CACHES_BYTECODE:
                sys.dont_write_bytecode = _was_just_saved(path)
    elif event == "import" and arguments[1]:
        _note(str(arguments[1]))
    elif event == "ctypes.dlopen" and "/" in str(arguments[0]):
        _note(str(Path(os.fsdecode(arguments[0])).absolute()))


def _was_just_saved(path: str) -> bool:
    """Bytecode records its source's time in whole seconds, so it could hide another edit within the same one."""
    try:
        return time.time() - Path(path).stat().st_mtime < 2
    except OSError:
        return True


def _note(path: str) -> None:
    if path in _seen:
        return
    _seen.add(path)
    in_stdlib = path.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in path
    if in_stdlib or path.startswith(_versioned) or _GENERATED.search(path) or not _SOURCE.search(path):
        return
    if _report is not None and (signed := signature(path)):
        _report(path, signed)
