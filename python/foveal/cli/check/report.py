"""Runs the checks on every rank, and prints the worst result of each."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import distributed

import foveal
from foveal.cli.check import layers, operations, selections
from foveal.cli.check.trial import Check, Trial
from foveal.cli.common import Table, UserError, choose_device, count, describe_device
from foveal.cli.train import team

_DTYPES = {"cuda": ("bfloat16", "float16"), "cpu": ("float32", "bfloat16")}


class Outcome(NamedTuple):
    share: float  # of the allowed error. Above 1, the check fails.
    cause: str


def run_checks(arguments: argparse.Namespace) -> int:
    device = choose_device(arguments.device)
    dtypes = list(dict.fromkeys(arguments.dtype or _DTYPES[device.type]))
    if device.type == "cuda" and "float32" in dtypes:
        raise UserError("--dtype float32 needs --device cpu; a GPU takes bfloat16 and float16")
    if arguments.seed >= 2**63:
        raise UserError(f"--seed must be below 2^63, got {arguments.seed}")
    with team.join(device, 1, 1) as processes:
        say: Callable[..., Any] = print if processes.replica == 0 else lambda *_, **__: None
        parallel, left_out = layers.parallel_checks(device, processes.size)
        checks = _chosen(
            operations.CHECKS | selections.CHECKS | layers.CHECKS | parallel, arguments.words, left_out
        )
        ranks = f", {processes.size} ranks over {distributed.get_backend()}" if processes.size > 1 else ""
        say(f"foveal {foveal.__version__}, PyTorch {torch.__version__}, {describe_device(device)}{ranks}")
        say("Each number is the largest error as a share of what the contract allows. Above 1, it fails.\n")
        table = Table([("Check", max(map(len, checks))), *((dtype, 8) for dtype in dtypes)])
        say(table.head(), flush=True)
        failures = []
        for name, check in checks.items():
            cells = []
            for dtype in dtypes:
                trial = Trial(device, getattr(torch, dtype), arguments.seed)
                share, cause = _on_all_ranks(_outcome(check, trial, name in parallel), processes.size)
                cells.append("FAILED" if share > 1 else f"{share:.2f}")
                if share > 1:
                    failures.append(f"FAILED: {name}, in {dtype}: {cause}")
            say(table.row([name, *cells]), flush=True)
        total = count(len(checks) * len(dtypes), "check")
        verdict = f"{len(failures)} of {total} failed." if failures else f"{total} passed."
        say(
            "", *failures, *([f"Not checked: {left_out}."] if left_out else []), verdict, sep="\n", flush=True
        )
        if processes.size > 1:  # torchrun stops all ranks as soon as one exits with a failure.
            distributed.barrier()
    return 1 if failures else 0


def _chosen(checks: dict[str, Check], words: list[str], left_out: str | None) -> dict[str, Check]:
    for word in words:
        if not any(word.lower() in name.lower() for name in checks):
            raise UserError(
                f"no check has {word!r} in its name" + (f"; left out: {left_out}" if left_out else "")
            )
    return {
        name: check for name, check in checks.items() if any(w.lower() in name.lower() for w in words or [""])
    }


def _outcome(check: Check, trial: Trial, communicates: bool) -> Outcome:
    try:
        shares = check(trial)
    except Exception as error:
        if communicates:  # The ranks are out of step, and torchrun ends the others.
            raise
        return Outcome(math.inf, f"{type(error).__name__}: {error}")
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] == math.inf:
        return Outcome(math.inf, f"{worst} is missing, malformed or not finite")
    return Outcome(shares[worst], f"the error of {worst} is {shares[worst]:.3g} times the limit")


def _on_all_ranks(own: Outcome, ranks: int) -> Outcome:
    if ranks == 1:
        return own
    outcomes: list[Any] = [None] * ranks
    distributed.all_gather_object(outcomes, own)
    share, cause = max(outcomes)
    failed = [rank for rank, each in enumerate(outcomes) if each.share > 1]
    return Outcome(share, f"{cause} ({'all ranks' if len(failed) == ranks else f'ranks {failed}'})")
