"""The timing loop that the scripts for the kernels' figures share."""

import random
import statistics

import torch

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
    source = random.Random(0)
    turns = [turn for _ in range(rounds) for turn in source.sample(list(calls.items()), len(calls))]
    for key, call in turns:
        for held_ms in (queue_ms, *LONGER_QUEUES_MS):
            sample = timer.time(lambda: None, call, held_ms)
            timer.rest(sample.ms)
            if sample.held:
                break
        else:
            print("the next row has a sample that includes waits for the host")
        samples[key].append(sample.ms)
    return {key: 1e3 * statistics.median(own) for key, own in samples.items()}
