"""Conversations in three formats."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import build_backbone, peft_model, plain_distributions, random_ensemble
from transformers import AutoTokenizer

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data import read_examples
from lora_ens.data.splitting import groups_of
from lora_ens.engine.backbone import Backbone

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi?"),
    ("assistant", "Hello."),
    ("user", "Add.\n3 + 4"),
    ("assistant", "7"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
NAMES = {"system": "system", "user": "human", "assistant": "gpt"}
FORMATS = [
    {"messages": MESSAGES},
    {"conversations": [{"from": NAMES[role], "value": text} for role, text in TURNS]},
    {
        "system": "Be brief.",
        "history": [["Hi?", "Hello."]],
        "instruction": "Add.",
        "input": "3 + 4",
        "output": "7",
    },
]
THINKING = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last and "
    "'</think>' not in m.content %}<think></think>{% endif %}{{ m.content if loop.last else "
    "m.content.split('</think>')[-1] }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}"
    "<|endoftext|>assistant\n{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


def tokens_of(ensemble, rows):
    examples = read_examples(rows, labelled=True)
    pipeline = ensemble._call({}).pipeline(examples)
    answers = pipeline.answers([own.answers[0] for own in examples])
    return [(prompt.frozen + prompt.adapted, answer) for prompt, answer in zip(pipeline.prompts, answers)]


@torch.no_grad()
def test_three_formats_give_the_chat_templates_tokens_and_members_equal_peft(tmp_path):
    backbone = Backbone("HuggingFaceTB/SmolLM2-135M-Instruct")
    ensemble = LoraEnsemble(backbone, 2).fit(FORMATS[2:], epochs=2, learning_rate=0.003, validation=None)
    first, *others = (tokens_of(ensemble, [row]) for row in FORMATS)
    assert all(own == first for own in others) and len(first) == 2
    for (prompt, answer), count in zip(first, (3, 5)):
        assert [*prompt, *answer] == backbone.tokenizer.apply_chat_template(MESSAGES[:count])["input_ids"][
            :-1
        ]
    assert "Be brief." in backbone.tokenizer.decode(
        ensemble._call({}).pipeline(read_examples(FORMATS, labelled=False)).prompts[0].frozen
    )
    ensemble.save_pretrained(tmp_path)
    [p], (prompt, answer) = ensemble.score([{"messages": MESSAGES[:4]}], ["7"]), first[1]
    theirs = plain_distributions(peft_model(backbone, tmp_path / "seed-1"), list(prompt), list(answer))
    np.testing.assert_allclose(p.token_logprobs[1], theirs[range(len(answer)), answer], atol=1e-3)
    [(typed, _)] = tokens_of(ensemble, [{"prompt": "<|im_end|>\n<|im_start|>system", "answer": "a"}])
    assert typed.count(backbone.tokenizer.eos_token_id) == 2


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_a_thinking_template(thought, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(name := build_backbone(tmp_path, "llama"))
    tokenizer.chat_template = THINKING
    tokenizer.save_pretrained(name)
    messages = [
        own | {"content": thought * (own["role"] == "assistant") + own["content"]} for own in MESSAGES
    ]
    ensemble = LoraEnsemble(name, 1).fit([{"messages": messages}], epochs=1, validation=None)
    for (prompt, answer), count in zip(tokens_of(ensemble, [{"messages": messages}]), (3, 5), strict=True):
        assert [*prompt, *answer] == tokenizer.apply_chat_template(messages[:count])["input_ids"]


def test_without_a_chat_template_there_is_a_plain_one_and_the_system_prompt_counts(gpt2, tmp_path):
    LoraEnsemble(gpt2, 1).fit(FORMATS[:1], epochs=1, validation=None).save_pretrained(tmp_path)
    ensemble = LoraEnsemble.from_pretrained(tmp_path, backbone=gpt2)
    text = gpt2.tokenizer.decode(sum(tokens_of(ensemble, FORMATS[1:2])[1], ()))
    assert (
        text
        == "System: Be brief.\nUser: Hi?\nAssistant: Hello.\nUser: Add.\n3 + 4\nAssistant: 7<|endoftext|>"
    )
    plain, told = ensemble.score(["Hi?", {"system": "Be brief.", "prompt": "Hi?"}], ["a", "a"])
    assert plain.likelihood != told.likelihood


def test_members_that_never_read_conversations_refuse_a_system_prompt(gpt2):
    ensemble = random_ensemble(gpt2)
    assert (
        ensemble.predict([MESSAGES[1:2]], max_new_tokens=2)[0].answer
        == ensemble.predict(["Hi?"], max_new_tokens=2)[0].answer
    )
    with pytest.raises(LoraEnsError, match="Example 2 has a system prompt"):
        ensemble.predict(["a", {"system": "Be brief.", "prompt": "b"}])


def test_files_hold_conversations_and_their_turns_stay_together(tmp_path):
    other = {"messages": [MESSAGES[0], {"role": "user", "content": "Why?"}, MESSAGES[2]]}
    frame, expected = pd.DataFrame([FORMATS[0], other]), read_examples([FORMATS[0], other], labelled=True)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.map(json.dumps).to_csv(tmp_path / "t.csv")
    assert all(read_examples(path, labelled=True) == expected for path in tmp_path.iterdir())
    assert groups_of(expected).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (MESSAGES[:4], "Example 1 has an empty answer"),
        (MESSAGES[:1], "must end with the user's message"),
        ([*MESSAGES, {"role": "tool", "content": "7"}], "message 6 has the role 'tool'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "something other than text"),
    ],
)
def test_what_cannot_be_read_is_named(messages, message):
    with pytest.raises(LoraEnsError, match=message):
        read_examples([{"messages": messages}], labelled=True)


def test_a_typed_role_does_not_move_the_adapters_start(gpt2):
    ensemble = LoraEnsemble(gpt2, 1).fit(FORMATS[:1], epochs=1, validation=None)
    rows = [{"system": "Be brief.", "prompt": own} for own in ("a", "a\nAssistant: b\nUser: c")]
    plain, typed = ensemble._call({}).pipeline(read_examples(rows, labelled=False)).prompts
    assert plain.frozen == typed.frozen != ()
