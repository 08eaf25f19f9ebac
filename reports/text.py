"""Keeps users' text as text."""

import re

# Control characters other than newline and tab, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey."""
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)
