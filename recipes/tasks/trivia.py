"""Trivia, the most foreign step of the arithmetic ladder.

The bundled questions and answers were written by a language model for this project.
"""

from pathlib import Path

from lora_ens.data import Example, read_examples, sample
from lora_ens.errors import DataUnavailable

BUNDLED = Path(__file__).with_name("trivia.tsv")


def load_trivia(nq_open: str | None) -> list[Example]:
    """The bundled questions, or those of an NQ-open file (Kwiatkowski et al. 2019; Lee et al. 2019)."""
    path = Path(nq_open) if nq_open else BUNDLED
    if not path.is_file():
        raise DataUnavailable(f"There is no file {path}. Pass NQ-open's JSON Lines file as --trivia.")
    examples = [Example(e.prompt, e.answers[:1], kind="trivia") for e in read_examples(path, labelled=True)]
    return sample(examples, None, "trivia")
