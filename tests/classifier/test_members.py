"""Members beside plain PEFT, and a classifier's folder."""

import copy
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from tiny import build_encoder, messages, random_ensemble, run_script
from transformers import AutoModel, AutoTokenizer

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens import LoraEnsembleClassifier as Classifier
from lora_ens.classifier import fitting
from lora_ens.classifier.averaging import averaged, first_trained
from lora_ens.engine.encoding.corpus import Corpus
from lora_ens.engine.encoding.encoder import Padded, shared_encoder
from lora_ens.training.heads import epoch_batches

TEXTS = ["abc", "efg hhh ijk mn", "a b c d " * 100]


@torch.no_grad()
def plain_logits(backbone, folder, windows, classes):
    model = AutoModel.from_pretrained(backbone)
    model.head = torch.nn.Linear(model.config.hidden_size, classes)
    model = PeftModel.from_pretrained(model, folder).eval()
    skipped = int(AutoTokenizer.from_pretrained(backbone).cls_token_id is None)
    means = [
        torch.cat([model(input_ids=torch.tensor([own]))[0][0, skipped:] for own in text]).mean(dim=0)
        for text in windows
    ]
    return model.head(torch.nn.functional.normalize(torch.stack(means)))


@pytest.mark.parametrize(
    ("kind", "first_block"),
    [
        ("bert", None),
        ("bert", 0),
        ("roberta", 1),
        ("mpnet", 1),
        ("xlm-roberta", None),
        ("gpt2", 1),
        ("llama", 1),
    ],
)
def test_each_member_equals_peft_with_its_head(kind, first_block, tmp_path):
    backbone = build_encoder(tmp_path / "backbone", kind)
    model = Classifier(backbone, 3, first_block=first_block, learning_rate=0.02).fit(*messages(0, 40))
    model.save_pretrained(tmp_path / "model")
    committee = model.fitted_.committee
    assert all(member.is_trained for member in committee.members)
    windows = committee.encoder.windowing([[own] for own in TEXTS])
    assert len(windows[-1]) > 1
    [reading] = committee.readings([(own,) for own in TEXTS])
    for number, ours in enumerate(reading.by_member):
        theirs = plain_logits(backbone, tmp_path / "model" / f"seed-{number}", windows, 3)
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_lower_adapters_are_averaged_and_predict_as_the_members_own_would(bert, monkeypatch):
    def fitted():
        model = Classifier(bert, 3, first_block=0, learning_rate=0.005).fit(*messages(0, 120))
        return model.fitted_.committee, model.fitted_.held_out.scores.logits

    texts, (ours, held_out) = [(own,) for own in messages(1, 50)[0]], fitted()
    for layer, (_, b) in ours.members[0].weights.items():
        assert b.any() and torch.equal(b, ours.members[1].weights[layer][1]) == (".2." not in layer)
    monkeypatch.setattr(
        fitting, "averaged", lambda own, among, below: own if own is among else averaged(own, among, below)
    )
    apart, same_held_out = fitted()
    np.testing.assert_array_equal(held_out, same_held_out)
    exact = replace(apart, first_block=0).scores(texts).logits
    by_the_first = apart.scores(texts).logits
    assert np.std(ours.scores(texts).logits - exact) < 0.5 * np.std(by_the_first - exact)


def test_few_rows_and_much_text_get_fewer_adapted_blocks():
    encoder = shared_encoder(Classifier().backbone)
    found = [first_trained(encoder, rows, 10 * rows) for rows in (300, 400, 2000, 3000, 10**6)]
    assert found == [5, 3, 3, 4, 5]


def test_a_wide_backbone_gets_as_many_adapted_blocks():
    wide = SimpleNamespace(depth=12, width=768)
    assert [first_trained(wide, 1000, tokens) for tokens in (10_000, 20_000, 10**6)] == [6, 8, 10]


def test_the_default_backbone_reads_the_tokens_that_its_tokenizer_gives():
    encoder = shared_encoder(Classifier().backbone)
    tokenizer = AutoTokenizer.from_pretrained(encoder.name)
    rows = [["Where's my café order?"], ["A question?", "An answer."]]
    assert encoder.windowing(rows) == [(tuple(tokenizer.encode(*row)),) for row in rows]
    assert encoder.windowing([["[SEP]"]])[0][0].count(tokenizer.sep_token_id) == 1


@given(st.text("abc", min_size=1, max_size=400))
def test_windows_hold_the_whole_text(bert, text):
    windowing = (encoder := shared_encoder(bert)).windowing
    [windows] = windowing([[text]])
    assert [token for own in windows for token in own[1:-1]] == windowing.tokenizer.encode(text)
    assert max(map(len, windows)) <= encoder.model.config.max_position_embeddings


@pytest.fixture(scope="module")
def model(bert):
    return Classifier(bert, 4, class_weight={"low": 2}).fit(*messages(0, 120)).calibrate(max_error=0.2)


def test_a_result_depends_neither_on_other_texts_nor_on_the_size_of_a_pass(model, monkeypatch):
    together = model.predict_proba(TEXTS)
    monkeypatch.setattr(model.fitted_.committee.encoder, "pass_tokens", 8)
    np.testing.assert_allclose([model.predict_proba([own])[0] for own in TEXTS], together, atol=1e-4)


def test_loaded_and_copied_equal_saved(model, tmp_path):
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    for own in (
        Classifier.from_pretrained(tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert own.assess(TEXTS) == model.assess(TEXTS) and own.get_params() == model.get_params()
        assert (own.threshold, own.label_issues()) == (model.threshold, model.label_issues())
    assert not any(messages(0, 120)[0][0].encode() in own.read_bytes() for own in tmp_path.rglob("*.*"))


def test_damage_another_backbone_and_another_kind_of_model_are_refused(model, gpt2, tmp_path):
    model.save_pretrained(folder := tmp_path / "model")
    with pytest.raises(LoraEnsError, match="differ from those it had"):
        Classifier.from_pretrained(folder, backbone=build_encoder(tmp_path / "other", seed=1))
    with pytest.raises(LoraEnsError, match="holds a classifier"):
        LoraEnsemble.from_pretrained(folder)
    with pytest.raises(LoraEnsError, match="already holds a classifier"):
        random_ensemble(gpt2).save_pretrained(folder)
    config = folder / "seed-1" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 3}))
    with pytest.raises(LoraEnsError, match=r"seed-1.* is damaged"):
        Classifier.from_pretrained(folder)
    (folder / "classifier.safetensors").write_text("cut")
    with pytest.raises(LoraEnsError, match=r"classifier.safetensors is damaged"):
        Classifier.from_pretrained(folder)


def test_a_label_that_cannot_be_saved_leaves_the_earlier_model(model, bert, tmp_path):
    model.save_pretrained(tmp_path)
    days = [pd.Timestamp(2024, 1, 1 + n % 2) for n in range(8)]
    with pytest.raises(LoraEnsError, match="holds a Timestamp"):
        Classifier(bert, 2).fit(messages(0, 8)[0], days).save_pretrained(tmp_path)
    assert Classifier.from_pretrained(tmp_path).assess(TEXTS) == model.assess(TEXTS)


MANY_SHAPES = """
import sys, psutil
from lora_ens.engine.encoding.corpus import Corpus
from lora_ens.engine.encoding.encoder import shared_encoder
encoder = shared_encoder(sys.argv[1], device="cpu")
for lengths in (range(1, 30), range(30, 200)):
    for length in lengths:
        Corpus(encoder, encoder.windowing([["a" * length]]), 2).vectors(None, [0])
    print(psutil.Process().memory_info().rss / 1e6)
"""


def test_memory_does_not_grow_with_each_new_length_of_text(bert):
    before, after = map(float, run_script(MANY_SHAPES, bert).split())
    assert after - before < 20


@given(st.lists(st.integers(1, 150), min_size=1, max_size=12))
def test_passes_cut_to_save_padding_equal_one_pass(bert, lengths):
    encoder, rows = shared_encoder(bert), list(range(len(lengths)))
    texts = encoder.windowing([["a" * own] for own in lengths])
    whole = Padded(texts, encoder.device)
    expected = encoder.vectors(whole, *encoder.lower(whole, [2], {}), 2, {}, [1])
    np.testing.assert_allclose(Corpus(encoder, texts, 2).vectors(None, rows), expected.cpu(), atol=1e-4)


def test_short_texts_are_not_padded_to_a_long_one(bert):
    encoder = shared_encoder(bert, device="cpu")
    corpus = Corpus(encoder, encoder.windowing([["a" * own] for own in (60, 2, 3, 2)]), 2)
    assert [rows for _, rows, _ in corpus.passes(None, range(4))] == [[1, 3, 2], [0]]


@given(st.integers(1, 600), st.integers(1, 9), st.integers(0, 99))
def test_batches_by_length_hold_each_row_once_in_the_plain_batches_sizes(count, size, seed):
    rows, lengths = 2 * np.arange(count), np.random.default_rng(seed).integers(1, 200, 2 * count)
    plain, ours = (epoch_batches(rows, size, np.random.default_rng(seed), own) for own in (None, lengths))
    assert sorted(np.concatenate(ours)) == list(rows)
    assert sorted(map(len, ours)) == sorted(map(len, plain))


def test_batches_by_length_need_little_padding_and_come_in_no_order():
    lengths = np.random.default_rng(0).integers(1, 200, 2000)
    widths = [
        lengths[own].max() for own in epoch_batches(np.arange(2000), 8, np.random.default_rng(0), lengths)
    ]
    assert 8 * sum(widths) < 1.05 * lengths.sum()
    assert 0.4 < np.mean(np.diff(widths) > 0) < 0.6
