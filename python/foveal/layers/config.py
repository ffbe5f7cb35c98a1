"""The sizes and options of `AbsorbedMLA`."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from foveal.layers import hf_config as hf
from foveal.layers._checks import check_amount, check_choice, check_size
from foveal.layers.rotary import read_rope

_SIZES = (
    "hidden_size",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "index_n_heads",
    "index_head_dim",
)
_LEAST_OF_OPTIONAL = {"q_lora_rank": 1, "index_topk": 1, "expanded_tokens": 0}
_AMOUNTS = ("rms_norm_eps", "index_norm_eps", "indexer_loss_coeff", "initializer_range")
_DICTIONARIES = ("rope_parameters", "compress_rates")
_CHOICES: dict[str, tuple] = {
    "rope_interleave": (True, False),
    "indexer_rope_interleave": (True, False),
    "indexer_relu": (True, False),
    "indexer_type": ("full", "shared"),
    "indexer_loss_reduction": ("mean", "sum"),
    "absorb": (None, True, False),
    "split_kv_up_proj": (True, False),
    "delay_wgrad_compute": (True, False),
    "deterministic": (True, False),
}
_READ_AT_EACH_CALL = frozenset(
    {
        "absorb",
        "delay_wgrad_compute",
        "deterministic",
        "expanded_tokens",
        "index_topk",
        "indexer_loss_coeff",
        "indexer_loss_reduction",
        "sliding_window",
    }
)


def _dictionary(name: str, value: Any) -> dict:
    if not isinstance(value, str):
        with suppress(TypeError, ValueError):
            return dict(value)
    raise TypeError(f"{name} must be a dictionary, got {value!r}")


class CheckedFields:
    """Checks the fields that configurations share."""

    _fixed: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer reads some fields at each call, so a later change is checked too."""
        if name in _SIZES:
            check_size(name, value)
        elif name in _LEAST_OF_OPTIONAL and value is not None:
            check_size(name, value, _LEAST_OF_OPTIONAL[name])
        elif name in _AMOUNTS:
            check_amount(name, value)
        elif name in _CHOICES:
            value = check_choice(name, value, _CHOICES[name])
        elif name in _DICTIONARIES:
            value = _dictionary(name, value)
        if name in self._fixed and value != getattr(self, name):
            raise ValueError(
                f"{name} cannot change in a built layer; build another, with dataclasses.replace(config)"
            )
        super().__setattr__(name, value)

    def _copy_for_layer(self) -> Any:
        """A copy in which only the fields that are read at each call can change."""
        config: Any = self
        copy = replace(config)
        copy._fixed = frozenset(each.name for each in fields(config)) - _READ_AT_EACH_CALL
        return copy


@dataclass
class MLAConfig(CheckedFields):
    """Fields have Hugging Face's names where it has one. The default sizes are DeepSeek-V3's."""

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536  # None: the query has one projection, and no norm
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    rms_norm_eps: float = 1e-6  # of the two latent norms
    rope_parameters: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0}
    )
    rope_interleave: bool = True  # a pair is two neighbouring channels, not one from each half
    initializer_range: float = 0.02

    index_topk: int | None = None  # None: dense attention, without an indexer
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_norm_eps: float = 1e-6
    indexer_rope_interleave: bool = False
    indexer_relu: bool = True
    indexer_type: str = "full"  # "shared": the layer has no indexer, and is given an earlier one's selection
    indexer_loss_coeff: float = 0.0
    indexer_loss_reduction: str = "mean"

    absorb: bool | None = None  # of dense attention. False expands K and V per head; None takes the faster
    expanded_tokens: int | None = None  # of sparse attention, that expand too; None takes the fastest
    split_kv_up_proj: bool = False
    delay_wgrad_compute: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        read_rope(self.rope_parameters, self.qk_rope_head_dim)

        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim is {self.qk_rope_head_dim}; expected an even width")
        if self.has_indexer and self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(
                f"index_head_dim is {self.index_head_dim}; expected at least qk_rope_head_dim, "
                f"{self.qk_rope_head_dim}, which is how many of its channels rotate"
            )
        if self.index_topk is None and self.indexer_type == "shared":
            raise ValueError("indexer_type is 'shared', but index_topk is None, which means dense attention")

    @property
    def has_indexer(self) -> bool:
        return self.index_topk is not None and self.indexer_type == "full"

    @classmethod
    def from_hf(cls, hf_config: Any, layer_idx: int | None = None, **overrides: Any) -> "MLAConfig":
        """The attention of DeepSeek-V2, V3 or V3.2, Kimi-K2 or GLM-5, as `transformers` computes it.

        Args:
            hf_config: a configuration of `transformers`, or the dictionary in a `config.json`.
            layer_idx: which layer. It is needed only where some layers share another's selection.
            overrides: fields of this class.

        Raises:
            ValueError: names an option of `hf_config` that the layer does not have.
        """
        return cls(**hf.mla_fields(hf_config, layer_idx) | overrides)
