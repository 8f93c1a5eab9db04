import re

import numpy as np
import pytest
import torch
from tiny import ANSWERS, END, QUESTIONS, assert_same, cpu_only, random_ensemble, snapshot, weights

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data.tokenization.template import Prompt
from lora_ens.settings import TrainSettings
from lora_ens.training import checkpoint
from lora_ens.training.schedule import Schedule
from lora_ens.training.trainer import Trainer

QUICK = {"epochs": 2, "batch_size": 3, "validation": None}


@pytest.mark.parametrize("read_context_once", [True, False])
@pytest.mark.parametrize("pass_tokens", [60, 1024])
def test_a_member_trains_alike_alone_and_among_ten(gpt2, read_context_once, pass_tokens):
    shape = {"dropout": 0.2, "read_context_once": read_context_once}
    settings = QUICK | {"max_grad_norm": 0.05, "pass_tokens": pass_tokens, "window_tokens": 50}
    ten = LoraEnsemble(gpt2, 10, **shape).fit(QUESTIONS, **settings)
    alone = LoraEnsemble(gpt2, 1, seed=3, **shape).fit(QUESTIONS, **settings)
    torch.testing.assert_close(weights(alone, "seed-3"), weights(ten, "seed-3"), atol=5e-5, rtol=0)
    assert (weights(ten, "seed-3") - weights(ten, "seed-4")).abs().max() > 0.1


def test_dropout_acts_in_training(gpt2):
    plain, dropped = (LoraEnsemble(gpt2, 1, dropout=rate).fit(QUESTIONS, **QUICK) for rate in (0, 0.5))
    assert (weights(plain, "seed-0") - weights(dropped, "seed-0")).abs().max() > 1e-3


def test_training_one_member_leaves_the_others_and_the_backbone_alone(gpt2):
    def backbone_weights():
        tensors = [
            *gpt2.body.parameters(),
            *(layer.weight.unpack().to_dense() for layer in gpt2.layers.values()),
            gpt2.head.weight,
        ]
        return torch.cat([tensor.flatten() for tensor in tensors])

    ensemble, frozen = random_ensemble(gpt2), backbone_weights()
    before = [weights(ensemble, name) for name in ensemble.members]
    ensemble.fit(QUESTIONS, members=["seed-1"], weight_decay=0.1, **QUICK)
    same = [torch.equal(old, weights(ensemble, name)) for old, name in zip(before, ensemble.members)]
    assert same == [True, False, True] and torch.equal(frozen, backbone_weights())


def test_answers_of_mixed_length_each_learn_one_end_marker(llama):
    answers = ["a", "be", "cat", "dune", "eagle", "7", "0.50", "no way"]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in zip("STUVWXYZ", answers)]
    ensemble = LoraEnsemble(llama, 2, rank=16).fit(rows, epochs=150, learning_rate=0.01, validation=None)
    written = ensemble.predict(rows)
    assert [p.samples for p in written] == [[answer] * 2 for answer in answers]
    assert all(p.tokens.count(END) == 1 and p.tokens[-1] == END and not p.cut_off for p in written)
    for own, given in zip(written, ensemble.score(rows, answers)):
        np.testing.assert_allclose(own.token_logprobs, given.token_logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "settings", "activated"),
    [(QUESTIONS, {}, True), (QUESTIONS, {"read_context_once": False}, False), (QUESTIONS[3:4], {}, False)],
)
def test_contexts_are_read_once_by_default(gpt2, rows, settings, activated):
    ensemble = LoraEnsemble(gpt2, 2, **settings).fit(rows, **QUICK)
    assert (ensemble._roster.invocation is not None) == activated


def test_more_training_keeps_the_kind_of_adapter(gpt2):
    assert (
        LoraEnsemble(gpt2, 1).fit(QUESTIONS[3:4], **QUICK).fit(QUESTIONS, **QUICK)._roster.invocation is None
    )


def test_each_member_meets_every_example_once_an_epoch_in_its_own_order():
    prompts = [Prompt((n // 4,) * 10, (n,)) for n in range(40)]
    schedule = Schedule(prompts, [""] * 40, TrainSettings(epochs=2, batch_size=5, window_tokens=30))
    steps = list(schedule.steps(["seed-0", "seed-1"]))
    orders = [[index for step in steps for index in step.batches[member]] for member in (0, 1)]
    assert len(steps) == len(schedule) and orders[0] != orders[1]
    assert all(sorted(order[:40]) == sorted(order[40:]) == list(range(40)) for order in orders)
    for step in steps:
        assert sum(map(len, step.contexts)) <= 30 and max(map(len, step.batches)) <= 5
        assert {prompts[index].frozen for batch in step.batches for index in batch} <= set(step.contexts)


def interrupted_fit(ensemble, monkeypatch, at, **settings):
    backward = Trainer.backward

    def stop(self, step, number):
        if number == at:
            raise KeyboardInterrupt
        return backward(self, step, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(Trainer, "backward", stop)
        ensemble.fit(QUESTIONS, **settings)


@pytest.mark.parametrize("at", [1, 4])
def test_a_resumed_run_equals_an_unbroken_one(gpt2, tmp_path, monkeypatch, at):
    settings = QUICK | {"checkpoint": tmp_path / "state", "window_tokens": 50}
    unbroken = LoraEnsemble(gpt2, 2, dropout=0.1).fit(QUESTIONS, **settings | {"checkpoint": None})
    interrupted_fit(LoraEnsemble(gpt2, 2, dropout=0.1), monkeypatch, at, **settings)
    taken, backward = [], Trainer.backward
    monkeypatch.setattr(Trainer, "backward", lambda self, step, n: taken.append(n) or backward(self, step, n))
    resumed = LoraEnsemble(gpt2, 2, dropout=0.1).fit(QUESTIONS, **settings)
    assert taken[0] == at
    for name in unbroken.members:
        torch.testing.assert_close(weights(resumed, name), weights(unbroken, name), atol=1e-6, rtol=0)


def test_a_foreign_or_damaged_checkpoint_is_refused_and_kept(gpt2, tmp_path, monkeypatch):
    settings = QUICK | {"checkpoint": tmp_path / "state"}
    interrupted_fit(LoraEnsemble(gpt2, 2), monkeypatch, 2, **settings)
    before = snapshot(tmp_path)
    with pytest.raises(LoraEnsError, match="other examples or settings"):
        LoraEnsemble(gpt2, 2).fit(QUESTIONS[1:], **settings)
    assert snapshot(tmp_path) == before
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:-9])
    with pytest.raises(LoraEnsError, match="state is damaged"):
        LoraEnsemble(gpt2, 2).fit(QUESTIONS, **settings)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "no examples"),
        ([{"prompt": "Hi"}], {}, "no 'answer'; it has 'prompt'"),
        ([*QUESTIONS, {"prompt": "x" * 1100, "answer": "y"}], {}, "Example 8 is too long"),
        (QUESTIONS, {"validation": [{"prompt": "x" * 1100, "answer": "y"}]}, "too long"),
        (QUESTIONS, {"epoch": 1}, "no setting 'epoch'"),
        (QUESTIONS, {"epochs": 0}, "epochs is 0"),
        (QUESTIONS, {"members": ["seed-9"]}, "no member 'seed-9'"),
        (QUESTIONS, {"learning_rate": 1e30}, "Member 'seed-0' diverged"),
    ],
)
def test_a_failed_fit_changes_nothing(gpt2, tmp_path, rows, settings, message):
    ensemble = random_ensemble(gpt2)
    before = ensemble.score(QUESTIONS, ANSWERS)
    with pytest.raises(LoraEnsError, match=message):
        ensemble.fit(rows, checkpoint=tmp_path / "run" / "state", **settings)
    assert_same(before, ensemble.score(QUESTIONS, ANSWERS))
    assert not snapshot(tmp_path)


def test_the_default_answer_length_follows_the_training_answers(gpt2):
    ensemble = LoraEnsemble(gpt2, 1).fit([{"prompt": "Hi", "answer": "z" * 78}], **QUICK)
    assert len(ensemble.predict(["Hi"])[0].tokens) == 100


# The longer members learn the training answers, the worse they do on these.
CONTRARY = [row | {"prompt": f"{row['prompt']}?", "answer": "Qq" * 9} for row in QUESTIONS]
OVERFITTING = {"epochs": 4, "learning_rate": 0.03, "validation": CONTRARY, "unanswerable": 0}


def loss_on(ensemble, rows):
    scored = ensemble.score(rows, [row["answer"] for row in rows])
    return -np.concatenate([p.token_logprobs for p in scored], axis=1).mean()


@cpu_only("with a GPU's dropout masks, these members overfit too little")
def test_each_epoch_shows_its_validation_loss_and_the_best_is_kept(gpt2, caplog):
    caplog.set_level("INFO", "lora_ens")
    best = LoraEnsemble(gpt2, 1, dropout=0.1).fit(QUESTIONS, **OVERFITTING)
    shown = list(map(float, re.findall(r"Epoch \d: loss [\d.]+, validation loss (\d+\.\d+)", caplog.text)))
    last = LoraEnsemble(gpt2, 1, dropout=0.1).fit(QUESTIONS, **OVERFITTING, keep_best_epoch=False)
    assert len(shown) == 4 and min(shown) < shown[-1] - 0.05
    assert [loss_on(own, CONTRARY) for own in (best, last)] == pytest.approx(
        [min(shown), shown[-1]], abs=2e-3
    )


def test_a_resumed_run_remembers_its_best_epoch(gpt2, tmp_path, monkeypatch):
    unbroken = LoraEnsemble(gpt2, 2).fit(QUESTIONS, **OVERFITTING)
    settings = OVERFITTING | {"checkpoint": tmp_path / "state"}
    interrupted_fit(LoraEnsemble(gpt2, 2), monkeypatch, 3, **settings)
    resumed = LoraEnsemble(gpt2, 2).fit(QUESTIONS, **settings)
    for name in unbroken.members:
        torch.testing.assert_close(weights(resumed, name), weights(unbroken, name), atol=1e-6, rtol=0)
