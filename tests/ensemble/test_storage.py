"""Saving, loading, swapping, and other people's adapters."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import (
    ANSWERS,
    QUESTIONS,
    assert_same,
    build_backbone,
    cpu_only,
    labelled,
    peft_model,
    plain_logprobs,
    random_ensemble,
    snapshot,
)
from transformers import AutoModelForCausalLM

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.loading import pretrained

WEIGHTS = "adapter_model.safetensors"


def run(ensemble):
    return ensemble.predict(QUESTIONS, temperature=1, max_new_tokens=3) + ensemble.score(QUESTIONS, ANSWERS)


@pytest.fixture
def saved(gpt2, tmp_path):
    random_ensemble(gpt2, activated=True).save_pretrained(tmp_path / "qa")
    return tmp_path / "qa"


def train_elsewhere(backbone, folder, seed=0, **options):
    torch.manual_seed(seed)
    options = {
        "target_modules": ["c_attn", "c_proj"],
        "fan_in_fan_out": True,
        "task_type": "CAUSAL_LM",
    } | options
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(backbone.name), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return folder


def test_a_moved_folder_loads_as_it_was_saved(gpt2, saved, tmp_path):
    loaded = LoraEnsemble.from_pretrained(saved.rename(tmp_path / "moved"))
    assert_same(run(loaded), run(random_ensemble(gpt2, activated=True)), atol=0)


def test_seed_1_and_seed_10_keep_apart_and_sort_by_number(gpt2, tmp_path):
    random_ensemble(gpt2, 11).save_pretrained(tmp_path)
    one, ten = (load_file(tmp_path / name / WEIGHTS) for name in ("seed-1", "seed-10"))
    assert one.keys() == ten.keys() and len(one) == 2 * len(gpt2.layers)
    assert not any(torch.equal(one[name], ten[name]) for name in one)
    (tmp_path / "ensemble.json").unlink()
    assert LoraEnsemble.from_pretrained(tmp_path).members == [f"seed-{n}" for n in range(11)]


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f / "seed-1"), "seed-1/adapter_config.json is missing"),
        (lambda f: (f / "seed-1" / WEIGHTS).unlink(), f"seed-1/{WEIGHTS} is missing"),
        (
            lambda f: rewrite(f / "seed-1" / WEIGHTS, lambda b: b[:-100]),
            f"seed-1/{WEIGHTS} is missing or damaged",
        ),
        (lambda f: rewrite(f / "seed-1" / WEIGHTS, lambda b: b[:-4] + bytes(4)), f"seed-1/{WEIGHTS} or its"),
        (lambda f: (f / "seed-1" / WEIGHTS).rename(f / "seed-1/adapter_model.bin"), "pickle"),
        (
            lambda f: (f / "seed-1/adapter_config.json").write_text("[]"),
            "adapter_config.json is missing or damaged",
        ),
        (lambda f: rewrite(f / "ensemble.json", lambda b: b[:50]), "ensemble.json is damaged"),
        (
            lambda f: rewrite(f / "ensemble.json", lambda b: b.replace(b'n": 7', b'n": 9', 1)),
            "format version 9",
        ),
        (
            lambda f: rewrite(f / "ensemble.json", lambda b: b.replace(b'"seed-1', b'"../qa/seed-1')),
            "plain folder",
        ),
        (shutil.rmtree, "There is no folder"),
    ],
)
def test_damage_is_named(saved, damage, message):
    damage(saved)
    before = snapshot(saved.parent)
    with pytest.raises(LoraEnsError, match=message):
        LoraEnsemble.from_pretrained(saved)
    assert snapshot(saved.parent) == before


def test_another_backbone_of_the_same_shape_is_refused(saved, tmp_path):
    other = Backbone(build_backbone(tmp_path / "other", seed=1))
    with pytest.raises(LoraEnsError, match=r"weights of .*other' differ"):
        LoraEnsemble.from_pretrained(saved, backbone=other)
    with pytest.raises(LoraEnsError, match=r"weights of .*other' differ"):
        random_ensemble(other, activated=True).add_member(saved / "seed-0", "new")
    with pytest.raises(LoraEnsError, match=r"trained on the backbone .*other'"):
        LoraEnsemble.from_pretrained(saved).add_member(train_elsewhere(other, tmp_path / "theirs"))


def test_the_same_backbone_under_another_name_is_accepted(gpt2, saved, tmp_path):
    moved = shutil.copytree(gpt2.name, tmp_path / "copy")
    assert_same(
        run(LoraEnsemble.from_pretrained(saved, backbone=moved)), run(LoraEnsemble.from_pretrained(saved))
    )


@pytest.mark.parametrize("shape", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}])
def test_adapters_that_do_not_fit_are_refused(gpt2, tmp_path, shape):
    train_elsewhere(gpt2, tmp_path / "theirs" / "a")
    with pytest.raises(LoraEnsError, match="does not fit the backbone"):
        LoraEnsemble.from_pretrained(
            tmp_path / "theirs", backbone=build_backbone(tmp_path / "other", **shape)
        )


def test_a_missing_or_unsupported_backbone_is_named(tmp_path):
    with pytest.raises(LoraEnsError, match="Cannot load the backbone"):
        LoraEnsemble(tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    with pytest.raises(LoraEnsError, match="architecture is 'bloom'"):
        LoraEnsemble(tmp_path)


def test_swaps_load_no_backbone_and_equal_a_cold_load(gpt2, saved, tmp_path, monkeypatch):
    spare = random_ensemble(gpt2, 2, activated=True, seed=7, rank=3)
    spare.save_pretrained(tmp_path / "spare")
    ensemble = LoraEnsemble.from_pretrained(saved)
    before, view = run(ensemble), ensemble.with_members(["seed-2", "seed-0"])
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "load", None)
        ensemble.add_member(tmp_path / "spare" / "seed-7")
        ensemble.replace_member("seed-0", tmp_path / "spare" / "seed-8")
        ensemble.remove_member("seed-1")
        swapped = run(ensemble)
    assert ensemble.members == ["seed-0", "seed-2", "seed-7"] and view.backbone is ensemble.backbone
    ensemble.save_pretrained(saved)
    assert_same(swapped, run(LoraEnsemble.from_pretrained(saved)), atol=0)
    assert not (saved / "seed-1").exists()
    np.testing.assert_allclose(swapped[-1].token_logprobs[[2, 0]], run(spare)[-1].token_logprobs, atol=1e-4)
    np.testing.assert_allclose(run(view)[-1].token_logprobs, before[-1].token_logprobs[[2, 0]], atol=1e-4)


def test_a_refused_swap_changes_nothing(gpt2, saved, tmp_path):
    ensemble = LoraEnsemble.from_pretrained(saved, backbone=gpt2)
    before, ordinary = run(ensemble), train_elsewhere(gpt2, tmp_path / "ordinary")
    for swap, message in [
        (lambda: ensemble.add_member(saved / "seed-1"), "Two members would be named 'seed-1'"),
        (lambda: ensemble.add_member(ordinary), "differ in alora_invocation_tokens"),
        (lambda: ensemble.add_member(saved / "seed-1", "../up"), "plain folder name"),
        (lambda: ensemble.replace_member("seed-0", tmp_path / "absent"), "is missing"),
        (lambda: ensemble.remove_member("seed-5"), "no member 'seed-5'"),
        (lambda: ensemble.with_members([]), "0 members"),
        (lambda: ensemble.with_members(["seed-0"]).remove_member("seed-0"), "0 members"),
    ]:
        with pytest.raises(LoraEnsError, match=message):
            swap()
    assert_same(before, run(ensemble), atol=0)


@torch.no_grad()
def check_verbatim(gpt2, folder, prompt):
    ensemble = LoraEnsemble.from_pretrained(folder)
    [p] = ensemble.score([prompt], [" yes"])
    tokens = gpt2.tokenizer.encode(prompt), [*gpt2.tokenizer.encode(" yes"), gpt2.tokenizer.eos_token_id]
    expected = [plain_logprobs(peft_model(gpt2, folder / name), *tokens) for name in ensemble.members]
    np.testing.assert_allclose(p.token_logprobs, expected, atol=1e-3)
    assert p.answer == " yes" and np.ptp(p.token_logprobs, axis=0).max() > 0.05
    assert ensemble.predict([prompt], max_new_tokens=2)[0].confidence is None
    return ensemble


def test_other_peoples_adapters_equal_peft_before_and_after_training(gpt2, tmp_path):
    for seed, options in enumerate(
        [
            {"r": 2},
            {"r": 12, "use_rslora": True},
            {"rank_pattern": {"attn.c_proj": 3}, "alpha_pattern": {"c_attn": 30}},
            {"target_modules": ["c_fc"], "layers_to_transform": [1]},
            {"target_modules": r".*\.0\.mlp\.c_proj", "lora_dropout": 0.3},
            {"target_modules": "all-linear"},
        ]
    ):
        train_elsewhere(gpt2, tmp_path / "theirs" / f"run{seed}", seed, **options)
    ensemble = check_verbatim(gpt2, tmp_path / "theirs", "Is it so?")
    ensemble.fit(QUESTIONS, epochs=1, validation=None).save_pretrained(tmp_path / "ours")
    check_verbatim(gpt2, tmp_path / "ours", "Is it so?")


def test_other_peoples_activated_adapters_start_where_peft_does(gpt2, tmp_path):
    for seed in range(2):
        train_elsewhere(
            gpt2, tmp_path / str(seed), seed, alora_invocation_tokens=gpt2.tokenizer.encode("<q>")
        )
    ensemble = check_verbatim(gpt2, tmp_path, "one <q> two <q> three")
    with pytest.raises(LoraEnsError, match="Example 1 lacks '<q>'"):
        ensemble.predict(["no marker"])


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["ln_f"]}, {"bias": "all"}, {"init_lora_weights": "olora"}],
)
def test_features_that_we_do_not_run_are_refused_by_name(gpt2, tmp_path, options):
    train_elsewhere(gpt2, tmp_path / "a", **options)
    with pytest.raises(LoraEnsError, match=f"sets {next(iter(options))}"):
        LoraEnsemble.from_pretrained(tmp_path)


def test_saving_keeps_what_is_not_the_ensembles(gpt2, saved, tmp_path):
    (saved / "notes.txt").write_text("mine")
    (saved / "seed-2" / "notes.txt").write_text("mine too")
    random_ensemble(gpt2, 1).save_pretrained(saved)
    assert (saved / "notes.txt").exists() and (saved / "seed-2" / "notes.txt").exists()
    assert LoraEnsemble.from_pretrained(saved).members == ["seed-0"]

    theirs = train_elsewhere(gpt2, tmp_path / "theirs" / "seed-0").parent
    before = snapshot(theirs)
    with pytest.raises(LoraEnsError, match="belongs to no saved ensemble"):
        random_ensemble(gpt2).save_pretrained(theirs)
    assert snapshot(theirs) == before
    LoraEnsemble.from_pretrained(theirs).save_pretrained(theirs)
    assert (theirs / "seed-0" / "README.md").exists() and (theirs / "ensemble.json").exists()
    with pytest.raises(LoraEnsError, match="not a folder"):
        random_ensemble(gpt2).save_pretrained(saved / "notes.txt")


@pytest.mark.parametrize(
    ("owner", "name", "error", "members"),
    [
        (Path, "write_bytes", OSError(28, "No space left on device"), 3),
        (Path, "rename", KeyboardInterrupt(), 3),
        (Path, "rmdir", KeyboardInterrupt(), 2),
        (shutil, "copytree", OSError(28, "No space left on device"), 2),
        (Path, "replace", KeyboardInterrupt(), 2),
    ],
)
def test_a_broken_save_leaves_the_old_or_the_new_ensemble(
    gpt2, saved, monkeypatch, owner, name, error, members
):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises((LoraEnsError, KeyboardInterrupt)):
        patch.setattr(owner, name, fail)
        random_ensemble(gpt2, 2, seed=5).save_pretrained(saved)
    assert len(LoraEnsemble.from_pretrained(saved, backbone=gpt2).members) == members
    random_ensemble(gpt2, 1).save_pretrained(saved)
    assert sorted(path.name for path in saved.iterdir()) == ["ensemble.json", "seed-0"]


def test_match_is_saved_and_a_function_is_only_named(gpt2, tmp_path):
    LoraEnsemble(gpt2, 1, match=0.6).save_pretrained(tmp_path)
    assert LoraEnsemble.from_pretrained(tmp_path, backbone=gpt2).match == 0.6

    def caseless(one, other):
        return one.lower() == other.lower()

    LoraEnsemble(gpt2, 1, match=caseless).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "ensemble.json").read_text())["match"] == {"function": "caseless"}
    with pytest.raises(LoraEnsError, match="'caseless' as match"):
        LoraEnsemble.from_pretrained(tmp_path)
    assert LoraEnsemble.from_pretrained(tmp_path, backbone=gpt2, match=caseless).match is caseless


def test_a_member_of_another_ensemble_brings_its_template_and_its_examples(gpt2, tmp_path):
    LoraEnsemble(gpt2, 1, seed=5).fit(labelled(0, 4), epochs=1).save_pretrained(tmp_path / "ours")
    ensemble = LoraEnsemble(gpt2, 1).fit(labelled(4, 8), epochs=1)
    ensemble.add_member(tmp_path / "ours/seed-5")
    assert [own.prompt for own in ensemble.untrained(labelled(0, 9))] == ["a 8"]
    theirs = train_elsewhere(gpt2, tmp_path / "theirs/a").parent
    LoraEnsemble.from_pretrained(theirs).save_pretrained(theirs)
    with pytest.raises(LoraEnsError, match="another template"):
        ensemble.add_member(theirs / "a")


def test_the_same_weights_with_another_rope_theta_are_refused(llama, tmp_path):
    random_ensemble(llama, 1).save_pretrained(tmp_path / "qa")
    other = build_backbone(tmp_path / "other", "llama", rope_theta=500.0)
    with pytest.raises(LoraEnsError, match="rope_theta"):
        LoraEnsemble.from_pretrained(tmp_path / "qa", backbone=other)


def test_a_backbone_whose_config_declares_another_type_is_the_same_at_any_precision(tmp_path):
    name = build_backbone(tmp_path / "backbone", "llama")
    rewrite(tmp_path / "backbone/config.json", lambda own: own.replace(b"float32", b"bfloat16"))
    LoraEnsemble(name, 1).save_pretrained(tmp_path / "qa")
    assert LoraEnsemble.from_pretrained(tmp_path / "qa", precision="bf16").backbone.weights == "bf16"


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    name = build_backbone(tmp_path, "llama")
    AutoModelForCausalLM.from_pretrained(name).base_model.save_pretrained(name)
    with pytest.raises(LoraEnsError, match=r"lack 'lm_head\.weight'"):
        LoraEnsemble(name)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_an_ensemble_can_be_copied_as_joblib_does(saved, duplicate):
    ensemble = LoraEnsemble.from_pretrained(saved)
    assert_same(run(ensemble), run(duplicate(ensemble)), atol=0)


@cpu_only("members stay in main memory")
def test_answering_holds_each_weight_once_and_leaves_the_members_as_they_were(saved, tmp_path):
    ensemble = LoraEnsemble.from_pretrained(saved)
    size, expected = len(pickle.dumps(ensemble)), run(ensemble)
    held = {own.untyped_storage().data_ptr() for own in ensemble._roster.stack.parameters()}
    tensors = [own for member in ensemble._roster.members for pair in member.weights.values() for own in pair]
    assert {own.untyped_storage().data_ptr() for own in tensors} == held
    assert len(pickle.dumps(ensemble)) < 1.1 * size
    ensemble.with_members(ensemble.members[1:]).fit(labelled(0, 8), epochs=1, validation=None)
    ensemble.save_pretrained(tmp_path / "again")
    assert_same(run(ensemble), expected, atol=0)
    assert_same(run(LoraEnsemble.from_pretrained(tmp_path / "again")), expected, atol=0)
