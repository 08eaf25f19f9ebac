"""What a forward kernel computes, as compile-time switches."""

from dataclasses import dataclass, replace
from typing import Self

from attnbench.impls.tensorized.common.request import OFF, OPEN, Request
from attnbench.impls.tensorized.runtime.build import Variant


@dataclass(frozen=True, kw_only=True)
class ForwardFeatures(Variant):
    bf16: bool = True
    packed: bool = False
    left_window: bool = False
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    dropout: bool = False
    any_scale: bool = False
    """The scale may be zero or negative, so it is applied before the mask and the maximum."""
    write_lse: bool = False
    row_sum: bool = True
    """The tensor cores sum each row's weights, from columns of ones beside V."""

    def macros(self) -> dict[str, int]:
        return {"checks_by_sum": False} | super().macros()

    def for_request(self, request: Request) -> Self:
        return replace(
            self,
            bf16=request.bf16,
            packed=request.packed,
            left_window=request.left < OPEN,
            softcap=request.options.softcap > 0,
            alibi=request.alibi,
            sinks=request.sinks,
            dropout=request.options.dropout_p > 0,
            any_scale=request.scale < 1e-30,
            write_lse=request.options.return_lse,
            row_sum=self.row_sum and request.options.impl != OFF and not request.options.dropout_p,
        )
