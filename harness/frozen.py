"""The base of every value that is stored or sent to a worker."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def but(self, **changes: Any) -> Self:
        """A copy with `changes`, validated again."""
        return type(self)(**{**dict(self), **changes})


def digest(value: object, length: int = 12) -> str:
    """A stable name for JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def first_complaint(error: ValidationError) -> str:
    """One line out of pydantic's report."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    place = ".".join(str(part) for part in first["loc"])
    return f"{place}: {message}" if place else message
