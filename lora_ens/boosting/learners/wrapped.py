"""Any scikit-learn regressor whose `predict` takes `return_std`, as a learner."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from lora_ens.boosting.features import encode, fit_encoding
from lora_ens.boosting.learner import CrossFitted, Normal, State, Targets
from lora_ens.errors import LoraEnsError, first_line


@dataclass(eq=False, repr=False)
class Wrapped(CrossFitted):
    """It gets standardised numbers and a standardised target."""

    estimator: Any = None
    folds: int = 5

    def _fit_one(self, inputs: pd.DataFrame, targets: Targets, random: np.random.Generator) -> State:
        estimator, encoding = clone(self.estimator), fit_encoding(inputs)
        unseeded = [
            k for k, value in estimator.get_params().items() if k.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded, int(random.integers(2**31))))
        x, y, weights = encode(encoding, inputs), targets.y, targets.weights
        if not np.ptp(weights):
            estimator.fit(x, y)
        elif has_fit_parameter(estimator, "sample_weight"):
            estimator.fit(x, y, sample_weight=weights)
        else:
            # A row drawn twice is kept once: copies would look like targets without noise.
            rows = np.unique(random.choice(len(y), 2 * len(y), p=weights / weights.sum()))
            estimator.fit(x[rows], y[rows])
        return {"encoding": encoding, "estimator": estimator}

    def _predict_one(self, model: State, inputs: pd.DataFrame) -> Normal:
        x = encode(model["encoding"], inputs)
        try:
            return Normal(*model["estimator"].predict(x, return_std=True))
        except TypeError as error:
            raise LoraEnsError(
                f"{type(self.estimator).__name__} gives no sigma: a learner's predict must take return_std."
            ) from error

    def state(self) -> State:
        import skops.io

        try:
            stored = skops.io.dumps([self.estimator, *(model["estimator"] for model in self.models_)])
            _trusted_types(stored)
        except (TypeError, ValueError) as error:
            raise LoraEnsError(
                f"{type(self.estimator).__name__} cannot be saved without pickle: {first_line(error)}"
            ) from error
        return {"skops": np.frombuffer(stored, np.uint8), "encodings": [m["encoding"] for m in self.models_]}

    def restore(self, state: State) -> Self:
        import skops.io

        stored = state["skops"].tobytes()
        self.estimator, *fitted = skops.io.loads(stored, trusted=_trusted_types(stored))
        self.models_ = [{"encoding": e, "estimator": own} for e, own in zip(state["encodings"], fitted)]
        return self


def _trusted_types(stored: bytes) -> list[str]:
    """Beyond what skops trusts, only the kernels of Gaussian processes: loading must run no one's code."""
    import skops.io
    from sklearn.gaussian_process import kernels

    known = {
        f"{kernels.__name__}.{name}"
        for name, value in vars(kernels).items()
        if isinstance(value, type) and issubclass(value, kernels.Kernel)
    }
    if foreign := sorted(set(skops.io.get_untrusted_types(data=stored)) - known):
        raise ValueError(f"it holds {foreign[0]}, which is not known to be safe to load.")
    return sorted(known)
