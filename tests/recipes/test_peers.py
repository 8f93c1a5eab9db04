"""The speed benchmark's peers do the same work as our engine."""

import numpy as np
import pytest
import torch
from tiny import ANSWERS, QUESTIONS, random_ensemble
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import operations
from benchmarks.speed.peft_loop import PeftMember
from benchmarks.speed.peft_peers import CopiedCache, Merged, MixedBatches
from benchmarks.speed.tuning import tune
from lora_ens.data.examples import read_examples
from lora_ens.engine import matmul
from lora_ens.settings import TrainSettings

ROWS = [row for row in QUESTIONS if "context" in row]
EXAMPLES = read_examples(ROWS, labelled=True)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("way", [PeftMember, Merged, CopiedCache])
@torch.no_grad()
def test_a_peer_writes_and_scores_as_we_do(backbone, way, tuned, tmp_path):
    ensemble, answers = random_ensemble(backbone, 1, activated=way is CopiedCache), ANSWERS[: len(ROWS)]
    ensemble.save_pretrained(tmp_path)
    peer = way(tmp_path)
    if tuned:
        tune(peer.model, "fp32", training=False)
    assert peer.answer(EXAMPLES, 3, 5) == [
        tuple(p.token_ids) for p in ensemble.predict(ROWS, max_new_tokens=5)
    ]
    theirs = peer.logprobs(peer.encoder.prompts(EXAMPLES), peer.encoder.answers(answers))
    ours = np.concatenate([p.token_logprobs[0] for p in ensemble.score(ROWS, answers)])
    np.testing.assert_allclose(theirs.cpu(), ours, atol=1e-3)


def test_mixed_batches_write_what_each_member_does(gpt2, tmp_path):
    ensemble = random_ensemble(gpt2)
    ensemble.save_pretrained(tmp_path)
    ours = [tuple(draft.token_ids) for p in ensemble.predict(ROWS, max_new_tokens=5) for draft in p.drafts]
    assert MixedBatches(tmp_path).answer(EXAMPLES, 4, 5) == ours


@pytest.mark.parametrize(("way", "precision"), [(PeftMember, "fp32"), (CopiedCache, "w8a8")])
def test_a_tuned_peer_learns(gpt2, way, precision, tmp_path):
    random_ensemble(gpt2, 1, activated=way is CopiedCache, size=0.01).save_pretrained(tmp_path)
    peer = way(tmp_path)
    tune(peer.model, precision, training=True)
    peer.fit(EXAMPLES, TrainSettings(epochs=60, learning_rate=0.02))
    assert list(map(peer.encoder.text, peer.answer(EXAMPLES, 8, 16))) == [row["answer"] for row in ROWS]


def test_the_operations_counted_are_most_of_those_performed_and_no_more(gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr(matmul, "ONEDNN", False)  # torch's counter does not know its matmuls
    ensemble, examples = random_ensemble(gpt2.name, rank=1), read_examples(["1", "2"], labelled=False)
    ensemble.save_pretrained(tmp_path)
    with FlopCounterMode(display=False) as counter:
        results = ensemble.predict(examples, max_new_tokens=3)
    assert (
        0.5 < operations.of_answering(ensemble, tmp_path, examples, results) / counter.get_total_flops() <= 1
    )
