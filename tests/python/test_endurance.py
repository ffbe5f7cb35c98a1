"""What a long training run does to a process: threads, streams, forks, and ever new and longer shapes."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import csa_cases
import foveal
from examples import EXAMPLES
from flash_cases import dense, offsets, packed
from harness import assert_identical, int32, scratch_bytes
from latent_cases import loss, mla
from layer_cases import KINDS, full_step, make_layer, normal, padded_batch
from random_cases import Draw

STEPS_PER_CASE = 16


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def on_cpu(results):
    return {name: tensor.cpu() for name, tensor in results.items()}


def test_different_work_on_several_threads_and_streams(device):
    """The deterministic kernels wait for other blocks, which here compete with strangers for the GPU."""
    cases = [make(device) for make in EXAMPLES.values()]
    cases.append(dense(device, *[3000 if device == "cuda" else 300] * 2, causal=True, deterministic=True))
    hidden, dout, options = padded_batch(device)

    def train(kind):
        layer = make_layer(device, delay_wgrad_compute=True, **KINDS[kind])

        def run():
            layer.zero_grad()
            return full_step(layer, hidden, dout, **options)

        return run

    jobs = [case.run for case in cases] + [train(kind) for kind in ("mixed", "warmup")]
    expected = [on_cpu(job()) for job in jobs]
    start = threading.Barrier(len(jobs))

    def repeat(job):
        with own_stream(device):
            start.wait()
            return [on_cpu(results) for results in [job() for _ in range(5)]]

    with ThreadPoolExecutor(len(jobs)) as pool:
        for runs, wanted in zip(pool.map(repeat, jobs), expected, strict=True):
            for results in runs:
                assert_identical(results, wanted)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_process_forks_while_it_computes(device, monkeypatch):
    """As a data loader's does. A child can use the CPU alone, and no autograd: PyTorch sees to that."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    busy = dense(device, 300, 300, deterministic=True)
    case = dense("cpu", 200, 200)
    arguments = case.backward_arguments()
    expected, before = foveal.flash_attn_backward(**arguments), busy.run()
    done = threading.Event()

    def compute():
        while not done.is_set():
            busy.forward()

    def child():
        # PyTorch's own threads do not survive a fork, so it must not even fill new memory.
        torch._C._set_deterministic_algorithms(False)
        actual = foveal.flash_attn_backward(**arguments)
        os._exit(any((a.numpy() != b.numpy()).any() for a, b in zip(actual[:3], expected, strict=False)))

    children = [multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        computing = pool.submit(compute)
        for process in children:
            process.start()
        for process in children:
            process.join(30)
        done.set()
        computing.result()
    assert [process.exitcode for process in children] == [0, 0, 0]
    assert_identical(busy.run(), before)


def test_a_child_can_use_the_gpu_if_its_parent_has_not(gpu):
    script = """
import os, sys
from examples import EXAMPLES
EXAMPLES["dense"]("cpu").forward()
if os.fork() == 0:
    os._exit(not EXAMPLES["dense"]("cuda").forward()[0].isfinite().all())
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    """What `malloc` has handed out and not got back."""
    query = ctypes.CDLL(None).mallinfo2
    query.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = query().counts
    return mapped + in_arenas


def footprint(device):
    """What must not grow, and the bytes on the heap."""
    gc.collect()
    stats = foveal.kernel_stats()
    exact = {
        "kernels": stats.compiled + stats.loaded,
        "tensors": sum(type(thing) is torch.Tensor for thing in gc.get_objects()),
        "files": len(os.listdir("/proc/self/fd")),
        "GPU bytes": torch.cuda.memory_allocated() if device == "cuda" else 0,
    }
    return exact, heap_bytes()


def test_changing_shapes_leave_nothing_behind(device, pytestconfig):
    draw = Draw(device, 0)
    layers = [make_layer(device, delay_wgrad_compute=True, **KINDS[kind]) for kind in KINDS]
    layers += [csa_cases.make_layer(device, **kind) for kind in csa_cases.KINDS.values()]

    def train(layer, cu_seqlens, tokens):
        layer.zero_grad()
        full_step(layer, *normal(2, tokens, device=device), cu_seqlens=int32(cu_seqlens, device))

    def train_all():
        for layer in layers:
            train(layer, [0, 30, 200], 210)

    train_all()
    before, heap = footprint(device)
    for _ in range(STEPS_PER_CASE * pytestconfig.getoption("cases")):
        train(draw.choice(layers), *draw.packing(draw.randint(1, 3), 40)[:2])
    train_all()
    after, later_heap = footprint(device)
    assert all(after[name] <= before[name] for name in before), (before, after)
    # cuBLASLt loads kernels as new shapes need them, and remembers a bounded number of its choices.
    assert later_heap - heap < (2**27 if device == "cuda" else 2**20)


NARROW = {"heads": 1, "widths": (160, 128)}
OF_LENGTH = {
    "packed": lambda device, n, **rest: packed(device, offsets([n // 2] + [4] * (n // 8)), sink=True, **rest),
    "sparse_mla": lambda device, n, **rest: mla(device, n, n, slots=16, **NARROW, **rest),
    "mla": lambda device, n, **rest: mla(device, n, n, **NARROW, **rest),
    "sparse_loss": lambda device, n, **rest: loss(device, n, n, slots=16, **NARROW, **rest),
}


@pytest.mark.parametrize("make", OF_LENGTH.values(), ids=OF_LENGTH)
@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_grows_no_faster_than_the_length(device, make, deterministic):
    usual = 1024 if device == "cuda" else 256
    short, long = (
        scratch_bytes(make(device, n, deterministic=deterministic).run) for n in (usual, 10 * usual)
    )
    assert long <= 11 * short
