"""foveal inside Megatron-Core. See docs/guides/megatron.md."""

from foveal.integrations.megatron.backend import enable
from foveal.integrations.megatron.replay import record_selections, replay_selections
from foveal.integrations.megatron.specs import attention_spec, convert_spec

__all__ = ["attention_spec", "convert_spec", "enable", "record_selections", "replay_selections"]
