"""Writes the wgmma wrappers that cuda/wgmma.cuh declares: inline PTX must list every accumulator register."""

from collections.abc import Iterable


def _wrapper(
    name: str, width: int, dtype: str, *, a_in_registers: bool, transposed_a: bool = False, transposed_b: bool = False
) -> str:
    count = width // 2
    a_operands = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a.bits())']
    slots = [f"%{i}" for i in range(count + len(a_operands) + 2)]
    d, a, (b, add) = ", ".join(slots[:count]), ", ".join(slots[count:-2]), slots[-2:]
    # After the signs of a and b comes a transposition flag for each operand in shared memory.
    a, flags = (f"{{{a}}}", "1, 1") if a_in_registers else (a, f"1, 1, {int(transposed_a)}")
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""
  static DEVICE void {name}(float* d, {"const u32*" if a_in_registers else "Operand"} a, Operand b, bool add) {{
    asm volatile("{{ .reg .pred add; setp.ne.u32 add, {add}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} "
                 "{{{d}}}, {a}, {b}, add, {flags}, {int(transposed_b)}; }}"
                 : {outputs}
                 : {", ".join(a_operands)}, "l"(b.bits()), "r"(u32(add)));
  }}"""


def widths_header(widths: Iterable[int], *, bf16: bool) -> str:
    dtype = "bf16" if bf16 else "f16"
    return "".join(
        f"template <> struct Width<{width}> {{"
        + _wrapper("mma_nt", width, dtype, a_in_registers=False)
        + _wrapper("mma_nt", width, dtype, a_in_registers=True)
        + _wrapper("mma_nt_bf16", width, "bf16", a_in_registers=True)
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
