"""Run one kernel on one case, in this process, and judge what it returns."""

import torch

from attnbench.call import BadResult, Call
from attnbench.case import Case
from attnbench.device import synchronize
from attnbench.failures import result_of_error
from attnbench.inputs.values import make_values
from attnbench.kernel import Kernel
from attnbench.oracle.verdict import judge
from attnbench.records import Result
from attnbench.worker.stage import kernel_stage


def run_trial(kernel: Kernel, case: Case, device: torch.device) -> Result:
    name = kernel.info.name
    if reason := kernel.info.cannot_take(case):
        return Result(impl=name, status="unsupported", reason=reason)
    values = make_values(case, device)
    call = Call(kernel, case, values)
    try:
        with kernel_stage(name):
            returned = call.forward()
            gradients = call.backward(returned) if case.backward else ()
            synchronize(device)
        outputs = call.outputs(returned, gradients)
    except BadResult as error:
        return Result(impl=name, status="wrong", reason=str(error))
    except (Exception, SystemExit) as error:
        return result_of_error(name, error, may_decline=not kernel.promises(case))
    verdict = judge(case.problem, values, outputs, precision=kernel.declaration.precision)
    return Result(
        impl=name,
        status="ok" if verdict.ok else "wrong",
        reason=verdict.reason,
        accuracy=verdict.accuracy,
        diagnosis=verdict.diagnosis,
    )
