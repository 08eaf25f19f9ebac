"""Check, time and compare attention kernels. Importing this package loads no torch."""

from attnbench.declaration import register
from attnbench.errors import UsageError

__all__ = ["UsageError", "register"]
