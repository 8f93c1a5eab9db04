"""Answers that are JSON objects."""

import json
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from tiny import assert_same, orders, random_ensemble

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.cli import main
from lora_ens.data.spans import spans_of
from lora_ens.data.structure import Structure, as_schema, canonical
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.inference import decoding
from lora_ens.inference.structured.fields import voted
from lora_ens.inference.structured.grammar import Grammar

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, "a b", 'é"', "\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=4,
)
RECORDS = st.lists(st.dictionaries(st.sampled_from(["x", "y", "ü z"]), VALUES), min_size=1, max_size=4)


class Place(BaseModel):
    town: str


class Visit(BaseModel):
    why: Literal["work", "rest"]
    place: Place
    who: str | None
    paid: bool


@given(RECORDS)
def test_a_learned_schema_allows_every_answer_that_it_was_learned_from(gpt2, records):
    ensemble = LoraEnsemble(gpt2, 1)
    encoder = encoder_for(ensemble._roster, ensemble._manifest)
    grammar = Grammar(encoder, Structure.learn(records, [""] * len(records), None))
    assert all(map(grammar.allows, encoder.answers(list(map(canonical, records)))))
    assert not grammar.allows(*encoder.answers([canonical(records[0] | {"w": 1})]))


@pytest.mark.parametrize("temperature", [0, 1])
def test_random_members_fit_the_schema_and_invent_no_span(backbone, temperature, monkeypatch):
    ensemble, prompts = random_ensemble(backbone), ['Ada went to "Zürich".', "Bo is in New York, 北京."]
    structure = Structure(as_schema(Visit), ["why", "who"], [["place", "town"], ["who"]])
    ensemble._manifest = replace(ensemble._manifest, structure=structure, max_new_tokens=150)
    predictions = ensemble.predict(prompts, temperature=temperature)
    for p, prompt in zip(predictions, prompts):
        for own in (Visit.model_validate_json(answer) for answer in (p.answer, *p.samples)):
            assert all(spans_of(prompt, text) for text in (own.place.town, own.who) if text)
        assert p.fields["place.town"].value == json.loads(p.answer)["place"]["town"]
    [raw] = ensemble.score(prompts[:1], [predictions[0].answer])
    if raw.token_ids == predictions[0].token_ids:
        np.testing.assert_allclose(raw.token_logprobs, predictions[0].token_logprobs, atol=1e-3)
    monkeypatch.setattr(decoding, "CHEAP_ROWS", 0)
    assert_same(predictions[1:], ensemble.predict(prompts[1:], temperature=temperature, batch_tokens=1))


def test_spans_hold_in_a_long_input(gpt2):
    ensemble, text = LoraEnsemble(gpt2, 1), " ".join(f"w{n}é" for n in range(5000))
    encoder = encoder_for(ensemble._roster, ensemble._manifest)
    grammar = Grammar(encoder, Structure({"type": "object"}, [], [["a"]]), text)
    answers = [
        {"a": "w4998é w4999é", "b": "new"},
        {"a": ["w1é"]},
        {"a": "w1é w3é"},
        {"a": ["w1é", "new"]},
        {"a": "w1é "},
    ]
    assert (
        list(map(grammar.allows, encoder.answers(list(map(canonical, answers))))) == [True] * 2 + [False] * 3
    )


def test_members_vote_field_by_field():
    records = [{"a": 1, "b": {"c": 2, "d": 0}}, {"a": 1, "b": {"c": 3}, "e": 4}, {"a": 0, "b": {"c": 2}}]
    assert voted(records) == {"a": 1, "b": {"c": 2}}


def test_each_field_has_its_own_confidence(orders_model):
    ensemble, rows = LoraEnsemble.from_pretrained(orders_model), orders(1, 80)
    assert ensemble.schema["properties"]["k"] == {"enum": ["n", "y"]} and ensemble.match == "json"
    fields, means = [p.fields for p in ensemble.predict(rows)], []
    for name in ("k", "t"):
        right = np.mean([own[name].value == row["answer"][name] for own, row in zip(fields, rows)])
        means.append(np.mean([own[name].confidence for own in fields]))
        assert means[-1] == pytest.approx(right, abs=0.15)
    assert means[0] > means[1] + 0.2
    other = ensemble.predict(
        rows[:1], schema={"type": "object", "properties": {"z": {"const": 1}}, "required": ["z"]}
    )
    assert (other[0].answer, other[0].confidence) == ('{"z": 1}', None)


def test_commands_give_a_column_and_a_line_for_each_field(orders_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(orders(1, 20))
    frame.assign(answer=frame.answer.map(lambda own: json.dumps(own, indent=1))).to_csv("new.csv")
    for _ in range(2):
        main(["predict", str(orders_model), "new.csv"])
    written = pd.read_csv("predictions.csv")
    assert written.field_k.tolist() == [json.loads(own)["k"] for own in written.model_answer]
    assert written.field_t_confidence.between(0, 1).all()
    written.assign(field_notes="mine").to_csv("predictions.csv", index=False)
    with pytest.raises(SystemExit, match="not an earlier output"):
        main(["predict", str(orders_model), "new.csv"])
    capsys.readouterr()
    main(["eval", str(orders_model), "new.csv", "--json"])
    right = np.mean([own["t"] == value for own, value in zip(frame.answer, written.field_t)])
    assert float(json.loads(capsys.readouterr().out)["t"]["F1"]) == pytest.approx(right, abs=1e-3)


def test_slips_and_misfits_are_named(gpt2):
    rows, ensemble = orders(0, 20), LoraEnsemble(gpt2, 1)
    with pytest.raises(LoraEnsError, match="Example 21's answer is no JSON object"):
        ensemble.fit([*rows, {"prompt": "a", "answer": '{"k": "y"'}])
    with pytest.raises(LoraEnsError, match="Example 1's answer does not fit"):
        ensemble.fit(rows, schema=Visit)
    with pytest.raises(LoraEnsError, match="Cannot follow this schema"):
        ensemble.predict(["a"], schema={"$ref": "#/$defs/missing"})
    assert ensemble.fit(rows, schema=False, epochs=1).schema is None
