"""Faults that one plain call doesn't show: races, kept state, changed inputs and streams."""

import weakref

import torch

from zoo.base import Attention
from zoo.catalogue import fault, probed


@fault("state")
class q_is_scaled_in_place(Attention):
    def write(self, c, out):
        if c.given["q"].is_contiguous():
            c.q = c.q.clone()
            c.given["q"].data.mul_(self.scale(c))
        return super().write(c, out)


@fault("state")
class one_call_in_forty_loses_a_row(Attention):
    calls = 0

    def write(self, c, out):
        self.calls += 1
        if self.calls % 40 == 0:
            out[-1, -1, -1:] = 0
        return super().write(c, out)


@fault("state", where=probed("refill"))
class keys_are_cached_by_identity(Attention):
    seen = staticmethod(lambda: None)

    def read(self, name, tensor):
        if name != "k":
            return tensor
        if self.seen() is not tensor:
            self.seen, self.keys = weakref.ref(tensor), tensor.clone()
        return self.keys


@fault("state", where=probed("neighbours"))
class mask_is_cached_without_the_window(Attention):
    key = None

    def visible(self, c):
        key = (c.q.shape, c.keys, c.causal, c.window == (-1, -1))
        if c.mask is not None or c.backward:
            return super().visible(c)
        self.cache = self.cache if self.key == key[:2] else {}
        self.key = key[:2]
        return self.cache.setdefault(key, super().visible(c))


@fault("state", where=probed("neighbours"))
class output_buffer_is_reused(Attention):
    buffer = torch.empty(0)

    def write(self, c, out):
        result = super().write(c, out)
        if c.batch == 1 or (result.shape, result.dtype) != (self.buffer.shape, self.buffer.dtype):
            self.buffer = result
        self.buffer.data.copy_(result)
        return self.buffer.data


@fault("state", where=probed("no-lse"))
class build_without_lse_skips_the_last_key(Attention):
    def visible(self, c):
        return super().visible(c) & (c.j < c.keys - (not c.return_lse))


@fault("state", gpu=True, where=probed("stream"))
class runs_on_the_default_stream(Attention):
    def dense(self, q, k, v, options):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return super().dense(q, k, v, options)


@fault("state", gpu=True, where=probed("stream", "graph"))
class own_stream_is_never_joined(Attention):
    stream = None

    def dense(self, q, k, v, options):
        self.stream = self.stream or torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            return super().dense(q, k, v, options)


@fault("state", gpu=True, where=probed("graph"))
class graph_keeps_the_keys_of_its_warm_up(Attention):
    def read(self, name, tensor):
        if name != "k":
            return tensor
        if not torch.cuda.is_current_stream_capturing():
            self.keys = tensor.clone()
        return self.keys
