"""Keeps shared selections right through a recomputation.

Megatron stores a selection under its layer's number, and MTP's layers count from 1 again: in a hybrid model,
at every depth. A recomputed layer would read the selection of the last layer that had the number.
"""

from collections import ChainMap, deque
from collections.abc import Mapping
from typing import Any

from foveal.torch_internals import backward_pass


def as_in_the_forward(value: Any, reader: object, config: Any, packing: Any) -> Any:
    """`value`, or in a recomputation what this `reader` of MTP got in the forward of the micro-batch.

    Without packed sequences, Megatron gives each recomputed stack a store of its own.
    """
    if packing is None:
        return value
    calls = (config.mtp_num_layers or 1) if getattr(config, "mtp_use_repeated_layer", False) else 1
    values = vars(packing).setdefault("_foveal_selections_read", {}).setdefault(reader, deque(maxlen=calls))
    if backward_pass() < 0 or not values:
        values.append(value)
        return value
    values.rotate()  # The calls of a repeated layer are recomputed from the last to the first.
    return values[0]


def store_of_mtp(layer: Any, name: str, own: Any, decoders: Any, packing: Any) -> Mapping[int, Any]:
    """The store `name` of a `DSAttention` of MTP. It reads the decoder's too, but never writes there."""
    store = ChainMap(own, decoders)
    if not layer.skip_topk or layer.source_layer not in store:
        return store
    value = as_in_the_forward(store[layer.source_layer], (id(layer), name), layer.config, packing)
    return {layer.source_layer: value}
