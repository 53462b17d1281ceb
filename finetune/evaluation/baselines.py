"""The inexpensive estimators that tasks use as baselines. Each fits `features` and `targets`, and predicts `queries`.

scikit-learn is slow to import, so each function imports only what it needs.
"""

import warnings
from typing import Any

import numpy as np

from bimim.probes import fit_linear_probe

MAX_FOREST_TRAIN_PIXELS, MAX_FOREST_QUERY_PIXELS = 100_000, 2_000_000
_MAX_FOREST_BYTES, _MAX_PREDICTED_VALUES = 2**30, 2**22
_MAX_TUNING_SAMPLES, _FOLD_COUNT = 1_500, 3


def predict_with_forest(features: np.ndarray, targets: np.ndarray, queries: np.ndarray, seed: int) -> np.ndarray:
    """Return class indices for integer `targets`, and values for floating-point `targets`."""
    from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

    # On many pixels, few trees with random splits are as accurate as 100 with the best splits, and ten times faster.
    tree_count = int(np.clip(30 * MAX_FOREST_TRAIN_PIXELS // len(features), 30, 100))
    if targets.dtype.kind == "f":
        forest, class_count = ExtraTreesRegressor(min_samples_leaf=5, max_features="sqrt"), 1
    else:
        forest, class_count = ExtraTreesClassifier(), len(np.unique(targets))
    # Every node stores a float64 for each class, and a tree has up to two nodes for each sample.
    max_leaf_count = _MAX_FOREST_BYTES // (2 * 8 * class_count * tree_count)
    forest.set_params(max_leaf_nodes=max_leaf_count if max_leaf_count < len(features) else None)
    forest.set_params(n_estimators=tree_count, n_jobs=-1, random_state=seed).fit(features, targets)
    chunk_count = len(queries) // min(_MAX_PREDICTED_VALUES // class_count, 200_000) + 1
    return np.concatenate([*map(forest.predict, np.array_split(queries, chunk_count))])


def predict_with_logistic_regression(features: np.ndarray, targets: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return class indices for `targets` (N,), and each label's probability for `targets` (N, K)."""

    def predict_column(column: np.ndarray) -> np.ndarray:
        if not np.ptp(column):
            return np.full(len(queries), column[0])
        classifier = fit_linear_probe(features, column)
        return classifier.predict(queries) if targets.ndim == 1 else classifier.predict_proba(queries)[:, 1]

    return predict_column(targets) if targets.ndim == 1 else np.stack([*map(predict_column, targets.T)], 1)


def predict_with_svm(features: np.ndarray, targets: np.ndarray, queries: np.ndarray, tune: bool) -> np.ndarray:
    """Return the class indices of an RBF kernel on standardised features. `tune` cross-validates C and gamma."""
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    with warnings.catch_warnings(action="ignore"):  # of bands that are all nodata, and of classes rarer than the folds
        scaler = StandardScaler().fit(features)
        features, queries = (np.nan_to_num(scaler.transform(values)) for values in (features, queries))
        parameters: dict[str, Any] = {"C": 100, "gamma": 1 / features.shape[1]}
        if tune and np.count_nonzero(np.bincount(targets[:_MAX_TUNING_SAMPLES]) >= _FOLD_COUNT) > 1:
            grid = {"C": [10, 100, 1000], "gamma": [factor / features.shape[1] for factor in (0.1, 0.3, 1, 3)]}
            search = GridSearchCV(SVC(), grid, cv=_FOLD_COUNT, refit=False)
            parameters = search.fit(features[:_MAX_TUNING_SAMPLES], targets[:_MAX_TUNING_SAMPLES]).best_params_
        return SVC(**parameters).fit(features, targets).predict(queries)
