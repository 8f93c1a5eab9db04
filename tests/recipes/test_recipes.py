"""The scripts that users run, end to end on a tiny model."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import (
    QUESTIONS,
    labelled,
    random_ensemble,
    snapshot,
    write_squad,
)

import levers
import sizes
from benchmarks import costs
from benchmarks.regression import peers, scale
from benchmarks.speed import comparison, contenders, ensembles, workloads
from lora_ens import LoraEnsemble
from lora_ens.evaluation.rows import Evaluation

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(RECIPES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def train(recipe, llama):
    def run(config, *flags):
        config = RECIPES / "configs" / f"{config}.yaml"
        return recipe("train.py", "--config", config, "--backbone", llama.name, "--members", 2, *flags)

    return run


def test_squad_from_training_to_report(train, recipe, tmp_path):
    printed = train("squad", "--data", write_squad(tmp_path / "data"), "--learning_rate", 0.01, "--epochs", 3)
    assert "accelerate launch recipes/eval.py" in printed
    assert sorted(path.name for path in Path("adapters/squad").iterdir()) == [
        "ensemble.json",
        "seed-0",
        "seed-1",
    ]

    launch = [sys.executable, "-m", "accelerate.commands.launch", RECIPES / "eval.py", "--step_limit", "6"]
    printed = subprocess.run(launch, check=True, capture_output=True, text=True).stdout
    for expected in (
        "exact match",
        "F1",
        "likelihood",
        "disagreement",
        "single, ten samples",
        "wrong passage",
    ):
        assert expected in printed
    rows = Evaluation.read(Path("reports/squad")).select(None)
    assert len(rows) == 144 and all(row.chosen.right == (row.chosen.answer in row.golds) for row in rows)
    assert all(0 <= graded.confidence <= 1 for row in rows for graded in (row.chosen, *row.members))
    page = Path("reports/squad/report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and "://" not in page

    recipe("eval.py", "--members", 1, "--step_limit", 0, "--out", "one")
    assert "difference" in recipe("report.py", "--rows", "reports/squad", "--against", "one/squad")
    assert "over 3 splits of 144" in recipe("report.py", "--rows", "reports/squad", "--splits", 3)
    assert "| 2, by likelihood" in recipe("sizes.py", "--ensemble", "adapters/squad", "--limit", 6)
    shutil.rmtree("data")
    assert "Skipping adapters/squad. There is no folder" in recipe("eval.py")
    shutil.rmtree("adapters")
    assert recipe("report.py", "--rows", "reports/squad") == printed
    assert Path("reports/squad/report.html").read_text() == page


@pytest.mark.parametrize("task", ["mutation", "arithmetic"])
def test_generated_tasks_without_a_calibration(train, recipe, task):
    train(task, "--epochs", 1, "--train_size", 20, "--calibration_size", 5)
    steps = "[30]" if task == "mutation" else "[trivia]"
    printed = recipe("eval.py", "--limit", 4, "--steps", steps)
    assert "There is no confidence. Calibration needs" in printed and "Noticing the shift" in printed
    assert len(Evaluation.read(Path("reports", task)).steps) == 2


def test_a_finished_ensemble_is_replaced_only_when_asked(train, tmp_path):
    small = ("mutation", "--epochs", 1, "--calibration_size", 0)
    train(*small)
    before = snapshot(tmp_path)
    with pytest.raises(SystemExit, match="already holds a finished ensemble"):
        train(*small, "--seed", 5)
    assert snapshot(tmp_path) == before
    train(*small, "--seed", 5, "--overwrite", "true")
    assert sorted(path.name for path in Path("adapters/mutation").glob("seed-*")) == ["seed-5", "seed-6"]


@pytest.mark.parametrize(
    "config",
    sorted(
        path.stem
        for path in RECIPES.glob("configs/*.yaml")
        if "task:" in path.read_text() and not path.stem.startswith("levers")
    ),
)
def test_every_config_parses_and_bad_input_writes_nothing(train, tmp_path, config):
    with pytest.raises(SystemExit, match="Error: rank is 0"):
        train(config, "--rank", 0)
    assert not snapshot(tmp_path)


def test_eval_with_nothing_trained_says_what_to_do(recipe):
    with pytest.raises(SystemExit, match="make train-adapters"):
        recipe("eval.py")


def test_eval_is_not_held_to_the_one_thread_that_accelerate_launch_allows(recipe, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 3)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    with pytest.raises(SystemExit):
        recipe("eval.py")
    assert torch.get_num_threads() == 3


def test_the_speed_benchmark_has_a_table_for_each_workload(recipe, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "ANSWER_TOKENS", 3)
    monkeypatch.setattr(workloads, "LONG_ANSWER_TOKENS", 6)
    monkeypatch.setattr(ensembles, "STEPS", 4)
    monkeypatch.setattr(contenders, "matmul_rates", lambda: (1e9, 1e9))
    flags = [
        "--backbone",
        gpt2.name,
        "--members",
        2,
        "--examples",
        4,
        "--tables",
        "[]",
        "--batch_sizes",
        "[2]",
    ]
    printed = recipe(
        "bench.py", *flags, "--fresh_processes", "false", "--data", write_squad(tmp_path / "data")
    )
    rows = [printed.count(f"| {name}  ") for name in (comparison.LOOP, comparison.MERGED, comparison.FAST)]
    assert rows == [6, 4, 6] and printed.count(comparison.ONE) == 5 and printed.count(comparison.COPIED) == 2
    assert " MB " not in printed  # one process's peak would be that of its largest contender


def test_unusual_sizes_are_timed(recipe, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "in_fresh_process", lambda job: job())
    monkeypatch.setattr(contenders, "matmul_rates", lambda: (1e9, 1e9))
    monkeypatch.setattr(workloads, "OTHER_BACKBONE", gpt2.name)
    monkeypatch.setattr(workloads, "MANY_PROMPTS", 9)
    monkeypatch.setattr(scale, "ROWS", [60])
    flags = ["--backbone", gpt2.name, "--members", 2, "--tasks", "[shapes]", "--tables", "[]"]
    printed = recipe("bench.py", *flags, "--batch_sizes", "[8]", "--data", write_squad(tmp_path / "data"))
    loops = [printed.count(f"| {name}  ") for name in (comparison.LOOP, comparison.UNTUNED)]
    assert loops == [5, 5] and "| 60 " in printed and " MB (1.00x)" in printed


def test_a_local_copy_is_recorded_under_its_name_on_the_hub(train, tmp_path):
    flags = ["--data", write_squad(tmp_path / "data"), "--calibration_size", 0]
    with pytest.raises(SystemExit, match="no training article '2008"):
        train("squad-shipped", *flags)
    with pytest.raises(SystemExit, match=r"no unanswerable questions of SQuAD 2\.0 on 'Spectre"):
        train("squad-shipped", *flags, "--articles", "[t1]")
    train("squad-shipped", *flags, "--articles", "[t1]", "--v2_articles", "[]")
    source = json.loads(Path("adapters/squad/ensemble.json").read_text())["source"]
    assert (source["data"], source["articles"]) == ("hub:rajpurkar/squad", ["t1"])


def test_levers_are_compared_with_the_first_run(recipe, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    flags = [
        "--data",
        write_squad(tmp_path / "data"),
        "--backbone",
        llama.name,
        "--train_size",
        16,
        "--limit",
        6,
    ]
    printed = recipe(
        "levers.py", "--config", RECIPES / "configs/levers.yaml", *flags, "--levers", "[{rank: 2}]"
    )
    assert (
        "| none" in printed
        and "| rank 2" in printed
        and len(list(Path().glob("reports/levers/*/rows.jsonl"))) == 2
    )


def test_a_lever_leaves_the_precision_to_its_preset():
    assert levers.Trial.of({"preset": "fast"}).precision is None
    assert levers.Trial.of({"preset": "fast", "precision": "fp32"}).precision == "fp32"


def test_the_regression_experiments(recipe, gpt2, monkeypatch):
    monkeypatch.setattr(peers, "_peers", lambda *_: [])
    numbers = np.random.default_rng(0).normal(size=(40, 2))
    pd.DataFrame({"acid": numbers[:, 0], "quality": numbers.sum(axis=1)}).to_csv(
        "winequality-red.csv", index=False
    )
    printed = recipe("bench.py", "--tasks", "[]", "--data", ".", "--peers_python", sys.executable)
    assert "wine: 40 rows" in printed and "| lora-ens default" in printed
    printed = recipe("active.py", "--data", "winequality-red.csv", "--seeds", 2, "--rounds", 1, "--k", 8)
    assert re.search(r"\| 8 +\| ([\d.]+) +\| \1 .*\n\| 16 ", printed)


def test_precisions_are_compared_with_fp32(recipe, trained, monkeypatch):
    monkeypatch.setattr(costs, "in_fresh_process", lambda job: job())
    pd.DataFrame(labelled(0, 4)).to_csv("qa.csv")
    printed = recipe("costs.py", "--ensemble", trained, "--data", "qa.csv", "--of", "precisions")
    drift = dict(re.findall(r"\| (\w+) +\|[^|]*\|[^|]*\| ([\d.]+) ", printed))
    assert float(drift["nf4"]) > float(drift["fp32"]) == 0


def test_trust_is_timed_against_a_copy_without_it(recipe, trained, monkeypatch):
    def job(own):
        [p] = LoraEnsemble.from_pretrained(own.args[0]).predict(own.args[1][:1])
        return {"seconds": 2 if p.novelty is p.confidence is None else 3}

    monkeypatch.setattr(costs, "in_fresh_process", job)
    pd.DataFrame(labelled(0, 4)).to_csv("qa.csv")
    assert "+50%" in recipe("costs.py", "--ensemble", trained, "--data", "qa.csv", "--of", "trust")


def test_savings_are_compared_with_the_first(recipe, trained):
    pd.DataFrame(labelled(400, 420)).to_csv("qa.csv")
    savings = "[{}, {estimator: single, precision: w8a8}]"
    printed = recipe("savings.py", "--ensemble", trained, "--rows", "qa.csv", "--savings", savings)
    assert re.search(r"\| none .* 100.0% +\| 2.0 .*\n\| estimator single, precision w8a8 .*\| 1.0 ", printed)


def test_semantic_entropy_is_compared_with_likelihood(recipe, trained):
    pd.DataFrame(labelled(400, 403)).to_csv("qa.csv")
    printed = recipe("free_text.py", "--ensemble", trained, "--data", "qa.csv")
    assert printed.count("semantic entropy") == 4 and "prompts, right by same meaning" in printed


def test_importing_the_package_does_not_import_torch():
    code = "import sys, lora_ens, tasks, lora_ens.evaluation.metrics; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=RECIPES, capture_output=True, text=True).stdout
        == "False\n"
    )


@pytest.mark.parametrize("choose", ["vote", "likelihood"])
def test_a_smaller_ensembles_answer_follows_from_the_whole_ones(gpt2, choose):
    ensemble = random_ensemble(gpt2, 5, size=0.03)
    whole = ensemble.predict(QUESTIONS, choose="likelihood", max_new_tokens=2)
    part = ensemble.with_members(ensemble.members[1:4]).predict(QUESTIONS, choose=choose, max_new_tokens=2)
    assert max(len(p.candidates) for p in whole) > 1
    for p, expected in zip(whole, part):
        assert sizes.answer_of(ensemble, p, slice(1, 4), choose) == (
            expected.answer,
            pytest.approx(expected.likelihood, rel=1e-3),
        )
