"""The suite's sections: the covering design, and the sizes and strides that are too costly to cross with everything."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from attnbench.inputs.names import FAR_LAYOUTS
from attnbench.registry import KernelInfo
from attnbench.suites.verify.covering import Design
from attnbench.suites.verify.factors import LAYOUT_FACTORS, Factors, Row, clashes
from attnbench.suites.verify.rows import work_of

PATIENCE_S = 40.0
_RANDOM_ROWS = 480
_GPU_VARIANTS = 32
# In the units of `work_of`: what a crossed row aims to stay under, and what no row may pass.
_USUAL_WORK = {"cpu": 2e5, "cuda": 3e7}
_MOST_WORK = {"cpu": 6e7, "cuda": 1.5e9}
_FEW_QUERIES = ("few queries", "one query", "fewer queries", "tile of queries")
_FEW_KEYS = ("fewer keys", "few keys", "tile of keys")
_PLAIN = dict.fromkeys(LAYOUT_FACTORS, "contiguous") | {"probe": None, "form": ("dense", None)}


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]
    # The factors that make the section what it is. A stand-in for a declined row keeps them.
    keeps: tuple[str, ...] = ()
    # Whether the rows grow so large that a slow kernel should be spared the last of them.
    grows: bool = False
    # The longest that a backward row may be expected to take.
    backward_patience_s: float = PATIENCE_S
    # Whether going on after a failure might harm the machine.
    stops_at_failure: bool = False


class Planner:
    def __init__(self, info: KernelInfo, device_type: str, factors: Factors) -> None:
        self.info, self.factors, self.on_gpu = info, factors, device_type == "cuda"
        self.design = Design(factors, variants=_GPU_VARIANTS if self.on_gpu else None)
        self._usual, self._most = _USUAL_WORK[device_type], _MOST_WORK[device_type]
        self._backward = self._first("pass", "fwd+bwd")
        # What there was no room for.
        self.notes: list[str] = []

    def sections(self) -> list[Section]:
        sizes = ("length", "relation")
        sections = [
            Section("crossed options", self.design.cover(_RANDOM_ROWS, self._usual)),
            Section("one layout for all", list(self._shared_layouts()), LAYOUT_FACTORS),
            Section("many heads and sequences", list(self._wide()), ("batch", "heads")),
            Section("dropout", list(self._dropout()), ("dropout",)),
            Section("many keys", list(self._many_keys()), sizes, grows=True),
            Section("many queries", list(self._many_queries()), sizes, grows=True),
            Section("long sequences", list(self._long()), ("length",), grows=True),
            Section("a full GPU", list(self._full_gpu()), ("batch", "heads", "length", "probe")),
            # A kernel that takes these for dense may go on to touch gigabytes.
            Section("huge strides", list(self._far()), LAYOUT_FACTORS, stops_at_failure=True),
            # Autograd through a Python loop over the batch takes time that grows with the square of the batch.
            Section("a batch over 65,535", list(self._grid("batch")), ("batch", "length"), True, backward_patience_s=3),
            Section("heads over 65,535", list(self._grid("heads")), ("heads", "length"), True, backward_patience_s=3),
        ]
        return [section for section in sections if section.rows]

    def _takes(self, name: str, member: Any) -> bool:
        return member in self.factors[name].members

    def _first(self, name: str, *wishes: Any) -> Any:
        """The first wish that the kernel grants, else the plainest member."""
        return next((wish for wish in wishes if self._takes(name, wish)), self.factors[name].members[0])

    def _length(self, wish: int) -> int:
        """Rounded up for a kernel that takes only whole tiles."""
        step = math.gcd(*self.factors["length"].members)
        return -(-wish // step) * step

    def _row(self, pins: Row, *, room: float = 1, density: float | None = None) -> Row:
        if self.factors["dtype"].members == ["fp8"] or pins.get("dtype") == "fp8":
            pins = {**pins, "pass": "fwd"}
        return self.design.draw(pins, room * self._usual, density=density)

    def _shared_layouts(self) -> Iterator[Row]:
        for layout, pass_ in itertools.product(self.factors["q"].members[1:], self.factors["pass"].members):
            tensors = LAYOUT_FACTORS[: 3 if pass_ == "fwd" else 4]
            yield self._row({tensor: layout for tensor in tensors if self._takes(tensor, layout)} | {"pass": pass_})

    def _wide(self) -> Iterator[Row]:
        groups = any(heads != kv_heads for heads, kv_heads in self.factors["heads"].members)
        heads = [(32, 8), (12, 12), (16, 1), (28, 4), (33, 33), (71, 1), (40, 8), (130, 2), (16, 16), (300, 300)]
        sizes: list[Row] = [{"heads": pair} for pair in heads if groups or pair[0] == pair[1]]
        lengths = itertools.cycle(self._length(length) for length in (9, 33, 17))
        for size in (*sizes, *({"batch": batch} for batch in (8, 9, 17, 33, 130, 300))):
            for pass_ in self.factors["pass"].members:
                yield self._row({**size, "length": next(lengths), "pass": pass_, "probe": None})

    def _dropout(self) -> Iterator[Row]:
        if "dropout" not in self.info.features:
            return
        # With no more keys than the value dim, the output spells out which weights were dropped.
        dims = self._first("dims", (64, 64), (128, 128))
        for number, rate in enumerate((0.1, 0.5, 0.25, 0.8) * 5):
            pins = {"dropout": rate, "probe": None, "family": "gaussian", "scale": None, "dims": dims, "batch": 2}
            pins |= {"heads": self._first("heads", (4, 2) if number % 3 else (4, 4)), "pass": self._backward}
            length = self._length(dims[1] - number % 2 if number < 16 else 200)
            yield self._row({**pins, "length": length}, room=4, density=0.02 * number)
        for relation in filter(self.factors["relation"].members.__contains__, ("fewer keys", "tile of keys")):
            pins = {"dropout": 0.3, "probe": None, "family": "gaussian", "dims": dims, "shorter": dims[1]}
            yield self._row({**pins, "length": self._length(300), "relation": relation}, room=4, density=0)

    def _lopsided(self, lengths: Sequence[int], relations: Sequence[str], pins: Sequence[Row]) -> Iterator[Row]:
        """Rows with one long side: crossed ones at `lengths`, then plain ones with `pins`."""
        taken = [relation for relation in relations if self._takes("relation", relation)]
        # A whole tile is for kernels that take nothing less.
        turns = itertools.cycle(taken[:-1] or taken)
        for more in (*({"length": length} for length in lengths), *pins) if taken else ():
            row = {**more, "length": self._length(more["length"]), "relation": next(turns), "probe": None}
            row["shorter"] = 128 if row["relation"].startswith("tile") else 40 if row["length"] < 8000 else 12
            yield self._row(row, room=2.5, density=0 if "family" in more else None)

    def _many_keys(self) -> Iterator[Row]:
        lengths = [*(600, 777, 1024, 1025, 1100, 1536) * 5, *(2048, 2049, 2500) * 5, *(4096, 4097, 5000) * 3]
        lengths += [8191, 8192, 8200, 16385]
        pins: list[Row] = []
        for dtype in self.factors["dtype"].members:
            families = ("same-sign", "gaussian", "sink", "flat")
            pins += [{"length": 8192 + 64, "family": family, "dtype": dtype, "pass": "fwd"} for family in families]
        for family, dtype in (("coherent", "bf16"), ("coherent", "fp16"), ("gaussian", "fp32"), ("edges", "bf16")):
            pins += [{"length": 8200, "family": family, "dtype": self._first("dtype", dtype), "pass": self._backward}]
        for length, family, dtype in ((33000, "edges", "fp32"), (70001, "same-sign", "bf16"), (70001, "flat", "fp16")):
            pins += [{"length": length, "family": family, "dtype": self._first("dtype", dtype), "pass": "fwd"}]
        for more in pins:
            more |= self._smallest(32)
        return self._lopsided(lengths, _FEW_QUERIES, pins)

    def _many_queries(self) -> Iterator[Row]:
        lengths = [*(600, 1024, 1025, 1300) * 3, *(2048, 2049) * 2, 4097, 4100]
        pins: list[Row] = []
        for dtype, family in itertools.product(self.factors["dtype"].members, ("coherent", "gaussian")):
            length = 8200 if family == "coherent" else 4200
            pins += [{"length": length, "family": family, "dtype": dtype, "pass": self._backward}]
        pins += [{"length": 66000, "family": "gaussian", "pass": self._backward if self.on_gpu else "fwd"}]
        for more in pins:
            more |= {**self._smallest(16), "causal": self._first("causal", False)}
        return self._lopsided(lengths, _FEW_KEYS, pins)

    def _smallest(self, least_dim: int) -> Row:
        dims = min(self.factors["dims"].members, key=lambda dims: (dims[0] != dims[1], dims[0] < least_dim, dims))
        least = {"batch": min(self.factors["batch"].members), "heads": min(self.factors["heads"].members), "dims": dims}
        return {} if self.on_gpu else least

    def _long(self) -> Iterator[Row]:
        causal, grouped = self._first("causal", True), self._first("heads", (2, 1))
        for length in (520, 577, 640, 700, 769, 1024, 1025, 1100) * (3 if self.on_gpu else 1):
            yield self._row({"length": self._length(length), "probe": None}, room=3)
        wishes: list[Row] = [
            {"length": 1030, "causal": causal, "pass": self._backward, "heads": grouped},
            {"length": 1090, "causal": self._first("causal", False), "pass": self._backward},
            {"length": 1200, "window": self._first("window", "sliding"), "pass": self._backward},
            {"length": 2100, "causal": causal, "pass": self._backward, "dtype": self._first("dtype", "fp16")},
            {"length": 4170, "causal": causal, "pass": "fwd", "dtype": self._first("dtype", "bf16")},
        ]
        if self.on_gpu:
            wishes += [{"length": length, "causal": causal, "pass": self._backward} for length in (4096, 8200)]
        if self.factors["relation"].members == ["equal"]:
            # There is no cheaper way to give this kernel many keys.
            wishes += [{"length": 4096, "pass": "fwd", "family": "same-sign", "dtype": self._first("dtype", "bf16")}]
        for wish in wishes:
            pins = {**_PLAIN, **self._smallest(32), "family": "gaussian", "relation": self._first("relation"), **wish}
            yield self._row({**pins, "length": self._length(wish["length"]), "shorter": 128}, room=3, density=0)

    def _full_gpu(self) -> Iterator[Row]:
        """More tiles than the GPU can run at once, over and over: where races show."""
        for length, pass_ in itertools.product((512, 1000, 2049) * self.on_gpu, ("fwd", self._backward) * 2):
            pins = {"batch": 4, "heads": (16, 4 if length == 1000 and self._takes("heads", (8, 2)) else 16)}
            pins |= {"length": self._length(length), "pass": pass_, "family": "gaussian", "probe": "repeat"}
            yield self._row({**pins, "relation": self._first("relation")}, density=0.1)

    def _far(self) -> Iterator[Row]:
        if "strides" not in self.info.features:
            return
        pins = {**_PLAIN, "batch": 4, "heads": (4, 4), "length": self._length(40), "relation": self._first("relation")}
        pins |= {"dtype": self._first("dtype"), "dims": self._first("dims"), "family": "gaussian"}
        forms = [self._first("form", form) for form in (("packed", "mixed"), ("cache", "mixed"), ("paged", 16))]
        wishes: list[Row] = [{tensor: layout, "pass": "fwd"} for layout in FAR_LAYOUTS for tensor in ("q", "k", "v")]
        for form in (form for form in forms if form[0] != "dense"):
            layout = "far-rows" if form[0] == "packed" else "far-batch"
            wishes += [{"form": form, "q": layout, "k": layout, "v": layout, "pass": "fwd"}]
        for layout in FAR_LAYOUTS if self._backward != "fwd" else ():
            wishes += [{"dout": layout, "pass": "fwd+bwd"}, dict.fromkeys(LAYOUT_FACTORS, layout) | {"pass": "fwd+bwd"}]
        for wish in wishes:
            if not clashes({**pins, **wish}):
                yield self._row({**pins, **wish}, density=0)

    def _grid(self, axis: str) -> Iterator[Row]:
        """Two small rows come first, to learn how long the large ones will take."""
        pins = {**_PLAIN, "batch": 1, "heads": (1, 1), "family": "gaussian", "relation": self._first("relation")}
        pins |= {"length": self._first("length", 2, *sorted(self.factors["length"].members))}
        pins |= {"dims": self._first("dims", *([] if self.on_gpu else [(8, 8), (16, 16), (32, 32)]))}
        for count, pass_ in dict.fromkeys([(520, "fwd"), (1030, "fwd"), (65540, "fwd"), (65540, self._backward)]):
            row = self._row({**pins, axis: count if axis == "batch" else (count, count), "pass": pass_}, density=0)
            if work_of(row) <= self._most / (1 if pass_ == "fwd" else 4):
                yield row
            elif count > 65535:
                self.notes.append(f"Not run: {pass_} with {axis} over 65,535, too large at the sizes that it takes.")
