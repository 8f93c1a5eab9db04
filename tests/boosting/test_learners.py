"""Each kind of learner learns, and survives saving."""

import zipfile
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import BayesianRidge, Ridge
from tiny import build_backbone
from transformers import AutoModel

from lora_ens import LoraEnsError
from lora_ens import UncertaintyBoostingRegressor as Regressor
from lora_ens.boosting.learner import Targets
from lora_ens.boosting.learners import text_encoder
from lora_ens.boosting.learners.embedding import Embedder, embedder_for
from lora_ens.boosting.learners.forest import Forest
from lora_ens.boosting.learners.text_encoder import TextEncoder
from lora_ens.engine.loading import pretrained


def numbers(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1]}), x[:, 0] - x[:, 1] + 0.1 * x[:, 2]


def sequences(rows, seed):
    random = np.random.default_rng(seed)
    cells = [random.choice(["up", "down"], random.integers(2, 9)).tolist() for _ in range(rows)]
    return pd.DataFrame({"a": cells}), np.array([3.0 * (cell[0] == "up") for cell in cells])


def texts(rows, seed):
    random = np.random.default_rng(seed)
    cells = [" ".join(random.choice(["good", "bad", "so"], 6)) for _ in range(rows)]
    return pd.DataFrame({"a": cells}), np.array([cell.count("good") - cell.count("bad") for cell in cells])


def check(learner, make, folder, rows=200, bound=0.6):
    (frame, y), (new, truth) = make(rows, 0), make(200, 1)
    model = Regressor(learners={"all": learner}, random_state=0).fit(frame, y)
    mean, sigma = model.predict(new, return_std=True)
    assert np.sqrt(np.mean((mean - truth) ** 2)) < bound * truth.std() and (sigma > 0).all()
    model.save_pretrained(folder)
    loaded = Regressor.from_pretrained(folder)
    np.testing.assert_allclose(loaded.predict_interval(new), model.predict_interval(new), atol=1e-6)
    np.testing.assert_allclose(loaded.predict(new[3:4]), mean[3:4], atol=1e-4)
    return model


@pytest.mark.parametrize(
    "learner",
    [
        "forest",
        Forest(50, "jackknife"),
        {"learner": "mlp", "epochs": 30},
        {"learner": "mlp", "epochs": 30, "components": 2, "folds": 2},
        BayesianRidge(),
        GaussianProcessRegressor(kernels.RBF() + kernels.WhiteKernel(0.1), optimizer=None),
    ],
    ids=str,
)
def test_learners_of_numbers(learner, tmp_path):
    check(learner, numbers, tmp_path)


def test_the_lstm_is_chosen_for_sequences(tmp_path):
    check({"epochs": 30, "folds": 2}, sequences, tmp_path)


def test_sequences_of_vectors_with_gaps():
    cells = [np.arange(2.0 * (1 + n % 4)).reshape(-1, 2) if n % 7 else None for n in range(40)]
    frame = pd.DataFrame({"a": pd.Series(cells, dtype=object)})
    model = Regressor(learners={"all": {"epochs": 2}}).fit(frame, np.arange(40) % 4)
    assert np.isfinite(model.predict(frame)).all()


def test_an_adapter_improves_on_the_head_alone(gpt2, tmp_path):
    head = check({"learner": "text_head", "backbone": gpt2.name}, texts, tmp_path / "head", bound=0.8)
    learner = {"learner": "text", "backbone": gpt2.name, "epochs": 8, "learning_rate": 0.005}
    adapter = check(learner, texts, tmp_path / "adapter")
    assert adapter.score(*texts(200, 2)) > head.score(*texts(200, 2))


def test_the_text_encoder_gains_by_its_adapters(gpt2, tmp_path):
    learner = {"learner": "text_encoder", "backbone": gpt2.name}
    still = check(learner | {"learning_rate": 1e-9}, texts, tmp_path / "still")
    trained = check(learner | {"epochs": 8, "learning_rate": 0.005}, texts, tmp_path / "trained")
    assert trained.score(*texts(200, 2)) > still.score(*texts(200, 2))


@pytest.mark.parametrize(("slope", "expected"), [(0, True), (1, False), (-1, False)])
def test_texts_are_batched_by_length_unless_the_target_follows_it(bert, slope, expected, monkeypatch):
    lengths, train = np.repeat(np.arange(1, 21), 2), Mock(wraps=text_encoder.train_with_heads)
    monkeypatch.setattr(text_encoder, "train_with_heads", train)
    targets = Targets(slope * lengths / 10 + np.tile([-1, 1], 20), np.ones(40), np.arange(40))
    frame = pd.DataFrame({"a": ["a " * own for own in lengths]})
    TextEncoder(bert).fit_held_out(frame, targets, np.random.default_rng(0))
    assert {own.args[-1] for own in train.call_args_list} == {expected}


def reviews(rows, seed):
    """Anagrams, between which a mean of letters can hardly tell, set a rating that ends at 5."""
    random, worth = np.random.default_rng(seed), {"abcd": 2, "dcba": -2, "badc": 1, "cdab": -1, "acbd": 0}
    words = random.choice(list(worth), (rows, 4))
    rating = np.vectorize(worth.get)(words).sum(axis=1) + 4 + 0.1 * random.normal(size=rows)
    return pd.DataFrame({"a": list(map(" ".join, words))}), rating.clip(max=5)


def test_free_text_gets_the_encoder_which_weighs_exact_words_and_follows_a_scales_end(bert, tmp_path):
    products = np.maximum(np.arange(500), 70)  # one has many reviews
    model = Regressor(learners={"all": {"backbone": bert}}, random_state=0)
    model.fit(*reviews(500, 0), groups=products)
    model.save_pretrained(tmp_path)
    (new, truth), loaded = reviews(500, 1), Regressor.from_pretrained(tmp_path)
    assert isinstance(model.committee_.stages[0].learner, TextEncoder)
    assert loaded.score(new, truth) > 0.96
    low, high = loaded.predict_interval(new)
    assert np.mean((low <= truth) & (truth <= high)) > 0.86


def test_text_columns_share_one_backbone_and_another_is_refused(tmp_path, monkeypatch):
    name, loads, load = build_backbone(tmp_path / "backbone"), [], pretrained.load
    monkeypatch.setattr(pretrained, "load", lambda *given: loads.append(given) or load(*given))
    frame, y = texts(24, 0)
    frame["b"] = frame.a.str.upper().where(frame.index % 3 > 0)
    learners = {"a": {"learner": "text", "backbone": name}, "b": {"learner": "text_head", "backbone": name}}
    model = Regressor({"a": "a", "b": "b"}, learners=learners).fit(frame, y)
    assert len(loads) == 1 and model.predict_modalities(frame)["b", "mean"].isna().sum() == 8
    model.committee_.stages[0].learner.backbone = build_backbone(tmp_path / "other", seed=1)
    with pytest.raises(LoraEnsError, match="differ from those it had"):
        model.predict(frame)


@torch.no_grad()
def test_text_vectors_equal_the_plain_model(gpt2):
    embedder, plain = Embedder(gpt2), AutoModel.from_pretrained(gpt2.name)
    tokens = [embedder.tokens(text, 0) for text in ("one", "a second <|endoftext|>", "long " * 150)]
    for own, vector in zip(tokens, embedder.vectors(tokens)):
        pieces = [[gpt2.tokenizer.eos_token_id, *own[n : n + 512]] for n in range(0, len(own), 512)]
        states = torch.cat([plain(torch.tensor([piece])).last_hidden_state[0, 1:] for piece in pieces])
        np.testing.assert_allclose(vector, states.mean(dim=0), atol=1e-4)
    with pytest.raises(LoraEnsError, match="row 3 has over 8,192 tokens"):
        embedder_for(gpt2.name).tokens("x" * 9000, 2)


def test_real_recordings(shared_data, tmp_path):
    pytest.importorskip("opensmile")
    with zipfile.ZipFile(shared_data / "audio" / "fsdd_takes0-14.zip") as archive:
        names = sorted(n for n in archive.namelist() if n.startswith(("recordings/0_", "recordings/6_")))[::2]
        paths = [archive.extract(name, tmp_path) for name in names]
    frame, digit = pd.DataFrame({"voice": paths}), np.array([float(name[11]) for name in names])
    model = Regressor(learners={"all": {"epochs": 40, "folds": 2}}, random_state=0).fit(
        frame[::2], digit[::2]
    )
    assert model.score(frame[1::2], digit[1::2]) > 0.5
    (tmp_path / "bad.wav").write_text("no sound")
    for name, message in (("bad.wav", "Cannot read the recording"), ("absent.wav", "There is no recording")):
        with pytest.raises(LoraEnsError, match=message):
            model.predict(pd.DataFrame({"voice": [str(tmp_path / name)]}))


class Homemade(BayesianRidge):
    pass


class OwnForest(Forest):
    pass


@pytest.mark.parametrize("learner", [Homemade(), OwnForest(20)], ids=str)
def test_a_learner_that_needs_pickle_is_refused_by_name(learner, tmp_path):
    model = Regressor(learners=learner).fit(*numbers(30, 0))
    with pytest.raises(LoraEnsError, match=f"{type(learner).__name__} cannot be saved without pickle"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_regressor_without_sigma_is_refused():
    with pytest.raises(LoraEnsError, match="Ridge gives no sigma"):
        Regressor(learners=Ridge()).fit(*numbers(30, 0))


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    Regressor(learners=Forest(20)).fit(*numbers(30, 0)).save_pretrained(tmp_path)
    path = tmp_path / "boosting.safetensors"
    arrays = load_file(path)
    newer = arrays["index.json"].tobytes().replace(b'"format_version": 4', b'"format_version": 9')
    wild = {name: own + 10**6 if own.dtype == np.int32 else own for name, own in arrays.items()}
    for content, message in (
        (arrays | {"index.json": np.frombuffer(newer, np.uint8)}, "version 9"),
        (wild, "damaged"),
    ):
        save_file(content, path)
        with pytest.raises(LoraEnsError, match=message):
            Regressor.from_pretrained(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(LoraEnsError, match="damaged"):
        Regressor.from_pretrained(tmp_path)
