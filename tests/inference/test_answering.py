"""Likelihoods and sampling."""

from collections import Counter

import numpy as np
import pytest
import torch
from tiny import (
    ANSWERS,
    END,
    PASSAGES,
    QUESTIONS,
    assert_same,
    build_backbone,
    random_ensemble,
    use_paging,
)
from transformers import AutoModelForCausalLM, GenerationConfig

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data.example import Example
from lora_ens.data.examples import read_examples
from lora_ens.engine import head
from lora_ens.engine.attention import cpu
from lora_ens.engine.attention.kv_cache import KVCache
from lora_ens.engine.backbone import Backbone
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.inference import decoding

TEMPLATE_TOKENS = len("Question: ") + len("\n") + 2  # "Answer" and ":" are one token each


@pytest.fixture(params=[False, True], ids=["ordinary", "activated"])
def ensemble(request, gpt2):
    return random_ensemble(gpt2, activated=request.param)


def count_tokens_read(backbone, monkeypatch):
    counts, states = [], backbone.states
    monkeypatch.setattr(
        backbone, "states", lambda tokens, *a, **k: counts.append(len(tokens)) or states(tokens, *a, **k)
    )
    return counts


def test_a_prompt_scores_the_same_beside_a_much_longer_one(ensemble):
    long = {"context": "words " * 100, "prompt": "and more " * 20}
    assert_same(ensemble.score(["Hi"], ["there"]), ensemble.score([long, "Hi"], ["x", "there"])[1:])


@pytest.mark.parametrize("choose", ["vote", "likelihood"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_batching_order_and_memory_bound_change_nothing(ensemble, temperature, choose):
    settings = {"temperature": temperature, "max_new_tokens": 6, "seed": 3, "choose": choose}
    together = ensemble.predict(QUESTIONS, **settings)
    assert_same(together, [ensemble.predict([row], **settings)[0] for row in QUESTIONS])
    assert_same(together, ensemble.predict(QUESTIONS[::-1], **settings)[::-1])
    for batch_tokens in (1, 150, 400):  # members alone, in groups, and together
        assert_same(together, ensemble.predict(QUESTIONS, batch_tokens=batch_tokens, **settings))


def test_long_answers_are_replanned_within_the_bound(gpt2, monkeypatch):
    ensemble, prompts = random_ensemble(gpt2), [f"{n}?" for n in range(12)]
    roomy = ensemble.predict(prompts, max_new_tokens=60, batch_tokens=10**5)
    held, place = [], KVCache._place

    def spy(kv_cache, *own):
        free = place(kv_cache, *own)
        held.append(kv_cache.touched)
        return free

    monkeypatch.setattr(KVCache, "_place", spy)
    assert_same(roomy, ensemble.predict(prompts, max_new_tokens=60, batch_tokens=800))
    assert 400 < max(held) <= 800


@pytest.mark.parametrize("layout", ["sparse", "chunked", "paged"])
def test_a_kv_cache_that_grows_and_starts_with_rubbish_changes_nothing(ensemble, layout, monkeypatch):
    roomy, empty = ensemble.predict(QUESTIONS, max_new_tokens=30), KVCache._empty
    monkeypatch.setattr(cpu, "PATH_COST", 10**6 * (layout == "chunked"))
    use_paging(ensemble.backbone, layout == "paged", monkeypatch)
    monkeypatch.setattr(KVCache, "_empty", lambda *own: empty(*own).fill_(torch.nan))
    assert_same(roomy, ensemble.predict(QUESTIONS, max_new_tokens=30))
    assert_same(roomy[:1], ensemble.predict(QUESTIONS[:1], max_new_tokens=30, batch_tokens=1))


def test_a_gpus_cache_is_allocated_once_for_all_steps_of_decoding(gpt2, ensemble, monkeypatch):
    use_paging(gpt2, True, monkeypatch)
    sizes, empty, passes = [], KVCache._empty, count_tokens_read(gpt2, monkeypatch)
    monkeypatch.setattr(KVCache, "_empty", lambda cache, slots: sizes.append(slots) or empty(cache, slots))
    ensemble.predict(QUESTIONS, max_new_tokens=30)
    assert len(passes) > 20 and len([own for own in sizes if own]) == 1


def test_the_head_gives_the_same_in_small_chunks(ensemble, monkeypatch):
    whole = ensemble.predict(QUESTIONS, temperature=1, max_new_tokens=4)
    monkeypatch.setattr(head, "MATMUL_LOGITS", 600)
    assert_same(whole, ensemble.predict(QUESTIONS, temperature=1, max_new_tokens=4))


def test_seeds_and_members_give_different_samples(ensemble):
    one, other = (ensemble.predict(["Hi"], temperature=1, seed=seed, max_new_tokens=6)[0] for seed in (0, 1))
    assert len({*one.samples, *other.samples}) == 6


def test_a_frozen_context_is_read_once_for_all_members_and_questions(gpt2, monkeypatch):
    ensemble, counts = random_ensemble(gpt2, activated=True), count_tokens_read(gpt2, monkeypatch)
    for context in ("x" * 100, "x" * 200):
        ensemble.score([{"context": context, "prompt": prompt} for prompt in "pqr"], ["1", "2", "3"])
    assert counts[2] - counts[0] == 100 and counts[1] == counts[3]


def test_an_ordinary_context_is_read_once_a_member(gpt2, monkeypatch):
    ensemble, counts = random_ensemble(gpt2), count_tokens_read(gpt2, monkeypatch)
    for context in ("x" * 100, "x" * 200):
        ensemble.score([{"context": context, "prompt": prompt} for prompt in "pqr"], ["1", "2", "3"])
    assert counts[1] - counts[0] == 3 * 100


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("rows", [1, len(QUESTIONS)])
def test_speculative_decoding_saves_passes_and_changes_nothing(gpt2, ensemble, paged, rows, monkeypatch):
    use_paging(gpt2, paged, monkeypatch)
    prompts, counts = QUESTIONS[:rows] * 2, count_tokens_read(gpt2, monkeypatch)

    def run(prompts, cheap_rows):
        monkeypatch.setattr(decoding, "CHEAP_ROWS", cheap_rows)
        counts.clear()
        return ensemble.predict(prompts, max_new_tokens=40), len(counts), sum(counts)

    assert_same(run(prompts, 0)[0], run(prompts, 999)[0])
    (plain, plain_passes, needed), (guessed, passes, read) = (run(prompts[:1], n) for n in (0, 999))
    assert_same(plain, guessed)
    assert passes < plain_passes and read > needed  # some guesses held, and some did not


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_scores_reached_while_writing_equal_those_of_score(gpt2, temperature, monkeypatch):
    ensemble, judge, judged = random_ensemble(gpt2, size=0.02), head.score, []
    monkeypatch.setattr(decoding, "CHEAP_ROWS", 0)
    monkeypatch.setattr(head, "MATMUL_LOGITS", 6 * len(gpt2.head.weight))
    monkeypatch.setattr(head, "score", lambda *own: judged.append(len(own[-1])) or judge(*own))
    written = ensemble.predict(QUESTIONS, max_new_tokens=6, temperature=temperature)
    assert 0 < sum(judged) < sum(len(p.tokens) - 1 for p in written)
    pipeline = ensemble._call({}).pipeline(read_examples(QUESTIONS, labelled=False))
    for own, p in zip(written, pipeline.score([tuple(p.token_ids) for p in written]), strict=True):
        np.testing.assert_allclose(own.token_logprobs, p.token_logprobs, atol=1e-4)
        assert own.measures == pytest.approx(p.measures | {"votes": own.measures["votes"]}, abs=1e-4)


def test_a_member_does_not_read_again_the_answer_it_wrote(gpt2, monkeypatch):
    monkeypatch.setattr(decoding, "CHEAP_ROWS", 0)
    counts = count_tokens_read(gpt2, monkeypatch)
    random_ensemble(gpt2, 1).predict(["Hi"], max_new_tokens=4)
    assert counts == [TEMPLATE_TOKENS + 2, 1, 1, 1]


@pytest.mark.parametrize(("prompt", "answer", "tokens"), [("Ans", "wer", ["wer"]), ("A: ", "7", ["7"])])
def test_prompt_and_answer_never_merge_into_one_token(gpt2, tmp_path, prompt, answer, tokens):
    random_ensemble(gpt2).save_pretrained(tmp_path)
    (tmp_path / "ensemble.json").unlink()  # verbatim: nothing stands between the two
    [p] = LoraEnsemble.from_pretrained(tmp_path).score([prompt], [answer])
    assert (p.answer, p.tokens) == (answer, [*tokens, END])


def test_a_prompt_past_the_last_position_is_refused(ensemble):
    with pytest.raises(LoraEnsError, match=r"Example 2 is too long.*1,030 tokens.*1,024"):
        ensemble.predict(["Hi", "x" * (1030 - TEMPLATE_TOKENS)])
    with pytest.raises(LoraEnsError, match="context, prompt and answer take"):
        ensemble.score(["x" * (1020 - TEMPLATE_TOKENS)], ["y" * 16])
    with pytest.raises(LoraEnsError, match="10,000,000 characters"):
        ensemble.predict(["x" * 10**7])


def test_an_answer_that_reaches_the_last_position_is_marked(ensemble):
    [p] = ensemble.predict(["x" * (1020 - TEMPLATE_TOKENS)], max_new_tokens=16)
    assert p.cut_off and len(p.tokens) == 5


def test_a_cut_off_answer_has_no_end_marker(ensemble):
    [p] = ensemble.predict(["Hi"], max_new_tokens=3)
    assert p.cut_off and p.token_logprobs.shape == (3, 3) and END not in p.tokens


def test_sampling_inherits_no_top_p_or_top_k(tmp_path):
    build_backbone(tmp_path, initializer_range=1e-4)
    GenerationConfig(do_sample=True, top_p=0.3).save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.top_p == 0.3
    flat = LoraEnsemble(Backbone(tmp_path), 10)
    predictions = flat.predict([str(n) for n in range(200)], temperature=1, max_new_tokens=1)
    assert (
        len({draft.token_ids[0] for p in predictions for draft in p.drafts})
        >= len(flat.backbone.head.weight) - 2
    )


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_samples_follow_the_tempered_distribution(temperature):
    logits = torch.tensor([[1.0], [0.0], [-1.0], [2.0], [0.5], [-9.0], [1.5]])
    streams = [np.random.default_rng(n) for n in range(6000)]
    steps, _ = head.sample(head.Head(logits), torch.ones(6000, 1), temperature, streams)
    drawn = Counter(token for token, _, _ in steps)
    shares = [drawn[token] / 6000 for token in range(7)]
    np.testing.assert_allclose(shares, (logits[:, 0] / temperature).softmax(0), atol=0.02)


def test_likelihoods_are_raw_at_any_temperature(ensemble):
    pipeline = ensemble._call({}).pipeline([Example("Hi")])
    [p] = ensemble.predict(["Hi"], temperature=0.5, max_new_tokens=5)
    for member, draft in enumerate(p.drafts):
        [rescored] = pipeline.score([tuple(draft.token_ids)])
        np.testing.assert_allclose(draft.token_logprobs[0], rescored.token_logprobs[member], atol=1e-4)
        if draft.token_ids == p.token_ids:
            assert p.likelihood == pytest.approx(rescored.likelihood, rel=1e-3)


def test_a_200_token_answer_has_finite_measures(ensemble):
    [p] = ensemble.score(["Hi"], ["z" * 199])
    assert p.token_logprobs.shape == (3, 201) and p.measures["log_likelihood"] < -745
    assert all(np.isfinite(value) for name, value in p.measures.items() if name != "votes")


def test_copies_of_one_adapter_with_dropout_do_not_disagree(gpt2, tmp_path):
    ensemble = random_ensemble(gpt2, 1, dropout=0.5)
    ensemble.save_pretrained(tmp_path)
    for copy in range(9):
        ensemble.add_member(tmp_path / "seed-0", f"copy-{copy}")
    for p in ensemble.predict(QUESTIONS, max_new_tokens=3):
        assert len(set(p.samples)) == 1 and p.disagreement <= 1e-4 * p.likelihood
        assert p.measures["mutual_information"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("text", [END, "\nQuestion: x\nAnswer:", "{prompt} {0} {"])
def test_special_text_stays_text(gpt2, text):
    ensemble = random_ensemble(gpt2, activated=True)
    encoder, decode = encoder_for(ensemble._roster, ensemble._manifest), gpt2.tokenizer.decode
    [prompt] = encoder.prompts([Example(f"p {text}", context=f"{text} c")])
    assert decode(list(prompt.frozen)) == f"{text} c\n"
    assert decode(list(prompt.adapted)) == f"Question: p {text}\nAnswer:"
    assert encoder.end not in prompt.frozen + prompt.adapted
    [p] = ensemble.score(["Hi"], [text])
    assert p.answer == text and p.token_ids.count(encoder.end) == 1


def test_the_papers_three_estimators(ensemble):
    settings = {"temperature": 1, "max_new_tokens": 2}
    [whole] = ensemble.predict(["Hi"], **settings)
    [single] = ensemble.predict(["Hi"], estimator="single", **settings)
    [ten] = ensemble.predict(["Hi"], estimator="single_sampled", max_new_tokens=2)
    assert whole.answer in whole.samples and whole.disagreement > 0
    assert single.samples == whole.samples[:1] and single.disagreement == 0
    assert single.likelihood == pytest.approx(whole.drafts[0].likelihood, rel=1e-4)
    likelihoods = [draft.likelihood for draft in ten.drafts]
    assert len(set(ten.samples)) > 5 and len(likelihoods) == 10
    assert (ten.likelihood, ten.disagreement) == pytest.approx((np.mean(likelihoods), np.std(likelihoods)))


def test_choosing_by_likelihood_is_never_less_likely(ensemble):
    votes, best = (ensemble.predict(QUESTIONS, max_new_tokens=2, choose=by) for by in ("vote", "likelihood"))
    gains = [b.measures["log_likelihood"] - v.measures["log_likelihood"] for v, b in zip(votes, best)]
    assert min(gains) > -1e-4 and max(gains) > 0.01


def test_no_prompts_give_no_predictions(ensemble):
    assert ensemble.predict([]) == ensemble.score([], []) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.predict("Hi"), r"pass \[prompt\]"),
        (lambda e: e.predict([" "]), "Example 1 has an empty prompt"),
        (lambda e: e.predict([{"context": PASSAGES[0]}]), "no 'prompt'; it has 'context'"),
        (lambda e: e.predict(["\ud800"]), "broken character"),
        (lambda e: e.predict(["Hi"], top_p=0.9), "no setting 'top_p'"),
        (lambda e: e.predict(["Hi"], temperature=-1), "temperature is -1"),
        (lambda e: e.predict(["Hi"], max_new_tokens=0), "max_new_tokens is 0"),
        (lambda e: e.predict(["Hi"], estimator="best"), "estimator is 'best'"),
        (lambda e: e.score(QUESTIONS, ANSWERS[1:]), "each of the 7 prompts"),
        (lambda e: e.score(["Hi"], [None]), "Answer 1 is missing"),
    ],
)
def test_bad_calls_name_their_cause(gpt2, call, message):
    with pytest.raises(LoraEnsError, match=message):
        call(random_ensemble(gpt2))


def test_accelerates_precision_is_used(gpt2, monkeypatch):
    from accelerate.state import AcceleratorState

    exact = random_ensemble(gpt2, activated=True).score(QUESTIONS, ANSWERS)
    saved = dict(AcceleratorState._shared_state)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    AcceleratorState._reset_state()
    try:
        ensemble = random_ensemble(Backbone(gpt2.name), activated=True)
        rounded = ensemble.score(QUESTIONS, ANSWERS)
        after = ensemble.fit(QUESTIONS, epochs=5, learning_rate=0.01).score(QUESTIONS, ANSWERS)
        assert len(ensemble.predict(QUESTIONS)) == len(QUESTIONS)
    finally:
        AcceleratorState._reset_state()  # there may have been none to write over it
        AcceleratorState._shared_state.update(saved)
    assert 1e-3 < max(np.abs(a.token_logprobs - b.token_logprobs).max() for a, b in zip(exact, rounded)) < 0.5
    assert sum(p.token_logprobs.sum() for p in after) > sum(p.token_logprobs.sum() for p in rounded)
