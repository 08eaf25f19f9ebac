"""Writes the wgmma wrappers that wgmma.cuh declares: inline PTX must list every accumulator register."""

import itertools
from collections.abc import Iterable

PANEL_COLUMNS = 64
"""Matrices lie in shared memory in panels of this many columns: see wgmma.cuh."""


def count_panels(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS)


def forward_widths(block_keys: int, value_dim: int, *, ones_panel: bool) -> set[int]:
    """The widths of the products in products.cuh. The row sum adds eight columns to V, or to its first panel."""
    with_row_sum = {value_dim + 8} if ones_panel else set()
    return {block_keys, value_dim, PANEL_COLUMNS + 8, value_dim - PANEL_COLUMNS, *with_row_sum} - {0}


def _wrapper(
    name: str,
    width: int,
    dtype: str,
    *,
    a_in_registers: bool,
    transposed_a: bool = False,
    transposed_b: bool = False,
    sums: str = "f32",
) -> str:
    count, c_type, constraint = (width // 2, "float", "f") if sums == "f32" else (width // 4, "u32", "r")
    a_operands = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a.bits())']
    slots = [f"%{i}" for i in range(count + len(a_operands) + 2)]
    d, a, (b, add) = ", ".join(slots[:count]), ", ".join(slots[count:-2]), slots[-2:]
    # After the signs of a and b comes a transposition flag for each 16-bit operand in shared memory.
    a, transposed = (f"{{{a}}}", [transposed_b]) if a_in_registers else (a, [transposed_a, transposed_b])
    depth, flags = (32, "") if dtype == "e4m3" else (16, "".join(f", {int(flag)}" for flag in transposed))
    outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    a_type = "const u32*" if a_in_registers else "Descriptor"
    return f"""
  static DEVICE void {name}({c_type}* d, {a_type} a, Descriptor b, bool add) {{
    asm volatile("{{ .reg .pred add; setp.ne.u32 add, {add}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{sums}.{dtype}.{dtype} "
                 "{{{d}}}, {a}, {b}, add, 1, 1{flags}; }}"
                 : {outputs}
                 : {", ".join(a_operands)}, "l"(b.bits()), "r"(u32(add)));
  }}"""


def wgmma_header(widths: Iterable[int], *, bf16: bool) -> str:
    dtype = "bf16" if bf16 else "f16"
    return "".join(
        f"template <> struct Wgmma<{width}> {{"
        + _wrapper("mma_nt", width, dtype, a_in_registers=False)
        + _wrapper("mma_nt", width, dtype, a_in_registers=True)
        + _wrapper("mma_nt_bf16", width, "bf16", a_in_registers=True)
        + _wrapper("mma_nn", width, dtype, a_in_registers=False, transposed_b=True)
        + _wrapper("mma_nn", width, dtype, a_in_registers=True, transposed_b=True)
        + "\n};\n"
        for width in sorted(set(widths))
    )


def transposed_header(width: int, *, bf16: bool) -> str:
    """Transposed::mma_tn(d, a, b, add), for an `a` stored as 16 x 64 and a `b` stored as 16 x width."""
    mma = _wrapper(
        "mma_tn", width, "bf16" if bf16 else "f16", a_in_registers=False, transposed_a=True, transposed_b=True
    )
    return f"struct Transposed {{{mma}\n}};\n"


def fp8_header(widths: Iterable[int]) -> str:
    """Only mma_nt, since FP8 can't be transposed. It is 32 deep, and d is floats or pairs of fp16."""
    forms = list(itertools.product((False, True), ("f32", "f16")))
    return "".join(
        f"template <> struct Wgmma<{width}> {{"
        + "".join(_wrapper("mma_nt", width, "e4m3", a_in_registers=rs, sums=sums) for rs, sums in forms)
        + "\n};\n"
        for width in sorted(set(widths))
    )
