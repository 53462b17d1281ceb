"""95 % intervals by resampling units: chips, polygons or blocks, whose pixels are not independent of each other."""

import math
from statistics import NormalDist

import numpy as np

Interval = list[float] | None  # lower and upper bound, or None if there are fewer than two units

_RESAMPLE_COUNT, _MAX_BUCKET_COUNT, _TAIL_PROBABILITY = 1000, 1000, 0.025
_MIN_COMPARED_UNITS = 6  # with fewer, being better on every unit has a probability above 0.025 by chance alone

_ROUNDING_ERROR = 1e-12  # relative; a bound below it is zero, and must not count as excluding zero


class Bootstrap:
    """One set of resamples. Using it for a model and for its baseline pairs their metrics.

    Resample 0 is the original sample. Beyond 1,000 units, random buckets of units are resampled, which estimates the
    same variance at a fixed cost.
    """

    def __init__(self, unit_ids: np.ndarray, seed: int) -> None:
        self._unit_ids, generator = np.unique(unit_ids), np.random.default_rng(seed)
        self.unit_count = len(self._unit_ids)
        bucket_count = min(self.unit_count, _MAX_BUCKET_COUNT)
        self._bucket_indices = generator.permutation(self.unit_count) % bucket_count
        draws = generator.integers(bucket_count, size=(_RESAMPLE_COUNT, bucket_count))
        weights = [np.ones(bucket_count), *(np.bincount(draw, minlength=bucket_count) for draw in draws)]
        self._weights = np.array(weights)

    def sum_values(
        self, unit_ids: np.ndarray, columns: np.ndarray, values: np.ndarray | None, column_count: int
    ) -> np.ndarray:
        """Add each sample's value, or 1, to its column. Returns each resample's sums, (resamples, column_count)."""
        buckets, bucket_count = self._bucket_indices[np.searchsorted(self._unit_ids, unit_ids)], self._weights.shape[1]
        sums = np.bincount(buckets * column_count + columns, values, bucket_count * column_count)
        return self._weights @ sums.reshape(bucket_count, column_count)

    def compute_difference_interval(self, differences: np.ndarray) -> Interval:
        """As `compute_interval`, for the paired differences of two metrics."""
        interval = compute_interval(differences, self.unit_count)
        if interval and self.unit_count < _MIN_COMPARED_UNITS:
            return [min(interval[0], 0.0), max(interval[1], 0.0)]
        return interval


def compute_interval(resampled: np.ndarray, unit_count: int, is_percentage: bool = False) -> Interval:
    """Return the expanded percentile interval of a metric, given its value in each resample of `unit_count` units."""
    finite_values = resampled[np.isfinite(resampled)]
    if unit_count < 2 or not np.isfinite(resampled[0]):
        return None
    # Uncorrected percentiles are too narrow for few units, as a normal quantile is in place of Student's.
    z, degrees = -NormalDist().inv_cdf(_TAIL_PROBABILITY), unit_count - 1
    student_quantile = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    tail = NormalDist().cdf(-math.sqrt(unit_count / degrees) * student_quantile)
    bounds = np.quantile(finite_values, [tail, 1 - tail])
    lower, upper = np.where(np.abs(bounds) < _ROUNDING_ERROR * np.abs(finite_values).max(), 0, bounds).tolist()
    if is_percentage:
        # Resampling cannot draw an error that the sample lacks. This is the exact binomial bound for no error.
        bound = 100 * _TAIL_PROBABILITY ** (1 / unit_count)
        lower, upper = min(lower, bound), max(upper, 100 - bound)
    return [min(lower, float(resampled[0])), max(upper, float(resampled[0]))]
