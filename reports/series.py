"""Cases that differ only in length, which one chart or one table can show."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from attnbench.case import Case
from attnbench.reports.text import length

# With so few queries, a kernel's time goes on reading the keys and values.
_DECODE_QUERIES = 16


@dataclass(frozen=True, eq=False)
class Series:
    label: str
    # By case id, shortest first. No two have the same number of keys.
    cases: dict[str, Case]
    is_decode: bool


def split_series(cases: Mapping[str, Case]) -> list[Series]:
    families: list[list[str]] = []
    for family in _split(cases, lambda case_id: _all_but_size(cases[case_id])):
        # Grids hold either the batch or the number of tokens constant as the length grows.
        ways = [
            [family],
            _split(family, lambda case_id: cases[case_id].problem.batch),
            _split(family, lambda case_id: cases[case_id].problem.batch * cases[case_id].problem.seq_k),
            [[case_id] for case_id in family],
        ]
        usable = (way for way in ways if all(len({cases[c].problem.seq_k for c in part}) == len(part) for part in way))
        fewest = min(usable, key=len)
        families.extend(fewest)
    name_seed = len({case.inputs.seed for case in cases.values()}) > 1
    return [_series({case_id: cases[case_id] for case_id in family}, name_seed) for family in families]


def _split(case_ids: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    parts: dict[Hashable, list[str]] = {}
    for case_id in case_ids:
        parts.setdefault(key(case_id), []).append(case_id)
    return list(parts.values())


def _all_but_size(case: Case) -> Hashable:
    problem = case.problem
    queries = None if problem.seq_q == problem.seq_k else problem.seq_q
    rest = (value for name, value in problem if name not in ("batch", "seq_q", "seq_k"))
    return (*rest, queries, case.pass_, case.inputs, case.probe)


def _series(cases: dict[str, Case], name_seed: bool) -> Series:
    ordered = dict(sorted(cases.items(), key=lambda item: item[1].problem.seq_k))
    case = next(iter(ordered.values()))
    problem = case.problem
    batches = {other.problem.batch for other in cases.values()}
    tokens = {other.problem.batch * other.problem.seq_k for other in cases.values()}
    batch = f"batch {min(batches)} to {max(batches)}"
    if len(batches) == 1:
        batch = f"batch {problem.batch}"
    elif len(tokens) == 1:
        batch = f"{length(min(tokens))} tokens a batch"
    parts = (
        f"{case.pass_} {problem.dtype}",
        f"dim {problem.head_dim}",
        "causal" if problem.causal else "full",
        f"heads {problem.heads}/{problem.kv_heads}" if problem.group > 1 else f"heads {problem.heads}",
        batch,
        f"queries {length(problem.seq_q)}" if problem.seq_q != problem.seq_k else "",
        problem.options,
        case.inputs.label if case.inputs.label != "gaussian" else "",
        f"seed {case.inputs.seed}" if name_seed else "",
        case.probe,
    )
    is_decode = problem.seq_q <= _DECODE_QUERIES and problem.seq_q < problem.seq_k
    return Series(", ".join(filter(None, parts)), ordered, is_decode)
