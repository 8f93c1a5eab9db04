"""From an evaluation's rows to its printed tables, figure files and HTML page."""

from pathlib import Path

from lora_ens.evaluation import figures, summary
from lora_ens.evaluation.page import Shaded, write_page
from lora_ens.evaluation.rows import Evaluation, Row
from lora_ens.evaluation.statistics import shifts
from lora_ens.evaluation.table import print_tables

ANSWERS_SHOWN = 10


def publish(evaluation: Evaluation, folder: Path, *, quiet: bool = False) -> Path:
    """Print the tables, and write the figures and page in `folder`. Return the page's path."""
    about, tables = evaluation.about, list(summary.tables(evaluation))
    print_tables([] if quiet else tables)
    drawn = {"ladder": figures.ladder(evaluation)} if evaluation.ladder else {}
    if evaluation.steps and any(shifts(evaluation)):
        drawn["shift"] = figures.shift(evaluation)
    drawn["trust"] = figures.trust(evaluation)
    score = "likelihood" if about["why_no_confidence"] else "confidence"
    ranked = sorted((_shaded(row) for row in evaluation.select(None)), key=lambda answer: -answer.score)
    trained = f"Trained on {about['training_examples']:,} examples. " if "training_examples" in about else ""
    return write_page(
        folder,
        title=f"{about['task']}: {len(about['members'])} members of {about['backbone']}",
        intro=trained + about["note"],
        figures=drawn,
        tables=tables,
        answers={
            f"Most trusted answers, by {score}": ranked[:ANSWERS_SHOWN],
            f"Least trusted answers, by {score}": ranked[::-1][:ANSWERS_SHOWN],
        },
    )


def _shaded(row: Row) -> Shaded:
    chosen = row.chosen
    score = chosen.measures["likelihood"] if chosen.confidence is None else chosen.confidence
    tokens = [("(no answer)", score)] if chosen.no_answer else row.sentences or row.tokens
    return Shaded(row.prompt, tokens, [gold or "(no answer)" for gold in row.golds], chosen.right, score)
