"""Data sets on the Hugging Face Hub, named as hub:owner/name[:config][:split]."""

from collections.abc import Callable, Iterator
from typing import Any

from lora_ens.errors import DataUnavailable, first_line
from lora_ens.tables.sheet import Row

PREFIX = "hub:"
SECONDS_TO_ANSWER = 5


def load(name: str, *config: str, **options: Any) -> Any:
    import datasets
    from huggingface_hub import dataset_info

    was_offline = datasets.config.HF_HUB_OFFLINE
    try:
        dataset_info(name, timeout=SECONDS_TO_ANSWER)
    except Exception:  # the HTTP client's errors share no base class with the Hub's
        datasets.config.HF_HUB_OFFLINE = True  # use a cached copy or fail, without minutes of retries
    try:
        return datasets.load_dataset(name, *config, **options)
    except Exception as error:
        raise DataUnavailable(f"Cannot load {name} from the Hugging Face Hub: {first_line(error)}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def rows(source: str) -> Callable[[], Iterator[Row]]:
    """Class labels come as their names. The default split is train."""
    name, *rest = source.removeprefix(PREFIX).split(":")
    dataset = load(name, *rest[:-1], split=rest[-1] if rest else "train")
    labels = {
        key: dict(enumerate(own.names)) for key, own in dataset.features.items() if hasattr(own, "names")
    }
    return lambda: (row | {key: names.get(row[key]) for key, names in labels.items()} for row in dataset)
