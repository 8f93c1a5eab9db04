"""Spans, no answer and long contexts."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import assert_same, peft_model, plain_distributions, plain_tokens, random_ensemble

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.cli import main
from lora_ens.data.spans import spans_of
from lora_ens.inference import constraint, decoding
from lora_ens.inference.extractive.reading import Extraction
from lora_ens.training.trainer import Trainer

ASKED = [
    {"context": context, "prompt": prompt}
    for context in ("Ada wrote it in 1843, we hear.", "北京是首都。上海很大。", 'né à "Zürich"\n(ab 7€) 😀')
    for prompt in ("Who?", "Where?", "When?")
]


def extractive(backbone, spans=True):
    ensemble = random_ensemble(backbone, activated=True)
    ensemble._manifest = replace(
        ensemble._manifest, extraction=Extraction(True, spans, 600), max_new_tokens=60
    )
    return ensemble


@pytest.mark.parametrize("temperature", [0, 1])
def test_every_draft_is_whole_words_of_the_context_whatever_runs_beside_it(
    backbone, temperature, monkeypatch
):
    ensemble = extractive(backbone)
    predictions = ensemble.predict(ASKED, temperature=temperature)
    for p, row in zip(predictions, ASKED):
        assert all(spans_of(row["context"], draft.answer) for draft in p.drafts)
        assert row["context"][slice(*p.span)] == p.answer
    monkeypatch.setattr(decoding, "CHEAP_ROWS", 0)
    assert_same(predictions[::2], ensemble.predict(ASKED[::2], temperature=temperature, batch_tokens=1))


@torch.no_grad()
def test_each_token_is_the_likeliest_that_keeps_a_span_and_scores_stay_raw(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(constraint, "LIKELIEST", 1000)
    (ensemble := extractive(gpt2)).save_pretrained(tmp_path)
    row, end = ASKED[0], gpt2.tokenizer.eos_token_id
    draft, context = ensemble.predict([row])[0].drafts[0], row["context"]
    model, prompt = peft_model(gpt2, tmp_path / "seed-0"), plain_tokens(gpt2, row)[0]
    logprobs = plain_distributions(model, prompt, draft.token_ids)

    def allowed(tokens):
        text = gpt2.tokenizer.decode(tokens, skip_special_tokens=True).removeprefix(" ")
        edge = r"(?<!\w(?=\w))"
        if tokens[-1] == end:
            return text and text == text.strip() and re.search(edge + re.escape(text) + edge, context)
        return text == text.lstrip() and re.search(edge + re.escape(text), context)

    for place, (token, own) in enumerate(zip(draft.token_ids, logprobs)):
        ranked = own.argsort(descending=True).tolist()
        assert token == next(other for other in ranked if allowed([*draft.token_ids[:place], other]))
        assert draft.token_logprobs[0, place] == pytest.approx(own[token].item(), abs=1e-3)
    assert draft.measures["answer_logit"] == pytest.approx(-logprobs[0, end].exp().logit().item(), abs=1e-3)


def test_a_span_is_placed_in_the_context_as_it_was_typed(gpt2):
    typed = "\r\n\r\ne\u0301"
    [p] = extractive(gpt2).predict([{"context": typed, "prompt": "?"}])
    assert (p.answer, p.span) == ("é", (4, 6))


def test_without_a_context_there_is_no_answer(gpt2):
    [p] = extractive(gpt2).predict(["Who?"])
    assert (p.answer, p.no_answer, p.span) == ("", True, None)


def notes(seed, count, coded=True):
    """Only a code has digits. All have four lines, so their length gives nothing away."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        lines = ["".join(random.choice(list("xyz"), 4)).title() + "." for _ in range(4 - coded)]
        code = str(random.integers(10)) if coded else ""
        if coded:
            lines.insert(random.integers(4), f"{code}.")
        rows.append({"context": "\n".join(lines), "prompt": "Code?", "answer": code})
    return rows


@pytest.fixture(scope="module")
def reader(llama, tmp_path_factory):
    """It was shown no unanswerable example."""
    ensemble, folder = LoraEnsemble(llama, 2, read_context_once=False), tmp_path_factory.mktemp("reader")
    ensemble.fit(notes(0, 400), epochs=3, learning_rate=0.02).save_pretrained(folder)
    return folder


def test_fit_learns_to_give_no_answer_and_confidence_covers_that_response(reader):
    ensemble, rows = LoraEnsemble.from_pretrained(reader), notes(1, 30) + notes(2, 30, coded=False)
    predictions = ensemble.predict(rows)
    right = [p.answer == row["answer"] for p, row in zip(predictions, rows)]
    assert np.mean(right[:30]) > 0.85 and np.mean(right[30:]) > 0.85
    assert all(p.no_answer == (p.answer == "") == (p.span is None) for p in predictions)
    assert np.mean([p.confidence for p in predictions if p.no_answer]) > 0.6
    assert ensemble.predict(rows[-1:], choices=["1", "2"])[0].no_answer is None


def test_a_threshold_is_tested_on_responses_with_no_answer_too(reader):
    ensemble = LoraEnsemble.from_pretrained(reader)
    ensemble.calibrate(notes(3, 80) + notes(4, 80, coded=False), max_error=0.2)
    assert np.mean([p.no_answer and not p.abstain for p in ensemble.predict(notes(5, 20, coded=False))]) > 0.7


@pytest.mark.parametrize("place", [0, 1400])
def test_an_answer_is_found_anywhere_in_a_long_context_with_no_word_to_point_at_it(reader, place):
    ensemble = LoraEnsemble.from_pretrained(reader)
    ensemble._manifest = replace(ensemble._manifest, extraction=Extraction(True, True, 22))
    filler = "\n".join(row["context"] for row in notes(6, 64, coded=False))
    start = filler.index("\n", place) + 1
    [p] = ensemble.predict([{"context": f"{filler[:start]}4.\n{filler[start:]}", "prompt": "Code?"}])
    assert (p.answer, p.span) == ("4", (start, start + 1)) and p.excerpt[0] <= start < p.excerpt[1]


def test_training_reads_the_window_that_holds_the_answer(gpt2, monkeypatch):
    read, backward = [], Trainer.backward
    monkeypatch.setattr(
        Trainer, "backward", lambda self, *own: read.extend(self.prompts) or backward(self, *own)
    )
    row = {
        "context": "Rain fell. " * 150 + "Sun shone. " * 150 + "Ada came.",
        "prompt": "Rain?",
        "answer": "Ada",
    }
    LoraEnsemble(gpt2, 1).fit([row], epochs=1)
    assert gpt2.tokenizer.decode(read[0].frozen).endswith("Ada came.\n")


def test_the_commands_show_no_answer_and_spans(reader, tmp_path, capsys):
    rows = notes(1, 1) + notes(2, 1, coded=False)
    pd.DataFrame(rows).to_csv(data := tmp_path / "notes.csv", index=False)
    main(["predict", str(reader), str(data), "--out", str(tmp_path / "out.jsonl")])
    out = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert out.no_answer.tolist() == [False, True] and out.span[0][0] == rows[0]["context"].index(
        rows[0]["answer"]
    )
    main(["ask", str(reader), "Code?", "--context", rows[1]["context"]])
    main(["eval", str(reader), str(data), "--out", str(tmp_path / "report")])
    assert "none in this context" in capsys.readouterr().out
    assert "(no answer)" in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (notes(0, 9), {"unanswerable": 0}, (False, True)),
        (notes(0, 9) + notes(1, 1, coded=False), {"unanswerable": 0, "spans": False}, (True, False)),
        ([*notes(0, 9), notes(1, 1)[0] | {"answer": "ten"}], {}, (True, False)),
        (notes(0, 9), {"unanswerable": 0, "spans": False}, None),
        (notes(0, 9), {"choices": "auto"}, None),
        ([row | {"answer": "z"} for row in notes(0, 9)], {}, None),
    ],
)
def test_what_fit_takes_from_the_examples(gpt2, rows, settings, expected):
    found = LoraEnsemble(gpt2, 1).fit(rows, epochs=1, **settings)._manifest.extraction
    assert (found and (found.no_answer, found.spans)) == expected


def test_examples_without_any_answer_are_refused(gpt2):
    with pytest.raises(LoraEnsError, match="Every example has an empty answer"):
        LoraEnsemble(gpt2, 1).fit(notes(0, 3, coded=False))
