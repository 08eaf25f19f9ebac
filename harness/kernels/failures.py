"""Turns an exception that a kernel raised into a result: a refusal, a crash, or running out of memory."""

import dis
import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FrameType

from attnbench.store.records import Result, Status

# A kernel declines a case by raising one of these on purpose. See `is_refusal`.
REFUSALS = (NotImplementedError, ValueError, AssertionError)
_OUT_OF_MEMORY = re.compile(r"out[ _]of[ _]memory|(can't|cannot) allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE)
_REASON_LIMIT = 400
DETAIL_LIMIT = 4000
# These know nothing of attention, so an error from one of them means that the kernel misused it.
_GENERAL_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "einops"})
_HARNESS = Path(__file__).parents[1]


def is_refusal(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made the error. Python raises ValueError for bugs too, as in unpacking."""
    if isinstance(error, NotImplementedError) or _static_assert_of(error):
        return True
    if not isinstance(error, REFUSALS) or (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    frame, module = last.tb_frame, str(last.tb_frame.f_globals.get("__name__"))
    if module.partition(".")[0] in _GENERAL_LIBRARIES and _is_library(frame.f_code.co_filename):
        return False
    instruction = dis.opname[frame.f_code.co_code[last.tb_lasti]]
    # JAX rebuilds a traceback from its files and lines, so only the source shows the `raise`.
    is_raise = linecache.getline(frame.f_code.co_filename, last.tb_lineno).lstrip().startswith("raise ")
    if instruction == "RAISE_VARARGS" or is_raise or isinstance(error, AssertionError):
        return True
    # Native code raised it. That is a refusal if the code is the kernel's own: a custom op, or an extension module.
    is_called_directly = module == "torch._ops" or _is_harness(frame.f_code.co_filename)
    return "CALL" in instruction and (is_called_directly or _calls_extension(frame, last.tb_lineno))


def _static_assert_of(error: BaseException | None) -> str | None:
    """The `tl.static_assert` that stopped Triton's compiler. Its message quotes the source, and marks the line."""
    while error is not None and type(error).__name__ == "CompilationError":
        error = error.__cause__
    if type(error).__name__ != "CompileTimeAssertionFailure":
        return None
    marked = re.search(r"(.*)\n *\^$", str(error), re.MULTILINE)
    return marked[1].strip() if marked else "tl.static_assert"


def _calls_extension(frame: FrameType, line: int) -> bool:
    names = {**frame.f_globals, **frame.f_locals}
    for callee in re.findall(r"([A-Za-z_][\w.]*)\(", linecache.getline(frame.f_code.co_filename, line)):
        first, *rest = callee.split(".")
        with suppress(Exception):
            function = functools.reduce(getattr, rest, names[first])
            if isinstance(function, BuiltinFunctionType) and function.__module__:
                package = function.__module__.partition(".")[0]
                if package != "torch" and package not in _GENERAL_LIBRARIES:
                    return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(error)) is not None


def storable(text: str) -> str:
    """`text` with lone surrogates escaped. They occur in undecodable file names, and can't be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def headline(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:_REASON_LIMIT]
    return storable(f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__)


def _why_refused(error: BaseException) -> str:
    """A bare `assert` has no message, so its own line has to say what the kernel wants."""
    line = _static_assert_of(error)
    if line is None and not str(error).strip():
        line = next((frame.line for frame in reversed(traceback.extract_tb(error.__traceback__))), None)
    return storable(f"{type(error).__name__}: {line[:_REASON_LIMIT]}") if line else headline(error)


def result_of_error(impl: str, error: BaseException, *, may_decline: bool) -> Result:
    status: Status = "oom" if is_out_of_memory(error) else "crashed"
    reason = headline(error)
    if "0 active drivers" in reason:
        return Result(impl=impl, status="unsupported", reason="Triton found no GPU; TRITON_INTERPRET=1 uses the CPU")
    if status == "crashed" and is_refusal(error):
        reason = _why_refused(error)
        if may_decline:
            return Result(impl=impl, status="unsupported", reason=reason)
        reason = f"refused a case that it had accepted or promised: {reason}"
    frames = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]
    detail = storable("".join(traceback.format_exception(error))[-DETAIL_LIMIT:])
    return Result(impl=impl, status=status, reason=reason, detail=detail, location=_locate(reversed(frames)))


def location_in_dump(output: str) -> str | None:
    """Where a worker was when it died or hung, from the stacks that `faulthandler` printed."""
    frames = re.findall(r'^ +File "(.*)", line (\d+) in (.*)$', output, re.MULTILINE)
    return _locate((file, int(line), function) for file, line, function in frames if "threading.py" not in file)


def _locate(frames: Iterable[tuple[str, int, str]]) -> str | None:
    """The first frame in the user's own files, or else the first in an installed package. The innermost come first."""
    theirs = [frame for frame in frames if not _is_harness(frame[0]) and not frame[0].startswith("<frozen")]
    if not theirs:
        return None
    file, line, function = next((frame for frame in theirs if not _is_library(frame[0])), theirs[0])
    source = linecache.getline(file, line).strip()[:_REASON_LIMIT]
    with suppress(ValueError):
        file = str(Path(file).relative_to(Path.cwd()))
    return storable(f"{file}:{line}, in {function}{': ' * bool(source)}{source}")


def _is_harness(file: str) -> bool:
    return Path(file).is_relative_to(_HARNESS) and not Path(file).is_relative_to(_HARNESS / "impls")


def _is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
