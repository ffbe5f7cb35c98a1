"""The sizes of a training run."""

from dataclasses import dataclass

from foveal.cli.common import UserError

HEADS = 4
ATTENTIONS = {
    "mha": "multi-head attention",
    "mla": "latent attention",
    "dsa": "DeepSeek Sparse Attention",
    "csa": "DeepSeek-V4's compressed attention",
    "qsa": "Qwen Sparse Attention",
}


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_tokens: int
    context: int
    layers: int
    width: int
    topk: int
    microbatches: int = 2
    attention: str = "dsa"
    seed: int = 0
    kernels: str = "foveal"
    context_parallel: int = 1
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        if self.width % (8 * HEADS) or self.width > 256 * HEADS:
            raise UserError(
                f"--width must be a multiple of {8 * HEADS} up to {256 * HEADS}, got {self.width}"
            )
        if self.kernels == "sdpa" and self.attention != "mha":
            raise UserError(f"--kernels sdpa needs --attention mha; the attention is {self.attention}")
        if self.attention not in ("mla", "dsa") and self.context_parallel * self.tensor_parallel > 1:
            raise UserError("--context-parallel and --tensor-parallel need --attention mla or dsa")
        if HEADS % self.tensor_parallel:
            raise UserError(f"--tensor-parallel must divide the {HEADS} heads, got {self.tensor_parallel}")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be from 0 to 2^63 - 1, got {self.seed}")

    @property
    def has_indexer(self) -> bool:
        return self.attention in ("dsa", "csa", "qsa")

    @property
    def dense_steps(self) -> int:
        """Sparse attention begins after so many steps, in which its indexer learns from dense attention."""
        return self.steps // 4

    @property
    def learning_rate(self) -> float:
        return min(0.5 / self.width, 1e-2)


DEFAULTS = {
    "cpu": Settings(steps=400, batch_tokens=512, context=256, layers=2, width=128, topk=32),
    "cuda": Settings(steps=800, batch_tokens=4096, context=1024, layers=4, width=256, topk=128),
}
