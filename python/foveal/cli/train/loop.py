"""Trains the model, measures it on held-out text, and lets it write."""

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from tqdm import tqdm

import foveal
from foveal.cli.common import UserError
from foveal.cli.train.batches import BOUNDARY, Batch, epochs, pack
from foveal.cli.train.model import ByteModel
from foveal.cli.train.settings import Settings
from foveal.cli.train.team import Team

WARM_UP_SHARE = 0.05
DECAY_SHARE = 0.5
RECENT_STEPS = 20  # The loss that is shown is their mean.
SAMPLE_BYTES = 320
SAMPLE_TEMPERATURE = 0.6
BAR_FORMAT = "{percentage:3.0f}% |{bar}| step {n}/{total}, {remaining} left{postfix}"


@dataclass(frozen=True)
class Selection:
    """Means over the layers, and over the held-out queries that have more keys than they may keep."""

    share_of_keys: float
    share_of_mass: float  # of dense attention's


@dataclass(frozen=True)
class Outcome:
    """Losses are in nats per byte."""

    losses: list[float]
    held_out_loss: float
    tokens_per_second: float
    selection: Selection | None

    def summary(self) -> str:
        bits = self.held_out_loss / math.log(2)
        text = (
            f"Training loss: {self.losses[0]:.3f} at first, {_recent(self.losses):.3f} at the end\n"
            f"Held-out loss: {self.held_out_loss:.3f} ({bits:.2f} bits per byte)"
        )
        if self.selection:
            keys, mass = self.selection.share_of_keys, self.selection.share_of_mass
            text += f"\nSelection:     {keys:.1%} of the keys capture {mass:.1%} of the attention's mass"
        return text


def new_model(settings: Settings, device: torch.device) -> ByteModel:
    torch.manual_seed(settings.seed)
    return ByteModel(settings).to(device)


def fit(
    whole: ByteModel, training: Sequence[bytes], settings: Settings, device: torch.device, team: Team
) -> tuple[list[float], float]:
    """Trains the model, with the rest of the team. Returns each step's loss, and the tokens per second."""
    model = ByteModel(settings, team).to(device)
    model.load_state_dict(whole.state_dict())
    wrapped = (
        DistributedDataParallel(model, process_group=team.gradient_group) if team.gradient_group else model
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    everyones = pack(epochs(training, settings.seed), settings.batch_tokens, device)
    batches = (b.shard(team.cp_group) for b in itertools.islice(everyones, team.replica, None, team.replicas))
    step_tokens = team.replicas * settings.microbatches * settings.batch_tokens
    losses: list[float] = []
    start = time.perf_counter()
    with tqdm(range(settings.steps), bar_format=BAR_FORMAT, mininterval=0.5) as bar:
        for step in bar:
            model.set_indexer_mode("warmup" if step < settings.dense_steps else "sparse")
            optimizer.param_groups[0]["lr"] = _learning_rate(step, settings)
            optimizer.zero_grad()
            loss = _accumulate(wrapped, list(itertools.islice(batches, settings.microbatches)), settings)
            _clip_gradients(model, team)
            optimizer.step()

            if team.gradient_group:
                distributed.all_reduce(loss.div_(team.gradient_group.size()), group=team.gradient_group)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise UserError(f"the loss became {losses[-1]} at step {step + 1}")
            rate = max(step, 1) * step_tokens / (time.perf_counter() - start)
            if step == 0:  # It may have compiled kernels, so the clock starts anew.
                start = time.perf_counter()
            bar.set_postfix_str(f"loss {_recent(losses):.3f}, {rate:,.0f} tokens/s", refresh=False)
    whole.load_state_dict(foveal.export_state_dict(model, "megatron"))
    return losses, rate


def assess(
    model: ByteModel,
    losses: list[float],
    rate: float,
    held_out: Sequence[bytes],
    settings: Settings,
    device: torch.device,
) -> Outcome:
    model.set_indexer_mode("frozen")
    selection = measure_selection(model, held_out, settings, device) if settings.has_indexer else None
    return Outcome(losses, evaluate(model, held_out, settings, device), rate, selection)


def _accumulate(model: nn.Module, batches: Sequence[Batch], settings: Settings) -> torch.Tensor:
    """Sums the gradients of a step, and returns its language loss: a term of the mean over the ranks."""
    # A rank's share of the tokens may be more or less than this, or none, so its means are turned into sums.
    tokens = len(batches) * settings.batch_tokens / settings.context_parallel
    losses = []
    for batch in batches:
        with contextlib.ExitStack() as stack:
            if isinstance(model, DistributedDataParallel) and batch is not batches[-1]:
                stack.enter_context(model.no_sync())
            logits, indexer_loss = model(batch)
            loss = cross_entropy(logits, batch.targets, reduction="sum")
            ((loss + indexer_loss * len(logits)) / tokens).backward()
        losses.append(loss.detach())
    foveal.flush_weight_grads(model)
    return torch.stack(losses).sum() / tokens


def _clip_gradients(model: ByteModel, team: Team) -> None:
    """By the norm of the whole model's, of which other ranks may have other heads."""
    shards = [layer.get_parameter(name) for layer in model.latent_layers() for name in layer.sharded_weights]
    sharded = {*shards}
    norm = get_total_norm([w.grad for w in model.parameters() if w not in sharded and w.grad is not None])
    if shards:
        square = get_total_norm([weight.grad for weight in shards if weight.grad is not None]).square()
        distributed.all_reduce(square, group=team.tp_group)
        norm = (norm.square() + square).sqrt()
    clip_grads_with_norm_(model.parameters(), 1.0, norm)


@torch.no_grad()
def evaluate(model: ByteModel, pieces: Sequence[bytes], settings: Settings, device: torch.device) -> float:
    batches = pack(pieces, settings.batch_tokens, device)
    return (
        torch.cat([cross_entropy(model(batch)[0], batch.targets, reduction="none") for batch in batches])
        .mean()
        .item()
    )


@torch.no_grad()
def measure_selection(
    model: ByteModel, pieces: Sequence[bytes], settings: Settings, device: torch.device
) -> Selection | None:
    """None if no query has to choose."""
    masses: list[torch.Tensor] = []
    shares: list[torch.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for attention in model.indexed():
            hooks.enter_context(
                attention.layer.register_forward_pre_hook(
                    lambda layer, inputs: masses.append(layer.captured_mass(*inputs))
                )
            )
        for batch in pack(pieces, settings.batch_tokens, device):
            model(batch)
            shares += [attention.share_of_keys(batch.positions) for attention in model.indexed()]
    share, mass = torch.cat(shares), torch.cat(masses)
    chooses = share < 1
    return Selection(share[chooses].mean().item(), mass[chooses].mean().item()) if chooses.any() else None


@torch.no_grad()
def sample(model: ByteModel, prompt: str, settings: Settings, device: torch.device) -> str:
    generator = torch.Generator().manual_seed(settings.seed)
    text = BOUNDARY + prompt.encode(errors="replace")
    for _ in range(SAMPLE_BYTES):
        document = text[text.rindex(BOUNDARY) :]
        logits = model(Batch.of([document[-settings.context :] + BOUNDARY], device))[0][-1].cpu()
        text += bytes(
            torch.multinomial((logits / SAMPLE_TEMPERATURE).softmax(0), 1, generator=generator).tolist()
        )
    written = text[1:].replace(BOUNDARY, b"\n\n").decode(errors="replace")
    return "".join(c for c in written if c.isprintable() or c in "\n\t")  # No control codes for the terminal.


def _learning_rate(step: int, settings: Settings) -> float:
    """It rises, holds, and falls to nothing."""
    rising = (step + 1) / (WARM_UP_SHARE * settings.steps)
    falling = (settings.steps - step) / (DECAY_SHARE * settings.steps)
    return settings.learning_rate * min(rising, 1, falling)


def _recent(losses: Sequence[float]) -> float:
    return sum(losses[-RECENT_STEPS:]) / len(losses[-RECENT_STEPS:])
