"""Which variant serves a request."""

import itertools
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from attnbench.impls.tensorized.features import Features
from attnbench.impls.tensorized.request import OPEN, Request
from attnbench.impls.tensorized.variant import Variant

_TILINGS = (
    Variant(dim=64, k_stages=4, v_stages=4, q_register_steps=4, early_weights=16),
    Variant(dim=96, q_register_steps=6),
    Variant(dim=128, q_register_steps=8, k_stages=3, early_weights=16),
    Variant(dim=192, block_keys=96, staged_output=False),
    # Here the row sum costs 1%. It stays because dividing by the rounded weights' sum undoes a lagging peak's error.
    Variant(dim=256, block_keys=64, q_register_steps=8, k_stages=3, staged_output=False),
)
_LONG_64 = Variant(dim=64, warpgroups=3, q_stages=2, k_stages=3, v_stages=3, early_weights=8)


def choose_variant(request: Request, *, tensorized: bool) -> Variant:
    tiling = next(tiling for tiling in _TILINGS if tiling.dim >= request.head_dim)
    if tiling.dim == 64 and request.seq_q >= (1024 if request.right == OPEN else 2048):
        tiling = _LONG_64
    return _fitted(replace(tiling.serving(request), row_sum=tiling.row_sum and tensorized))


def _fitted(variant: Variant) -> Variant:
    """At the widest head, softcap and ALiBi need the registers that would hold Q."""
    crowded = variant.dim == 256 and (variant.softcap or variant.alibi)
    return replace(variant, q_register_steps=0) if crowded else variant


_FEATURES = ("row_sum", *(field.name for field in fields(Features)))


def _with_features(tiling: Variant, present: Iterable[str]) -> Variant:
    features: dict[str, Any] = dict.fromkeys(_FEATURES, False) | dict.fromkeys(present, True)
    return _fitted(replace(tiling, **features))


def covering_set() -> list[Variant]:
    """Each tiling as it is mostly used, and with the features that need the most registers."""
    mixes = (("bf16", "row_sum"), ("bf16",), ("row_sum", "write_lse", "packed", "left_window"), _FEATURES)
    unchosen = [replace(_TILINGS[0], shift=True), replace(_TILINGS[0], lazy_rescale=False, polynomial_every=8)]
    return [*(_with_features(tiling, mix) for tiling in (*_TILINGS, _LONG_64) for mix in mixes), *unchosen]


def every_variant() -> list[Variant]:
    mixes = [mix for size in range(len(_FEATURES) + 1) for mix in itertools.combinations(_FEATURES, size)]
    return [_with_features(tiling, mix) for tiling in (*_TILINGS, _LONG_64) for mix in mixes]
