"""SQuAD v1.1 and 2.0 (Rajpurkar et al. 2016, 2018; CC BY-SA 4.0): answer from a passage."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lora_ens.data import NO_ANSWER, Example, digest, open_table, sample, seed_for
from lora_ens.data.tables import hub
from lora_ens.data.tables.sheet import Row
from lora_ens.errors import DataUnavailable, LoraEnsError, first_line
from tasks import squad_shifts
from tasks.task import Source, Task, data_folder

HUB_ID, V2_HUB_ID = "rajpurkar/squad", "rajpurkar/squad_v2"
HOW_TO_PASS = (
    "Pass a folder that holds train-v1.1.json and dev-v1.1.json, plain or gzipped: "
    "make train-adapters TASK=squad DATA=folder (or --data folder)."
)
UNSEEN_PASSAGE_EVERY = 10
# Of dev's articles; the rest are for testing.
TUNING_SHARE = CALIBRATION_SHARE = 0.2


def load(source: Source) -> Task:
    place = source.data or hub.PREFIX + HUB_ID
    on_hub = place.startswith(hub.PREFIX)
    train, dev = _from_hub(place.removeprefix(hub.PREFIX)) if on_hub else _from_folder(data_folder(place))
    v2_train, v2_dev = _unanswerable(place)
    if source.articles:
        if missing := set(source.articles) - {example.kind for example in train}:
            raise LoraEnsError(f"{place} has no training article {min(missing)!r}.")
        train = [example for example in train if example.kind in source.articles]
    if missing := set(source.v2_articles or ()) - {example.kind for example in v2_train}:
        raise LoraEnsError(f"{place} has no unanswerable questions of SQuAD 2.0 on {min(missing)!r}.")
    dev_passages = {example.context for example in dev}
    train = [example for example in train if example.context not in dev_passages]
    unseen = {p for p in {example.context for example in train} if seed_for(p) % UNSEEN_PASSAGE_EVERY == 0}
    training = sample([e for e in train if e.context not in unseen], source.train_size, "training")
    passages = {example.context for example in training}
    training += [e for e in v2_train if e.kind in (source.v2_articles or ()) and e.context in passages]
    trained_articles = {example.kind for example in training}
    tuning, calibration, test = _split_by_article(dev)
    ladder = {
        "train": sample([e for e in training if e.answers != NO_ANSWER], None, "train step"),
        "test": sample(
            [e for e in train if e.context in unseen and e.kind in trained_articles], None, "test step"
        ),
        "hold-out": test,
        "wrong passage": squad_shifts.with_other_passages(test, same_article=False),
        "German": squad_shifts.german(),
    }
    return Task(
        match="squad",
        training=training,
        calibration=calibration[: source.calibration_size],
        tuning=tuning,
        test=test,
        ladder={
            step: [replace(e, answers=e.answers[:1]) for e in own] for step, own in ladder.items() if own
        },
        familiar="test",
        note="Dev's articles are split into tuning, calibration and test parts. The ladder counts only a "
        "question's first gold answer. Its steps are trained questions, unseen passages of training "
        "articles, unseen articles, and those articles' questions under another article's passage. "
        "The German questions are model-written.",
        shifts={"tuning": squad_shifts.of(tuning, v2_dev), "test": squad_shifts.of(test, v2_dev)},
    )


def _split_by_article(dev: Sequence[Example]) -> list[list[Example]]:
    titles = sorted({example.kind for example in dev}, key=digest)
    first, second = round(len(titles) * TUNING_SHARE), round(len(titles) * (TUNING_SHARE + CALIBRATION_SHARE))
    parts = titles[:first], titles[first:second], titles[second:]
    return [sample([example for example in dev if example.kind in part], None, "dev") for part in parts]


def _unanswerable(place: str) -> list[list[Example]]:
    """SQuAD 2.0's for training and for dev, where it is at hand."""
    splits: list[list[Example]] = [[], []]
    if place == hub.PREFIX + HUB_ID:
        with suppress(DataUnavailable):
            splits = _from_hub(V2_HUB_ID)
    elif not place.startswith(hub.PREFIX):
        splits = [
            [example for path in own if _is_v2(path) for example in read_file(path)]
            for own in _files(Path(place))
        ]
    return [[example for example in own if example.answers == NO_ANSWER] for own in splits]


def _example(row: Row) -> Example:
    answers = row["answers"]["text"] if isinstance(row["answers"], dict) else row["answers"]
    return Example(
        row["question"].strip(),
        tuple(dict.fromkeys(answers)) or NO_ANSWER,
        row["context"].strip(),
        row["title"],
    )


def _files(folder: Path) -> list[list[Path]]:
    files = [path for path in sorted(folder.iterdir()) if path.name.lower().endswith((".json", ".json.gz"))]
    splits = []
    for words in (["train"], ["dev", "valid"]):
        own = [path for path in files if any(word in path.name.lower() for word in words)]
        if not own:
            raise DataUnavailable(f"{folder} has no JSON file with {words[0]!r} in its name. {HOW_TO_PASS}")
        splits.append(own)
    return splits


def _is_v2(path: Path) -> bool:
    return "v2" in path.name.lower()


def _from_folder(folder: Path) -> list[list[Example]]:
    """SQuAD 2.0 may lie beside version 1.1."""
    splits = [[path for path in own if not _is_v2(path)] or own for own in _files(folder)]
    return [list(dict.fromkeys(example for path in own for example in read_file(path))) for own in splits]


def read_file(path: Path) -> list[Example]:
    try:
        examples = [_example(row) for row in open_table(path, []).rows()]
    except (LoraEnsError, KeyError, TypeError, AttributeError) as error:
        raise LoraEnsError(f"{path} is not in SQuAD's official JSON layout ({first_line(error)}).") from error
    if not examples:
        raise LoraEnsError(f"{path} is not in SQuAD's official JSON layout: it has no questions.")
    return examples


def _from_hub(name: str) -> list[list[Example]]:
    try:
        splits = hub.load(name)
    except DataUnavailable as error:
        raise DataUnavailable(f"Cannot download {name} from the Hugging Face Hub. {HOW_TO_PASS}") from error
    return [list(dict.fromkeys(map(_example, splits[part]))) for part in ("train", "validation")]
