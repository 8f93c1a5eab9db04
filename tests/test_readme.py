"""The README's examples run, on the real GPT-2 with fewer members."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import uvicorn

from lora_ens.cli import main

ROOT = Path(__file__).parents[1]
SHIPPED = ROOT / "adapters/gpt2-squad"
README = (ROOT / "README.md").read_text()


def test_the_readme(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(SHIPPED, "adapters/gpt2-squad")
    served = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, _: served.append(server.config.app))
    extra = {"train": ["--members", "2"], "serve": ["--port", "0"]}
    for line in re.findall(r"^lora-ens (\w.*)$", README, re.MULTILINE):
        words = shlex.split(line, comments=True)
        main(words + extra.get(words[0], []))
    for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(block, {})
    answers = pd.read_csv("answers.csv", dtype={"id": str})
    assert answers.id[0] == "001" and answers.answer[:2].tolist() == ["billing", "shipping"]
    printed = capsys.readouterr().out
    assert answers.abstain.dtype == bool and "Votes" in printed and served
    sure, doubtful = map(float, re.findall(r"^1843: ([\d.]+)", printed, re.MULTILINE))
    assert sure > 0.9 and doubtful < 0.75


def test_the_shipped_ensemble_is_small_and_names_no_local_path():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*.*")) <= 25e6
    manifest = json.loads((SHIPPED / "ensemble.json").read_text())
    assert (manifest["backbone"], manifest["source"]["data"]) == (
        "openai-community/gpt2",
        "hub:rajpurkar/squad",
    )


def test_links_between_the_docs_lead_somewhere():
    for page in (
        ROOT / "README.md",
        ROOT / "adapters/README.md",
        SHIPPED / "README.md",
        *ROOT.glob("docs/*.md"),
    ):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (
                page,
                anchor,
            )
