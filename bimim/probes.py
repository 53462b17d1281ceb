"""The kNN and linear probes of frozen features, with fixed hyperparameters.

scikit-learn is slow to import, so it is imported inside the functions.
"""

import warnings
from typing import Any

import numpy as np

_NEIGHBOUR_COUNT = 5


def _fit_standardized(classifier: Any, features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn import exceptions, pipeline, preprocessing

    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        return pipeline.make_pipeline(preprocessing.StandardScaler(), classifier).fit(features, labels)


def fit_linear_probe(features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.linear_model import LogisticRegression

    return _fit_standardized(LogisticRegression(max_iter=500), features, labels)


def predict_with_probes(features: np.ndarray, labels: np.ndarray, query_features: np.ndarray) -> dict[str, np.ndarray]:
    """Fit both probes to `features` (N, D) and `labels` (N,), and return their predictions for `query_features`."""
    from sklearn.neighbors import KNeighborsClassifier

    knn = KNeighborsClassifier(min(_NEIGHBOUR_COUNT, len(labels)), weights="distance", metric="cosine")
    probes = {"knn": _fit_standardized(knn, features, labels), "linear": fit_linear_probe(features, labels)}
    return {name: probe.predict(query_features) for name, probe in probes.items()}
