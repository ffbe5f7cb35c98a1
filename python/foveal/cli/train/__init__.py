"""`foveal train`: its options. `corpus` reads text, `batches` packs it, and `loop` trains `model`."""

import argparse
import codecs
import contextlib
import io
import json
import os
from dataclasses import asdict, fields, replace
from pathlib import Path

from foveal.cli.common import (
    UserError,
    add_device_argument,
    choose_device,
    count,
    describe_device,
    positive_int,
    try_writing,
    writing,
)
from foveal.cli.train.settings import ATTENTIONS, DEFAULTS, HEADS, Settings

SUMMARY = "train a small byte-level language model on text files or folders"

SIZES = {
    "steps": "optimiser steps",
    "microbatches": "micro-batches whose gradients are summed for a step",
    "batch_tokens": "tokens in a packed micro-batch",
    "context": "longer documents are cut into pieces of this many bytes",
    "layers": "transformer blocks",
    "width": f"the model's width, shared by {HEADS} heads",
    "topk": "keys that each query keeps under dsa and qsa, or compressed entries under csa",
}
DIVISIONS = {"context": "the tokens of each micro-batch", "tensor": "the attention's heads"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="each file is a document (default: Python's documentation)",
    )
    parser.add_argument("--encoding", type=encoding, metavar="NAME", help="of the files (default: detected)")
    add_device_argument(parser)
    parser.add_argument(
        "--attention",
        choices=ATTENTIONS,
        help=f"{'; '.join(f'{name} is {title}' for name, title in ATTENTIONS.items())} (default: dsa)",
    )
    for name, meaning in SIZES.items():
        defaults = f"{getattr(DEFAULTS['cpu'], name)} on a CPU, {getattr(DEFAULTS['cuda'], name)} on a GPU"
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=positive_int, metavar="N", help=f"{meaning} ({defaults})"
        )
    for name, meaning in DIVISIONS.items():
        parser.add_argument(
            f"--{name}-parallel",
            type=positive_int,
            metavar="N",
            help=f"under torchrun, so many processes divide {meaning} (default: 1)",
        )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="of the weights, the batches and the sample (default: 0)"
    )
    parser.add_argument(
        "--kernels",
        choices=("foveal", "sdpa"),
        help="sdpa trains the same mha model on the same batches with PyTorch's attention (default: foveal)",
    )
    parser.add_argument(
        "--curve", type=Path, metavar="JSON", help="write the loss of every step to this new file"
    )
    parser.add_argument("--prompt", default="", metavar="TEXT", help="how the sample begins")


def encoding(name: str) -> str:
    try:
        "".encode(name)  # Refuses a codec that is not for text, such as base64.
        return codecs.lookup(name).name
    except (LookupError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def describe_attention(settings: Settings) -> str:
    text = ATTENTIONS[settings.attention]
    if settings.has_indexer:
        kept = count(settings.topk, "block" if settings.attention == "csa" else "key")
        text += f" on {kept}, after {count(settings.dense_steps, 'dense step')}"
    return text if settings.attention in ("mha", "qsa") else f"{text}; delayed weight gradients"


def run(arguments: argparse.Namespace) -> int:
    """Under `torchrun`, only the first process prints and writes."""
    if os.environ.get("RANK", "0") == "0":
        return _run(arguments, reports=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return _run(arguments, reports=False)


def _check_curve(curve: Path) -> None:
    if os.path.lexists(curve):
        raise UserError(f"{curve} exists already; give --curve a new name")
    with writing("--curve", curve):
        if not curve.parent.is_dir():
            raise UserError(f"cannot write --curve {curve}: there is no folder {curve.parent}")
        try_writing(curve)


def _run(arguments: argparse.Namespace, reports: bool) -> int:
    curve: Path | None = arguments.curve if reports else None
    if curve:
        _check_curve(curve)

    from foveal.cli.train import batches, corpus, loop, team

    device = choose_device(arguments.device)
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    settings = replace(
        DEFAULTS[device.type], **{name: value for name, value in given.items() if value is not None}
    )
    with team.join(device, settings.context_parallel, settings.tensor_parallel) as processes:
        paths = arguments.paths
        documents = corpus.read(paths, arguments.encoding) if paths else corpus.python_documentation()
        training, held_out = batches.split(documents, settings, processes.replicas)
        source = "" if paths else " of Python's documentation"
        text = f"{count(sum(map(len, documents)), 'byte')}{source} in {count(len(documents), 'document')}"
        del documents  # The pieces are copies.
        model = loop.new_model(settings, device)
        parameters = count(sum(parameter.numel() for parameter in model.parameters()), "parameter")
        print(f"Text:  {text}")
        print(f"Model: {count(settings.layers, 'layer')} of width {settings.width}, {parameters}")
        print(f"Heads: {describe_attention(settings)}")
        if processes.size > 1:
            print(
                f"Ranks: {processes.size}, parallel by data {processes.replicas}, "
                f"context {settings.context_parallel}, tensor {settings.tensor_parallel}"
            )
        print(f"Runs:  on {describe_device(device)}, with attention by {settings.kernels}", flush=True)
        losses, rate = loop.fit(model, training, settings, device, processes)
    if not reports:
        return 0

    outcome = loop.assess(model, losses, rate, held_out, settings, device)
    print(outcome.summary())
    if curve:
        with writing("--curve", curve), curve.open("x", encoding="utf-8") as file:
            json.dump(
                {"device": describe_device(device), "settings": asdict(settings), **asdict(outcome)}, file
            )
    print(f"\nSample:\n{loop.sample(model, arguments.prompt, settings, device)}")
    return 0
