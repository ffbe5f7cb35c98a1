"""`foveal bench`: its options. The cases are in `suites`, and `runner` measures them."""

import argparse
from pathlib import Path

from foveal.cli.common import add_device_argument, choose_device

SUMMARY = "check and time the kernels beside the peers that are installed"

# Each is a module of `suites`, with a TITLE and its CASES.
SUITES = (
    "dense",
    "shapes",
    "architectures",
    "decode",
    "masks",
    "scores",
    "overhead",
    "mla",
    "sparse",
    "indexer",
    "blocks",
    "layer",
    "csa",
    "model",
    "growth",
    "ranks",
    "busy",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument("-c", "--cases", nargs="+", metavar="NAME", help="only these cases; * and ? match")
    parser.add_argument(
        "-i", "--implementations", nargs="+", metavar="NAME", help="only these implementations; * and ? match"
    )
    add_device_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="FOLDER",
        help="each run gets a new folder inside it (default: %(default)s)",
    )
    parser.add_argument("--no-check", action="store_true", help="time results without checking them first")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="time fewer calls, and leave out the deterministic variants and sdpa-flash",
    )
    parser.add_argument("--list", action="store_true", help="show what would run, and stop")
    parser.add_argument(
        "--redraw", type=Path, metavar="JSON", help="write the table and chart of an earlier run"
    )


def run(arguments: argparse.Namespace) -> int:
    from foveal.cli.bench import output, table

    if arguments.redraw:
        report = output.load(arguments.redraw)
        folder = output.new_folder(arguments.output)
        print(table.markdown(report))
        output.save(report, folder)
        return 0

    from foveal.cli.bench import plan, runner

    device = choose_device(arguments.device)
    suites = plan.select(
        arguments.suites, arguments.cases, arguments.implementations, device.type, arguments.quick
    )
    if arguments.list:
        print(plan.describe(suites))
        return 0

    folder = output.new_folder(arguments.output)
    report = runner.new_report(device, arguments.quick)
    try:
        runner.run(suites, device, report, check=not arguments.no_check)
    finally:  # An interrupted run keeps what it measured.
        output.save(report, folder)
    return 1 if report.has_faults() else 0
