"""The sizes and options of `AbsorbedMLA`."""

from dataclasses import dataclass, field
from typing import Any

from foveal.layers import hf_config as hf
from foveal.layers.config import CheckedFields
from foveal.layers.mla.route import EXPANDED, choose_route
from foveal.layers.rotary import read_rope


@dataclass
class MLAConfig(CheckedFields):
    """The sizes and options of `AbsorbedMLA`.

    Fields have Hugging Face's names where it has one. The default sizes are DeepSeek-V3's, and
    `index_topk=2048` makes them V3.2's.

    Args:
        hidden_size: The width of the layer's input and output.
        num_attention_heads: The number of heads.
        q_lora_rank: The width of the query latent. With None, the query has one projection and no norm, and
            the indexer reads the hidden states.
        kv_lora_rank: The width of the key-value latent.
        qk_nope_head_dim: The channels of a head's query and key that RoPE does not rotate.
        qk_rope_head_dim: The channels that it rotates, which may be none.
        v_head_dim: The channels of a head's value.
        rms_norm_eps: The epsilon that the two latent norms are built with.
        rope_parameters: Hugging Face's dictionary, with the `rope_type` "default" or "yarn".
        rope_interleave: Whether RoPE pairs the channels (2i, 2i + 1), instead of one from each half.
        initializer_range: The standard deviation of new projections.
        index_topk: How many keys each query selects. None means dense attention, without an indexer.
        index_n_heads: The number of the indexer's heads.
        index_head_dim: Their width.
        index_norm_eps: The epsilon of the indexer's LayerNorm.
        indexer_rope_interleave: As `rope_interleave`, for the indexer.
        indexer_relu: Whether the indexer's score has a ReLU.
        indexer_type: "full", or "shared" for a layer that has no indexer and must be given `indices`.
        indexer_loss_coeff: The factor on the indexer's loss. With 0, the indexer does not learn.
        indexer_loss_reduction: "mean" or "sum", over the tokens that are not padding.
        absorb: For dense attention, True absorbs the up-projections, and False expands K and V for each head.
            None takes the route that is less work.
        expanded_tokens: For sparse attention, how many leading tokens of each document are expanded. None
            estimates the best.
        split_kv_up_proj: Keeps the up-projections of K and V as two weights.
        delay_wgrad_compute: Defers the projections' weight gradients until `backward_dw()`.
        deterministic: Gives the same gradients on every run, as `torch.use_deterministic_algorithms` does.
        index_quantize: "fp8" or "mxfp4" rounds the indexer's queries and keys, as `quantize` of
            `indexer_topk` does. DeepSeek-V3.2 is served with "fp8".

    Example:
        ```python
        import foveal

        config = foveal.MLAConfig(index_topk=2048, indexer_loss_coeff=0.01)
        ```
    """

    _LEAST_ROTATED = 0

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0}
    )
    rope_interleave: bool = True
    initializer_range: float = 0.02

    index_topk: int | None = None
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_norm_eps: float = 1e-6
    indexer_rope_interleave: bool = False
    indexer_relu: bool = True
    indexer_type: str = "full"
    indexer_loss_coeff: float = 0.0
    indexer_loss_reduction: str = "mean"

    absorb: bool | None = None
    expanded_tokens: int | None = None
    split_kv_up_proj: bool = False
    delay_wgrad_compute: bool = False
    deterministic: bool = False
    index_quantize: str | None = None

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
        """Whether the layer is sparse and makes its own selection."""
        return self.index_topk is not None and self.indexer_type == "full"

    @property
    def expands_dense_attention(self) -> bool:
        """Whether dense attention expands K and V for each head, instead of absorbing the up-projections."""
        return choose_route(self, sparse=False)[0] == EXPANDED

    @classmethod
    def from_hf(cls, hf_config: Any, layer_idx: int | None = None, **overrides: Any) -> "MLAConfig":
        """Reads the configuration of DeepSeek-V2, V3 or V3.2, Kimi-K2 or GLM-5.

        The layer then computes what `transformers` does. As there, the latent norms get an epsilon of 1e-6
        whatever the model's `rms_norm_eps`. GLM-5 was released with 1e-5; for that, pass `rms_norm_eps=1e-5`.

        Args:
            hf_config: A configuration of `transformers`, or the dictionary in a `config.json`.
            layer_idx: The layer's number. It is needed only where some layers share another's selection. The
                layers for multi-token prediction (MTP) are numbered after the ordinary ones, so GLM-5.2's is
                78. The configuration must count them in `num_nextn_predict_layers`, and in a sparse model
                each has its own indexer.
            **overrides: Values for fields of this class.

        Raises:
            ValueError: `hf_config` has an option that the layer lacks, such as a bias, dropout, a sliding
                window, grouped key heads or another kind of RoPE. The message names it.
        """
        return cls(**hf.mla_fields(hf_config, layer_idx) | overrides)
