"""The decode kernel has the portable kernel's switches, and its loop over keys."""

from dataclasses import dataclass
from typing import ClassVar

from attnbench.impls.tensorized.build import sources
from attnbench.impls.tensorized.portable.variant import Variant


@dataclass(frozen=True, kw_only=True)
class DecodeVariant(Variant):
    package: ClassVar[str] = "attnbench.impls.tensorized.decode"
    main: ClassVar[str] = "decode.cu"
    kernel: ClassVar[str] = "tensorized_decode"

    @property
    def part_bytes(self) -> int:
        """One row's unfinished result, as in cuda/merge.cuh."""
        return 4 * self.dim + 32

    @property
    def shared_bytes(self) -> int:
        """The warps' parts take the place of the keys and values."""
        return max(super().shared_bytes, self.key_warps * self.tile_rows * self.part_bytes)

    def headers(self) -> dict[str, str]:
        portable = {name: text for name, text in sources(Variant(dim=self.dim)).items() if name.endswith(".cuh")}
        return portable | super().headers()
