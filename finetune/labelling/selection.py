"""Selects samples that are both uncertain and diverse: one from each cluster of the most uncertain ones."""

import warnings

import numpy as np

SHORTLIST_FACTOR = 10


def compute_margins(probabilities: np.ndarray) -> np.ndarray:
    """Return the highest of `probabilities` (N, K) minus the second highest. 0 is the most uncertain."""
    return np.diff(np.partition(probabilities, -2, 1)[:, -2:])[:, 0]


def build_features(probabilities: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Join what the model predicts (N, K) and the spectral `descriptors` (N, D), with equal total variance."""
    return np.hstack(
        [values / max(values.var(0).sum() ** 0.5, 1e-9) for values in (np.sqrt(probabilities), descriptors)]
    )


def select_samples(margins: np.ndarray, features: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the indices of `count` samples, or of all if there are fewer, by ascending margin."""
    from sklearn.cluster import KMeans  # slow to import

    shortlist = np.argsort(margins, kind="stable")[: SHORTLIST_FACTOR * count]
    if len(shortlist) <= count:
        return shortlist
    with warnings.catch_warnings(action="ignore"):  # of equal features, which give fewer clusters
        clusters = KMeans(count, random_state=seed).fit_predict(features[shortlist])
    is_first = np.isin(np.arange(len(shortlist)), np.unique(clusters, return_index=True)[1])
    return shortlist[np.sort(np.argsort(~is_first, kind="stable")[:count])]
