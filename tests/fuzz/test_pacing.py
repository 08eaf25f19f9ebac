from attnbench.cases.case import Case
from attnbench.cases.problem import Problem
from attnbench.store.records import Result
from attnbench.suites.fuzz.pacing import PacedRunner


def test_a_huge_ragged_batch_is_timed_on_its_first_sequences():
    lengths, tried = (1, 2) * 32768, []
    problem = Problem(batch=len(lengths), heads=1, seq_q=2, head_dim=8, dtype="bf16", q_lens=lengths, k_lens=lengths)
    runner = PacedRunner(None, load_s=0)
    runner.check = lambda case: tried.append(case.problem) or Result(impl="mine", status="ok", first_call_ms=1)
    assert runner.affords(Case(problem=problem))
    assert tried[0].q_lens == tried[0].k_lens == lengths[:512]
