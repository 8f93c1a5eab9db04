"""The `lora-ens` command, as a user runs it."""

import gc
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from accelerate.tracking import GeneralTracker
from tiny import QUESTIONS, labelled, random_ensemble, snapshot

from lora_ens import LoraEnsemble, LoraEnsError, UncertaintyBoostingRegressor
from lora_ens.cli import COMMANDS, main, predict
from lora_ens.cli.journal import Journal


def test_from_a_table_to_abstention(cli, llama):
    trained = cli(
        f"train qa.csv --backbone {llama.name} --members 2 --learning_rate 0.01 --choices auto --json"
    )
    assert trained["out"] == "adapters/qa" and trained["why_no_confidence"] is None
    assert "at most 20% of accepted answers are wrong" in cli("calibrate qa qa.csv --max_error 0.2")
    assert re.search(
        r"Answer +y.*Confidence +0\.\d\d.*Decision.*Votes +'y' x2.*Doubtful", cli("ask qa 'a 1'"), re.S
    )
    summary = cli("predict qa qa.csv --out out.csv --json")
    out, given = pd.read_csv("out.csv"), pd.read_csv("qa.csv")
    pd.testing.assert_frame_equal(out[given.columns], given)
    library = LoraEnsemble.from_pretrained("qa").predict(given)
    assert out.model_answer.tolist() == [p.answer for p in library]
    assert out.confidence.tolist() == pytest.approx([p.confidence for p in library], abs=1e-3)
    assert 0 < out.abstain.sum() == summary["abstained"] < 300
    measured = cli("eval qa qa.csv --json")
    assert measured["exact match"]["ensemble"]["value"] == pytest.approx(
        (out.model_answer == out.answer).mean()
    )
    assert measured["wrong among those"]["ensemble"]["value"] <= 0.2 and Path(measured["report"]).exists()
    assert "majority class" in cli("eval adapters/qa qa.csv")
    assert "learned from 60 of these examples" in Path("reports/qa/report.html").read_text()


def test_a_stopped_rerun_is_not_mistaken_for_the_finished_run_before_it(cli, llama, monkeypatch):
    line = f"train qa.csv --backbone {llama.name} --members 1 --epochs 1 --overwrite"
    cli(line)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(LoraEnsemble, "save_pretrained", Mock(side_effect=KeyboardInterrupt))
        cli(f"{line} --match squad")
    cli(f"{line} --match squad")
    assert LoraEnsemble.from_pretrained("adapters/qa").match == "squad"


def test_select_then_go_on_training(cli):
    picked = cli("select qa qa.csv --k 7 --out next.xlsx --json")["rows"]
    cli("train next.xlsx --start_from qa --out qa --overwrite --epochs 1 --validation qa.csv")
    assert len(picked) == 7 and LoraEnsemble.from_pretrained("qa")._manifest.calibration.examples == 293


def test_answers_from_elsewhere_are_scored(cli):
    cli("predict qa qa.csv --score_column Answer --out out.jsonl")
    given = pd.read_csv("qa.csv")
    expected = [p.likelihood for p in LoraEnsemble.from_pretrained("qa").score(given, given.answer.tolist())]
    assert pd.read_json("out.jsonl", lines=True).likelihood.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("text", ["007", "null", "a: b", "[1]", "1e3", "[bold]\x1b[2J"])
def test_a_prompt_on_the_command_line_stays_text(cli, text):
    [expected] = LoraEnsemble.from_pretrained("qa").predict(
        [{"prompt": text, "context": text}], choices=[text, "0.50"]
    )
    asked = cli(f"ask qa '{text}' --context '{text}' --json --choices '{json.dumps([text, '0.50'])}'")
    assert asked["choices"] == pytest.approx(expected.choices)


@pytest.mark.parametrize("choices", ["yes,no,0.50", "'[yes, no, 0.50]'"])
def test_choices_stay_text_and_a_switch_needs_no_value(cli, choices):
    assert list(cli(f"ask --json qa 'a 1' --choices {choices}")["choices"]) == ["yes", "no", "0.50"]


def test_predict_resumes(cli, monkeypatch):
    cli("predict qa qa.csv --out whole.csv")
    sizes, original = [], LoraEnsemble.predict

    def stop_once(self, chunk, **settings):
        sizes.append(len(chunk))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return original(self, chunk, **settings)

    monkeypatch.setattr(LoraEnsemble, "predict", stop_once)
    with pytest.raises(SystemExit, match="130"):
        cli("predict qa qa.csv --out out.csv")
    with Path("out.csv.progress").open("a") as file:
        file.write('{"answer": "torn')
    cli("predict qa qa.csv --out out.csv")
    assert sizes == [128, 128, 128, 44] and Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert not list(Path().glob("*out.csv.*"))


def test_predict_holds_no_more_for_ten_times_the_rows(cli, monkeypatch):
    monkeypatch.setattr(predict, "ROWS_AT_ONCE", 16)
    loaded, peaks = LoraEnsemble.from_pretrained("qa"), []
    monkeypatch.setattr(LoraEnsemble, "from_pretrained", lambda *_, **__: loaded)
    # A collection empties Python's free lists, which would look like growth.
    monkeypatch.setattr(Journal, "add", lambda *given, add=Journal.add: (add(*given), gc.collect()))
    for rows in (16, 64, 640):  # the first fills caches
        pd.DataFrame(labelled(0, rows)).assign(note="x" * 5000).to_csv("big.csv")
        gc.freeze()
        tracemalloc.start()
        cli("predict qa big.csv --out out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        gc.unfreeze()
    assert peaks[2] < 1.2 * peaks[1] and pd.read_csv("out.csv").model_answer.count() == 640


def test_only_an_earlier_output_is_replaced(cli):
    Path("new.csv").write_text("prompt\na 1\n")
    Path("budget.csv").write_text("item,cost\nrent,900\n")
    for line in ("--out budget.csv --overwrite", "--out budget.csv"):
        assert cli(f"predict qa new.csv {line} --json")["rows"] == 1
    pd.read_csv("budget.csv").assign(checked="yes").to_csv("budget.csv", index=False)
    with pytest.raises(SystemExit, match="not an earlier output"):
        cli("predict qa new.csv --out budget.csv")


def test_an_edit_while_predict_runs_is_refused(cli, monkeypatch):
    original = LoraEnsemble.predict

    def edit(self, chunk, **settings):
        pd.DataFrame(labelled(1004, 1304)).rename_axis("id").to_csv("qa.csv")
        return original(self, chunk, **settings)

    monkeypatch.setattr(LoraEnsemble, "predict", edit)
    with pytest.raises(SystemExit, match="changed while it was being read"):
        cli("predict qa qa.csv --out out.csv")
    assert not Path("out.csv").exists()


def test_a_run_killed_while_saving_is_not_taken_for_one_on_other_data(cli, monkeypatch):
    line = "train qa.csv --start_from qa --epochs 1 --out new"
    save = LoraEnsemble.save_pretrained
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="killed"):
        patch.setattr(LoraEnsemble, "save_pretrained", lambda *given: save(*given) or sys.exit("killed"))
        cli(line)
    pd.DataFrame(labelled(5000, 5010)).to_csv("qa.csv")
    cli(f"{line} --overwrite")
    assert len(LoraEnsemble.from_pretrained("new").untrained(labelled(5000, 5011))) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv", "Cannot read absent.csv"),
        ("train qa.csv --prompt_column Text", "no column 'Text'; it has 'id', 'prompt' and 'answer'"),
        ("train qa.csv --out qa", "already holds a finished ensemble"),
        ("train qa.csv --epochs 0", "epochs is 0"),
        ("train qa.csv --epoch_count 1", "epoch_count"),
        ("train qa.csv --start_from qa --rank 4", "exist already"),
        ("train qa.csv --start_from qa --log_with [nothing]", "tracker 'nothing'"),
        ("ask absent hello", "no folder absent"),
        ("ask qa ''", "empty prompt"),
        ("ask qa", "prompt"),
        ("predict qa qa.csv --out qa.csv", "is the input"),
        ("predict qa qa.csv --out mine/budget.csv", "is not an earlier output"),
        ("eval qa mine/rows.jsonl --out mine", "not from an earlier report"),
        ("eval qa qa.csv --out page", "not from an earlier report"),
        ("predict qa qa.csv --out out.pkl", "must end in"),
        ("calibrate qa qa.csv --max_error 0.001", "cannot be met"),
        ("calibrate qa qa.csv --max_error 5", "max_error is 5"),
        ("serve qa --host 0.0.0.0", "LORA_ENS_API_KEY"),
        ("boost qa.csv", "--target"),
        ("boost qa.csv --target answer", "not a number"),
    ],
)
def test_an_error_is_short_and_changes_nothing(cli, capsys, tmp_path, line, message):
    files = {
        "mine/budget.csv": "rent\n900",
        "mine/rows.jsonl": json.dumps(QUESTIONS[0]),
        "page/report.html": "mine",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = snapshot(tmp_path)
    with pytest.raises(SystemExit) as exit:
        cli(line)
    said = exit.value.code if isinstance(exit.value.code, str) else capsys.readouterr().err
    assert (
        exit.value.code and message in said and len(said.splitlines()) <= 2 and snapshot(tmp_path) == before
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"lora-ens {command}" in capsys.readouterr().out


def test_boosting_from_yaml(cli, gpt2):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"who": np.arange(120) // 2, "dose": random.normal(size=120).round(2), "ward": ["01", "1A"] * 60}
    )
    frame["notes"] = [f"case {n} seems to be {random.choice(['well', 'ill'])}" for n in range(120)]
    frame["score"] = (3 * frame.dose + frame.notes.str.endswith("well")).round(2)
    frame.to_csv("t.csv", sep=";", decimal=",", index=False)
    Path("t.yaml").write_text(
        "target: score\ngroups: who\nmodalities:\n  chart: [dose, ward]\n  notes: notes\n"
        f"learners:\n  notes: {{learner: text_head, backbone: {gpt2.name}}}\n"
    )
    record = cli("boost t.csv --config t.yaml --out model --report report --json")
    assert (
        record["rmse"] < 0.4 * record["rmse_of_mean"]
        and "Unboosted mean" in Path(record["report"]).read_text()
    )
    new = frame[::2].drop(columns=["who", "score"])
    new.to_csv("new.csv", index=False)
    cli("predict model new.csv --out out.csv --level 0.8")
    out, model = pd.read_csv("out.csv"), UncertaintyBoostingRegressor.from_pretrained("model")
    np.testing.assert_allclose([out.low, out.high], model.predict_interval(new, level=0.8), atol=1e-6)
    np.testing.assert_allclose(out.notes_weight, model.predict_modalities(new)["notes", "weight"], atol=1e-6)
    assert cli("select model new.csv --k 3 --json")["rows"] == model.select(new, 3)
    assert cli("eval model t.csv --target score --json")["coverage"] > 0.85


def test_nothing_private_goes_to_a_public_repository(api, gpt2, tmp_path):
    api().repo_info.return_value.private = False
    ensemble = random_ensemble(gpt2, activated=True)
    with pytest.raises(LoraEnsError, match="is public"):
        ensemble.push_to_hub("me/qa")
    assert not (tmp_path / "hub").exists()
    ensemble.push_to_hub("me/qa", private=False)
    assert "vLLM" in (tmp_path / "hub/me/qa/README.md").read_text()


def test_the_hub(cli, api, llama, tmp_path):
    cli(f"train {tmp_path / 'qa.csv'} --start_from qa --epochs 1 --push_to_hub me/qa")
    assert cli(f"ask me/qa 'a 1' --backbone {llama.name} --json") == cli("ask adapters/qa 'a 1' --json")
    assert not any(Path(llama.name).name.encode() in (own or b"") for own in snapshot(Path("hub")).values())
    assert huggingface_hub.ModelCard.load("hub/me/qa/README.md").data.library_name == "lora-ens"
    assert api().create_repo.call_args.kwargs["private"]
    assert "qa.csv" not in Path("hub/me/qa/ensemble.json").read_text()
    with pytest.raises(LoraEnsError, match="no folder adapters/slip"):
        LoraEnsemble.from_pretrained("adapters/slip")


def test_trackers_get_each_members_loss(gpt2):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def store_init_configuration(self, values):
            logged.append(values)

        def log(self, values, step):
            logged.append(values)

    logged = []
    LoraEnsemble(gpt2, 2).fit(QUESTIONS, epochs=2, log_with=Tracker())
    assert logged[0]["epochs"] == 2 and len(logged) == 3 and logged[2]["loss/seed-1"] > 0


def test_max_minutes_ends_training_and_an_estimate_comes_first(cli, caplog):
    cli("train qa.csv --start_from qa --epochs 500 --max_minutes 0.01")
    assert re.search(r"about 1 min.*max_minutes ended training at step \d+ of 15000", caplog.text, re.S)


def sales(rows=80):
    random = np.random.default_rng(0)
    share = random.integers(1, 60, rows)
    return pd.DataFrame({"share": share / 100, "sales": 10 * share + random.integers(0, 9, rows)})


def test_percentages_mean_the_same_as_text_and_as_a_format(cli):
    frame = sales()
    frame.assign(share=frame.share.map("{:.0%}".format)).to_csv("text.csv", index=False)
    frame.to_excel("format.xlsx", index=False)
    for name, other in (("text.csv", "format.xlsx"), ("format.xlsx", "text.csv")):
        cli(f"boost {name} --target sales --out model --overwrite")
        same, across = (cli(f"eval model {own} --target sales --json")["rmse"] for own in (name, other))
        assert across == pytest.approx(same) and same < 20


def test_a_saved_index_names_and_totals_are_not_learned(cli, caplog):
    frame = sales().assign(owner=[f"Person{n}" for n in range(80)]).sample(frac=1, random_state=0)
    frame.to_parquet("t.parquet")
    frame.loc[80] = None, frame.sales.sum(), "Total"
    frame.to_csv("t.csv")
    for name in ("t.parquet", "t.csv"):
        record = cli(f"boost {name} --target sales --out model --overwrite --json")
        assert (record["rows"], record["modalities"]) == (80, {"table": ["share"]})
        assert b"person7" not in Path("model/boosting.safetensors").read_bytes().lower()
    assert "Leaving out 'owner'" in caplog.text and "Total" in caplog.text


def test_ask_as_a_process_of_its_own_imports_lazily_and_answers_alike(trained, capsys):
    main(line := ["ask", str(trained), "b 7", "--json"])
    done = subprocess.run([sys.executable, "-m", "lora_ens", *line], capture_output=True, text=True)
    ours, expected = json.loads(done.stdout), json.loads(capsys.readouterr().out)
    assert ours["samples"] == expected["samples"] and not done.stderr
    assert ours["confidence"] == pytest.approx(expected["confidence"], abs=1e-3)
