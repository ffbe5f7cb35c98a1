"""The results as a table."""

import statistics
from collections.abc import Iterable, Sequence

from foveal.cli.bench.results import BOTH, PASSES, CaseResult, Measurement, Report, SuiteResult
from foveal.cli.common import Table, count, format_bytes

LEGEND = (
    "*Ratio* is foveal's time over the peer's: below 1, foveal is faster. *Scratch* is the peak GPU "
    "memory beyond inputs and results, and *Peak* includes them. *Error* is relative to the exact result. "
    "`-det` is deterministic."
)
BUSY_LEGEND = (
    "Each time is that of an idle GPU. The columns after it say how many times as long the pass takes while "
    "a kernel on another stream holds that many SMs. With one SM held, foveal's limit is 1.25."
)


def layout(case_names: Iterable[str], held_sms: Sequence[int]) -> Table:
    names = [("Case", max(map(len, case_names), default=0)), ("Implementation", 0)]
    if held_sms:
        slowdowns = [(f"{count(sms, 'SM')} held", 0) for sms in held_sms]
        return Table([*names, ("Forward", 8), *slowdowns, ("Backward", 8), *slowdowns], len(names))
    times = [("Forward", 8), ("TFLOP/s", 0), ("Backward", 8), ("TFLOP/s", 0), ("Total", 8), ("Ratio", 0)]
    return Table([*names, *times, ("Scratch", 10), ("Peak", 10), ("Error", 7)], text_columns=len(names))


def cells(case: CaseResult, measurement: Measurement, held_sms: Sequence[int]) -> list[str]:
    row = [case.name, measurement.implementation]
    if measurement.status != "ok":
        return [*row, measurement.status]
    if held_sms:
        for direction in PASSES:
            idle, busy = measurement.time(direction), measurement.busy_milliseconds.get(direction, [])
            row.append(format_time(idle))
            row += [f"{time / idle:.2f}" for time in busy] if idle else [""] * len(held_sms)
        return row
    for direction in PASSES:
        rate = case.teraflops(measurement, direction)
        row.append(format_time(measurement.time(direction)))
        row.append("" if rate is None else three_digits(rate))
    ratio = case.our_ratio(measurement)
    return [
        *row,
        format_time(measurement.time(BOTH)),
        "" if ratio is None else f"{ratio:.2f}",
        *(
            "" if size is None else format_bytes(size)
            for size in (measurement.extra_bytes, measurement.peak_bytes)
        ),
        "" if measurement.error is None else f"{measurement.error:.1e}",
    ]


def summary(suite: SuiteResult) -> str:
    """It is empty unless several cases have a peer."""
    ratios = {case.name: ratio for case in suite.cases if (ratio := case.ratio_to_best())}
    if len(ratios) < 2:
        return ""
    worst = max(ratios, key=ratios.__getitem__)
    return (
        f"Ratio to the fastest peer, over {len(ratios)} of {len(suite.cases)} cases: geometric mean "
        f"{statistics.geometric_mean(ratios.values()):.2f}, worst {ratios[worst]:.2f} (`{worst}`)."
    )


def markdown(report: Report) -> str:
    lines = ["# foveal bench", "", report.setting, "", LEGEND]
    for suite in report.suites:
        table = layout((case.name for case in suite.cases), suite.held_sms)
        lines += ["", f"## {suite.title}", "", *([BUSY_LEGEND, ""] if suite.held_sms else []), table.head()]
        lines += [
            table.row(cells(case, m, suite.held_sms)) for case in suite.cases for m in case.measurements
        ]
        lines += ["", text, ""] if (text := summary(suite)) else [""]
        for case in suite.cases:
            lines.append(f"- `{case.name}`: {case.description}")
            lines += [
                f"  - {m.implementation}, {m.status}: {m.reason.splitlines()[0]}"
                for m in case.measurements
                if m.reason
            ]
    return "\n".join(lines) + "\n"


def format_time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds < 0.1:
        return f"{three_digits(milliseconds * 1e3)} µs"
    if milliseconds < 1000:
        return f"{milliseconds:.2f} ms" if milliseconds < 100 else f"{milliseconds:.0f} ms"
    return f"{three_digits(milliseconds / 1e3)} s"


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
