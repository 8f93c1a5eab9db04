"""An architecture is right or refused."""

import pytest
import torch
from tiny import both_kinds, build_backbone, check_against_peft, check_gradients, random_ensemble, use_paging
from transformers import AutoModelForCausalLM

from lora_ens import LoraEnsError
from lora_ens.engine.attention import chunked
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.loading.architectures import ARCHITECTURES, Architecture

# Caps this low bend every score and logit.
GEMMA = {
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 2.0,
    "head_dim": 8,
    "query_pre_attn_scalar": 4,
}


@pytest.fixture(scope="module", params=["gemma2", "phi"])
def unusual(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    name = build_backbone(folder, request.param, **GEMMA if request.param == "gemma2" else {})
    model = AutoModelForCausalLM.from_pretrained(name)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
        model.save_pretrained(name)
    return Backbone(name)


@both_kinds
@pytest.mark.parametrize("layout", ["cpu", "paged", "chunked"])
def test_soft_caps_and_a_head_bias_equal_peft(unusual, activated, layout, tmp_path, monkeypatch):
    use_paging(unusual, layout == "paged", monkeypatch)
    monkeypatch.setattr(chunked, "MAX_MASK_CELLS", 0 if layout == "chunked" else 10**9)
    ensemble = random_ensemble(unusual, activated=activated)
    check_against_peft(unusual, ensemble, tmp_path, rows=4)
    check_gradients(unusual, ensemble, tmp_path)


def test_an_unlisted_architecture_that_is_like_llama_equals_peft(tmp_path):
    assert "olmo2" not in ARCHITECTURES
    backbone = Backbone(build_backbone(tmp_path / "backbone", "olmo2"))
    check_against_peft(backbone, random_ensemble(backbone, 2, activated=True), tmp_path / "ensemble")


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("granite", {"logits_scaling": 2.0}, "log-probabilities differ"),
        ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 8}, "Cannot run"),  # it has convolutions
        ("mixtral", {"num_local_experts": 2}, "architecture is 'mixtral'"),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 32}, "Cannot run"),
    ],
)
def test_an_unlisted_architecture_that_differs_is_refused(kind, changes, cause, tmp_path):
    with pytest.raises(LoraEnsError, match=cause):
        Backbone(build_backbone(tmp_path, kind, **changes))


def test_one_line_adds_an_architecture(tmp_path, monkeypatch):
    spec = Architecture(logits=lambda config, logits: logits / config.logits_scaling)
    monkeypatch.setitem(ARCHITECTURES, "granite", spec)
    backbone = Backbone(build_backbone(tmp_path / "backbone", "granite", logits_scaling=2.0))
    check_gradients(backbone, random_ensemble(backbone), tmp_path / "ensemble")


@pytest.mark.parametrize("lack", [{"logits": None}, {"attention_softcap": ""}])
def test_a_wrong_spec_is_found_at_load(lack, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "gemma2", ARCHITECTURES["gemma2"]._replace(**lack))
    with pytest.raises(LoraEnsError, match="log-probabilities differ"):
        Backbone(build_backbone(tmp_path, "gemma2", **GEMMA))
