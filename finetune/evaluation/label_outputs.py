"""A model's outputs at single labels, which calibration and the label audit use. Their number is bounded."""

from typing import NamedTuple, Self

import numpy as np

_MAX_LABEL_COUNT, _MAX_VALUE_COUNT = 100_000, 2**22


class LabelOutputs(NamedTuple):
    """N labels: those of whole chips, or labelled pixels."""

    sample_indices: np.ndarray  # (N,), in the dataset
    positions: np.ndarray  # (N,): the flat index of a pixel in its dense chip, and 0 for other samples
    targets: np.ndarray  # (N,), or (N, K) for several labels a chip
    outputs: np.ndarray  # (N, K)
    unit_ids: np.ndarray  # (N,), equal for labels that are not independent
    weights: np.ndarray  # (N,): the number of labels that each one represents

    @classmethod
    def from_samples(cls, indices: np.ndarray, targets: np.ndarray, outputs: np.ndarray, unit_ids: np.ndarray) -> Self:
        """Describe samples that have one label each."""
        return cls(indices, np.zeros_like(indices), targets, outputs, unit_ids, np.ones(len(indices)))

    @classmethod
    def merge_parts(cls, parts: list[Self]) -> Self:
        """Concatenate `parts` in an order that depends on neither the batch size nor the number of ranks."""
        merged = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return merged.select_labels(np.lexsort((merged.positions, merged.sample_indices)))

    def select_labels(self, selection: np.ndarray) -> Self:
        return type(self)(*(array[selection] for array in self))

    @property
    def has_class_indices(self) -> bool:
        return self.targets.ndim == 1 and self.targets.dtype.kind != "f"


def compute_label_limit(class_count: int) -> int:
    return min(_MAX_LABEL_COUNT, _MAX_VALUE_COUNT // class_count)


def compute_stratum_limit(counts: np.ndarray, class_count: int) -> int:
    """Return the most labels to keep of each stratum, so that strata of the sizes `counts` fit the label limit."""
    sizes = np.sort(counts[counts > 0]).astype(np.int64)
    limits = (compute_label_limit(class_count) - (sizes.cumsum() - sizes)) // np.arange(len(sizes), 0, -1)
    return int(max(limits[limits < sizes][0], 1) if (limits < sizes).any() else sizes.max(initial=1))


def sample_labels(class_indices: np.ndarray, stratum_limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `class_indices` (N,) of up to `stratum_limit` labels of each class, and their weights.

    Negative indices are unlabelled. The sample is a function of the arguments alone.
    """
    positions = np.flatnonzero(class_indices >= 0)
    counts = np.bincount(class_indices[positions])
    if counts.max(initial=0) > stratum_limit:
        positions = np.random.default_rng(0).permutation(positions)
        positions = positions[np.argsort(class_indices[positions], kind="stable")]
        ranks = np.arange(len(positions)) - (counts.cumsum() - counts)[class_indices[positions]]
        positions = np.sort(positions[ranks < stratum_limit])
    return positions, np.maximum(counts[class_indices[positions]] / stratum_limit, 1)
