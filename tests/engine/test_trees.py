"""Properties of prefix trees and of the batches made from them."""

from hypothesis import given
from hypothesis import strategies as st

from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine.batching import bundles, pack
from lora_ens.engine.tree import Tree, Trie
from lora_ens.inference.decoding import speculative_draft

paths = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple)


@given(st.lists(st.tuples(st.integers(0, 1), paths), min_size=1, max_size=8))
def test_a_node_sees_exactly_its_own_path(added):
    tree = Tree([0, 1])
    nodes = [tree.tries[member].add(path, len(path)) for member, path in added]
    visible = tree.visibility()
    for (member, path), own in zip(added, nodes):
        trie = tree.tries[member]
        for depth, node in enumerate(own):
            assert [trie.tokens[slot] for slot in visible[member, node].nonzero()[0]] == list(
                path[: depth + 1]
            )
            assert trie.depth(node) == depth
    prefixes = {(member, path[:end]) for member, path in added for end in range(1, len(path) + 1)}
    assert tree.pending == len(prefixes)


def test_a_node_read_without_its_state_is_read_again_when_wanted():
    trie = Trie()
    trie.add((1, 2, 3), wanted=1)
    trie.cached = 3
    assert trie.add((1, 2, 3), wanted=1) == [2]
    assert trie.add((1, 2), wanted=1) == [3] and trie.depth(3) == 1


@given(paths, paths, paths)
def test_a_trie_that_was_cut_goes_on_as_if_it_had_never_grown(first, wrong, later):
    cut, plain = Trie(), Trie()
    for trie in (cut, plain):
        trie.add(first, len(first))
        trie.cached = len(trie.tokens)
    cut.add(wrong, len(wrong))
    cut.cut(len(first))
    assert cut.add(later, 1) == plain.add(later, 1)
    assert (cut.tokens, cut.hidden, cut.pending) == (plain.tokens, plain.hidden, plain.pending)


def test_guesses_follow_the_longest_match_and_go_round_a_loop():
    assert speculative_draft((1, 2, 3, 4, 2, 9), (1, 2), 5) == (3, 4)
    assert speculative_draft((1,), (7, 8, 7, 8, 7, 8), 3) == (7, 8, 7)
    assert (
        speculative_draft((1, 2), (3,), 5)
        == speculative_draft((1, 1), (), 5)
        == speculative_draft((1, 2), (1,), 0)
        == ()
    )


@given(st.lists(st.integers(0, 20)), st.integers(1, 30))
def test_packing_keeps_order_and_the_limit(sizes, limit):
    runs = list(pack(sizes, int, limit))
    assert [size for run in runs for size in run] == sizes
    assert all(sum(run) <= limit or len(run) == 1 for run in runs)


@given(
    st.lists(st.builds(Prompt, st.sampled_from([(), (5,), (6, 7)]), paths), max_size=20), st.integers(1, 60)
)
def test_bundles_hold_each_prompt_once_and_know_their_size(prompts, limit):
    planned = bundles(prompts, [2] * len(prompts), limit)
    assert sorted(index for bundle in planned for index in bundle.indices) == list(range(len(prompts)))
    for bundle in planned:
        trie = Trie()
        for index in bundle.indices:
            assert prompts[index].frozen == bundle.frozen
            trie.add(prompts[index].adapted, wanted=1)
        assert bundle.trie_tokens == len(trie.tokens) + 2 * len(bundle.indices)
