"""The ADReSS corpus (Luz et al. 2020), read from its official folder layout."""

import logging
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lora_ens.data.progress import progress
from lora_ens.data.tables.sheet import column_key
from lora_ens.data.tables.values import read_frame
from lora_ens.errors import DataUnavailable, LoraEnsError
from tasks import chat

logger = logging.getLogger("lora_ens.recipes")

TARGET = "mmse"
METADATA = {"train": ["train/c[cd]_meta_data.txt"], "test": ["test/meta_data*.txt", "meta_data*.txt"]}


class Corpus(NamedTuple):
    train: pd.DataFrame  # a row a subject
    test: pd.DataFrame
    modalities: dict[str, list[str]]
    note: str


def _scores(folder: Path, part: str) -> pd.Series:
    """MMSE by subject; NaN where it is missing."""
    found = (sorted(folder.glob(pattern)) for pattern in METADATA[part])
    if not (paths := next(filter(None, found), None)):
        raise DataUnavailable(f"{folder} has no {' or '.join(METADATA[part])}. Pass the corpus's top folder.")
    frames = [read_frame(path, {"ID": "category", TARGET: "number"}) for path in paths]
    scores = pd.concat([own.set_index(own["ID"].str.strip())[TARGET] for own in frames])
    if scores.index.has_duplicates:
        raise LoraEnsError(
            f"Subject {scores.index[scores.index.duplicated()][0]} is listed twice in {folder}."
        )
    return scores


def _files(folder: Path, ending: str) -> dict[str, Path]:
    # Normalised_audio-chunks holds pieces of the same recordings under other names.
    return {path.stem: path for path in sorted(folder.rglob("*")) if path.suffix.lower() == ending}


def _seconds(recording: Path | None, transcript: chat.Transcript, path: Path) -> float:
    try:
        with wave.open(str(recording)) as audio:
            seconds: float | None = audio.getnframes() / audio.getframerate()
    except (OSError, EOFError, wave.Error):
        seconds = transcript.seconds
    if not seconds:
        raise LoraEnsError(f"{path} has no time marks and no PCM recording, so its rates are unknown.")
    return seconds


def _rows(folder: Path, subjects: list[str], measure: bool) -> Iterator[dict]:
    from lora_ens.boosting.learners.audio import compare_features

    transcripts, recordings = _files(folder, ".cha"), _files(folder, ".wav")
    with progress(f"Reading {folder.name}", len(subjects)) as advance:
        for subject in subjects:
            if subject not in transcripts:
                raise LoraEnsError(f"{folder} has no transcript {subject}.cha.")
            transcript, recording = chat.read_transcript(transcripts[subject]), recordings.get(subject)
            row: dict = transcript.rates(_seconds(recording, transcript, transcripts[subject]))
            if measure and recording:
                row |= {f"acoustic {n}": value for n, value in enumerate(compare_features(recording))}
            yield row | {"speakers": transcript.speakers[: chat.TURNS]}
            advance(1)


def _precomputed(path: str) -> pd.DataFrame:
    frame = read_frame(Path(path), {"ID": "category"}, others=True)
    [name] = (own for own in frame if column_key(own) == "id")
    return frame.set_index(frame.pop(name).str.strip()).add_prefix("acoustic ")


def load(folder: Path, acoustic: str | None = None) -> Corpus:
    """`acoustic` names a table of features to use in place of openSMILE's."""
    scores = {part: _scores(folder, part) for part in METADATA}
    if both := scores["train"].index.intersection(scores["test"].index).tolist():
        raise LoraEnsError(f"Subject {both[0]} is in both the training and the test metadata of {folder}.")
    unscored = [subject for own in scores.values() for subject in own.index[own.isna()]]
    note = f"Left out, with no MMSE: {', '.join(unscored)}." if unscored else ""
    if note:
        logger.warning(note)
    given = _precomputed(acoustic) if acoustic else pd.DataFrame()
    frames = []
    for part, own in scores.items():
        if (known := own.dropna()).empty:
            raise LoraEnsError(f"No {part} subject in {folder} has an MMSE.")
        frame = pd.DataFrame(_rows(folder / part, list(known.index), not acoustic), known.index)
        frames.append(frame.join(given).join(known))
    train, test = frames
    sounds = [name for name in train if name.startswith("acoustic ")]
    modalities = {"disfluency": chat.FEATURES, "interventions": ["speakers"], "acoustic": sounds}
    if not sounds or train[sounds].isna().all(axis=None):
        raise DataUnavailable(
            f"{folder} has no recordings. Add them, or pass a table of features as --acoustic."
        )
    return Corpus(train, test.reindex(columns=train.columns), modalities, note)
