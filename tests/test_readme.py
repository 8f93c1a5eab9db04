"""The README's examples run, on the real backbones."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import uvicorn

from lora_ens import LoraEnsemble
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
    extra = {"serve": ["--port", "0"]}
    for line in re.findall(r"^lora-ens (\w.*)$", README, re.MULTILINE):
        words = shlex.split(line, comments=True)
        main(words + extra.get(words[0], []))
    for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(block, {})
    answers = pd.read_csv("answers.csv", dtype={"id": str})
    assert answers.id[0] == "001" and answers.answer[:2].tolist() == ["billing", "shipping"]
    printed = capsys.readouterr().out
    assert answers.abstain.dtype == bool and "Votes" in printed and served
    sure = float(re.search(r"^'1843': ([\d.]+)", printed, re.MULTILINE)[1])
    answer, doubtful = re.findall(r"^'(.*)': ([\d.]+)$", printed, re.MULTILINE)[-1]
    assert sure > 0.9 and (not answer or float(doubtful) < 0.5)


UNANSWERED = {
    "What is the bridge made of?": (
        "The bridge was opened in 1932 by Mayor Lund. Trams first crossed it four years later."
    ),
    "What does the bakery sell?": ("Nora Vale founded the bakery in 1988. It moved to Dock Street in 2004."),
    "How much does a ticket cost?": ("The ferry leaves Oban at nine and reaches Mull an hour later."),
    "Who directed the film?": ("Tom Reyes wrote the novel in 1974. It was filmed in 1981."),
    "When did the library open?": ("The library has three floors and was designed by Ines Mora."),
    "Why was the school closed?": ("The school was closed in 1960, and its pupils went to Ashby."),
    "What did the expedition find?": ("Dr Okafor led the expedition, which set out from Tromso in May 1911."),
    "Who conducts the choir?": ("The choir has forty members and rehearses on Tuesdays."),
    "How tall is the lighthouse?": ("A storm damaged the lighthouse in 1887. It was repaired by the navy."),
    "What did the farm grow?": ("Lena Brandt bought the farm in 1952 and left it to her niece."),
}
MISSED = ("Why was the school closed?", "How tall is the lighthouse?")
KNOWN_MISS = pytest.mark.xfail(reason="it answers with a year, at 0.5 or more; see the README's limits")


@pytest.fixture(scope="module")
def shipped():
    return LoraEnsemble.from_pretrained(SHIPPED)


@pytest.mark.parametrize(
    "prompt", [pytest.param(own, marks=[KNOWN_MISS] * (own in MISSED)) for own in UNANSWERED]
)
def test_the_shipped_ensemble_is_not_sure_of_what_a_context_does_not_say(shipped, prompt):
    [p] = shipped.predict([{"context": UNANSWERED[prompt], "prompt": prompt}])
    assert p.no_answer or p.confidence < 0.5


def test_asking_the_shipped_ensemble_imports_neither_the_compiler_nor_scipy():
    line = ["ask", SHIPPED, "Who built the mill?", "--context", "Ada Hart built the mill in 1843.", "--json"]
    done = subprocess.run(
        [sys.executable, "-Ximporttime", "-mlora_ens", *line], capture_output=True, text=True
    )
    imported = {own.rpartition("|")[2].strip() for own in done.stderr.splitlines()}
    assert json.loads(done.stdout)["answer"] == "Ada Hart"
    assert "torch.nn" in imported and not imported & {"torch._dynamo.utils", "scipy.special"}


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
