from collections import Counter

import pytest
import torch

from attnbench.store.records import FINDINGS
from zoo import FAULTS, KINDS
from zoo.trials import cases_on, trial


def first_catch(fault, device):
    tried = (case for case in cases_on(device.type) if fault.where(case))
    return next(
        ((case, result) for case in tried if (result := trial(fault.target, case, device)).status in FINDINGS), None
    )


# These show only on the suite's largest cases, which take seconds each.
SLOW = {
    "batch_wraps_at_16_bits",
    "cache_lengths_are_16_bit",
    "dk_accumulates_in_16_bits",
    "dq_accumulates_in_16_bits",
    "heads_past_the_grid_are_skipped",
    "key_offsets_are_16_bit",
    "late_causal_rows_miss_their_own_key",
    "long_alibi_distances_are_rounded_to_bf16",
    "long_decode_drops_one_split_in_the_middle",
    "only_256_splits_are_merged",
    "row_index_is_a_short",
    "schedule_holds_1024_sequences",
}


def marks_of(fault):
    return [pytest.mark.gpu] * fault.gpu + [pytest.mark.stress] * (fault.name in SLOW)


@pytest.mark.parametrize("fault", [pytest.param(one, id=name, marks=marks_of(one)) for name, one in FAULTS.items()])
def test_the_suite_catches(fault):
    device = torch.device("cuda", 0) if fault.gpu else torch.device("cpu")
    catch = first_catch(fault, device)
    assert catch is not None
    case, result = catch
    assert result.status == "wrong", result
    # Otherwise the catch might be a false alarm on the code that all faults share.
    control = trial("zoo.base:sound", case, device)
    # A race may show in the plain call of a case whose options no CUDA graph can capture.
    if case.probe == "graph" and control.status == "unsupported":
        control = trial("zoo.base:sound", case.but(probe=None), device)
    assert control.status == "ok", control.reason
    if fault.gradient_only:
        assert trial(fault.target, case.but(pass_="fwd", probe=None), device).status not in FINDINGS


def test_the_zoo_has_every_kind():
    assert set(KINDS) == {fault.kind for fault in FAULTS.values()}
    assert min(Counter(fault.kind for fault in FAULTS.values()).values()) >= 3
    assert sum(fault.gradient_only for fault in FAULTS.values()) >= 10
