"""A seeded sample of `nox -s mutation`."""

import math
import random
from importlib import resources

import cuda_mutation
import mutation
from mutants import cuda_mutants


def test_verify_catches_each_sampled_mutant_that_is_not_equivalent():
    subject = mutation.TorchSubject("forward", most_size=2.5e4)
    sample = random.Random(0).sample(subject.mutants(), 12)
    outcomes = dict(mutation.in_forks(subject.test, sample, jobs=1, deadline=math.inf))
    missed = [
        one.key for one in sample if outcomes[one].status not in ("caught", "void") and not mutation.reason_for(one)
    ]
    assert missed == []
    assert sum(outcome.status == "caught" for outcome in outcomes.values()) >= 4


def test_each_cuda_mutant_changes_one_line():
    path = cuda_mutation.FILES[0]
    source = resources.files("attnbench.impls").joinpath("tensorized", path).read_text()
    mutants = cuda_mutants(source, path)
    assert len(mutants) > 50
    for mutant in mutants:
        pairs = zip(source.splitlines(), mutant.source.splitlines(), strict=True)
        assert [number for number, (old, new) in enumerate(pairs, 1) if old != new] == [mutant.line]
