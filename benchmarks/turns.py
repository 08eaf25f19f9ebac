"""The timing loop that the scripts for the kernels' figures share."""

import itertools
import statistics

import torch

from attnbench.measure.interleaving import orders
from attnbench.measure.timers import timer_for

# How long the device is held on each further try, if the host hadn't queued the whole call in time.
LONGER_QUEUES_MS = (6, 12, 12)


def median_microseconds(calls, rounds, queue_ms):
    """Times a dict of calls in turns, and returns each one's median under its key.

    A sample counts only if the timer held the device until the host had queued the whole call. The first try holds it
    for `queue_ms`.
    """
    timer, samples = timer_for(torch.device("cuda", 0)), {key: [] for key in calls}
    # A call's place in the round can change its time by a microsecond, so the order differs between rounds.
    keys, places = list(calls), itertools.islice(orders(len(calls), seed=0), rounds)
    for key in (keys[place] for order in places for place in order):
        for held_ms in (queue_ms, *LONGER_QUEUES_MS):
            sample = timer.time(lambda: None, calls[key], held_ms)
            timer.rest(sample.ms)
            if sample.held:
                break
        else:
            print("the next row has a sample that includes waits for the host")
        samples[key].append(sample.ms)
    return {key: 1e3 * statistics.median(own) for key, own in samples.items()}
