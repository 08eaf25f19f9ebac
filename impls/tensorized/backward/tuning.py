"""Which passes serve a request."""

import functools
from dataclasses import replace

from attnbench.impls.tensorized.backward.variant import SLOT_ROWS, Pass, Rows
from attnbench.impls.tensorized.request import Request

_DEEP = functools.partial(Pass, passing_s_stages=3, passing_p_stages=3, early_pass=True)
_ALL = functools.partial(Pass, dq=True, dk=True, dv=True, early_pass=True, staged_output=True)

# The fewest products, five, but dQ's sum has no fixed order. Wider heads leave no registers for it.
_FUSED = {
    64: _ALL(dim=64, block_rows=128, held_s_stages=2, held_p_stages=2, held_s_register_steps=4),
    128: _ALL(dim=128, passing_s_stages=3, passing_p_stages=3, staged_sums=True),
}

# Each gradient is summed by one warp, in one order. That takes seven products, or eight where dK and dV don't fit
# in the registers together.
_APART = {
    64: (
        _DEEP(dim=64, dk=True, dv=True, block_rows=128, staged_output=True),
        _DEEP(dim=64, dq=True, block_rows=128, held_s_register_steps=4, staged_output=True),
    ),
    128: (
        _DEEP(dim=128, dk=True, dv=True),
        _DEEP(dim=128, dq=True, held_s_register_steps=8, held_p_register_steps=8),
    ),
    192: (
        _DEEP(dim=192, dv=True, held_s_register_steps=12),
        _DEEP(dim=192, dk=True, passing_p_stages=2, held_s_register_steps=8),
        _DEEP(dim=192, dq=True, passing_p_stages=2, held_s_register_steps=8),
    ),
    256: (
        Pass(dim=256, dv=True, passing_p_stages=3, held_s_register_steps=8),
        Pass(dim=256, dk=True, passing_p_stages=1, early_pass=True),
        Pass(dim=256, dq=True, passing_p_stages=1, early_pass=True),
    ),
}


def choose_passes(request: Request, *, deterministic: bool) -> tuple[Pass, ...]:
    dim = min(dim for dim in _APART if dim >= request.head_dim)
    # dQ's sums take whole slots, which for short sequences would be mostly padding.
    short = request.seq_q < SLOT_ROWS // 2 * (request.batch if request.packed else 1)
    tilings = _APART[dim] if deterministic or short or dim not in _FUSED else (_FUSED[dim],)
    features = (request.bf16, request.packed, request.softcap > 0, request.alibi)
    return tuple(_with_features(tiling, *features) for tiling in tilings)


def _with_features(tiling: Pass, bf16: bool, packed: bool, softcap: bool, alibi: bool) -> Pass:
    if tiling.dim == 64 and (softcap or alibi):
        # These need the registers.
        tiling = replace(
            tiling, held_s_register_steps=0, early_pass=False, staged_sums=tiling.fused, staged_output=tiling.fused
        )
    return replace(tiling, bf16=bf16, packed=packed, softcap=softcap, alibi=alibi)


def covering_set() -> list[Pass | Rows]:
    """Each pass as it is mostly used, and with the features that need the most registers."""
    plain = [*_FUSED.values(), *(tiling for passes in _APART.values() for tiling in passes)]
    loaded = [_with_features(tiling, bf16=False, packed=True, softcap=True, alibi=True) for tiling in plain]
    return [*plain, *loaded, Rows(dim=64), Rows(dim=256, bf16=False, packed=True)]
