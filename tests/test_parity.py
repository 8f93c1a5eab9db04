"""Ours = PEFT."""

import numpy as np
import pytest
import torch
from tiny import (
    ANSWERS,
    QUESTIONS,
    peft_model,
    plain_distributions,
    plain_logprobs,
    plain_tokens,
    random_ensemble,
)

from lora_ens.config import TrainSettings
from lora_ens.examples import read_examples
from lora_ens.language import layer, long, paths, product, route, slots
from lora_ens.language.backbone import Backbone
from lora_ens.language.forward import read
from lora_ens.language.head import TokenLosses
from lora_ens.language.schedule import Step
from lora_ens.language.training import Trainer
from lora_ens.language.tree import Tree

both_kinds = pytest.mark.parametrize("activated", [False, True], ids=["ordinary", "activated"])


@pytest.fixture(params=["paths, by span", "blocks, padded", "paged", "long", "paged, long"])
def each_path(request, backbone, monkeypatch):
    """A CPU's ways of attention and of adapter products, and the ways that a GPU takes."""
    monkeypatch.setattr(slots, "PATH_COST", 0 if request.param.startswith("paths") else 10**6)
    monkeypatch.setattr(paths, "QUERIES_AT_A_TIME", 20)
    monkeypatch.setattr(route, "PADDED_UP_TO", 0 if request.param.startswith("paths") else 10**6)
    monkeypatch.setattr(route.Owners, "masked", "paged" in request.param)
    monkeypatch.setattr(backbone, "paged", "paged" in request.param)
    monkeypatch.setattr(long, "MAX_MASK_CELLS", 0 if "long" in request.param else 10**9)
    monkeypatch.setattr(long, "QUERIES_AT_A_TIME", 7)


@torch.no_grad()
def check_against_peft(backbone, ensemble, folder, rows=None):
    ensemble.save_pretrained(folder)
    scored = ensemble.score(QUESTIONS[:rows], ANSWERS[:rows])
    written = ensemble.predict(QUESTIONS[:rows], max_new_tokens=5)
    tokens = [plain_tokens(backbone, row) for row in QUESTIONS]
    assert min(np.ptp(p.token_logprobs, axis=0).max() for p in scored) > 0.02
    for member, name in enumerate(ensemble.members):
        model = peft_model(backbone, folder / name)
        for (prompt, answer), given, own in zip(tokens, scored, written):
            np.testing.assert_allclose(
                given.token_logprobs[member], plain_logprobs(model, prompt, answer), atol=1e-3
            )
            expected = plain_logprobs(model, prompt, own.token_ids)
            np.testing.assert_allclose(own.token_logprobs[member], expected, atol=1e-3)
            draft = own.drafts[member]
            uncached = plain_distributions(model, prompt, draft.token_ids).max(dim=1)
            assert uncached.indices.tolist() == draft.token_ids
            np.testing.assert_allclose(draft.token_logprobs[0], uncached.values, atol=1e-3)


@both_kinds
def test_scores_and_cached_decoding_equal_peft(backbone, activated, each_path, tmp_path):
    check_against_peft(backbone, random_ensemble(backbone, activated=activated), tmp_path)


def test_the_plain_product_equals_peft(backbone, monkeypatch, tmp_path):
    monkeypatch.setattr(product, "ONEDNN", False)
    backbone = Backbone(backbone.name)
    check_against_peft(backbone, random_ensemble(backbone), tmp_path)


@pytest.fixture(scope="module")
def real_gpt2():
    return Backbone("openai-community/gpt2")


@both_kinds
def test_real_gpt2_equals_peft(real_gpt2, activated, tmp_path):
    check_against_peft(real_gpt2, random_ensemble(real_gpt2, 2, activated=activated, size=0.02), tmp_path)


@both_kinds
def test_blocks_without_adapters_run_once_for_all_members(backbone, activated, each_path, tmp_path):
    ensemble, rows = random_ensemble(backbone, activated=activated, first_block=1, size=0.3), []
    check_against_peft(backbone, ensemble, tmp_path)
    firsts = list(backbone.layers.values())[:: len(backbone.layers) // 2]
    hooks = [own.register_forward_pre_hook(lambda _, x: rows.append(x[0].shape[1])) for own in firsts]
    ensemble.score(["no context"], ["7"])
    for hook in hooks:
        hook.remove()
    assert rows == [rows[0], 3 * rows[0]]


@pytest.mark.parametrize("target", ["attn.c_proj", "c_attn"])
def test_square_and_oblong_layers_are_not_transposed(gpt2, target, tmp_path):
    check_against_peft(gpt2, random_ensemble(gpt2, target_modules=[target], size=0.3), tmp_path)


@both_kinds
@pytest.mark.parametrize("pass_tokens", [1, 4096], ids=["accumulated", "one-pass"])
@pytest.mark.parametrize("first_block", [0, 1])
def test_gradients_equal_peft(backbone, activated, pass_tokens, first_block, each_path, tmp_path):
    ensemble = random_ensemble(backbone, activated=activated, first_block=first_block)
    ensemble.save_pretrained(tmp_path)
    encoder = ensemble._encoder(ensemble._roster)
    prompts = encoder.prompts(read_examples(QUESTIONS, labelled=True))
    settings = TrainSettings(pass_tokens=pass_tokens)
    trainer = Trainer(backbone, ensemble._roster.members, prompts, encoder.answers(ANSWERS), settings)
    batches = [[0, 2, 3], [1, 4, 5, 0], [6, 3, 3]]
    losses = trainer.backward(Step([prompt.frozen for prompt in prompts], batches), 0)

    tokens = [plain_tokens(backbone, row) for row in QUESTIONS]
    for member, batch in enumerate(batches):
        model = peft_model(backbone, tmp_path / f"seed-{member}", is_trainable=True)
        loss = -torch.cat([plain_logprobs(model, *tokens[index]) for index in batch]).mean()
        loss.backward()
        assert losses[member].item() == pytest.approx(loss.item(), abs=1e-4)
        for name, factors in trainer.stack.factors.items():
            theirs = model.base_model.model.get_submodule(name)
            assert factors.a.grad[member].abs().max() > 0
            torch.testing.assert_close(
                factors.a.grad[member].cpu(), theirs.lora_A.default.weight.grad, atol=1e-4, rtol=1e-3
            )
            torch.testing.assert_close(
                factors.b.grad[member].T.cpu(), theirs.lora_B.default.weight.grad, atol=1e-4, rtol=1e-3
            )


@both_kinds
@pytest.mark.parametrize("ranks", [0, 128], ids=["by-span", "masked"])
def test_training_in_bf16_follows_the_float32_gradient(backbone, activated, ranks, monkeypatch):
    monkeypatch.setattr(layer, "MASKED_RANKS", ranks)
    ensemble, results = random_ensemble(backbone, activated=activated, first_block=1), []
    encoder = ensemble._encoder(ensemble._roster)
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


def test_a_rounded_head_keeps_the_losses_of_large_logits(real_gpt2):
    """GPT-2's logits lie near -100, where bf16 has steps of 0.5."""
    tree = Tree([0])
    tokens = real_gpt2.tokenizer.encode("The mill on the river was built in 1843 by a family of weavers.")
    nodes = tree.lanes[0].add(tokens[:-1], wanted=len(tokens) - 1)
    read(real_gpt2, None, [tree])
    states, targets = torch.stack([tree.lanes[0].states[node] for node in nodes]), torch.tensor(tokens[1:])
    heads = real_gpt2.head, real_gpt2.head.rounded(torch.bfloat16)
    exact, rough = (TokenLosses.apply(states, head, targets.to(states.device)) for head in heads)
    assert (rough - exact).abs().mean() < 0.05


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
