"""Frozen embeddings and SetFit, on the classifier's backbone and matrix library."""

from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import Tensor

PAIRS_A_ROW = 20


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), dy = ctx.saved_tensors, grads[0].flatten(0, -2)
        dbias = dy.sum(dim=0) if ctx.needs_input_grad[2] else None
        return _onednn(grads[0], weight.T), _onednn(dy.T, x.flatten(0, -2).T), dbias


def _with_onednn(model: Any, frozen: bool) -> Any:
    for own in model.modules():
        if isinstance(own, torch.nn.Linear) and own.weight.is_cpu and torch.backends.mkldnn.is_available():
            if frozen:
                packed = torch.ops.mkldnn._reorder_linear_weight(own.weight.data, 128)  # noqa: SLF001
                vars(own)["forward"] = partial(_onednn, weight=packed, bias=own.bias)
            else:
                vars(own)["forward"] = lambda x, own=own: _Linear.apply(x, own.weight, own.bias)
    return model


@cache
def plain_encoder(backbone: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return _with_onednn(SentenceTransformer(backbone), frozen=True)


def embed(backbone: str, texts: Any) -> np.ndarray:
    return plain_encoder(backbone).encode(list(texts), normalize_embeddings=True, show_progress_bar=False)


def logistic(x: Any, y: Any) -> LogisticRegression:
    """With its penalty chosen by cross-validation."""
    search = GridSearchCV(
        LogisticRegression(max_iter=300), {"alpha": [1, 0.1, 0.01, 0.001]}, scoring="neg_log_loss"
    )
    return search.fit(x, y).best_estimator_


def setfit(backbone: str, rows: pd.DataFrame) -> Any:
    """Its trained encoder."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(backbone)
    _with_onednn(model.model_body, frozen=False)
    with TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "show_progress_bar": False}
        settings = TrainingArguments(folder, num_iterations=PAIRS_A_ROW // 2, **quiet)  # each gives two pairs
        data = Dataset.from_dict({"text": list(rows.text), "label": rows.label.factorize(sort=True)[0]})
        Trainer(model, settings, train_dataset=data).train()
    return model
