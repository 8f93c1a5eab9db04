"""Data sets on the Hugging Face Hub, named as hub:owner/name[:config][:split]."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lora_ens.data.tables.sheet import Row
from lora_ens.errors import DataUnavailable, first_line

PREFIX = "hub:"
SECONDS_TO_ANSWER = 5
_SPLIT = re.compile(r"train|test|validation|.*[\[+].*")


def load(name: str, *config: str, **options: Any) -> Any:
    import datasets
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    was_offline = datasets.config.HF_HUB_OFFLINE
    try:
        with suppress(GatedRepoError):  # loading says how to get access
            dataset_info(name, timeout=SECONDS_TO_ANSWER)
    except RepositoryNotFoundError as error:
        raise DataUnavailable(
            f"The data set {name} was not found on the Hugging Face Hub. Check its name or, if it is "
            "private, log in."
        ) from error
    except Exception:  # the HTTP client's errors share no base class with the Hub's
        datasets.config.HF_HUB_OFFLINE = True  # use a cached copy or fail, without minutes of retries
    try:
        return datasets.load_dataset(name, *config, **options)
    except Exception as error:
        raise DataUnavailable(f"Cannot load {name} from the Hugging Face Hub: {first_line(error)}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def rows(source: str) -> Callable[[], Iterator[Row]]:
    """The default split is train."""
    name, *rest = re.split(r":(?![^\[]*\])", source.removeprefix(PREFIX))  # train[:10%] is one part
    if len(rest) != 1 or _SPLIT.fullmatch(rest[0]):
        dataset = load(name, *rest[:-1], split=rest[-1] if rest else "train")
    else:  # a config or a split; an unknown config fails before anything is downloaded
        try:
            dataset = load(name, rest[0], split="train")
        except DataUnavailable as as_config:
            try:
                dataset = load(name, split=rest[0])
            except DataUnavailable as as_split:
                raise DataUnavailable(" ".join(dict.fromkeys(map(str, (as_config, as_split))))) from as_split
    return lambda: with_label_names(dataset, dataset.features)


def with_label_names(rows: Iterable[Any], features: Mapping[str, Any] | None) -> Iterator[Any]:
    """A `Dataset` holds its class labels as numbers, with -1 for none."""
    kinds = {key: getattr(own, "feature", own) for key, own in (features or {}).items()}
    labels = {key: dict(enumerate(own.names)) for key, own in kinds.items() if hasattr(own, "names")}

    def named(value: Any, names: dict[int, str]) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(map(names.get, value)) if isinstance(value, list) else names.get(value)

    for row in rows:
        yield row | {key: named(row[key], names) for key, names in labels.items()} if labels else row
