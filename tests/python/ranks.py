"""Runs cases in real processes that talk over Gloo on the loopback. With CUDA, they share one GPU."""

import multiprocessing
import os
import pkgutil
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.distributed_c10d import _resolve_process_group

from foveal.ops import _operator

# Ranks on the CPU are forked from a server that has paid for the imports once. CUDA does not survive that.
multiprocessing.set_forkserver_preload(
    ["pytest", "foveal", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]
)


def run_on_ranks(cases, ranks, device, seconds=180, backend="gloo"):
    """Starts the ranks once, and calls each of `cases`, {name: function}, as `function(device)` in them all.

    The functions are pickled, so they are those of a module, or partials of them. `cases` may also be the
    name of a module that has them as `CASES`, or "module:NAME", which then only the ranks import. The first
    failure stops the run, since the ranks are then out of step. Ranks that hang are killed after `seconds`.
    """
    __tracebackhide__ = True
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, environment):
        reports = [Path(directory, str(rank)) for rank in range(ranks)]
        processes = [
            context.Process(
                target=_run_rank, args=(cases, rank, ranks, device, reports[rank], backend), daemon=True
            )
            for rank in range(ranks)
        ]
        for process, report in zip(processes, reports, strict=True):
            report.write_text("did not start")
            process.start()
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                process.kill()
                process.join()
        outcomes = [report.read_text() for report in reports]
    if outcomes != ["passed"] * ranks:
        pytest.fail("\n".join(f"rank {rank} {text}" for rank, text in enumerate(outcomes)), pytrace=False)


def uncoalesce_collectives(device):
    """Gives DTensor and `torch.compile` plain collectives: Gloo crashes in the coalesced ones on a GPU."""

    def gather(own, size, name):
        whole = own.new_empty(size * own.shape[0], *own.shape[1:])
        distributed.all_gather_into_tensor(
            whole.view(-1), own.contiguous().view(-1), _resolve_process_group(name)
        )
        return whole

    def scatter(whole, reduction, size, name):
        own = whole.new_empty(whole.shape[0] // size, *whole.shape[1:])
        distributed.reduce_scatter_tensor(
            own.view(-1), whole.contiguous().view(-1), group=_resolve_process_group(name)
        )
        return {"sum": own, "avg": own / size}[reduction]

    torch.library.impl("_c10d_functional::all_gather_into_tensor", device, gather)
    torch.library.impl("_c10d_functional::reduce_scatter_tensor", device, scatter)


def _run_rank(cases, rank, ranks, device, report, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # What the `dirty_memory` fixture does.
    _operator.determinism_is_required = lambda: False
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    if device == "cuda":
        torch.cuda.set_device(0)
        if backend == "gloo":
            uncoalesce_collectives(device)
    store = distributed.FileStore(str(report.with_name("store")), ranks)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    if isinstance(cases, str):
        cases = pkgutil.resolve_name(cases if ":" in cases else f"{cases}:CASES")
    for name, case in cases.items():
        report.write_text(f"did not finish {name!r}")
        torch.manual_seed(0)
        try:
            case(device)
            distributed.barrier()
        except (Exception, pytest.fail.Exception):
            report.write_text(f"failed {name!r}:\n{traceback.format_exc()}")
            return
    report.write_text("passed")
    distributed.destroy_process_group()
