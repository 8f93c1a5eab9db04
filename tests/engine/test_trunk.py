"""Members that share their lower blocks, beside the same members run apart."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import (
    ANSWERS,
    QUESTIONS,
    assert_same,
    both_kinds,
    build_backbone,
    check_against_peft,
    labelled,
    random_ensemble,
    weights,
)

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data.examples import read_examples
from lora_ens.engine.attention.kv_cache import KVCache
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.stack import Stack
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.settings import TrainSettings
from lora_ens.training.best_epoch import BestEpoch
from lora_ens.training.schedule import Step
from lora_ens.training.trainer import Trainer


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return Backbone(build_backbone(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=4))


def apart(ensemble):
    twin = ensemble.with_members(ensemble.members)
    twin._roster.stack = Stack(twin.backbone, twin._roster.members)
    return twin


@both_kinds
def test_members_with_a_trunk_equal_peft(backbone, activated, each_path, tmp_path):
    ensemble = random_ensemble(backbone, 2, activated=activated, shared_blocks=1, size=0.3)
    assert ensemble._roster.stack.shared == 1
    check_against_peft(backbone, ensemble, tmp_path, rows=4)


@settings(max_examples=8)
@given(
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([None, 1, 150]),
    st.sampled_from([{}, {"temperature": 1}, {"estimator": "single"}, {"choices": ["north", "no", "7"]}]),
)
def test_a_trunk_changes_no_answer(deep, shared, activated, batch_tokens, way):
    ensemble = random_ensemble(deep, activated=activated, shared_blocks=shared)
    ours = ensemble.predict(QUESTIONS[2:], max_new_tokens=8, batch_tokens=batch_tokens, **way)
    assert_same(ours, apart(ensemble).predict(QUESTIONS[2:], max_new_tokens=8, **way))


@both_kinds
def test_the_trunk_gets_the_sum_of_the_members_gradients(backbone, activated, each_path):
    ensemble, found = random_ensemble(backbone, activated=activated, shared_blocks=1), []
    encoder = encoder_for(ensemble._roster, ensemble._manifest)
    prompts, answers = encoder.prompts(read_examples(QUESTIONS, labelled=True)), encoder.answers(ANSWERS)
    for shared in (0, 1):
        options = TrainSettings(pass_tokens=100, gradient_checkpointing=activated)
        trainer = Trainer(backbone, ensemble._roster.members, prompts, answers, options, shared=shared)
        losses = trainer.backward(Step([own.frozen for own in prompts], [[0, 2, 3], [1, 4, 0], [6, 3]]), 0)
        found.append([losses, *(own.grad for own in trainer.parameters)])
    assert {len(own) for own in found[1]} == {1, 3}
    for plain, ours in zip(*found):
        torch.testing.assert_close(ours, plain.sum_to_size(ours.shape), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("way", ["shared_blocks", "first_block"])
def test_the_trunk_reads_a_text_once(deep, way, monkeypatch):
    ensemble, read, states = random_ensemble(deep, 5, **{way: 3}), [], Backbone.states
    monkeypatch.setattr(
        Backbone, "states", lambda *own: read.append((own[4].blocks, len(own[1]))) or states(*own)
    )
    ensemble.score(["A prompt"], ["and an answer"])
    assert read == [(range(3), read[0][1]), (range(3, 4), 5 * read[0][1])]


def test_answers_that_differ_stay_within_the_bound(deep, monkeypatch):
    ensemble, held, place = random_ensemble(deep, 6, shared_blocks=3, size=1), {}, KVCache._place

    def spy(cache, *own):
        free = place(cache, *own)
        held[cache.layers] = cache.touched * len(cache.layers) / deep.depth
        return free

    monkeypatch.setattr(KVCache, "_place", spy)
    found = ensemble.predict([f"{n}?" for n in range(12)], max_new_tokens=12, batch_tokens=500)
    assert min(len(set(p.samples)) for p in found) > 4
    assert 250 < sum(held.values()) <= 500


def test_the_trunk_is_trained_saved_and_left_by_a_member_that_trains_alone(deep, tmp_path):
    rows, options = labelled(0, 60), {"epochs": 2, "learning_rate": 0.02}
    made = LoraEnsemble(deep, 3, shared_blocks=2).fit(rows[:40], validation=rows[40:], **options)
    made.save_pretrained(tmp_path)
    ensemble = LoraEnsemble.from_pretrained(tmp_path, backbone=deep)
    assert ensemble._roster.stack.shared == 2
    assert all(b.any() for _, b in ensemble._roster.members[1].weights.values())
    assert [p.answer for p in ensemble.predict(["a 100", "a 102"])] == ["y", "y"]

    ensemble.fit(rows[:8], members=["seed-1"], validation=None, epochs=1)
    assert ensemble._roster.stack.shared == 0
    assert torch.equal(weights(ensemble, "seed-0"), weights(made, "seed-0"))


def test_copies_of_one_member_still_part_in_training(deep, tmp_path):
    ensemble = random_ensemble(deep, 1)
    ensemble.save_pretrained(tmp_path)
    ensemble.add_member(tmp_path / "seed-0", "copy")
    [p] = ensemble.score(["a"], ["y"])
    np.testing.assert_allclose(*p.token_logprobs, atol=1e-5)
    assert ensemble.fit(labelled(0, 16), validation=None, epochs=1)._roster.stack.shared == 0


@pytest.mark.parametrize(
    ("rows", "shared"), [(labelled(0, 8), 2), (QUESTIONS, 1)], ids=["prompts", "contexts"]
)
def test_the_fast_preset_trains_a_trunk_where_there_is_no_context_to_share(deep, rows, shared):
    ensemble = LoraEnsemble(deep, 2, preset="fast").fit(rows, epochs=1, validation=None)
    assert ensemble._roster.stack.shared == shared  # the lowest block has no adapter


def test_members_with_a_trunk_keep_one_epoch():
    trunk, own = torch.zeros(1, 1, 1), torch.zeros(2, 1, 1)
    best = BestEpoch([trunk, own], 2)
    for epoch, losses in enumerate([[1.0, 4.0], [2.0, 2.0], [4.0, 1.0]], 1):
        trunk.fill_(epoch), own.fill_(epoch)
        best.offer(epoch, torch.tensor(losses))
    best.restore()
    assert torch.cat([trunk, own]).flatten().tolist() == [2, 2, 2]


def test_members_need_a_block_of_their_own(deep):
    with pytest.raises(LoraEnsError, match="shared_blocks is 4; it must be a whole number from 0 to 3"):
        LoraEnsemble(deep, shared_blocks=4)
