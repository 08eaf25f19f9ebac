"""tensorized against its peers on the batches that a server sends. docs/serving.md quotes these.

    nox -s benchmark -- serving_figures main others small drawn features wide

All kernels of a row take turns under the harness's timer, after their results have been compared with tensorized's.
A peer is timed at each of its settings, and the best counts. Its schedule is made outside the timed call.
"""

import statistics
import sys
from functools import partial
from importlib import import_module

import flashinfer_peer
import torch
from serving_shapes import MAIN, OTHERS, SMALL, arguments_of, drawn, wide, with_features
from turns import median_microseconds

from attnbench.impls.fa4 import fa4
from attnbench.impls.flash_mla import flash_mla
from attnbench.impls.tensorized import attention

ROUNDS, QUEUE_MS = 7, 0.5
OURS, INVARIANT = "tensorized", "invariant"


def fa3(q, k, v, *, cache_seqlens, block_table, settings, max_seqlen_q=None, softcap=0.0, **options):
    if "k_descale" in options:
        raise NotImplementedError("it takes no FP8 cache beside a 16-bit Q")
    package, shared = import_module("flash_attn_interface"), options | settings
    if k.shape[-1] == 576:
        # It takes latent attention as two products: the rotary part of q with that of k, and `qv` with v.
        q, k, rest = q[..., 512:], k[..., 512:], {"qv": q[..., :512]}
    else:
        rest = {}
    seq_q, seq_k = max_seqlen_q or q.shape[1], k.shape[1] * block_table.shape[1]
    sizes = (len(cache_seqlens), seq_q, seq_k, q.shape[-2], k.shape[-2], q.shape[-1])
    schedule = package.get_scheduler_metadata(
        *sizes, cache_seqlens, q.dtype, v.shape[-1], page_size=k.shape[1], has_softcap=softcap > 0, **shared
    )
    rest |= {
        "cache_seqlens": cache_seqlens,
        "page_table": block_table,
        "max_seqlen_q": max_seqlen_q,
        "softcap": softcap,
    }
    return partial(package.flash_attn_with_kvcache, q, k, v, scheduler_metadata=schedule, **shared, **rest)


def plainly(kernel, **settings):
    return lambda *tensors, **options: partial(kernel, *tensors, **options, **settings)


# Each takes a row's arguments, and returns the call to time.
KERNELS = [
    (OURS, plainly(attention)),
    (INVARIANT, plainly(attention, batch_invariant=True)),
    *(
        ("fa3", partial(fa3, settings={"num_splits": splits, "pack_gqa": packs}))
        for splits, packs in ((0, None), (1, None), (1, True))
    ),
    ("fa4", plainly(fa4)),
    ("flash-mla", plainly(flash_mla)),
    *(("flashinfer", prepare) for prepare in flashinfer_peer.SETTINGS),
]


def measure_row(shape, kernels=KERNELS):
    """Returns the median microseconds of each kernel that takes the shape, and why the others don't."""
    (tensors, options), calls, declined, failed, ours = arguments_of(shape), {}, {}, {}, None
    for place, (name, prepare) in enumerate(kernels):
        try:
            call = prepare(*tensors, **options)
            result = call().float()
        except (ImportError, RuntimeError, TypeError, ValueError, AssertionError) as error:
            if name in (OURS, INVARIANT):
                raise
            (declined if isinstance(error, NotImplementedError) else failed)[name] = str(error).partition("\n")[0][:70]
            continue
        ours = result if ours is None else ours
        if (result - ours).norm() < 0.01 * ours.norm():
            calls[name, place] = call
        else:
            failed[name] = "its results differ"
    times = {}
    for (name, _), us in median_microseconds(calls, ROUNDS, QUEUE_MS).items():
        times[name] = min(us, times.get(name, torch.inf))
    # A peer's settings need not all suit a row, but any that fails is reported.
    return times, {name: reason for name, reason in declined.items() if name not in times} | failed


def report(rows):
    ratios, costs = [], []
    for title, shape in rows.items():
        times, skipped = measure_row(shape)
        peers = [us for name, us in times.items() if name not in (OURS, INVARIANT)]
        ratios += [min(peers) / times[OURS]] if peers else []
        costs.append(times[INVARIANT] / times[OURS] - 1)
        ratio = f"{ratios[-1]:.3f}" if peers else "no peer takes it"
        figures = " ".join(f"{name}={us:.1f}" for name, us in times.items())
        print(f"{title}: {ratio}; microseconds {figures}", skipped or "", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")
    print(f"batch invariance costs {statistics.median(costs):.1%} in the median, and at most {max(costs):.1%}")


# Tune on other seeds than these, so that their shapes stay a fair test.
FIGURES = {
    "main": MAIN,
    "others": OTHERS,
    "small": SMALL,
    "drawn": drawn(seed=107),
    "features": with_features(seed=120),
    "wide": wide(seed=120),
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for figure in sys.argv[1:] or FIGURES:
        report(FIGURES[figure])
