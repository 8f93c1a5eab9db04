"""OpenAI's own client against the server, and what the server reports of its traffic."""

from typing import Literal

import numpy as np
import openai
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from tiny import messages, orders, serving

from lora_ens import LoraEnsemble, LoraEnsembleClassifier, UncertaintyBoostingRegressor
from lora_ens.server.monitoring import Drift

KEY = "sixteen-or-more-characters"
PROMPT = orders(1, 1)[0]["prompt"]
ASKED = {"model": "orders", "messages": [{"role": "user", "content": PROMPT}]}


class Order(BaseModel):
    t: str
    k: Literal["y", "n"]


class Other(BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def client(orders_model, bert, tmp_path_factory):
    LoraEnsembleClassifier(bert, 2).fit(*messages(0, 60)).save_pretrained(
        teams := tmp_path_factory.mktemp("teams")
    )
    with serving({"orders": str(orders_model), "teams": str(teams)}, KEY, settings={}) as http:
        yield openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, max_retries=0)


def test_it_lists_chats_streams_and_completes(client, orders_model):
    [p] = LoraEnsemble.from_pretrained(orders_model).predict([PROMPT])
    assert [own.id for own in client.models.list()] == ["orders", "teams"]
    reply = client.chat.completions.create(**ASKED, logprobs=True, temperature=0, top_p=1)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (p.answer, "stop")
    assert choice.confidence == pytest.approx(p.confidence, abs=1e-4)
    assert "".join(own.token for own in choice.logprobs.content).strip() == p.answer
    assert reply.usage.completion_tokens == len(p.tokens) - 1 and reply.usage.prompt_tokens > len(PROMPT)
    *chunks, last = client.chat.completions.create(
        **ASKED, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(own.choices[0].delta.content or "" for own in chunks) == p.answer
    assert (chunks[-1].choices[0].confidence, last.usage) == (choice.confidence, reply.usage)
    both = client.completions.create(model="orders", prompt=[PROMPT, "a 1"], logprobs=0).choices
    assert (both[0].text, both[1].index, len(both[0].logprobs.tokens)) == (p.answer, 1, len(p.tokens) - 1)
    assert [
        own.choices[0].text for own in client.completions.create(model="orders", prompt=PROMPT, stream=True)
    ] == [p.answer]
    assert client.completions.create(model="teams", prompt="abc dab").choices[0].text == "low"


def test_a_part_of_an_answer_has_no_confidence(client):
    [stopped] = client.chat.completions.create(**ASKED, stop=[",", "}"]).choices
    assert stopped.message.content.startswith('{"k": "') and "," not in stopped.message.content
    [short] = client.chat.completions.create(**ASKED, max_completion_tokens=3).choices
    assert (stopped.confidence, short.finish_reason, short.confidence) == (None, "length", 0)


def test_it_parses_a_pydantic_reply(client):
    [known] = client.chat.completions.parse(**ASKED, response_format=Order).choices
    assert known.message.parsed.k == known.fields["k"]["value"] and known.fields["k"]["confidence"] > 0
    [other] = client.chat.completions.parse(**ASKED, response_format=Other).choices
    assert isinstance(other.message.parsed, Other) and other.confidence is None


def test_errors_are_openais(client):
    for name, value in {"n": 2, "top_p": 0.5, "top_logprobs": 3, "tools": [], "logit_bias": {"1": 1}}.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**ASKED, **{name: value})
        assert refusal.value.param == name
    with pytest.raises(openai.BadRequestError, match="has a system prompt"):
        client.chat.completions.create(
            model="orders", messages=[{"role": "system", "content": "a"}, *ASKED["messages"]]
        )
    with pytest.raises(openai.NotFoundError, match="there is 'orders'"):
        client.chat.completions.create(**ASKED | {"model": "gpt"})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_health_and_metrics_show_a_change_of_domain(trained):
    with serving({"qa": str(trained)}) as http:
        for prompts, drifted in (
            ([f"{'ab'[n % 2]} {2 * n}" for n in range(200)], False),
            ([f"Où est {n}?" for n in range(100)], True),
        ):
            found = http.post("/predict", json={"prompts": prompts}).json()["predictions"]
            assert http.get("/health").json()["drifted"] is drifted
        families = text_string_to_metric_families(http.get("/metrics").text)
    values = {own.name.removeprefix("lora_ens_"): own.value for family in families for own in family.samples}
    assert (values["answered_prompts_total"], values["request_seconds_count"], values["drifted"]) == (
        300,
        2,
        1,
    )
    assert 150 > values["unfamiliar_prompts_total"] >= sum(own["unfamiliar"] for own in found) > 90


def test_familiar_traffic_raises_no_alarm():
    drift, random = Drift(), np.random.default_rng(0)
    for number, novelty in enumerate(random.random(10_000) ** 0.5):  # twice as many novel ones as expected
        drift.add(number, novelty)
        drift.add("one odd prompt, sent again and again", 1.0)
        assert not drift.drifted


def test_a_regressor_is_served(tmp_path):
    frame = pd.DataFrame({"a": np.random.default_rng(0).random(60), "b": list("xy") * 30})
    model = UncertaintyBoostingRegressor(learners="forest").fit(frame, frame.a * 2)
    model.save_pretrained(tmp_path)
    with serving({"r": str(tmp_path)}) as http:
        found = http.post("/regress", json={"rows": frame[:3].to_dict("records"), "level": 0.8}).json()[
            "predictions"
        ]
        assert [own["low"] for own in found] == pytest.approx(model.predict_interval(frame[:3], level=0.8)[0])
        for rows in ([{"a": 1}], [{"a": "one", "b": "x"}], [{"a": {"c": 1}, "b": [[1]]}]):
            assert http.post("/regress", json={"rows": rows}).status_code == 422
        assert "/regress" in http.post("/predict", json={"prompts": ["a"]}).json()["detail"]
