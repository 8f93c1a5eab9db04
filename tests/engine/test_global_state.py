"""The library leaves its host program's environment, Accelerate state and device alone."""

import pytest
import torch
from tiny import run_script

from lora_ens import LoraEnsemble, LoraEnsError

SCRIPT = """
import os, sys
import accelerate, peft, sklearn, torch._dynamo, transformers  # some of these set variables
before = dict(os.environ)
from lora_ens import LoraEnsemble
LoraEnsemble.from_pretrained(sys.argv[1]).predict(["a"])
print(dict(os.environ) == before, bool(accelerate.PartialState._shared_state))
print(accelerate.Accelerator(mixed_precision="bf16").mixed_precision)
"""


def test_importing_loading_and_answering_change_no_global_state(trained):
    assert run_script(SCRIPT, trained).split() == ["True", "False", "bf16"]


def test_a_device_that_is_given_is_used_in_place_of_the_default(trained, llama, monkeypatch):
    monkeypatch.setattr("accelerate.PartialState._shared_state", {})
    monkeypatch.setattr(
        "lora_ens.engine.distributed._has_gpu", lambda: pytest.fail("It asked for a default.")
    )
    made, loaded = (
        LoraEnsemble(llama.name, 1, device="cpu"),
        LoraEnsemble.from_pretrained(trained, device="cpu"),
    )
    assert made.backbone.device == loaded.backbone.device == torch.device("cpu")
    assert loaded.predict(["a 1"])[0].answer == "y"
    with pytest.raises(LoraEnsError, match="Cannot use the device 'cuda:99'"):
        LoraEnsemble(made.backbone, device="cuda:99")
