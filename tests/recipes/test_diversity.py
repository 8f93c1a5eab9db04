"""Each way to make members differ does what it says."""

from unittest.mock import Mock

import pytest
import torch
from tiny import labelled

from benchmarks import diversity
from lora_ens import LoraEnsemble
from lora_ens.data import read_examples
from lora_ens.settings import AdapterSettings, TrainSettings

PLAN = diversity.FitPlan(
    read_examples(labelled(0, 24), labelled=True),
    AdapterSettings(dropout=0.5),
    TrainSettings(epochs=1, learning_rate=0.01, batch_size=2),
    {},
)


def first_factors(backbone, way):
    ensemble = way(LoraEnsemble(backbone, 3, dropout=0.5), PLAN)
    return next(iter(ensemble._roster.stack.factors.values()))[:2]


@pytest.fixture(scope="module")
def plain(llama):
    return first_factors(llama, lambda ensemble, plan: plan.fit(ensemble))


def test_each_member_gets_a_resample_of_its_own():
    calls = diversity.bootstrap(Mock(members=["a", "b"]), PLAN).fit.call_args_list
    assert [call.kwargs["members"] for call in calls] == [["a"], ["b"]]
    one, other = (call.args[0] for call in calls)
    assert len(one) == 24 and 8 < len(set(one)) < 22 and set(one) != set(other)


def test_mixed_members_have_their_own_ranks_and_all_learn(llama):
    _, b = first_factors(llama, diversity.mixed)
    assert b.any(dim=2).sum(dim=1).tolist() == [8, 2, 32]


def test_repulsion_turns_the_updates_apart(llama, plain):
    a, b = first_factors(llama, diversity.repulsion)
    updates = 100 * (b.mT @ a).flatten(1)
    cosines = torch.cosine_similarity(updates[:, None], updates[None], dim=2)
    torch.testing.assert_close(diversity.squared_cosines(a, 100 * b), cosines**2, atol=1e-3, rtol=0)
    assert diversity.squared_cosines(a, b).triu(1).sum() < diversity.squared_cosines(*plain).triu(1).sum() / 2


def test_mc_dropout_masks_the_inputs_of_one_adapter(llama, plain):
    a, b = first_factors(llama, diversity.mc_dropout)
    kept = a != 0
    torch.testing.assert_close(a, 2 * plain[0][:1] * kept, atol=1e-4, rtol=0)
    assert 0.3 < kept.float().mean() < 0.7 and not kept[0].equal(kept[1]) and b[0].equal(b[2])
