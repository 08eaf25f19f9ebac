"""The one error that bad input raises, and the exit statuses."""

import difflib
from collections.abc import Iterable
from enum import IntEnum
from typing import TypeVar

Name = TypeVar("Name", bound=str)


class UsageError(Exception):
    """Bad usage or input. The message names the cause and, where there is one, the fix."""


class Exit(IntEnum):
    CLEAN = 0
    FINDING = 1
    USAGE = 2
    UNDECIDED = 3
    INTERRUPTED = 130


def unknown(what: str, given: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one as a suggestion."""
    known = list(choices)
    nearest = difflib.get_close_matches(given.lower(), known, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {what} {given!r}.{suggestion} Choose from: {', '.join(known)}.")


def one_of(what: str, given: str, choices: Iterable[Name]) -> Name:
    known = list(choices)
    for choice in known:
        if choice == given:
            return choice
    raise unknown(what, given, known)
