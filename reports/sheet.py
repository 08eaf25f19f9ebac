"""A small table of text, which the terminal and the page show alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sheet:
    title: str
    # The first column names a kernel.
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # Lines to go under it.
    remarks: tuple[str, ...] = ()
