"""`lora-ens predict`."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lora_ens.cli.classification import table_for
from lora_ens.cli.journal import Journal
from lora_ens.cli.loading import Loading, is_boosting, is_classifier
from lora_ens.cli.output import Output, prints
from lora_ens.data import Columns, open_table
from lora_ens.data.files import LOCK, locked
from lora_ens.data.model_hub import CLASSIFIER, local_folder
from lora_ens.data.progress import progress
from lora_ens.data.tables.sheet import Sheet, column_key
from lora_ens.data.tables.writing import require_output, write_beside
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AnswerSettings, Settings, Spelling

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 128  # for each process; sixteen times as many on a GPU
ALWAYS = ["answer", "confidence", "abstain", "likelihood", "disagreement", "votes", "cut_off"]
WHERE_GIVEN = ["novelty", "unfamiliar", "no_answer", "span", "excerpt", "choices", "sentences"]
SCORES, INTERVAL = ["likelihood", "disagreement"], ["prediction", "std", "low", "high"]
_ADDED = re.compile("|".join([*ALWAYS, *INTERVAL, *WHERE_GIVEN, "why_unfamiliar", ".+_(mean|std|weight)"]))


@dataclass(frozen=True)
class Predict(Settings):
    """What to predict.

    Args:
        model: The folder or Hub id of an ensemble, a classifier or a boosting model.
        data: A table, or hub:owner/name[:config][:split].
        out: The file to write: csv, tsv, xlsx, jsonl, json or parquet.
        score_column: A column of answers from elsewhere, to be scored. No answer is then written.
        level: For a boosting model, the probability that an interval holds the target.
        overwrite: Replace the file even if it is not an earlier output.
    """

    model: str
    data: str
    out: str = "predictions.csv"
    score_column: str | None = None
    level: float = 0.9
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._number("level", 0.001, 0.9999)


def _is_output(path: Path, sheet: Sheet) -> bool:
    """Whether predict wrote this file, and nobody has added a column since."""
    try:
        found = open_table(path, [], "utf-8")
    except LoraEnsError:
        return False
    names = [re.sub("^(model_)+", "", name) for name in found.columns]
    targets = [name.removesuffix("prediction") for name in names if name.endswith("_prediction")]
    of_several = {target + own: own for target in targets for own in INTERVAL if target + "std" in names}
    names = [of_several.get(name, name) for name in names] if len(targets) > 1 else names
    fields = {
        own
        for name in names
        if re.fullmatch("field_.+_confidence", name)
        for own in (name, name.removesuffix("_confidence"))
    }
    for added in (SCORES, INTERVAL):
        if set(added) <= set(names):
            after = list(zip(found.columns, names))[names.index(added[0]) :]
            return all(
                _ADDED.fullmatch(name) or name in fields or column_key(own) in sheet.keyed
                for own, name in after
            )
    return not (found.size or found.columns)


def _require_room(plan: Predict, sheet: Sheet) -> None:
    require_output(out := Path(plan.out), sheet)
    if out.exists() and not (plan.overwrite or _is_output(out, sheet)):
        raise LoraEnsError(
            f"{out} exists, and is not an earlier output. Write to another file, or pass --overwrite."
        )


def _chunks[Row](examples: Iterable[Row], size: int, start: int = 0) -> Iterator[list[Row]]:
    remaining = islice(examples, start, None)
    while chunk := list(islice(remaining, size)):
        yield chunk


def _answer(plan: Predict, columns: Columns, settings: dict[str, Any], loading: Loading) -> dict[str, Any]:
    out, scoring = Path(plan.out), bool(plan.score_column)
    columns = replace(columns, answer_column=plan.score_column)
    sheet = columns.open(plan.data, labelled=scoring)
    _require_room(plan, sheet)
    content = hashlib.sha256()
    for example in columns.examples(sheet, labelled=scoring):
        content.update(repr(example).encode())

    ensemble = loading.ensemble(plan.model)
    from lora_ens.engine import distributed

    size = ROWS_AT_ONCE * distributed.place()[1] * (1 if ensemble.backbone.device.type == "cpu" else 16)
    for number, chunk in enumerate(_chunks(columns.examples(sheet, labelled=scoring), size)):
        ensemble.check(chunk, 1 + number * size, **settings)
    if not scoring and (why := ensemble.why_no_confidence(**settings)):
        logger.warning("There will be no confidence. %s", why)
    if not scoring and ensemble.threshold and (why := ensemble.why_no_abstention(**settings)):
        logger.warning("No row will abstain. %s", why)

    def answered(done: int) -> Iterator[list[Any]]:
        for chunk in _chunks(columns.examples(sheet, labelled=scoring), size, done):
            if scoring:
                yield ensemble.score(chunk, [example.answers[0] for example in chunk], **settings)
            else:
                yield ensemble.predict(chunk, **settings)

    journal = Journal(out, f"{ensemble.identity(**settings)} {content.hexdigest()}")
    return _write(out, sheet, journal, answered, SCORES if scoring else ALWAYS)


def _classify(plan: Predict, columns: Columns, model: Any) -> dict[str, Any]:
    if plan.score_column:
        raise LoraEnsError(f"{plan.model} is a classifier, which does not take --score_column.")
    table = table_for(model, plan.data, columns)
    _require_room(plan, table.sheet)
    content = hashlib.sha256((local_folder(plan.model) / CLASSIFIER).read_bytes())
    for text in table.texts():
        content.update(repr(text).encode())

    def assessed(done: int) -> Iterator[list[Any]]:
        return map(model.assess, _chunks(table.texts(), 8 * ROWS_AT_ONCE, done))

    journal, names = Journal(Path(plan.out), content.hexdigest()), [n for n in ALWAYS if n != "cut_off"]
    return _write(Path(plan.out), table.sheet, journal, assessed, names)


def _write(
    out: Path, sheet: Sheet, journal: Journal, after: Callable[[int], Iterator[list[Any]]], names: list[str]
) -> dict[str, Any]:
    """`after` gives the predictions that follow so many rows, some at a time."""
    from lora_ens.engine import distributed

    def begin() -> int:
        held.enter_context(locked(out.parent, f".{out.name}{LOCK}"))
        return journal.resume()

    with ExitStack() as held:
        if done := distributed.on_main(begin):
            logger.info("Resuming after row %d.", done)
        with progress("Row", sheet.size, done) as advance:
            for predictions in after(done):
                if prints():
                    journal.add([_flat(prediction.summary()) for prediction in predictions])
                advance(len(predictions))
        return _finish(out, sheet, journal, names) if prints() else {}


def _flat(summary: dict[str, Any]) -> dict[str, Any]:
    """Two columns for each field of a JSON answer."""
    for name, own in (summary.pop("fields", None) or {}).items():
        summary |= {f"field_{name}": own["value"], f"field_{name}_confidence": own["confidence"]}
    return summary


def _finish(out: Path, sheet: Sheet, journal: Journal, always: list[str]) -> dict[str, Any]:
    counts, given, fields = Counter[str](), set[str](), dict[str, None]()
    for result in journal.results():
        counts.update(name for name, value in result.items() if value)
        given.update(name for name, value in result.items() if value is not None)
        fields |= dict.fromkeys(name for name in result if name.startswith("field_"))
    optional = dict.fromkeys(name for name in ("confidence", "abstain", *WHERE_GIVEN) if name in given)
    names = list(dict.fromkeys([*always, *optional, *fields]))
    write_beside(out, sheet, names, lambda: (fields | own for own in journal.results()))
    journal.path.unlink()
    return {
        "rows": sheet.size,
        "abstained": counts["abstain"],
        "cut_off": counts["cut_off"],
        "excerpts": counts["excerpt"],
        **{name: counts[name] for name in ("unfamiliar", "no_answer") if counts[name]},
    }


def _regress(plan: Predict, spelling: Spelling) -> dict[str, Any]:
    from lora_ens.cli.regression import Regression

    job = Regression(plan.model, plan.data, spelling)
    _require_room(plan, job.sheet)
    # Held whole, as the writer may read the rows twice. It is a few numbers a row.
    found = [job.model.assess(frame, plan.level) for frame in job.frames()]
    names = list(found[0] if found else INTERVAL)
    write_beside(
        Path(plan.out), job.sheet, names, lambda: (row for own in found for row in own.to_dict("records"))
    )
    unfamiliar = sum(int(own["unfamiliar"].sum()) for own in found if "unfamiliar" in own)
    return {"rows": job.sheet.size} | ({"unfamiliar": unfamiliar} if unfamiliar else {})


def main(
    plan: Predict,
    columns: Columns,
    answering: AnswerSettings,
    loading: Loading,
    spelling: Spelling,
    output: Output,
) -> None:
    """Write a table's rows with the model's columns added. If it is stopped, the same command resumes."""
    if is_boosting(plan.model):
        counts = _regress(plan, spelling)
    elif is_classifier(plan.model):
        counts = _classify(plan, columns, loading.classifier(plan.model, answering))
    else:
        counts = _answer(plan, columns, asdict(answering), loading)
    notes = {
        "abstained": "to pass to a person",
        "unfamiliar": "unfamiliar",
        "no_answer": "with no answer in their context",
        "cut_off": "cut off",
        "excerpts": "answered from part of a long context",
    }
    said = "".join(f"; {counts[name]:,} {note}" for name, note in notes.items() if counts.get(name))
    output.show({"out": plan.out, **counts}, f"Wrote {counts.get('rows', 0):,} rows to {plan.out}{said}.")
