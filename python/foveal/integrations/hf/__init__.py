"""foveal inside Hugging Face `transformers`. See docs/transformers.md."""

from foveal.integrations.hf.attention import register
from foveal.integrations.hf.patching import patch

__all__ = ["patch", "register"]
