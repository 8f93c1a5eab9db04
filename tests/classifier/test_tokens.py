"""What the frozen token states add to the members: the subspaces and the probe."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import build_encoder, messages
from transformers import AutoModel

from lora_ens import LoraEnsembleClassifier as Classifier
from lora_ens.classifier.blending import Blend
from lora_ens.classifier.probe import fit_probe
from lora_ens.classifier.subspaces import FLOOR, fit_subspaces
from lora_ens.classifier.tokens import Tokens
from lora_ens.confidence.scaling import Scaling
from lora_ens.engine.encoding.encoder import shared_encoder

ROWS, WORDS = 120, np.random.default_rng(0).normal(size=(60, 64))
LABELS = np.arange(ROWS) % 3


def text(ids, columns=None):
    ids = np.array(ids)
    return Tokens(ids, np.zeros_like(ids) if columns is None else columns, torch.tensor(WORDS[ids]).float())


def loss_with(truth):
    """Of members that know nothing."""
    return lambda added: Scaling.fit(added, truth, np.ones(len(truth)), False)[1]


def subspaces_of(texts, labels):
    rows, truth = np.arange(ROWS), np.eye(labels.max() + 1, dtype=bool)[labels]
    return fit_subspaces(texts, truth, rows, rows % 7, rows / ROWS, loss_with(truth))


@pytest.fixture(scope="module")
def keyed():
    """Words 0 to 5 are common, and each class has six of its own, one in a text."""
    random = np.random.default_rng(0)
    return [text([*random.integers(6, size=9), 10 * (own + 1) + random.integers(6)]) for own in LABELS]


def test_one_word_in_ten_decides_and_unseen_words_lie_far(keyed):
    subspaces, logits, distances = subspaces_of(keyed, LABELS)
    assert (logits.argmax(axis=1) == LABELS).all()
    assert subspaces([text([0, 1, 2, 3, 50, 51])])[1] > distances.max()


def test_no_row_is_judged_by_subspaces_that_hold_it():
    states = torch.tensor(np.random.default_rng(0).normal(size=(ROWS, 1, 256))).float().repeat(1, 9, 1)
    assert subspaces_of([text([0] * 9)._replace(states=own) for own in states], LABELS) is None


def test_nothing_is_kept_of_a_class_of_two_texts_or_of_a_token_of_one(keyed):
    labels = np.append([3, 3], LABELS[2:])
    subspaces = subspaces_of([text([7] * 8), text([8] * 8), *keyed[2:]], labels)[0]
    assert subspaces.axes.any(axis=(1, 2)).tolist() == [True, True, True, False]
    assert subspaces.idf[7] == subspaces.idf[9] == 1 > subspaces.idf[10]


def test_the_probe_reads_an_answer_against_a_topic_that_dwarfs_it():
    random, columns, labels = np.random.default_rng(0), np.repeat([0, 1], 3), np.arange(ROWS) % 2
    rows, truth = np.arange(ROWS), np.eye(2, dtype=bool)[labels]
    texts = [text([*random.integers(6, size=5), 10 + own], columns) for own in labels]
    texts = [
        own._replace(states=own.states + torch.tensor(random.normal(0, 30, 64)).float()) for own in texts
    ]
    probe, held_out = fit_probe(texts, truth, np.ones(ROWS), rows, False, loss_with(truth))
    assert (held_out.argmax(axis=1) == labels).all() and (probe(texts).argmax(axis=1) == labels).all()


@pytest.fixture(scope="module", params=["bert", "gpt2"])
def encoder(request, tmp_path_factory):
    return shared_encoder(build_encoder(tmp_path_factory.mktemp("encoder"), request.param))


@given(st.lists(st.text("abc", max_size=90), min_size=1, max_size=3).filter(any))
def test_each_token_is_given_its_column(encoder, cells):
    windowing = encoder.windowing
    [windows] = windowing([cells])
    ids, columns = np.concatenate(windows), np.array(windowing.columns(windows))
    words = ~np.isin(ids, [*windowing.opening, *windowing.separator])
    assert [ids[words & (columns == own)].tolist() for own in range(len(cells))] == [
        windowing.tokenizer.encode(own) for own in cells
    ]
    assert columns[-1] == len(cells) - 1


def test_what_they_add_equals_a_plain_reading_of_the_bare_backbone(encoder, monkeypatch, tmp_path):
    for name in ("probe", "subspaces"):  # these members leave nothing to gain
        monkeypatch.setattr(
            f"lora_ens.classifier.{name}.fit_blend", lambda own, _: Blend(2, own.mean(axis=0))
        )
    texts, labels = messages(0, 30)
    rows = pd.DataFrame({"prompt": messages(1, 30)[0], "answer": texts})
    Classifier(encoder.name, 2, first_block=1, epochs=1).fit(rows, labels).save_pretrained(tmp_path)
    committee = replace(Classifier.from_pretrained(tmp_path).fitted_.committee, lexicon=None)
    cells, subspaces = [("abc", "e f"), ("", "ijk mn ijk"), ("a b " * 70, "efg")], committee.subspaces
    [reading], model = (
        committee.readings(cells),
        AutoModel.from_pretrained(encoder.name).requires_grad_(False),
    )
    [without] = replace(committee, subspaces=None, probe=None).readings(cells)

    for row, windows in enumerate(encoder.windowing(cells)):
        skipped = encoder.windowing.uncounted
        counted = np.concatenate([np.arange(len(own)) >= skipped for own in windows])
        runs = [model(torch.tensor([own]), output_hidden_states=True).hidden_states[1][0] for own in windows]
        states, ids = torch.cat(runs).numpy()[counted], np.concatenate(windows)[counted]
        x = unit((states - subspaces.centre) / subspaces.scale)
        shares = np.stack([np.square(x @ axes.T).sum(axis=1) for axes in subspaces.axes], axis=1)
        weights = subspaces.idf[np.minimum(ids, len(subspaces.idf) - 1)].astype(float)
        expected = subspaces.blend(np.average(np.log(shares + FLOOR), 0, weights))
        last = np.equal(encoder.windowing.columns(windows), 1)[counted]
        answer, prompt = states[last].mean(axis=0), states[~last].sum(axis=0) / max(1, (~last).sum())
        expected = expected + np.r_[unit(answer), unit(answer - prompt), 1] @ committee.probe.head
        np.testing.assert_allclose(
            reading.scores.logits[row] - without.scores.logits[row], expected, atol=2e-3
        )
        unmatched = subspaces.distance_weight * (1 - np.average(np.sqrt(shares), 0, weights).max())
        assert reading.scores.distances[row] - without.scores.distances[row] == pytest.approx(
            unmatched, abs=2e-3
        )


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)
