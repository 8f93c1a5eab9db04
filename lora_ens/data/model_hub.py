"""Saved models on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from lora_ens.errors import LoraEnsError, first_line

# The file by which each kind of model is known.
ENSEMBLE, CLASSIFIER, BOOSTING_MODEL = "ensemble.json", "classifier.safetensors", "boosting.safetensors"
KINDS = {BOOSTING_MODEL: "a boosting model", CLASSIFIER: "a classifier", ENSEMBLE: "an ensemble"}
_REPO = re.compile(r"\w[\w.-]*/[\w.-]+")


def local_folder(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder of this name, or a download of the Hub repository.

    A slip in "adapters/qa" must not fetch a stranger's model, so a name is local if its first part is.
    """
    path = Path(name)
    if not (isinstance(name, str) and _REPO.fullmatch(name)) or path.parent.exists():
        return path
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"]))
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise LoraEnsError(
            f"There is no folder {name}, and the Hub gave no such model: {first_line(error)}"
        ) from error


def kind_in(folder: Path) -> str | None:
    return next((name for name in KINDS if (folder / name).is_file()), None)


def require_no_other_kind(folder: Path, kind: str) -> None:
    """The commands would open only one of the two."""
    if (found := kind_in(folder)) not in (None, kind):
        raise LoraEnsError(f"{folder} already holds {KINDS[str(found)]}. Save to another folder (--out).")


def upload(folder: Path, repo: str, private: bool, token: str | None) -> str:
    """In one commit. Return the repository's address."""
    from huggingface_hub import HfApi

    try:
        api = HfApi(token=token)
        address = api.create_repo(repo, private=private, exist_ok=True)
        # One that exists keeps its visibility, whatever is asked for.
        exposed = private and not api.repo_info(address.repo_id).private
        if not exposed:
            api.upload_folder(repo_id=address.repo_id, folder_path=folder, ignore_patterns=[".*"])
    except Exception as error:
        raise LoraEnsError(f"Cannot push to {repo}: {first_line(error)}") from error
    if exposed:
        raise LoraEnsError(
            f"{repo} exists and is public, so nothing was uploaded. Push to another repository or, to "
            "publish, pass private=False (--private false)."
        )
    return str(address)
