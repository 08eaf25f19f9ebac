"""Which variant of the FP8 kernel serves a request."""

from dataclasses import replace

from attnbench.impls.tensorized.fp8.variant import Quantizer, Variant
from attnbench.impls.tensorized.request import Request


def choose_variant(request: Request) -> Variant:
    return _fitted(Variant().serving(request))


def _fitted(variant: Variant) -> Variant:
    """Scores that are scaled in fp32 need the registers that would hold Q."""
    return replace(variant, q_in_registers=not (variant.softcap or variant.alibi or variant.any_scale))


def covering_set() -> list[Variant | Quantizer]:
    """As it is mostly used, and with the features that need the most registers."""
    loaded = Variant(bf16=False, left_window=True, softcap=True, alibi=True, any_scale=True, write_lse=True)
    return [Variant(), Variant(row_sum=False, write_lse=True), _fitted(loaded), Quantizer(), Quantizer(bf16=False)]
