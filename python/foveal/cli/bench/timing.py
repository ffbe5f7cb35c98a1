"""The ways to time a call. All give milliseconds."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from foveal.cli.bench.holder import holding, pause

WARM_UP_CALLS = 3
IDLE_SECONDS = 0.15  # A GPU slows down under unbroken load, so every run starts from rest.
TIMED_CALLS = 15
RUNS = 2
QUICK_CALLS = 3  # in one run, after one warm-up call and a fifth of the rest
LONGEST_PAUSE_SECONDS = 0.03
SUSTAINED_SECONDS = 3.0
HOST_CALLS = 200  # Few enough that the GPU's launch queue never fills.
HOST_RUNS = 10
LONGEST_SLOWDOWN = 20  # Held SMs are given back once the calls have taken this many times their idle time.

Call = Callable[[], object]

_is_quick = ContextVar("is_quick", default=False)


@contextmanager
def method(*, quick: bool) -> Iterator[None]:
    """Chooses how long `steady_ms` and `sustained_ms` take."""
    token = _is_quick.set(quick)
    try:
        yield
    finally:
        _is_quick.reset(token)


def synchronize(device: torch.device) -> None:
    """Waits for the current stream alone, because another may be holding SMs."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def wall_ms(call: Call, device: torch.device) -> float:
    """One call by the wall clock, until the device has finished it."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3


def steady_ms(call: Call, device: torch.device) -> float:
    """The median of consecutive calls, in the fastest of a few runs."""
    runs, warm_ups, calls, idle = RUNS, WARM_UP_CALLS, TIMED_CALLS, IDLE_SECONDS
    if _is_quick.get():
        runs, warm_ups, calls, idle = 1, 1, QUICK_CALLS, IDLE_SECONDS / 5
    medians = []
    for _ in range(runs):
        start = time.perf_counter()
        for _ in range(warm_ups):
            call()
        host_seconds = (time.perf_counter() - start) / warm_ups
        synchronize(device)
        time.sleep(idle)
        if device.type == "cuda":
            pause(min(2 * calls * host_seconds, LONGEST_PAUSE_SECONDS), device)
            times = _event_ms([call] * calls)
        else:
            times = [wall_ms(call, device) for _ in range(calls)]
        medians.append(statistics.median(times))
    return min(medians)


def sustained_ms(calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    """The median of each of some calls that follow one another, once they have run for seconds on end."""
    steps = list(calls.values()) * TIMED_CALLS
    end = time.perf_counter() + SUSTAINED_SECONDS / (3 if _is_quick.get() else 1)
    while True:
        times = _event_ms(steps) if device.type == "cuda" else [wall_ms(call, device) for call in steps]
        if time.perf_counter() >= end:
            return {name: statistics.median(times[i :: len(calls)]) for i, name in enumerate(calls)}


def busy_ms(call: Call, device: torch.device, sms: int, idle_ms: float) -> float:
    """The same while another kernel holds `sms` SMs. The call has run before, and took `idle_ms`."""
    calls_seconds = RUNS * (WARM_UP_CALLS + TIMED_CALLS) * idle_ms / 1e3
    with holding(sms, device, limit_seconds=2 + RUNS * IDLE_SECONDS + LONGEST_SLOWDOWN * calls_seconds):
        return steady_ms(call, device)


def step_ms(calls: Mapping[str, Call], steps: int, device: torch.device) -> dict[str, float]:
    """The median of each of some long calls that must follow one another, and have run once already."""
    time.sleep(IDLE_SECONDS)
    times = [{name: wall_ms(call, device) for name, call in calls.items()} for _ in range(steps)]
    return {name: statistics.median(step[name] for step in times) for name in calls}


def host_ms(call: Call, device: torch.device) -> float:
    """How long a call holds the calling thread, without waiting for the device."""
    means = []
    for _ in range(HOST_RUNS):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        means.append((time.perf_counter() - start) * 1e3 / HOST_CALLS)
    return min(means)


def _event_ms(calls: list[Call]) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
    for call, (start, end) in zip(calls, events, strict=True):
        start.record()
        call()
        end.record()
    torch.cuda.current_stream().synchronize()
    return [start.elapsed_time(end) for start, end in events]
