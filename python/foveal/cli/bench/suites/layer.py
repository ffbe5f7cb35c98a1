"""A training step of the whole layer at DeepSeek-V3.2's sizes, beside the same layer in `transformers`."""

from dataclasses import asdict, dataclass
from importlib import import_module

import torch
from torch.nn.functional import rms_norm

import foveal
from foveal.cli.bench.case import Checker, Implementation, Passes, Tensors
from foveal.cli.bench.suites.step import LayerStep, rotate, step_passes, token_counts, turns_of

TITLE = "The attention layer"
SPARSE = foveal.MLAConfig(index_topk=2048, indexer_loss_coeff=0.01)
DENSE = foveal.MLAConfig()


@dataclass(frozen=True)
class Layer(LayerStep):
    kind = foveal.AbsorbedMLA

    def description(self) -> str:
        keys = f"{self.config.index_topk:,} selected keys" if self.selects else "all keys"
        loss = " and the indexer's loss" if self.config.has_indexer else ""
        return f"{self.tokens:,} tokens, {self.config.num_attention_heads} heads on {keys}{loss}"

    def bind_transformers(self, inputs: Tensors) -> Passes:
        """Through SDPA. It has no indexer loss."""
        family = "v32" if self.selects else "v3"
        models = import_module(f"transformers.models.deepseek_{family}.modeling_deepseek_{family}")
        make_config, attention, rotary = (
            getattr(models, f"Deepseek{family.upper()}{part}")
            for part in ("Config", "Attention", "RotaryEmbedding")
        )
        config = make_config(
            **asdict(self.config),
            num_key_value_heads=self.config.num_attention_heads,
            attn_implementation="sdpa",
        )
        with torch.device("meta"):
            layer = attention(config, 0)
        layer.load_state_dict(foveal.export_state_dict(self._layer(inputs), "hf"), assign=True)

        positions = torch.arange(self.tokens, device=inputs["hidden"].device)
        turns = rotary(config).to(positions.device)(inputs["hidden"], positions[None])
        mask = None
        selection: Tensors = {}
        if self.selects:
            counts = token_counts(inputs["hidden"])
            mask = (positions <= positions[:, None])[None, None] if counts is None else counts
            layer.indexer.register_forward_hook(lambda _, __, indices: selection.update(indices=indices))
        return step_passes(layer, lambda hidden: {"out": layer(hidden, turns, mask)[0], **selection}, inputs)

    def _formula(self, inputs: Tensors, tail: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
        config = self.config
        plain, rotated, latent = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
        positions = torch.arange(self.tokens, device=tail.device)
        own = positions[-len(tail) :, None]
        turns = turns_of(positions, config)

        def weight(name: str) -> torch.Tensor:
            return inputs[f"{name}.weight"].float()

        def norm(x: torch.Tensor, name: str) -> torch.Tensor:
            return rms_norm(x, x.shape[-1:], weight(name), config.rms_norm_eps)

        up = weight("linear_kv_up_proj").unflatten(0, (config.num_attention_heads, -1))
        q = norm(tail @ weight("linear_q_down_proj").T, "q_layernorm") @ weight("linear_q_up_proj").T
        q = q.unflatten(1, (-1, plain + rotated))
        q = torch.cat(
            [torch.einsum("thn,hnc->thc", q[..., :plain], up[:, :plain]), rotate(q[..., plain:], turns[own])],
            -1,
        )
        earlier = inputs["hidden"][0, : -len(tail)].float()
        kv = torch.cat([part @ weight("linear_kv_down_proj").T for part in (earlier, tail)])
        kv = torch.cat([norm(kv[:, :latent], "kv_layernorm"), rotate(kv[:, latent:], turns)], -1)

        visible = positions <= own
        if indices is not None:
            visible &= torch.stack([torch.isin(positions, row) for row in indices])
        scores = (q @ kv.T * (plain + rotated) ** -0.5).masked_fill(~visible[:, None], -torch.inf)
        heads = torch.einsum("thc,hvc->thv", scores.softmax(-1) @ kv[:, :latent], up[:, plain:])
        return heads.flatten(1) @ weight("linear_proj").T


@dataclass(frozen=True)
class PackedLayer(Layer):
    """Documents of one length, packed and as the rows of a batch."""

    length: int = 4096

    def description(self) -> str:
        return f"{super().description()}, in documents of {self.length:,}"

    def implementations(self, device_type: str) -> list[Implementation]:
        return [Implementation("foveal", self.bind_packed), Implementation("foveal-rows", self.bind_rows)]

    def bind_packed(self, inputs: Tensors) -> Passes:
        offsets = torch.arange(
            0, self.tokens + 1, self.length, dtype=torch.int32, device=inputs["hidden"].device
        )
        return self._bind(inputs, offsets, self.tokens)

    def bind_rows(self, inputs: Tensors) -> Passes:
        return self._bind(inputs, None, self.length)

    def checker(self, inputs: Tensors) -> Checker:
        """Checks the last document, as a batch of its own."""
        last = {name: inputs[name][:, -self.length :] for name in ("hidden", "dout")}
        return Layer(self.name, self.length, self.config).checker(inputs | last)

    def _bind(self, inputs: Tensors, offsets: torch.Tensor | None, row: int) -> Passes:
        layer = self._layer(inputs)

        def forward(hidden: torch.Tensor) -> Tensors:
            out, loss, indices = layer(hidden.view(-1, row, hidden.shape[2]), offsets, return_indices=True)
            last = indices[-1:, -self.length :] - (row - self.length)
            return {"out": out.view_as(hidden), "loss": loss, "indices": last.clamp_min_(-1)}

        return step_passes(layer, forward, inputs)


CASES = [
    Layer("dsa-8k", 8192, SPARSE, delayed=True),
    # The indexer of `transformers` would need 256 GiB for its scores.
    Layer("dsa-32k", 32768, SPARSE, steps=3, delayed=True, peer=False),
    PackedLayer("dsa-32k-packed", 32768, SPARSE, steps=3),
    Layer("dsa-128k", 131072, SPARSE, steps=1, peer=False),
    Layer("warmup-8k", 8192, SPARSE, mode="warmup", steps=3, peer=False),
    Layer("mla-8k", 8192, DENSE, delayed=True),
    Layer("mla-32k", 32768, DENSE, steps=3),
]
