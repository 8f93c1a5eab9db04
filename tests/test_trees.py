"""Properties of prefix trees and of the batches made from them."""

from hypothesis import given
from hypothesis import strategies as st

from lora_ens.language.batching import bundles, pack
from lora_ens.language.guessing import guess
from lora_ens.language.template import Prompt
from lora_ens.language.tree import Lane, Tree

paths = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple)


@given(st.lists(st.tuples(st.integers(0, 1), paths), min_size=1, max_size=8))
def test_a_node_sees_exactly_its_own_path(added):
    tree = Tree([0, 1])
    nodes = [tree.lanes[member].add(path, len(path)) for member, path in added]
    visible = tree.visibility()
    for (member, path), own in zip(added, nodes):
        lane = tree.lanes[member]
        for depth, node in enumerate(own):
            assert [lane.tokens[slot] for slot in visible[member, node].nonzero()[0]] == list(
                path[: depth + 1]
            )
            assert lane.depth(node) == depth
    prefixes = {(member, path[:end]) for member, path in added for end in range(1, len(path) + 1)}
    assert tree.unread == len(prefixes)


def test_a_node_read_without_its_state_is_read_again_when_wanted():
    lane = Lane()
    lane.add((1, 2, 3), wanted=1)
    lane.read = 3
    assert lane.add((1, 2, 3), wanted=1) == [2]
    assert lane.add((1, 2), wanted=1) == [3] and lane.depth(3) == 1


@given(paths, paths, paths)
def test_a_lane_that_was_cut_goes_on_as_if_it_had_never_grown(first, wrong, later):
    cut, plain = Lane(), Lane()
    for lane in (cut, plain):
        lane.add(first, len(first))
        lane.read = len(lane.tokens)
    cut.add(wrong, len(wrong))
    cut.cut(len(first))
    assert cut.add(later, 1) == plain.add(later, 1)
    assert (cut.tokens, cut.hidden, cut.unread) == (plain.tokens, plain.hidden, plain.unread)


def test_guesses_follow_the_longest_match_and_go_round_a_loop():
    assert guess((1, 2, 3, 4, 2, 9), (1, 2), 5) == (3, 4)
    assert guess((1,), (7, 8, 7, 8, 7, 8), 3) == (7, 8, 7)
    assert guess((1, 2), (3,), 5) == guess((1, 1), (), 5) == guess((1, 2), (1,), 0) == ()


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
        lane = Lane()
        for index in bundle.indices:
            assert prompts[index].frozen == bundle.frozen
            lane.add(prompts[index].adapted, wanted=1)
        assert bundle.lane_tokens == len(lane.tokens) + 2 * len(bundle.indices)
