"""`attnbench verify`: run the suite on one kernel, save its distinct failures, and compare with a baseline."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from attnbench.cases.case import Case
from attnbench.cases.inputs.names import is_far
from attnbench.errors import Exit, UsageError
from attnbench.kernels.registry import KernelSpec
from attnbench.store.records import FINDINGS, Result
from attnbench.suites import triage
from attnbench.suites.job import OTHER_CONVENTION, DeviceRunner, Job, Outcome, Settings, exit_status, new_folder
from attnbench.suites.verify import coverage
from attnbench.suites.verify.attempts import Attempts, Checked, GaveUp
from attnbench.suites.verify.baseline import Baseline, compare
from attnbench.suites.verify.factors import dtypes_for
from attnbench.suites.verify.properties import PROPERTIES, measure_properties
from attnbench.suites.verify.quick_clock import QuickClock
from attnbench.suites.verify.session import Session
from attnbench.worker.pool import WorkerPool, usual_workers
from attnbench.worker.runner import may_not_recur, more_runners

_SAVED_FAILURES = 5
# How many failures are diagnosed as they come, and at most as many again at the end.
_DIAGNOSES, _QUICK_DIAGNOSES = 12, 3
# --quick repeats this many of a baseline's failures, by which to recognise its faults on other cases.
_QUICK_KNOWN_FAILURES = 40


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    dtypes: Sequence[str] | None = None
    baseline: Baseline | None = None
    workers: int | None = None
    quick: bool = False
    fail_fast: bool = False
    # Features and dtypes that must be tested, and properties that must hold.
    required: Sequence[str] = ()


def verify(spec: KernelSpec, settings: Settings, options: VerifyOptions) -> Outcome:
    baseline = options.baseline
    with Job("verify", settings, new_folder("verify", spec.name)) as job:
        device = job.open([spec])
        info, device_type = device.runners[0].info, device.environment.device_type
        if not dtypes_for(info, options.dtypes):
            raise UsageError(f"{info.name} takes only {', '.join(info.dtypes or ('no dtype',))}.")
        if baseline is not None and baseline.device_type != device_type:
            raise UsageError(f"The baseline ran on {baseline.device_type}, and this is {device_type}.")
        device.begin()
        results: dict[Case, Result] = {}
        diagnoser = triage.Diagnoser(
            results,
            lambda case: device.runners[0].check(case, shares_device=is_far(case), diagnose=True),
            _QUICK_DIAGNOSES if options.quick else _DIAGNOSES,
        )
        try:
            clock = QuickClock(device_type)
            _run_suite(job, device, options, results, diagnoser, clock)
            for case, result in () if clock.is_up else diagnoser.simplest():
                results[case] = result
                device.record(case, result, is_step=False)
            wanted = [name for name in PROPERTIES if not options.quick or name in options.required]
            # --quick may have run out of time, but what is required must still be measured.
            if wanted and (options.quick or not job.stopped):
                _add_properties(job, device, wanted, results)
        except KeyboardInterrupt:
            _save_failures(device, options, results, scripts=False)
            raise
        is_urgent = options.quick or OTHER_CONVENTION in device.start.notes
        _save_failures(device, options, results, scripts=not is_urgent)
        _conclude(job, device, options, results)
    return job.outcome()


def _run_suite(
    job: Job,
    device: DeviceRunner,
    options: VerifyOptions,
    results: dict[Case, Result],
    diagnoser: triage.Diagnoser,
    clock: QuickClock,
) -> None:
    """Fills `results` as it goes, so that they outlive an interrupt."""
    baseline = options.baseline
    with more_runners(device.runners[0], (options.workers or usual_workers(device.environment)) - 1) as others:
        for case, result in _check_all(job, device, WorkerPool(others), options):
            results[case] = result = diagnoser.if_new(case, result)
            # If the very first case crashes, the kernel may only lack its dtype, which the next case changes.
            may_be_dtype = result.status == "crashed" and len(results) == 1 and not options.fail_fast
            may_be_convention = baseline is None and result.status in ("wrong", "crashed") and not may_be_dtype
            is_convention = may_be_convention and device.check_convention(device.runners[0], case)
            device.record(case, result)
            # Only the whole run can tell whether a failure on a case that the baseline lacks is a known fault.
            is_new = baseline is None or (case in baseline.results and not baseline.knows(case, result))
            if is_convention:
                job.stop(OTHER_CONVENTION)
            elif options.fail_fast and result.status in FINDINGS and is_new:
                job.stop("Stopped at the first finding, as --fail-fast asks.")
            elif options.quick and clock.is_up_after(result):
                job.stop(f"--quick stopped after {clock.elapsed_s:.0f} s, before the end of its cases.")
            if job.stopped:
                return
    if results and all(result.status == "unsupported" for result in results.values()):
        device.check_convention(device.runners[0], next(iter(results)))


def _check_all(job: Job, device: DeviceRunner, pool: WorkerPool, options: VerifyOptions) -> Iterator[Checked]:
    (runner,), observer, baseline = device.runners, job.observer, options.baseline

    def check(case: Case) -> Result:
        observer.working_on(case.label)
        if (result := pool.result_of(case)) is not None:
            return result
        result = runner.check(case, shares_device=is_far(case), diagnose=may_not_recur(case))
        if (result.status == "oom" or not runner.worker.running) and pool.running:
            pool.stop()
            if result.status == "oom":
                return runner.check(case, shares_device=is_far(case), diagnose=may_not_recur(case))
        return result

    attempts = Attempts(check, lost=lambda: not runner.worker.running)
    session = Session(
        runner.info,
        device.environment.device_type,
        options.dtypes,
        attempts,
        seed=job.settings.seed,
        quick=options.quick,
        observer=observer,
        pool=pool,
    )
    covered = baseline.covered(options.dtypes) if baseline else []
    if baseline and (options.quick or options.fail_fast):
        # These runs may end early, so the known failures come first: they show what the known faults look like today.
        observer.begin("The baseline's known failures", None)
        with suppress(GaveUp):
            for case in [case for case in covered if baseline.results[case].status == "wrong"][:_QUICK_KNOWN_FAILURES]:
                yield from attempts.run(case)
    for checked in session.run():
        if session.planned != device.start.planned:
            device.update(planned=session.planned)
        yield checked
    device.note(*session.notes)
    if session.gave_up:
        job.stop()
    elif not options.quick and (left := [case for case in covered if case not in attempts.results]):
        observer.begin("The baseline's other cases", len(left))
        with suppress(GaveUp):
            for case in left:
                yield from attempts.run(case)


def _add_properties(job: Job, device: DeviceRunner, wanted: Sequence[str], results: dict[Case, Result]) -> None:
    if any(result.status == "ok" for result in results.values()):
        job.observer.begin("Properties", None)
        device.update(properties=measure_properties(device.runners[0], device.environment.device_type, results, wanted))


def _save_failures(device: DeviceRunner, options: VerifyOptions, results: dict[Case, Result], *, scripts: bool) -> None:
    candidates = compare(options.baseline, results, options.dtypes).new if options.baseline else results
    for case in triage.worth_saving(results, candidates, _SAVED_FAILURES):
        device.record(case, device.save(device.runners[0], case, results[case], script=scripts), is_step=False)


def _conclude(job: Job, device: DeviceRunner, options: VerifyOptions, results: dict[Case, Result]) -> None:
    job.status = exit_status(results.values())
    job.remarks += triage.hints(results)
    if job.status == Exit.CLEAN:
        job.remarks += coverage.describe_pass(device.runners[0].info, results, quick=options.quick)
    if options.baseline is not None:
        is_complete = not (options.quick or (options.fail_fast and job.stopped))
        changes = compare(options.baseline, results, options.dtypes, complete=is_complete)
        job.remarks += changes.lines(options.baseline, results)
        job.status = Exit.FINDING if changes.regressed else Exit.CLEAN if job.status == Exit.FINDING else job.status
    if job.status != Exit.USAGE and (unmet := coverage.unmet(options.required, device.start, results)):
        job.remarks += unmet
        job.status = Exit.FINDING
