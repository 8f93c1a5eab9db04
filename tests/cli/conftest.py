import json
import shlex
import shutil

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
