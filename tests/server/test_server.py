"""A real server on loopback."""

import http.client
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn
from tiny import build_backbone, labelled, random_ensemble, serving

from lora_ens import LoraEnsemble
from lora_ens.cli import main
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.loading import pretrained

PROMPTS = [row["prompt"] for row in labelled(1000, 1064)]


def ask(client, prompt, **body):
    return client.post("/predict", json={"prompts": [prompt], **body})


def test_sixteen_clients_get_the_librarys_answers_in_shared_batches(trained, monkeypatch):
    expected, calls, predict = (
        LoraEnsemble.from_pretrained(trained).predict(PROMPTS),
        [],
        LoraEnsemble.predict,
    )
    monkeypatch.setattr(
        LoraEnsemble, "predict", lambda self, own, **s: calls.append(own) or predict(self, own, **s)
    )
    with serving({"qa": trained}) as client, ThreadPoolExecutor(16) as clients:
        *replies, bad = clients.map(lambda prompt: ask(client, prompt), [*PROMPTS, "x" * 2000])
        assert "/predict" in client.get("/openapi.json").json()["paths"]
    answers = [reply.json()["predictions"][0] for reply in replies]
    assert [(own["answer"], own["samples"]) for own in answers] == [(p.answer, p.samples) for p in expected]
    assert [own["confidence"] for own in answers] == pytest.approx([p.confidence for p in expected], abs=1e-3)
    assert max(map(len, calls)) > 1 and bad.status_code == 422 and "too long" in bad.text


def test_reloading_drops_no_request_and_loads_no_backbone(trained, llama, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "b")
    loads, load = [], pretrained.load
    monkeypatch.setattr(pretrained, "load", lambda *given: loads.append(given) or load(*given))
    with serving({"a": trained, "b": tmp_path / "b"}) as client, ThreadPoolExecutor(4) as clients:
        random_ensemble(llama, 3).save_pretrained(tmp_path / "b")
        replies = clients.map(lambda prompt: ask(client, prompt, ensemble="b"), PROMPTS)
        assert client.post("/ensembles/b/reload").json()["members"] == 3
        assert {len(reply.json()["predictions"][0]["samples"]) for reply in replies} <= {2, 3}
        shutil.rmtree(tmp_path / "b" / "seed-1")
        assert client.post("/ensembles/b/reload").status_code == 422
        assert [own["members"] for own in client.get("/ensembles").json()] == [2, 3]
        assert ask(client, "a", ensemble="b", choices=["y", "n"]).json()["predictions"][0]["answer"] in "yn"
    assert len(loads) <= 1


def test_limits_and_bad_requests(trained, monkeypatch):
    started, release, predict = threading.Event(), threading.Event(), LoraEnsemble.predict
    monkeypatch.setattr(
        LoraEnsemble, "predict", lambda *a, **s: (started.set(), release.wait(30), predict(*a, **s))[2]
    )
    with serving({"qa": trained}, max_queue=1) as client, ThreadPoolExecutor(1) as other:
        first = other.submit(ask, client, "a")
        started.wait(30)
        assert ask(client, "b").status_code == 429
        release.set()
        assert first.result().status_code == ask(client, "b").status_code == 200
        assert ask(client, "x" * 20_000).status_code == 413
        assert client.post("/predict", content=iter([b" " * 6000] * 2)).status_code == 413
        assert ask(client, "a", ensemble="other").status_code == 404
        assert {
            ask(client, "").status_code,
            ask(client, "a", top_k=1).status_code,
            ask(client, 7).status_code,
        } == {422}
        for body in (b'{"prompts": ["\\ud800"]}', b'{"prompts": ["a"], "choices": ["b", "\\ud800"]}'):
            broken = client.post("/predict", content=body, headers={"content-type": "application/json"})
            assert broken.status_code == 422
        assert client.get("/ensembles", headers={"host": "elsewhere.example"}).status_code == 400


def test_a_key_guards_every_route_that_uses_the_model(trained):
    with serving({"qa": trained}, key="k" * 16) as client:
        for key, status in (("wrong", 401), ("k" * 16, 200)):
            client.headers["authorization"] = f"Bearer {key}"
            replies = ask(client, "a"), client.get("/ensembles"), client.post("/ensembles/qa/reload")
            assert {reply.status_code for reply in replies} == {status}


@pytest.fixture
def endless(tmp_path, monkeypatch):
    """A folder whose members never end an answer, and a list that grows with each pass that they make."""
    backbone = Backbone(build_backbone(tmp_path / "backbone", max_position_embeddings=8192))
    random_ensemble(backbone, 1).save_pretrained(tmp_path / "qa")
    passes, states = [], Backbone.states
    monkeypatch.setattr(Backbone, "states", lambda *given: passes.append(time.sleep(0.02)) or states(*given))
    return tmp_path / "qa", passes


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_short_request_passes_a_long_one_whose_work_stops_when_its_client_leaves(endless):
    folder, passes = endless
    with serving({"qa": folder}) as client:
        slow = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
        body = json.dumps({"prompts": ["a"], "max_new_tokens": 4096})
        slow.request("POST", "/predict", body, {"content-type": "application/json"})
        wait_until(lambda: len(passes) > 3)
        assert ask(client, "b").status_code == 200 and client.get("/health").json()["queued"] == 1
        slow.close()
        wait_until(lambda: not client.get("/health").json()["queued"])
        before = len(passes)
        time.sleep(0.5)
        assert len(passes) <= before + 1 < 300


def test_a_reply_says_why_it_has_no_decision_and_only_a_guarantee_in_force_is_listed(trained, tmp_path):
    rows = labelled(1000, 1200)
    LoraEnsemble.from_pretrained(trained).calibrate(rows, max_error=0.4).save_pretrained(tmp_path / "a")
    other = LoraEnsemble.from_pretrained(trained).calibrate(rows, max_error=0.6, temperature=0.1)
    other.save_pretrained(tmp_path / "b")
    with serving({name: tmp_path / name for name in "ab"}) as client:
        assert [own["max_error"] for own in client.get("/ensembles").json()] == [0.4, None]
        usual, changed = ask(client, "a 1").json(), ask(client, "a 1", choices=["y", "n"]).json()
    assert usual["predictions"][0]["abstain"] is False and usual["why_no_abstention"] is None
    assert changed["predictions"][0]["abstain"] is None and "choices" in changed["why_no_abstention"]


def test_replies_are_sent_without_delay(trained, monkeypatch):
    options = []

    def run(_, listeners):
        with socket.create_connection(listeners[0].getsockname()), listeners[0].accept()[0] as accepted:
            options.append(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))

    monkeypatch.setattr(uvicorn.Server, "run", run)
    main(["serve", str(trained), "--port", "0"])
    assert options == [1]
