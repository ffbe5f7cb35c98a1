"""Chooses the suites, cases and implementations of a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module

from foveal.cli.bench import SUITES
from foveal.cli.bench.case import Case, Implementation
from foveal.cli.common import UserError


@dataclass
class Suite:
    name: str
    title: str
    cases: dict[Case, list[Implementation]]


def select(
    suite_names: Sequence[str],
    case_patterns: Sequence[str] | None,
    implementation_patterns: Sequence[str] | None,
    device_type: str,
    quick: bool = False,
) -> list[Suite]:
    suites = []
    for name in _choose(suite_names, SUITES, "suite"):
        module = import_module(f"foveal.cli.bench.suites.{name}")
        cases = {
            case: [
                each
                for each in case.implementations(device_type)
                if each.is_installed() and (each.is_quick or not quick)
            ]
            for case in module.CASES
            if case.device_type == device_type
        }
        suites.append(Suite(name, module.TITLE, cases))
    if not any(suite.cases for suite in suites):
        raise UserError(f"the cases of {', '.join(suite.name for suite in suites)} need a GPU")

    names = _choose(
        case_patterns, (case.name for suite in suites for case in suite.cases), f"{device_type} case"
    )
    for suite in suites:
        suite.cases = {case: runs for case, runs in suite.cases.items() if case.name in names}

    installed = (each.name for suite in suites for runs in suite.cases.values() for each in runs)
    names = _choose(implementation_patterns, installed, "installed implementation")
    for suite in suites:
        chosen = {case: [each for each in runs if each.name in names] for case, runs in suite.cases.items()}
        suite.cases = {case: runs for case, runs in chosen.items() if runs}
    return [suite for suite in suites if suite.cases]


def describe(suites: Sequence[Suite]) -> str:
    lines = []
    for suite in suites:
        lines.append(f"{suite.name}: {suite.title}")
        width = max(len(case.name) for case in suite.cases)
        for case, runs in suite.cases.items():
            lines.append(
                f"  {case.name:{width}}  {case.description()} [{', '.join(each.name for each in runs)}]"
            )
    return "\n".join(lines)


def _choose(patterns: Sequence[str] | None, offered: Iterable[str], kind: str) -> list[str]:
    """The names that match any pattern, or all if there is none. Each pattern must match one."""
    names = list(dict.fromkeys(offered))
    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UserError(f"no {kind} matches {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
