"""What a forward kernel computes, as compile-time switches."""

from dataclasses import dataclass, replace
from typing import Self

from attnbench.impls.tensorized.request import OPEN, Request


@dataclass(frozen=True, kw_only=True)
class Features:
    bf16: bool = True
    packed: bool = False
    left_window: bool = False
    softcap: bool = False
    alibi: bool = False
    any_scale: bool = False
    """The scale may be zero or negative, so it is applied before the mask and the maximum."""
    write_lse: bool = False

    def serving(self, request: Request) -> Self:
        return replace(
            self,
            bf16=request.bf16,
            packed=request.packed,
            left_window=request.left < OPEN,
            softcap=request.softcap > 0,
            alibi=request.alibi,
            any_scale=request.scale < 1e-30,
            write_lse=request.return_lse,
        )
