import gzip
import json
import re
from fractions import Fraction
from itertools import combinations

import datasets
import huggingface_hub
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from tiny import write_squad

from lora_ens import LoraEnsError
from lora_ens.data.example import Example
from lora_ens.errors import DataUnavailable
from tasks import arithmetic, load_task, mutation, squad
from tasks.task import Source
from tasks.trivia import load_trivia


@given(st.integers(0, 24), st.integers(0, 30), st.integers(0, 99))
def test_mutations_never_touch_the_blank(blank, count, seed):
    example = mutation.mutated(blank, count, np.random.default_rng(seed))
    changed = sum(a != b for a, b in zip(example.prompt, mutation.ALPHABET)) - 1
    assert example.prompt.index("_") == blank and example.prompt.count("_") == 1
    assert example.answers == (mutation.ALPHABET[blank],) and (
        changed == count if count < 2 else changed <= count
    )


def test_mutation_trains_on_all_25_and_calibrates_on_others():
    task = load_task(Source("mutation"))
    assert len(task.training) == 25 and task.ladder["0"] == task.training and len(task.ladder) == 31
    assert len(task.calibration) > 450 and not set(task.calibration) & set(task.test)


def test_generated_sums_are_right():
    for example in arithmetic.generate(2000):
        p, q = map(Fraction, re.findall(r"-?\d+(?:\.\d+)?", example.prompt))
        if re.search(r"apart|gap", example.prompt):
            expected = abs(p - q)
        elif " from " in example.prompt:
            expected = q - p
        else:
            expected = p - q if re.search(r" - |minus|Decrease", example.prompt) else p + q
        assert Fraction(example.answers[0]) == expected and "E" not in example.answers[0]


@pytest.mark.parametrize(
    ("prompt", "symbol", "changed", "answer"),
    [
        ("-3+0.5", "*", "-3*0.5", "-1.5"),
        ("Compute 4 - -6.", "/", "Compute 4 / -6.", "-2/3"),
        ("What is 8 take away 2?", "/", "What is 8 divided by 2?", "4"),
    ],
)
def test_operators_are_replaced(prompt, symbol, changed, answer):
    examples = [Example(prompt), Example("Add 1 and -2.")]
    assert arithmetic.with_operator(examples, symbol) == [Example(changed, (answer,))]


def test_arithmetic_holds_out_the_same_questions_at_any_size():
    small, large = (load_task(Source("arithmetic", train_size=size)) for size in (50, 500))
    assert (len(small.training), len(large.training)) == (50, 500) and small.test == large.test
    parts = [
        {e.prompt for e in part} for part in (large.training, large.calibration, large.tuning, large.test)
    ]
    assert not any(one & other for one, other in combinations(parts, 2))
    assert list(large.ladder) == ["train", "test", "multiplication", "division", "trivia"]
    assert len(large.ladder["trivia"]) == 100


def test_generated_numbers_are_as_long_as_the_released_ones(shared_data):
    released = load_task(Source("arithmetic", str(shared_data / "deepmind_math"), 6000)).training
    for difficulty in arithmetic.ENTROPY:
        ours, theirs = (
            [len(e.answers[0]) for e in examples if e.kind == difficulty]
            for examples in (arithmetic.generate(6000), released)
        )
        assert ks_2samp(ours, theirs).statistic < 0.06


def test_released_arithmetic_files(tmp_path):
    path = tmp_path / "sums.txt"
    path.write_bytes(b"\xef\xbb\xbf1 + 2\r\n3\r\n\r\nAdd 1 and -2.5.\r\n-1.5\r\n")
    assert [e.answers for e in arithmetic.read_file(path, "")] == [("3",), ("-1.5",)]
    path.write_text("1 + 2\n2 + 2\n4\n")
    with pytest.raises(LoraEnsError, match="Line 2 of"):
        arithmetic.read_file(path, "")
    with pytest.raises(DataUnavailable, match="has no train-"):
        load_task(Source("arithmetic", str(tmp_path)))


def test_nq_open_can_stand_in_for_the_bundled_trivia(shared_data):
    assert len(load_trivia(str(shared_data / "trivia" / "NQ-open.dev.jsonl"))) == 3610


def test_real_squad_splits_share_no_passage(shared_data):
    task = load_task(Source("squad", str(shared_data / "squad"), 1000))
    parts = [task.training, task.ladder["test"], task.tuning, task.calibration, task.test]
    assert not any(
        {e.context for e in one} & {e.context for e in other} for one, other in combinations(parts, 2)
    )
    assert not any(
        {e.kind for e in one} & {e.kind for e in other} for one, other in combinations(parts[1:], 2)
    )
    assert {e.kind for e in task.ladder["test"]} <= {e.kind for e in task.training}
    assert set(task.ladder["train"]) == set(task.training) and len(task.test) > 2000
    assert {len(e.answers) for step in task.ladder.values() for e in step} == {1}
    assert max(len(e.answers) for e in task.test) > 1
    articles = {e.context: e.kind for e in task.test}
    assert all(articles[e.context] != e.kind for e in task.ladder["wrong passage"])


def test_squad_is_the_same_plain_gzipped_and_from_the_hub(tmp_path, monkeypatch):
    plain = load_task(Source("squad", write_squad(tmp_path)))
    splits = {}
    for split, path in (("train", tmp_path / "train-v1.1.json"), ("validation", tmp_path / "dev-v1.1.json")):
        splits[split] = datasets.Dataset.from_list(
            [
                {
                    "title": e.kind,
                    "context": e.context,
                    "question": e.prompt,
                    "answers": {"text": list(e.answers)},
                }
                for e in squad.read_file(path)
            ]
        )
        path.with_suffix(".json.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(
        datasets, "load_dataset", dict.fromkeys(["rajpurkar/squad", "rajpurkar/squad_v2"], splits).get
    )
    assert plain == load_task(Source("squad", str(tmp_path))) == load_task(Source("squad"))


def test_squad_out_of_reach_says_how_to_pass_the_files(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "dataset_info", unreachable)
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    for data in (None, str(tmp_path), str(tmp_path / "absent")):
        with pytest.raises(DataUnavailable, match="DATA="):
            load_task(Source("squad", data))


@pytest.mark.parametrize("content", ["{", "[]", json.dumps({"data": [{"title": "t"}]})])
def test_a_file_in_another_layout_is_named(tmp_path, content):
    write_squad(tmp_path)
    (tmp_path / "dev-v1.1.json").write_text(content)
    with pytest.raises(LoraEnsError, match=r"dev-v1\.1\.json is not in SQuAD's official JSON layout"):
        load_task(Source("squad", str(tmp_path)))


def test_a_table_is_divided_by_context_and_loses_no_row(tmp_path):
    rows = [f"Passage {n // 3},Question {n}?,{n}" for n in range(90)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["context,prompt,answer", *rows]))
    task = load_task(Source("table", str(path)))
    parts = task.training, task.calibration, task.tuning, task.test
    assert [len(own) for own in parts] == [45, 15, 15, 15]
    assert sum(len({example.context for example in own}) for own in parts) == 30
