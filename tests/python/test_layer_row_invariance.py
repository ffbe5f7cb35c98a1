"""The manual's recipe gives a token the same bits in a prefix, another batch and another packing."""

import itertools
from functools import partial

import pytest
import torch

import csa_cases
import layer_cases
from harness import assert_identical, int32
from layer_cases import normal

CAPACITY = 256  # the tokens of every call, with the padding
LAYERS = {
    "sparse": partial(layer_cases.make_layer, expanded_tokens=0),
    "absorbed": partial(layer_cases.make_layer, index_topk=None, absorb=True),
    "expanded": partial(layer_cases.make_layer, index_topk=None, absorb=False),
    **{f"csa_{kind}": partial(csa_cases.make_layer, **options) for kind, options in csa_cases.KINDS.items()},
}


def packed(layer, *documents):
    """Each document's output, from one call that is padded to CAPACITY tokens."""
    offsets = [0, *itertools.accumulate(map(len, documents))]
    hidden = torch.nn.functional.pad(torch.cat(documents), (0, 0, 0, CAPACITY - offsets[-1]))
    out, _ = layer(hidden, int32(offsets, hidden.device))
    return out[: offsets[-1]].split([len(document) for document in documents])


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_a_fixed_route_and_token_count_give_a_token_the_same_bits(device, kind):
    layer = LAYERS[kind](device)
    document, *others = (normal(length, device=device) for length in (101, 13, 70, 72))
    (expected,) = packed(layer, document)

    for length in (1, 37, 100):
        assert_identical({"prefix": packed(layer, document[:length])[0]}, {"prefix": expected[:length]})
    for place in range(len(others) + 1):
        documents = [*others[:place], document, *others[place:]]
        assert_identical({"packed": packed(layer, *documents)[place]}, {"packed": expected})
    rows = normal(2, CAPACITY // 2, device=device)
    rows[1, : len(document)] = document
    assert_identical({"batch": layer(rows)[0][1, : len(document)]}, {"batch": expected})


@torch.no_grad()
@pytest.mark.parametrize(("expanded_tokens", "is_same"), [(70, True), (20, False)])
def test_a_later_document_keeps_its_routes_unless_documents_are_long(device, expanded_tokens, is_same):
    layer = layer_cases.make_layer(device, expanded_tokens=expanded_tokens)
    document, other = normal(101, device=device), normal(130, device=device)
    assert torch.equal(packed(layer, document, other)[0], packed(layer, other, document)[1]) == is_same
