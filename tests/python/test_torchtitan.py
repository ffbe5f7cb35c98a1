"""torchtitan's trainer on foveal, against a formula. `make torchtitan` installs what it needs."""

import importlib.util

import pytest

from ranks import run_on_ranks

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(importlib.util.find_spec("torchtitan") is None, reason="needs torchtitan"),
]


@pytest.mark.parametrize("ranks", [2, 4])
def test_training(ranks):
    run_on_ranks("torchtitan_cases", ranks, "cpu", seconds=900)
