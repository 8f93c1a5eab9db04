import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tiny import build_backbone, build_encoder, labelled, orders

from lora_ens import LoraEnsemble
from lora_ens.engine.backbone import Backbone

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))
torch.set_num_threads(THREADS)


@pytest.fixture(autouse=True)
def same_threads():
    """Recipes set the number of threads, which changes rounding."""
    yield
    torch.set_num_threads(THREADS)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A tiny random GPT-2 with a byte-level tokenizer."""
    return Backbone(build_backbone(tmp_path_factory.mktemp("tiny-gpt2"), "gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Backbone(build_backbone(tmp_path_factory.mktemp("tiny-llama"), "llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a tiny random BERT."""
    return build_encoder(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(params=["gpt2", "llama"])
def backbone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets (../shared/data) are absent")
    return folder


@pytest.fixture(scope="session")
def trained(llama, tmp_path_factory):
    """The folder of a calibrated ensemble that knows which of `labelled`'s prompts are toss-ups."""
    folder = tmp_path_factory.mktemp("trained")
    LoraEnsemble(llama, 2).fit(labelled(0, 400), epochs=3, learning_rate=0.01).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def orders_model(llama, tmp_path_factory):
    """The folder of an ensemble whose answers are JSON objects."""
    folder = tmp_path_factory.mktemp("orders")
    LoraEnsemble(llama, 2).fit(orders(0, 400), epochs=2, learning_rate=0.02).save_pretrained(folder)
    return folder
