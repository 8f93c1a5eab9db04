"""Both of a CPU's ways of attention equal its definition, on any trees."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lora_ens.engine.attention import cpu
from lora_ens.engine.tree import Tree

KEY_HEADS, SIZE = 2, 4
paths = st.lists(st.integers(0, 2), min_size=1, max_size=6)
added = st.lists(st.tuples(st.integers(0, 2), paths), min_size=1, max_size=4)


def context_of(tokens):
    context = Tree([0])
    context.tries[0].add(range(tokens), wanted=0)
    context.cache[0] = tuple(F.pad(torch.randn(2, KEY_HEADS, tokens, SIZE), (0, 0, 0, 1)))
    return context


def plain(trees, query, key, value, scale):
    outputs = {}
    for tree in trees:
        before = tree.context.cache[0] if tree.context else torch.zeros(2, KEY_HEADS, 1, SIZE)
        for trie in tree.tries.values():
            for slot, ancestors in zip(trie.addresses, map(trie.ancestors, trie.pending)):
                seen = [own for node, own in enumerate(trie.addresses) if ancestors >> node & 1]
                keys, values = (
                    torch.cat([old[:, :-1], x[seen].transpose(0, 1)], 1)
                    for old, x in zip(before, (key, value))
                )
                weights = (query[slot].view(KEY_HEADS, -1, SIZE) @ keys.mT * scale).softmax(dim=2)
                outputs[slot] = (weights @ values).flatten(0, 1)
    return torch.stack([outputs[slot] for slot in sorted(outputs)])


@pytest.mark.parametrize("path_cost", [0, 10**6], ids=["sparse", "chunked"])
@given(
    plans=st.lists(st.tuples(st.integers(0, 3), added), min_size=1, max_size=3),
    group=st.integers(1, 2),
    scale=st.sampled_from([0.5, 40]),  # the second would overflow a careless softmax
)
def test_outputs_and_gradients_equal_those_of_one_node_at_a_time(path_cost, plans, group, scale):
    torch.manual_seed(0)
    trees = [Tree(range(3), context_of(tokens) if tokens else None) for tokens, _ in plans]
    for tree, (_, own) in zip(trees, plans):
        for member, path in own:
            tree.tries[member].add(path, wanted=0)
    starts, tokens = {}, 0
    for trie in (tree.tries[member] for member in range(3) for tree in trees):
        starts[trie], trie.addresses = tokens, list(range(tokens, tokens + len(trie.tokens)))
        tokens += len(trie.tokens)
    inputs = [torch.randn(tokens, KEY_HEADS * n, SIZE, requires_grad=True) for n in (group, 1, 1)]
    with patch.object(cpu, "PATH_COST", path_cost):
        layout = cpu.CpuLayout(trees, starts, None)
    outputs = layout.attend(0, *inputs, scale), plain(trees, *inputs, scale)
    grad = torch.randn_like(inputs[0])
    ours, expected = ((own, *torch.autograd.grad(own, inputs, grad)) for own in outputs)
    torch.testing.assert_close(ours, expected, atol=1e-4 * scale, rtol=1e-3)


@given(added, st.integers(1, 20))
def test_parts_hold_each_trie_once(own, most):
    tree = Tree(range(3))
    for member, path in own:
        tree.tries[member].add(path, wanted=0)
    parts = list(tree.parts(most))
    assert [pair for part in parts for pair in part.tries.items()] == list(tree.tries.items())
    assert (len(parts) == 1) == (tree.pending <= most)
