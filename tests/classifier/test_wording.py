"""What n-grams add to the members."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from lora_ens import LoraEnsembleClassifier as Classifier
from lora_ens.classifier import logistic
from lora_ens.classifier.lexicon import fit_lexicon
from lora_ens.confidence.scaling import Scaling
from lora_ens.data.tokenization.ngrams import Vocabulary, ngrams


def words(random, *shape):
    return np.apply_along_axis("".join, -1, random.choice(list("abcdefgh"), (*shape, 6)))


def test_a_word_that_the_encoder_cannot_read_decides_and_is_saved(bert, tmp_path):
    """Each word is one letter that the tokenizer lacks."""
    random = np.random.default_rng(0)
    labels = random.integers(2, size=300)
    texts = [f"{own}{'猫犬'[label]}{own}" for own, label in zip(words(random, 300), labels)]
    Classifier(bert, 3, epochs=1).fit(texts[:200], labels[:200]).save_pretrained(tmp_path)
    model = Classifier.from_pretrained(tmp_path)
    found = model.assess(texts[200:])
    assert [own.answer for own in found] == labels[200:].tolist()
    assert all(own.samples == [own.answer] * 3 for own in found)
    assert max(model.explain(texts[200]), key=lambda pair: pair[1])[0] in "猫犬"


def test_an_answer_that_echoes_its_question_is_told_on_new_questions(bert):
    random = np.random.default_rng(0)
    asked, other, echoes = words(random, 300, 5), words(random, 300, 2), random.random(300) < 0.5
    answers = np.where(echoes, asked[:, 2], other[:, 0]) + " " + other[:, 1]
    rows = pd.DataFrame({"prompt": list(map(" ".join, asked)), "answer": answers})
    assert Classifier(bert, 3, epochs=1).fit(rows[:200], echoes[:200]).score(rows[200:], echoes[200:]) > 0.97


def test_wording_that_says_nothing_is_dropped(bert):
    random = np.random.default_rng(0)
    texts = list(map(" ".join, random.choice(words(random, 30), (400, 5))))
    assert (
        Classifier(bert, 3, epochs=1).fit(texts, random.integers(2, size=400)).fitted_.committee.lexicon
        is None
    )


def test_where_both_are_always_right_ngrams_do_not_outweigh_the_members():
    random = np.random.default_rng(0)
    labels, rows = random.integers(2, size=200), np.arange(200)
    texts, truth = [("ab"[own],) for own in labels], np.eye(2, dtype=bool)[labels]
    members = 8 * truth + random.normal(size=truth.shape)

    def loss(added):
        return Scaling.fit(members + added, truth, np.ones(200), False)[1]

    _, added = fit_lexicon(texts, truth, np.ones(200), rows, rows % 10, False, loss)
    assert added.std() < 1.5 * members.std()


@given(st.lists(st.lists(st.text("ab É猫.", max_size=12), min_size=2, max_size=2), min_size=1, max_size=6))
def test_vectors_equal_scikit_learns(rows):
    rows = rows * 2  # so that every n-gram is kept
    ours = Vocabulary.fit(rows, np.arange(len(rows)), 10**6)(rows)
    theirs = TfidfVectorizer(analyzer=ngrams, sublinear_tf=True).fit_transform(rows)
    np.testing.assert_allclose((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray(), atol=1e-5)


def test_nothing_is_kept_of_what_only_one_group_says():
    rows = [["my pin is 4711"], ["my pin is 4711"], ["my card is lost"]]
    vocabulary = Vocabulary.fit(rows, np.array([0, 0, 1]), 10**6)
    assert vocabulary([["4711"], ["lost"], ["is"]]).count_nonzero(axis=1).tolist() == [0, 0, 1]


@pytest.mark.parametrize("matrix", [np.asarray, csr_array])
def test_the_logistic_regression_equals_scikit_learns(matrix):
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(90, 4)), random.integers(3, size=90), random.random(90)
    with_bias, head = matrix(np.column_stack([x, np.ones(90)]).astype(np.float32)), torch.zeros(5, 3)
    logistic.descend(head, with_bias, np.eye(3)[y], weights, 2.0, several=False)
    expected = LogisticRegression(alpha=2.0).fit(x, y, weights).predict_proba(x)
    np.testing.assert_allclose(torch.tensor(with_bias @ head.numpy()).softmax(dim=1), expected, atol=2e-3)
