"""Answers that are classes."""

import numpy as np
import pytest
from tiny import labelled

from lora_ens import LoraEnsemble, LoraEnsError


def test_spaces_around_labels_change_nothing(llama):
    rows = labelled(0, 60)
    spaced = [row | {"answer": f" {row['answer']} "} for row in rows]
    clean, padded = (
        LoraEnsemble(llama, 1).fit(own, choices="auto", learning_rate=0.01).predict(["b 99"])[0]
        for own in (rows, spaced)
    )
    assert padded.choices == clean.choices and padded.likelihood == clean.likelihood


def test_brief_training_does_not_favour_the_shortest_choice(llama):
    labels = ["x", "a label that is much longer than the other"]
    rows = [{"prompt": f"item {n}", "answer": labels[n % 4 > 0]} for n in range(100)]
    ensemble = LoraEnsemble(llama, 2).fit(rows[:80], choices=labels, learning_rate=0.005, validation=None)
    assert np.mean([p.choices[labels[1]] for p in ensemble.predict(rows[80:])]) > 0.5


@pytest.mark.parametrize("choices", ["auto", None])
def test_a_class_that_training_never_saw_is_named(llama, choices, caplog):
    ensemble = LoraEnsemble(llama, 1).fit(labelled(0, 40), choices=choices, epochs=1)
    ensemble.untrained(labelled(100, 110))
    assert "never saw" not in caplog.text
    ensemble.untrained([*labelled(100, 110), {"prompt": "c", "answer": "maybe"}])
    assert "Training never saw 'maybe'" in caplog.text


def test_several_labels_a_row_are_refused_by_name(llama):
    rows = [{"prompt": "a", "answer": ["y"]}, {"prompt": "b", "answer": ["y", "n"]}]
    with pytest.raises(LoraEnsError, match="Example 2 has several labels, 'y' and 'n'"):
        LoraEnsemble(llama, 1).fit(rows, choices="auto")


def test_typed_spellings_of_one_number_are_named(llama):
    rows = [{"prompt": f"a {n}", "answer": own} for n, own in enumerate(["1", "1.0", "2"])]
    with pytest.raises(LoraEnsError, match=r"'1' and '1\.0' are one number"):
        LoraEnsemble(llama, 1).fit(rows, choices="auto")
