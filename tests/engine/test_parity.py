"""Ours = PEFT."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tiny import (
    ANSWERS,
    QUESTIONS,
    both_kinds,
    check_against_peft,
    check_gradients,
    peft_model,
    plain_distributions,
    plain_logprobs,
    plain_tokens,
    random_ensemble,
)

from lora_ens.data.examples import read_examples
from lora_ens.engine import lora, matmul
from lora_ens.engine.backbone import Backbone
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.settings import TrainSettings
from lora_ens.training.schedule import Step
from lora_ens.training.trainer import Trainer


@both_kinds
def test_scores_and_cached_decoding_equal_peft(backbone, activated, each_path, tmp_path):
    check_against_peft(backbone, random_ensemble(backbone, activated=activated), tmp_path)


@pytest.mark.parametrize("fault", [AttributeError, RuntimeError])
@pytest.mark.parametrize("operator", ["_linear_pointwise", "_reorder_linear_weight"])
def test_the_plain_matmul_serves_where_a_private_operator_fails(
    backbone, operator, fault, monkeypatch, tmp_path
):
    monkeypatch.setattr(torch.ops.mkldnn, operator, Mock(side_effect=fault))
    monkeypatch.setattr(matmul, "_checks", matmul._Checks())
    backbone = Backbone(backbone.name)
    check_against_peft(backbone, random_ensemble(backbone), tmp_path)
    check_gradients(backbone, random_ensemble(backbone), tmp_path)


@pytest.fixture(scope="module")
def real_gpt2():
    return Backbone("openai-community/gpt2")


@both_kinds
def test_real_gpt2_equals_peft(real_gpt2, activated, tmp_path):
    check_against_peft(real_gpt2, random_ensemble(real_gpt2, 2, activated=activated, size=0.02), tmp_path)


@both_kinds
def test_blocks_without_adapters_equal_peft(backbone, activated, each_path, tmp_path):
    ensemble = random_ensemble(backbone, activated=activated, first_block=1, size=0.3)
    check_against_peft(backbone, ensemble, tmp_path)


@pytest.mark.parametrize("target", ["attn.c_proj", "c_attn"])
def test_square_and_oblong_layers_are_not_transposed(gpt2, target, tmp_path):
    check_against_peft(gpt2, random_ensemble(gpt2, target_modules=[target], size=0.3), tmp_path)


@both_kinds
@pytest.mark.parametrize("pass_tokens", [1, 4096], ids=["accumulated", "one-pass"])
@pytest.mark.parametrize("first_block", [0, 1])
def test_gradients_equal_peft(backbone, activated, pass_tokens, first_block, each_path, tmp_path):
    ensemble = random_ensemble(backbone, activated=activated, first_block=first_block)
    check_gradients(backbone, ensemble, tmp_path, pass_tokens)


@pytest.mark.parametrize("avx2_only", [False, True])
def test_gradients_equal_peft_by_either_matmul(gpt2, avx2_only, monkeypatch, tmp_path):
    monkeypatch.setattr(matmul, "AVX2_ONLY", avx2_only)
    check_gradients(gpt2, random_ensemble(gpt2), tmp_path)


@both_kinds
@pytest.mark.parametrize("ranks", [0, 128], ids=["by-span", "masked"])
def test_training_in_bf16_follows_the_float32_gradient(backbone, activated, ranks, monkeypatch):
    monkeypatch.setattr(lora, "MASKED_RANKS", ranks)
    ensemble, results = random_ensemble(backbone, activated=activated, first_block=1), []
    encoder = encoder_for(ensemble._roster, ensemble._manifest)
    prompts, answers = encoder.prompts(read_examples(QUESTIONS, labelled=True)), encoder.answers(ANSWERS)
    for halved in (False, True):
        monkeypatch.setattr(backbone, "halved", halved)
        trainer = Trainer(
            backbone, ensemble._roster.members, prompts, answers, TrainSettings(pass_tokens=200)
        )
        losses = trainer.backward(Step([p.frozen for p in prompts], [[0, 2, 3], [1, 4, 5], [6, 3]]), 0)
        results.append((losses, torch.cat([own.grad.flatten(1) for own in trainer.parameters], dim=1)))
    (losses, gradients), (rough_losses, rough) = results
    torch.testing.assert_close(rough_losses, losses, atol=0, rtol=0.01)
    errors = (rough - gradients).norm(dim=1) / gradients.norm(dim=1)
    assert errors.min() > 0 and errors.max() < 0.05


@torch.no_grad()
def test_token_measures_equal_their_definitions(gpt2, tmp_path):
    ensemble = random_ensemble(gpt2)
    ensemble.save_pretrained(tmp_path)
    [ours] = ensemble.score(QUESTIONS[:1], ANSWERS[:1])
    tokens = plain_tokens(gpt2, QUESTIONS[0])
    logp = torch.stack(
        [plain_distributions(peft_model(gpt2, tmp_path / name), *tokens) for name in ensemble.members]
    )
    log_mean = logp.exp().mean(0).log()

    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1)

    expected = {
        "entropy": -(log_mean.exp() * log_mean).sum(-1),
        "mutual_information": kl(logp, log_mean).mean(0),
        "reverse_mutual_information": kl(log_mean, logp).mean(0),
        "epkl": kl(logp[:, None], logp[None]).mean((0, 1)),
    }
    for name, values in expected.items():
        assert values.min() > 0.01
        np.testing.assert_allclose(ours.token_measures[name], values, atol=1e-4)
    by = ours.measures
    assert by["epkl"] == pytest.approx(by["mutual_information"] + by["reverse_mutual_information"])
    likelihoods = np.exp(ours.token_logprobs.sum(axis=1))
    assert (ours.likelihood, ours.disagreement) == pytest.approx(
        (likelihoods.mean(), likelihoods.std()), abs=0
    )
    rmi = np.log(likelihoods.mean()) - np.log(likelihoods).mean()
    assert by["answer_reverse_mutual_information"] == pytest.approx(rmi)


@torch.no_grad()
def test_peft_agrees_on_a_prompt_that_repeats_the_marker_once_told_the_offset(gpt2, tmp_path):
    ensemble, row = random_ensemble(gpt2, 1, activated=True), QUESTIONS[0] | {"prompt": "a\nQuestion: b"}
    ensemble.save_pretrained(tmp_path)
    [ours] = ensemble.score([row], [row["answer"]])[0].token_logprobs
    model, (prompt, answer) = peft_model(gpt2, tmp_path / "seed-0"), plain_tokens(gpt2, row)
    offset = len(prompt + answer[:-1]) - len(gpt2.tokenizer.encode(row["context"] + "\n"))
    np.testing.assert_allclose(ours, plain_logprobs(model, prompt, answer, alora_offsets=[offset]), atol=1e-3)
    assert np.abs(ours - plain_logprobs(model, prompt, answer).numpy()).max() > 0.01
