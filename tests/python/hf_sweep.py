"""Compares foveal with eager attention on every model type of `transformers`, on the CPU.

    python tests/python/hf_sweep.py [--table FILE] [--results FILE] [TYPE]...

It fails if a model is wrong, stops without saying why, or is refused although it runs `sdpa` through the
attention interface. With --results it keeps each result in that file,
and runs only the named types, or else those that the file lacks.
"""

import argparse
import json
import os
import signal
import sys
import textwrap
import warnings
from pathlib import Path

if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Some default configurations would download others.

import torch
import transformers

import foveal
from foveal.integrations.hf.internals import ModelSource
from hf_tiny import candidate_inputs, model_types, tiny_model

TOLERANCE, CPU_SECONDS = 2e-3, 10
MATCHES, PARTLY, OWN, REFUSED = "matches", "partly", "own attention", "refused"
POOLED = ("pooler_output", "encoder_last_hidden_state")
# Their outputs do not show which are padding.
UNMARKED = (
    "parakeet_ctc",
    "parakeet_rnnt",
    "parakeet_tdt",
    "decision_transformer",
    "musicgen_melody_decoder",
)
AS_SDPA, UNCONCERNED = "as sdpa", "no interface"
UNUSED, UNTESTED, WRONG, FAILS = "no attention", "untested", "WRONG", "FAILS"


def _results(outputs, real):
    """Each float tensor of a model's outputs, without the padding."""
    outputs = getattr(outputs, "language_model_outputs", outputs)
    items = (
        outputs.items()
        if isinstance(outputs, dict)
        else enumerate(outputs if isinstance(outputs, tuple) else [outputs])
    )
    if real is not None and getattr(outputs, "attention_mask", None) is not None:
        real = outputs.attention_mask  # The model has subsampled its frames.
    for name, value in items:
        if isinstance(value, (list, tuple)) and value:
            value = value[-1]
        is_probabilities = str(name).endswith("attentions")  # Only eager attention returns them.
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not is_probabilities:
            if real is not None and value.shape[:2] == real.shape:
                value = value[real.bool()]
            elif real is not None and name in POOLED and len(value) == len(real):
                value = value[2:]  # Only this row has no padding.
            yield f"output {name}", value.where(value.abs() < 1e30, 0)


def step(model, inputs):
    """The outputs, and the gradients of a fixed weighting of them."""
    torch.manual_seed(0)
    model.zero_grad()
    real = inputs.get("attention_mask")
    if "past_values_padding" in inputs:
        real = 1 - inputs["past_values_padding"][:, :: model.config.patch_length]
    results = dict(_results(model(**inputs), real))
    if model.config.model_type in UNMARKED:
        results = {name: value[-1] for name, value in results.items()}
    generator = torch.Generator().manual_seed(1)
    loss = sum((value * torch.randn(value.shape, generator=generator)).sum() for value in results.values())
    if loss.requires_grad:
        loss.backward()
    results |= {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {name: value.detach() for name, value in results.items()}


@torch.no_grad()
def decode(model, inputs):
    """The outputs for one more token, after the cache of the inputs."""
    torch.manual_seed(0)
    if "decoder_attention_mask" in inputs:  # DiffusionGemma decodes a whole canvas.
        return None
    outputs = model(**inputs, use_cache=True)
    name = "cache" if "cache" in outputs else "past_key_values"  # The latter is its name before 5.24.
    token = torch.full((3, 1), 7)
    if "decoder_input_ids" in inputs:
        more = inputs | {"decoder_input_ids": token}
    else:
        real = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        more = {"input_ids": token, "attention_mask": real}
    return {"decoding": model(**more, **{name: outputs[name]}, use_cache=True)[0]}


def difference(actual, expected, tolerance=TOLERANCE):
    """The first result that differs. A gradient that is mere rounding, as of a key bias, is let off."""
    largest = max(value.norm() for value in expected.values())
    for name, value in expected.items():
        found = actual.get(name, torch.zeros_like(value))
        floor = 0 if name.startswith(("output", "decoding")) else 1e-5 * largest
        if found.shape != value.shape or not (found - value).norm() <= tolerance * value.norm() + floor:
            return name
    return None


def _reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _eager(model_type, narrow):
    """The model, what its inputs hold, the inputs and its results."""
    model, errors = tiny_model(model_type, "eager", narrow), []
    for holds, make in candidate_inputs(model):
        try:
            inputs = make()
            expected = step(model, inputs)
            if not all(value.isfinite().all() for value in expected.values()):
                raise ArithmeticError("eager attention's results are not finite")
            return model, holds, inputs, expected, errors
        except Exception as error:
            errors.append(_reason(error))
    raise LookupError(errors[0] if errors else "it takes inputs of another kind")


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return None


def _as_sdpa():
    """PyTorch's attention under a name that every model accepts."""
    transformers.AttentionInterface.register("pytorch", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("pytorch", transformers.AttentionMaskInterface()["eager"])
    return "pytorch"


def _unbuilt(model_type):
    """The status of a model that did not run. Its parts could be of any type."""
    kind = getattr(transformers, model_types()[model_type], None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        return UNTESTED
    return UNTESTED if kind.config_class.sub_configs or ModelSource(kind).uses_interface else UNCONCERNED


def check(model_type):
    """The status, what the inputs held, and a note."""
    foveal.hf.register()
    with warnings.catch_warnings(record=True, action="always") as caught:
        reasons = []
        for narrow in (True, False):
            try:
                eager, holds, inputs, expected, errors = _eager(model_type, narrow)
                break
            except Exception as error:
                reasons.append(_reason(error))
        else:
            return _unbuilt(model_type), "", " Or ".join(reasons)
        try:
            ours, launched = tiny_model(model_type, "foveal", narrow), foveal.kernel_stats().launched
            wrong = difference(step(ours, inputs), expected)
            is_used = foveal.kernel_stats().launched > launched
            # Some models hand their layers a boolean mask, which eager attention adds to the scores.
            if wrong:
                pytorch = step(tiny_model(model_type, _as_sdpa(), narrow), inputs)
                if difference(pytorch, expected, 0.05) and not difference(step(ours, inputs), pytorch, 0.02):
                    return AS_SDPA, holds, wrong
            if not wrong and is_used and (decoded := _attempt(decode, eager, inputs)):
                wrong = difference(decode(ours, inputs), decoded)
                holds += ", cache"
            try:  # with the model's own dropout
                if is_used and not all(
                    value.isfinite().all() for value in step(ours.train(), inputs).values()
                ):
                    raise ArithmeticError("the results in training are not finite")
            except Exception:
                trained = _attempt(step, eager.train(), inputs)
                if trained and all(value.isfinite().all() for value in trained.values()):
                    raise
        except Exception as error:
            says_why = isinstance(error, ValueError) and 'attn_implementation="foveal"' in str(error)
            is_owed = eager._supports_sdpa and ModelSource(type(eager)).uses_interface
            return REFUSED if says_why and not is_owed else FAILS, holds, _reason(error)
    if wrong:
        return WRONG, holds, wrong
    if any("computes its attention itself" in str(each.message) for each in caught):
        return PARTLY if is_used else OWN, holds, ""
    return MATCHES if is_used else UNUSED, holds, errors[0] if errors and holds.startswith("text") else ""


class _TooSlow(BaseException):
    pass


def _check_briefly(model_type):
    def stop(*_):
        raise _TooSlow

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        foveal.integrations.hf.refusals._said.clear()  # Two types may share a class.
        return check(model_type)
    except _TooSlow:
        return _unbuilt(model_type), "", "the configuration could not be made small"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


HEADER = """\
# Models of transformers

`make transformers-sweep` writes this page. It builds each model type of `transformers` {version} with a
tiny configuration and random weights, and compares `attn_implementation="foveal"` with eager attention, in
fp32 on the CPU. The outputs at real tokens and all gradients must agree to {tolerance:.1%} of their norm. A
batch of text has a row padded on the left and one padded on the right, and "cache" means that one more
token was decoded. Each model also takes a step in training mode, with its own dropout.

The inputs in the table are the fullest that the sweep could make. A multimodal model that is listed under
text alone ran without its towers. None of the refused models runs `sdpa` through the attention interface.

| Result | Inputs | Count | Model types |
|---|---|---|---|
"""
MEANINGS = {
    MATCHES: "Matches",
    PARTLY: "Matches, and warns of a part that computes its attention itself",
    AS_SDPA: "Matches `sdpa`, from which eager attention differs",
    OWN: "Warns that it computes its attention itself, and keeps that",
    REFUSED: "Raises an error that names it",
    UNUSED: "Has no layer that calls the attention interface",
    UNCONCERNED: "Not run, but its source does not use the attention interface",
    UNTESTED: "Not tested, as the sweep could not make it small, or make its inputs",
    WRONG: "**Differs**",
    FAILS: "**Fails**",
}


def table(results):
    rows = []
    for status, meaning in MEANINGS.items():
        groups = {}
        for name, (found, holds, _) in sorted(results.items()):
            if found == status:
                groups.setdefault(holds if status in (MATCHES, PARTLY) else "", []).append(name)
        for holds, names in sorted(groups.items()):
            listed = ", ".join(f"`{name}`" for name in names)
            rows.append(f"| {meaning} | {holds.capitalize()} | {len(names)} | {listed} |\n")
    return HEADER.format(version=transformers.__version__, tolerance=TOLERANCE) + "".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    foveal.hf.register()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in options.types or [name for name in model_types() if name not in results]:
        status, holds, note = results[name] = _check_briefly(name)
        print(f"{name}: {status} ({holds}) {textwrap.shorten(note, 200)}", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results))
    if options.table:
        options.table.write_text(table(results))
    return any(status in (WRONG, FAILS) for status, _, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
