"""What a run measures. These classes are also the layout of its JSON file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

OURS = "foveal"
PASSES = ("forward", "backward")
BOTH = "forward + backward"


@dataclass
class Measurement:
    """One implementation on one case. A peer that raises has `refused`; foveal has `failed`."""

    implementation: str
    status: Literal["ok", "wrong", "refused", "failed"] = "ok"
    reason: str = ""
    milliseconds: dict[str, float] = field(default_factory=dict)  # by pass
    error: float | None = None
    extra_bytes: int | None = None  # peak GPU memory beyond the inputs and results
    peak_bytes: int | None = None  # with them
    # Milliseconds while another kernel holds SMs: by pass, one for each of the suite's `held_sms`.
    busy_milliseconds: dict[str, list[float]] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.implementation.startswith(OURS)

    def time(self, part: str) -> float | None:
        """Milliseconds of one pass, or of both."""
        if part == BOTH:
            return sum(self.milliseconds.values()) if len(self.milliseconds) == len(PASSES) else None
        return self.milliseconds.get(part)


@dataclass
class CaseResult:
    name: str
    description: str
    operations: dict[str, float]  # by pass, or for BOTH; empty where a rate would mean nothing
    measurements: list[Measurement] = field(default_factory=list)

    def teraflops(self, measurement: Measurement, part: str) -> float | None:
        time = measurement.time(part)
        return self.operations[part] / time / 1e9 if time and part in self.operations else None

    def our_ratio(self, peer: Measurement) -> float | None:
        """foveal's time over the peer's, on the passes that the peer has."""
        twin = f"{OURS}-det" if peer.implementation.endswith("-det") else OURS
        ours = next((m.milliseconds for m in self.measurements if m.implementation == twin), {})
        if peer.is_ours or not peer.milliseconds or not peer.milliseconds.keys() <= ours.keys():
            return None
        return sum(ours[direction] for direction in peer.milliseconds) / sum(peer.milliseconds.values())

    def ratio_to_best(self) -> float | None:
        """The same for the fastest of the peers that have every pass that foveal has."""
        ours = next((m.milliseconds for m in self.measurements if m.implementation == OURS), {})
        peers = [m for m in self.measurements if m.milliseconds.keys() == ours.keys()]
        return max(filter(None, map(self.our_ratio, peers)), default=None)


@dataclass
class SuiteResult:
    name: str
    title: str
    cases: list[CaseResult] = field(default_factory=list)
    held_sms: list[int] = field(default_factory=list)


@dataclass
class Report:
    device: str
    date: str
    versions: dict[str, str]
    suites: list[SuiteResult] = field(default_factory=list)
    quick: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Report:
        report = cls(**data)
        report.suites = [SuiteResult(**suite) for suite in data["suites"]]
        for suite, suite_data in zip(report.suites, data["suites"], strict=True):
            suite.cases = [
                CaseResult(**{**case, "measurements": [Measurement(**m) for m in case["measurements"]]})
                for case in suite_data["cases"]
            ]
        return report

    @property
    def setting(self) -> str:
        versions = (f"{name} {version}" for name, version in self.versions.items())
        return "; ".join([self.device, *versions, self.date, *(["--quick"] if self.quick else [])])

    def has_faults(self) -> bool:
        """Whether foveal itself failed or gave a wrong result."""
        cases = [case for suite in self.suites for case in suite.cases]
        return any(m.is_ours and m.status != "ok" for case in cases for m in case.measurements)
