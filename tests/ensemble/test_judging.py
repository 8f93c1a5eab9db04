"""Confidence in answers from elsewhere."""

import numpy as np
import pandas as pd
from tiny import labelled

from lora_ens import LoraEnsemble
from lora_ens.cli import main


def judged(start, count):
    """Half of the answers are replaced by one that the members never write."""
    rows = labelled(start, start + count)
    return pd.DataFrame(
        [
            own | {"answer": own["answer"] if n % 2 else "zz", "correct": n % 2 == 1}
            for n, own in enumerate(rows)
        ]
    )


def test_verdicts_give_score_a_confidence_and_leave_predict_alone(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judged(1000, 200).to_csv("old.csv")
    (new := judged(2000, 60)).to_csv("new.csv")
    before = LoraEnsemble.from_pretrained(trained)
    assert before.score(new[:1], ["zz"])[0].confidence is None
    main(["calibrate", str(trained), "old.csv", "--max_error", "0.1", "--out", "judge"])
    main(["predict", "judge", "new.csv", "--score_column", "answer"])
    written, after = pd.read_csv("predictions.csv"), LoraEnsemble.from_pretrained("judge")
    assert np.mean((written.confidence > 0.5) == new.correct) > 0.9
    assert written.correct[~written.abstain].mean() >= 0.8 and written.abstain.mean() < 0.7
    assert after.predict(new[:1])[0].confidence == before.predict(new[:1])[0].confidence
    after.remove_member(after.members[0])
    assert after.score(new[:1], ["zz"])[0].confidence is None
