"""Transcripts, and the two experiments of the boosting paper on generated corpora."""

import re
import wave

import numpy as np
import pandas as pd
import pytest

from benchmarks.regression import adress as experiment
from benchmarks.regression import parkinsons
from lora_ens import LoraEnsError
from lora_ens.boosting.learners.audio import compare_features
from tasks import adress, chat

HEADER = "@UTF8\n@Begin\n@Languages:\teng\n@Participants:\tPAR Participant, INV Investigator\n"


def test_each_mark_is_counted_in_the_participants_speech_only(tmp_path):
    (tmp_path / "a.cha").write_text(
        f"{HEADER}@Comment:\t&-um (.) [/] +...\n"
        "*INV:\t&-um tell (.) me . \x150_1000\x15\n"
        "*PAR:\t&-um &uh <the boy> [//] the girl [/] girl (..) is (1.5)\n\tfallin(g) +... \x151000_9000\x15\n"
        "%com:\tshe said &-um (.)\n"
        "*PAR:\thm cookie [: biscuit] so: &*INV:mhm high [+ exc] . \x159000_20000\x15\n@End\n"
    )
    transcript = chat.read_transcript(tmp_path / "a.cha")
    assert transcript.speakers == ["interviewer", "participant", "participant"] and transcript.seconds == 20
    assert transcript.counts == dict(zip(chat.FEATURES, [1, 8, 2, 1, 2, 2, 1, 1, 1, 1, 1]))
    assert transcript.rates(20)["pauses"] == 1


def test_real_transcripts(shared_data):
    counts = {path.stem: chat.read_transcript(path).counts for path in shared_data.glob("chat/*/*.cha")}
    assert len(counts) == 13 and all(own["words"] for own in counts.values())
    assert counts["pauses-timed"]["pauses"] == 5 and counts["retrace"]["repetitions and revisions"] > 3
    assert counts["other-spoken-event-no-terminator-space"]["hm"] == 0


def write_corpus(folder, subjects=60):
    """The lower the MMSE, the more fillers and prompting, and the lower and noisier the tone."""
    random, listed = np.random.default_rng(0), {"cc": [], "cd": [], "": []}
    for number in range(subjects):
        mmse, name = int(random.integers(10, 31)), f"S{number:03}"
        kind = "" if number % 4 == 0 else "cc" if mmse > 22 else "cd"
        part = folder / ("train" if kind else "test")
        turns = [
            "*INV:\tgo on .\n"
            if random.random() > mmse / 32
            else f"*PAR:\t{'&-um ' * ((32 - mmse) // 4)}a jar .\n"
            for _ in range(24)
        ]
        for sub in ("transcription", "Full_wave_enhanced_audio"):
            (part / sub / kind).mkdir(parents=True, exist_ok=True)
        (part / "transcription" / kind / f"{name}.cha").write_text(
            f"{HEADER}*PAR:\twell .\n{''.join(turns)}@End\n"
        )
        with wave.open(str(part / "Full_wave_enhanced_audio" / kind / f"{name}.wav"), "wb") as audio:
            audio.setparams((1, 2, 8000, 0, "NONE", ""))
            tone = 8000 * np.sin(np.arange(4000) * mmse / 100) + random.normal(0, 200_000 / mmse**2, 4000)
            audio.writeframes(tone.astype("<i2").tobytes())
        listed[kind].append(f"{name}   ;70; female ;{'1;' * (not kind)} {'NA' if number == 1 else mmse}\n")
    for kind, lines in listed.items():
        path = folder / (f"train/{kind}_meta_data.txt" if kind else "test/meta_data_test.txt")
        path.write_text(
            f"ID   ; age; gender ;{'Label;' * (not kind)}{'mmse' if kind else 'MMSE'}\n{''.join(lines)}"
        )
    return folder


def rmse_of(method, printed):
    return float(re.search(rf"\| {re.escape(method)} +\|[^|]*\| ([\d.]+) ±", printed)[1])


def test_adress_from_the_folder_layout_to_the_tables(tmp_path, capsys, monkeypatch):
    pytest.importorskip("opensmile")
    quick = {"epochs": 40, "folds": 2}
    learners = {
        name: (own if isinstance(own, dict) else {"learner": own}) | quick
        for name, own in experiment.LEARNERS.items()
    }
    monkeypatch.setattr(experiment, "LEARNERS", learners)
    page = experiment.run(str(write_corpus(tmp_path / "corpus")), None, 1, tmp_path / "report").read_text()
    printed = capsys.readouterr().out
    for method in ("Disfluency", "Interventions", "Acoustic", "UA ensemble (weighted)", "Unboosted mean"):
        assert rmse_of(method, printed) < 0.9 * rmse_of("Training mean", printed)
    assert "Table III" in page and page.count("<img") == 2 and "with no MMSE: S001" in page


def test_adress_with_precomputed_features_and_with_files_missing(tmp_path):
    folder = write_corpus(tmp_path, 12)
    pd.DataFrame({"id": [f"S{n:03}" for n in range(12)], "pitch": range(12)}).to_csv(
        tmp_path / "f.csv", index=False
    )
    corpus = adress.load(folder, str(tmp_path / "f.csv"))
    assert corpus.test["acoustic pitch"].tolist() == [0, 4, 8] and len(corpus.train) == 8
    (folder / "test/transcription/S004.cha").unlink()
    with pytest.raises(LoraEnsError, match=r"no transcript S004\.cha"):
        adress.load(folder, str(tmp_path / "f.csv"))
    with pytest.raises(LoraEnsError, match="top folder"):
        adress.load(folder / "train")


def test_parkinsons_shows_the_leak(tmp_path, capsys, monkeypatch):
    random, subject = np.random.default_rng(0), np.arange(96) % 12
    columns = {name: random.normal(size=96) for own in parkinsons.MODALITIES.values() for name in own}
    frame = pd.DataFrame(
        columns | {"subject#": subject, "age": subject, "total_UPDRS": random.normal(size=12)[subject]}
    )
    frame.to_csv(tmp_path / "parkinsons_updrs.data", index=False)
    monkeypatch.setattr(parkinsons, "FOLDS", 2)
    page = parkinsons.run(str(tmp_path), 1, tmp_path / "report").read_text()
    row, subjects = map(
        float,
        re.search(
            r"Amplitude .*?\| ([\d.]+) ±[^|]*\| ([\d.]+) ±[^|]*\|\s*\n", capsys.readouterr().out
        ).groups(),
    )
    assert row < 0.85 * subjects and "Table V, by subject" in page


def test_a_failed_download_says_how_to_pass_the_file(monkeypatch):
    def unreachable(url, known_hash, *_):
        assert known_hash == parkinsons.SHA256
        raise OSError("no route")

    monkeypatch.setattr("pooch.retrieve", unreachable)
    with pytest.raises(LoraEnsError, match="DATA="):
        parkinsons.load(None)


def test_a_word_marked_as_foreign_is_not_lengthened(tmp_path):
    (tmp_path / "a.cha").write_text(f"{HEADER}*PAR:\thola@s:spa so: nice .\n@End\n")
    counts = chat.read_transcript(tmp_path / "a.cha").counts
    assert (counts["lengthened words"], counts["words"]) == (1, 3)


def test_a_recording_is_mixed_down_and_resampled(tmp_path):
    def features(name, rate, *gains):
        time = np.arange(rate) / rate
        tone = 6000 * np.sin(2 * np.pi * 220 * time) + 3000 * np.sin(2 * np.pi * 1900 * time)
        with wave.open(str(tmp_path / name), "wb") as audio:
            audio.setparams((len(gains), 2, rate, 0, "NONE", ""))
            audio.writeframes(np.outer(tone, gains).round().astype("<i2").tobytes())
        return compare_features(tmp_path / name)

    plain, other = features("plain.wav", 16_000, 1), features("other.wav", 44_100, 0, 2)
    assert np.isclose(other, plain, rtol=0.05).mean() > 0.4
