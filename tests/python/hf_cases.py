"""Batches for models of `transformers`, and comparisons with their eager attention.

`models` is one model thrice: on foveal, eager in float32, and eager in the device's dtype.
"""

import itertools

import torch

from harness import FP32, usual_dtype

VOCABULARY, LENGTH = 64, 20
PACKINGS = ["positions", "positions and cache", "positions and padding", "offsets"]
PADDING = {
    "none": ["1" * 20, "1" * 20],
    "left": ["0" * 7 + "1" * 13, "1" * 20, "0" * 19 + "1"],
    "right": ["1" * 11 + "0" * 9, "1" * 20, "0" * 20],
    "inner": ["0011100011" * 2, "1" * 20],
}


def make_batch(padding, device):
    real = torch.tensor([[int(digit) for digit in row] for row in PADDING[padding]], device=device)
    return torch.randint(1, VOCABULARY, real.shape, device=device), real


def gradients(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def step(model, forward):
    """The logits that `forward` returns, and the gradients of a fixed weighting of them."""
    logits = forward(model).float()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    return {"logits": logits.detach(), **gradients(model, (logits * weights).sum())}


def pool_small(results):
    """A gradient of a few numbers, each a sum that nearly cancels, has no steady error by itself."""
    small = sorted(name for name, value in results.items() if value.numel() < 16)
    pooled = {" and ".join(small): torch.cat([results[name].flatten() for name in small])} if small else {}
    return {name: value for name, value in results.items() if name not in small} | pooled


def assert_as_eager(actual, exact, plain, dtype):
    """In 16 bits the rest of the model rounds too, so eager attention's own error sets the scale."""
    assert actual.keys() == exact.keys()
    floor = 1e-4 if dtype == FP32 else 0.05
    if dtype != FP32:
        actual, exact, plain = map(pool_small, (actual, exact, plain))
    for name, value in exact.items():
        error, usual = ((result[name].float() - value).norm().item() for result in (actual, plain))
        assert error <= 3 * usual + floor * value.norm().item(), name


def compare(models, device, forward, reference=None, dtype=None):
    ours, *eager = models
    dtype = dtype or usual_dtype(device)
    assert_as_eager(step(ours, forward), *(step(model, reference or forward) for model in eager), dtype)


def packed_and_apart(given, device):
    """Two forwards with the same logits: on a packed batch, and on each of its documents."""
    lengths = [9, 1, 10, 3, 17]
    tokens = torch.randint(1, VOCABULARY, (2, LENGTH), device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths]).view(2, LENGTH)
    inputs = {"input_ids": tokens, "position_ids": positions}
    if given == "offsets":
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
        inputs = {key: tensor.view(1, -1) for key, tensor in inputs.items()}
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 17, "max_length_k": 17}
    elif given == "positions and padding":
        inputs["attention_mask"] = torch.ones_like(tokens)
        inputs = {key: torch.nn.functional.pad(tensor, (0, 3)) for key, tensor in inputs.items()}

    def together(model):
        logits = model(**inputs, use_cache="cache" in given).logits
        return logits.view(2, -1, VOCABULARY)[:, :LENGTH].flatten(0, 1)

    def apart(model):
        return torch.cat([model(document[None]).logits[0] for document in tokens.flatten().split(lengths)])

    return together, apart


def compare_generation(models, device, padding, **options):
    ours, *eager = models
    tokens, real = make_batch(padding, device)
    options |= {
        "max_new_tokens": 8,
        "do_sample": False,
        "suppress_tokens": [0],  # Its embedding is zero, so that an indexer would find all keys tied.
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = ours.eval().generate(tokens, attention_mask=real, **options)
    # Eager attention reads the same text, since rounding may break a tie between two tokens.
    real = torch.nn.functional.pad(real, (0, 8), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        logits = [
            model(result.sequences, attention_mask=real, position_ids=positions).logits[:, LENGTH - 1 : -1]
            for model in eager
        ]
    assert_as_eager(*({"logits": x} for x in (torch.stack(result.logits, 1), *logits)), usual_dtype(device))
