"""The peers, as a script. NGBoost needs an older pandas, so it runs in an environment without lora-ens."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from mapie.regression import CrossConformalRegressor
from ngboost import NGBRegressor
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

Predict = Callable[[], tuple[Any, Any]]  # gives the test rows' mean and sigma
PATIENCE = 50


class Job:
    def __init__(self, folder: str, target: str, group: str | None, texts: list[str], level: float) -> None:
        self.folder, self.texts, self.level = Path(folder), texts, level
        train, test = (pd.read_csv(self.folder / f"{name}.csv") for name in ("train", "test"))
        self.y = train.pop(target).to_numpy()
        self.groups = train.pop(group) if group else train.index
        words = list(train.select_dtypes(exclude="number"))
        self.train, self.test = (own[list(train)].fillna(dict.fromkeys(words, "")) for own in (train, test))
        self.categories = [name for name in words if name not in texts]
        self.folds = GroupKFold(5, shuffle=True, random_state=0)
        self.kept, self.checked = next(self.folds.split(train, groups=self.groups))
        self.reach = norm.ppf((1 + level) / 2)

    def matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """For peers that take only numbers: categories one-hot, and each text as 50 components of TF-IDF."""
        text = make_pipeline(
            TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), TruncatedSVD(50, random_state=0)
        )
        encoder = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), self.categories),
            *((text, name) for name in self.texts),
            remainder="passthrough",
            sparse_threshold=0,
        )
        return encoder.fit_transform(self.train), encoder.transform(self.test)

    def ngboost(self, stopped: bool) -> Predict:
        x, new = self.matrices()
        if stopped:
            model = NGBRegressor(n_estimators=2000, learning_rate=0.03, verbose=False, random_state=0)
            model.fit(
                x[self.kept],
                self.y[self.kept],
                x[self.checked],
                self.y[self.checked],
                early_stopping_rounds=PATIENCE,
            )
        else:
            model = NGBRegressor(verbose=False, random_state=0).fit(x, self.y)
        rounds = model.best_val_loss_itr + 1 if stopped else None
        return lambda: tuple(model.pred_dist(new, max_iter=rounds).params.values())

    def catboost(self, stopped: bool) -> Predict:
        model = CatBoostRegressor(
            loss_function="RMSEWithUncertainty",
            cat_features=self.categories,
            text_features=self.texts or None,
            verbose=False,
            allow_writing_files=False,
        )
        if stopped:
            check = self.train.iloc[self.checked], self.y[self.checked]
            model.fit(
                self.train.iloc[self.kept], self.y[self.kept], eval_set=check, early_stopping_rounds=PATIENCE
            )
        else:
            model.fit(self.train, self.y)
        return lambda: tuple((model.predict(self.test) ** [1, 0.5]).T)

    def mapie(self) -> Predict:
        """It gives no sigma, so that is taken from its interval's width."""
        x, new = self.matrices()
        forest = RandomForestRegressor(n_jobs=-1, random_state=0)
        model = CrossConformalRegressor(forest, self.level, cv=self.folds).fit_conformalize(
            x, self.y, groups=self.groups
        )

        def predict() -> tuple[Any, Any]:
            mean, ends = model.predict_interval(new)
            self.interval = ends[:, :, 0].T
            return mean, np.ptp(self.interval, axis=0) / 2 / self.reach

        return predict

    def run(self, peers: list[str] | None) -> None:
        results = {}
        fits: dict[str, Callable[[], Predict]] = {
            "NGBoost": partial(self.ngboost, False),
            "NGBoost, stopped early": partial(self.ngboost, True),
            "CatBoost": partial(self.catboost, False),
            "CatBoost, stopped early": partial(self.catboost, True),
            "MAPIE, random forest": self.mapie,
        }
        for name in fits if peers is None else peers:
            began = time.perf_counter()
            predict = fits[name]()
            seconds = time.perf_counter() - began
            mean, sigma = predict()
            interval = vars(self).pop(
                "interval", np.array([mean - self.reach * sigma, mean + self.reach * sigma])
            )
            results[name] = {
                "normal": [mean.tolist(), sigma.tolist()],
                "interval": interval.tolist(),
                "seconds": seconds,
            }
        (self.folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        peers = job.pop("peers")
        Job(**job).run(peers)
