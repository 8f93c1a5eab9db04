"""Disfluency and turn-taking features of a transcript in TalkBank's CHAT format."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_ens.data import read_text
from lora_ens.errors import LoraEnsError, first_line

INTERVIEWERS = {"Investigator", "Clinician", "Interviewer"}
PARTICIPANTS = {"Participant", "Target_Adult", "Target_Child", "Child"}
TURNS = 32

# Looked for in the participant's own utterances. Older transcripts write &um for &-um.
MARKS = {
    "fillers": r"(?<!\S)<?&(-(?!h+m+\b)\w|(uh|um|er|eh|ah|mm)+\b)",
    "retraced spans": r"(?<![+\[])<[^<>]*>\s*(\[[^/\]][^\]]*\]\s*)*\[/",
    "repetitions and revisions": r"\[(/{1,3}|/-|/\?|x \d+)\]",
    "pauses": r"\((\.{1,3}|[\d:]+\.\d*)\)",
    "trailing off": r"\+\.\.[.?]",
    "hm": r"(?<![\w:])m?h+m+\b",
    "replaced words": r"\[::? ",
    "shortened words": r"\S*\([^\W\d]['\w]*\)\S*",
    "lengthened words": r"(?<!\S)<?(?![&\[])[^\s\[\]:]*[^\W\d]:\S*",
}
FEATURES = ["interviewer turns", "words", *MARKS]
_NOT_SPOKEN = re.compile(
    r"\x15[^\x15]*\x15|\[[=%*^+][^\]]*\]|&\*\S+|@[\w:&+$]+"
)  # @s:spa marks a word's form


@dataclass(frozen=True)
class Transcript:
    counts: dict[str, int]
    speakers: list[str]  # "participant" or "interviewer", for each utterance
    seconds: float | None  # from the time marks, if there are any

    def rates(self, seconds: float) -> dict[str, float]:
        """Per ten seconds."""
        return {name: 10 * count / seconds for name, count in self.counts.items()}


def read_transcript(path: Path) -> Transcript:
    try:
        import pylangacq
    except ImportError as error:
        raise LoraEnsError("Transcripts need pylangacq: pip install pylangacq") from error
    try:
        chat = pylangacq.CHAT.from_strs([read_text(path)], strict=False, mor_tier=None, gra_tier=None)
    except (OSError, ValueError) as error:
        raise LoraEnsError(f"Cannot read the transcript {path}: {first_line(error)}") from error
    utterances: list[Any] = [utterance for utterance in chat.utterances() if utterance.participant]
    if not utterances:
        raise LoraEnsError(f"{path} holds no utterance. It must be a CHAT transcript.")
    roles = {person.code: person.role for person in chat.participants()}
    codes = list(dict.fromkeys(utterance.participant for utterance in utterances))
    participant = min(
        codes,
        key=lambda code: (
            code != "PAR",
            roles.get(code) not in PARTICIPANTS,
            roles.get(code) in INTERVIEWERS,
        ),
    )
    own = [utterance for utterance in utterances if utterance.participant == participant]
    said = " ".join(_NOT_SPOKEN.sub(" ", utterance.tiers[participant]) for utterance in own)
    counts = {
        "interviewer turns": len(utterances) - len(own),
        "words": sum(
            any(map(str.isalpha, token.word)) for utterance in own for token in utterance.tokens or ()
        ),
    } | {name: sum(1 for _ in re.finditer(pattern, said)) for name, pattern in MARKS.items()}
    marks = [mark for utterance in utterances for mark in utterance.time_marks or ()]
    speakers = ["participant" if own.participant == participant else "interviewer" for own in utterances]
    return Transcript(counts, speakers, (max(marks) - min(marks)) / 1000 if marks else None)
