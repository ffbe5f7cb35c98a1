"""Checks and times the chosen cases, and prints each row as it is measured."""

import datetime
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import foveal
from foveal.cli.bench import table, timing
from foveal.cli.bench.accuracy import TOLERANCE
from foveal.cli.bench.case import Case, Checker, Implementation, Passes, Tensors, working_dtype
from foveal.cli.bench.plan import Suite
from foveal.cli.bench.results import CaseResult, Measurement, Report, SuiteResult
from foveal.cli.common import describe_device


def new_report(device: torch.device, quick: bool = False) -> Report:
    versions = {"foveal": foveal.__version__, "PyTorch": str(torch.__version__)}
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        versions["foveal"] += f" ({foveal.runtime.gpu_backend(10 * major + minor)} back end)"
        if cudnn := torch.backends.cudnn.version():
            versions["cuDNN"] = f"{cudnn // 10000}.{cudnn // 100 % 100}"
    return Report(describe_device(device), datetime.date.today().isoformat(), versions, quick=quick)


def run(suites: Sequence[Suite], device: torch.device, report: Report, *, check: bool = True) -> None:
    """Adds to `report` as it goes."""
    print(report.setting)
    for suite in suites:
        results = SuiteResult(suite.name, suite.title, held_sms=list(next(iter(suite.cases)).held_sms))
        report.suites.append(results)
        layout = table.layout((case.name for case in suite.cases), results.held_sms)
        print(f"\n{suite.title}\n\n{layout.head()}", flush=True)
        with ThreadPoolExecutor() as threads:  # An error shows again when its case is measured.
            for case in suite.cases:
                threads.submit(case.compile, device)
        for case, implementations in suite.cases.items():
            result = CaseResult(case.name, case.description(), case.operations())
            results.cases.append(result)
            torch.manual_seed(0)
            inputs = case.inputs(device)
            checker = case.checker(inputs) if check else None
            for implementation in implementations:
                with timing.method(quick=report.quick):
                    measurement = measure(case, implementation, inputs, checker, device)
                result.measurements.append(measurement)
                print(
                    layout.row(table.cells(result, measurement, results.held_sms)),
                    measurement.reason,
                    flush=True,
                )
                # After a fault on the GPU nothing more can run in this process: let it end the run.
                timing.synchronize(device)
            del inputs, checker
        if summary := table.summary(results):
            print(f"\n{summary}", flush=True)


def measure(
    case: Case, implementation: Implementation, inputs: Tensors, checker: Checker | None, device: torch.device
) -> Measurement:
    measurement = Measurement(implementation.name)
    try:
        passes = implementation.bind(inputs)
        results, measurement.extra_bytes = _run_once(passes, device)
        if measurement.extra_bytes is not None:
            measurement.peak_bytes = measurement.extra_bytes + _bytes(inputs) + _bytes(results)
        if checker:
            errors = checker(results)
            tolerance = TOLERANCE[working_dtype(device)]
            if wrong := [
                f"{name} is off by {error:.2g}" for name, error in errors.items() if not error <= tolerance
            ]:
                return Measurement(implementation.name, "wrong", ", ".join(wrong))
            measurement.error = max(errors.values())
        del results
        timed = {direction: call for direction, call in passes.items() if direction in implementation.timed}
        measurement.milliseconds = case.time(timed, device)
        if case.held_sms:
            for direction, idle_ms in measurement.milliseconds.items():
                measurement.busy_milliseconds[direction] = [
                    timing.busy_ms(timed[direction], device, sms, idle_ms) for sms in case.held_sms
                ]
    except Exception as error:  # Every library has its own way to turn a case down.
        reason = f"{type(error).__name__}: {error}".strip()
        if measurement.is_ours:
            return Measurement(implementation.name, "failed", reason)
        return Measurement(implementation.name, "refused", reason.splitlines()[0])
    return measurement


def _run_once(passes: Passes, device: torch.device) -> tuple[Tensors, int | None]:
    """The results of all passes, and on a GPU the peak memory that they took beyond those results."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    results: Tensors = {}
    for call in passes.values():
        results.update(call())
    if not on_gpu:
        return results, None
    peak = torch.cuda.max_memory_allocated(device) - before
    return results, max(0, peak - _bytes(results))


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
