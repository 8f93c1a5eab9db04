import json
import shlex
import shutil
from unittest.mock import create_autospec

import huggingface_hub
import pandas as pd
import pytest
from tiny import labelled

from lora_ens.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, trained):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "qa")
    pd.DataFrame(labelled(1000, 1300)).rename_axis("id").to_csv("qa.csv")

    def run(line):
        capsys.readouterr()
        main(shlex.split(line))
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


@pytest.fixture
def api(monkeypatch, tmp_path):
    """A Hub that is the folder hub/."""
    api = create_autospec(huggingface_hub.HfApi)
    api().create_repo.return_value = huggingface_hub.RepoUrl("me/qa")
    api().repo_info.return_value.private = True
    api().upload_folder.side_effect = lambda repo_id, folder_path, **_: shutil.copytree(
        folder_path, tmp_path / "hub" / repo_id
    )
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: tmp_path / "hub" / name)
    return api
