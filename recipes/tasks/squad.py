"""SQuAD v1.1 (Rajpurkar et al. 2016, CC BY-SA 4.0): answer a question from a passage."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lora_ens.data import Example, digest, grouped, open_table, sample, seed_for
from lora_ens.data.tables import hub
from lora_ens.data.tables.sheet import Row
from lora_ens.errors import DataUnavailable, LoraEnsError, first_line
from tasks.task import Source, Task, data_folder

HUB_ID = "rajpurkar/squad"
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
    if source.articles:
        if missing := set(source.articles) - {example.kind for example in train}:
            raise LoraEnsError(f"{place} has no training article {min(missing)!r}.")
        train = [example for example in train if example.kind in source.articles]
    dev_passages = {example.context for example in dev}
    train = [example for example in train if example.context not in dev_passages]
    unseen = {p for p in {example.context for example in train} if seed_for(p) % UNSEEN_PASSAGE_EVERY == 0}
    training = sample([e for e in train if e.context not in unseen], source.train_size, "training")
    trained_articles = {example.kind for example in training}
    tuning, calibration, test = _split_by_article(dev)
    ladder = {
        "train": sample(training, None, "train step"),
        "test": sample(
            [e for e in train if e.context in unseen and e.kind in trained_articles], None, "test step"
        ),
        "hold-out": test,
        "wrong passage": _with_wrong_passages(test),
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
        "articles, unseen articles, and those articles' questions under another article's passage.",
    )


def _split_by_article(dev: Sequence[Example]) -> list[list[Example]]:
    titles = sorted({example.kind for example in dev}, key=digest)
    first, second = round(len(titles) * TUNING_SHARE), round(len(titles) * (TUNING_SHARE + CALIBRATION_SHARE))
    parts = titles[:first], titles[first:second], titles[second:]
    return [sample([example for example in dev if example.kind in part], None, "dev") for part in parts]


def _with_wrong_passages(examples: Sequence[Example]) -> list[Example]:
    groups = grouped(examples, lambda example: example.context)
    moved = []
    for index, group in enumerate(groups):
        later = (groups[(index + step) % len(groups)][0] for step in range(1, len(groups)))
        if other := next((example for example in later if example.kind != group[0].kind), None):
            moved += [replace(example, context=other.context) for example in group]
    return moved


def _example(row: Row) -> Example:
    answers = row["answers"]["text"] if isinstance(row["answers"], dict) else row["answers"]
    return Example(
        row["question"].strip(), tuple(dict.fromkeys(answers)), row["context"].strip(), row["title"]
    )


def _from_folder(folder: Path) -> list[list[Example]]:
    files = [path for path in sorted(folder.iterdir()) if path.name.lower().endswith((".json", ".json.gz"))]
    splits = []
    for words in (["train"], ["dev", "valid"]):
        own = [path for path in files if any(word in path.name.lower() for word in words)]
        if not own:
            raise DataUnavailable(f"{folder} has no JSON file with {words[0]!r} in its name. {HOW_TO_PASS}")
        own = [path for path in own if "v2" not in path.name.lower()] or own  # SQuAD 2.0 may lie beside it
        splits.append(list(dict.fromkeys(example for path in own for example in read_file(path))))
    return splits


def read_file(path: Path) -> list[Example]:
    try:
        examples = [_example(row) for row in open_table(path, []).rows()]
    except (LoraEnsError, KeyError, TypeError, AttributeError) as error:
        raise LoraEnsError(f"{path} is not in SQuAD's official JSON layout ({first_line(error)}).") from error
    if not examples:
        raise LoraEnsError(f"{path} is not in SQuAD's official JSON layout: it has no questions.")
    if not all(example.answers for example in examples):
        raise LoraEnsError(f"{path} has questions without an answer. Use SQuAD v1.1, not v2.0.")
    return examples


def _from_hub(name: str) -> list[list[Example]]:
    try:
        splits = hub.load(name)
    except DataUnavailable as error:
        raise DataUnavailable(f"Cannot download {name} from the Hugging Face Hub. {HOW_TO_PASS}") from error
    return [list(dict.fromkeys(map(_example, splits[part]))) for part in ("train", "validation")]
