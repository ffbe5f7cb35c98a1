"""Checks the fields of a layer's configuration, when it is made and whenever one changes."""

from contextlib import suppress
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any, NoReturn

from foveal.layers.checks import check_amount, check_choice, check_size
from foveal.ops.rounding import INDEXER_RECIPES, check_recipe

_SIZES = (
    "hidden_size",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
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
    "index_quantize": INDEXER_RECIPES,
    "kv_quantize": (None, "fp8"),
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
        "index_quantize",
        "index_topk",
        "indexer_loss_coeff",
        "indexer_loss_reduction",
        "kv_quantize",
        "sliding_window",
    }
)


def _dictionary(name: str, value: Any) -> dict:
    if not isinstance(value, str):
        with suppress(TypeError, ValueError):
            return dict(value)
    raise TypeError(f"{name} must be a dictionary, got {value!r}")


class _FixedDictionary(dict):
    """A dictionary in the configuration of a built layer, which would not notice a change to its items."""

    def __init__(self, items: Any = (), name: str = "this dictionary") -> None:
        super().__init__(items)
        self._name = name

    def __reduce__(self) -> tuple:
        return type(self), (dict(self), self._name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        _refuse_change(self._name)

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def _refuse_change(name: str) -> NoReturn:
    raise ValueError(
        f"{name} cannot change in a built layer; build another, with dataclasses.replace(config)"
    )


class CheckedFields:
    """Checks the fields that configurations share."""

    _fixed: frozenset[str] = frozenset()
    _LEAST_ROTATED = 1

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer reads some fields at each call, so a later change is checked too."""
        self._check_name(name)
        if name in _SIZES:
            check_size(name, value)
        elif name == "qk_rope_head_dim":
            check_size(name, value, self._LEAST_ROTATED)
        elif name in _LEAST_OF_OPTIONAL and value is not None:
            check_size(name, value, _LEAST_OF_OPTIONAL[name])
        elif name in _AMOUNTS:
            check_amount(name, value)
        elif name in _CHOICES:
            value = check_choice(name, value, _CHOICES[name])
            config: Any = self
            if name == "index_quantize" and value is not None and config.has_indexer:
                check_recipe(name, value, "index_head_dim", config.index_head_dim)
        elif name in _DICTIONARIES:
            value = _dictionary(name, value)
        if name not in self._fixed:
            super().__setattr__(name, value)
        elif value != getattr(self, name):
            _refuse_change(name)

    def _check_name(self, name: str) -> None:
        """Refuses a misspelt field. A user's subclass may add attributes that do not resemble one."""
        kind: Any = type(self)
        if name in kind.__dataclass_fields__ or name.startswith("_") or hasattr(kind, name):
            return
        similar = get_close_matches(name, kind.__dataclass_fields__, n=1, cutoff=0.85)
        if similar or CheckedFields in kind.__bases__:
            advice = f"; did you mean {similar[0]}?" if similar else ""
            raise AttributeError(f"{kind.__name__} has no field {name}{advice}")

    def _check_replacement(self, other: Any) -> None:
        """Refuses to let `other` take this one's place in a built layer if their fixed fields differ."""
        for name in sorted(self._fixed):
            if getattr(other, name, None) != getattr(self, name):
                _refuse_change(name)

    def _copy_for_layer(self) -> Any:
        """A copy in which only the fields that are read at each call can change."""
        config: Any = self
        copy = replace(config)
        fixed = frozenset(each.name for each in fields(config)) - _READ_AT_EACH_CALL
        for name in fixed.intersection(_DICTIONARIES):
            vars(copy)[name] = _FixedDictionary(getattr(copy, name), name)
        # A layer that is built dense has no indexer to select with.
        copy._fixed = fixed | {"index_topk"} if copy.index_topk is None else fixed
        return copy
