"""The stratified estimators of area and accuracy in Olofsson et al. 2014 (Remote Sensing of Environment 148).

The strata are the map's classes. Each array has one entry for each of K classes.
"""

from typing import NamedTuple

import numpy as np

MIN_STRATUM_SIZE = 2  # the sample variance needs two points
_NORMAL_QUANTILE = 1.96


class Estimate(NamedTuple):
    """A value, and the half-width of its 95 % interval. Both are NaN where the value is undefined."""

    value: np.ndarray
    margin: np.ndarray


class StratifiedEstimates(NamedTuple):
    hectares: Estimate
    users_accuracy: Estimate  # as fractions
    producers_accuracy: Estimate
    overall_accuracy: Estimate  # scalars


def compute_stratified_estimates(counts: np.ndarray, mapped_hectares: np.ndarray) -> StratifiedEstimates:
    """`counts` (K, K) are the points by map class and reference class: `MIN_STRATUM_SIZE` or more in a mapped class."""
    stratum_sizes, is_mapped = counts.sum(1, keepdims=True), mapped_hectares > 0
    fractions = counts / stratum_sizes.clip(min=1)
    fraction_variances = fractions * (1 - fractions) / (stratum_sizes - 1).clip(min=1)
    cells, variances = mapped_hectares[:, None] * fractions, mapped_hectares[:, None] ** 2 * fraction_variances
    hectares, correct_variances = cells.sum(0), variances.diagonal()
    divisor = np.where(hectares > 0, hectares, np.nan)
    recall, omitted_variances = cells.diagonal() / divisor, (variances - np.diag(correct_variances)).sum(0)
    recall_variances = ((1 - recall) ** 2 * correct_variances + recall**2 * omitted_variances) / divisor**2
    pairs = (
        (hectares, variances.sum(0)),
        np.where(is_mapped, [fractions.diagonal(), fraction_variances.diagonal()], np.nan),
        (recall, recall_variances),
        (cells.trace() / hectares.sum(), correct_variances.sum() / hectares.sum() ** 2),
    )
    return StratifiedEstimates(*(Estimate(value, _NORMAL_QUANTILE * np.sqrt(variance)) for value, variance in pairs))


def compute_area_limits(counts: np.ndarray, mapped_hectares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper 95 % limits of each class's hectares, for the arguments of the stratified estimates.

    The paper's interval gives a stratum no variance if no point there finds the class, so it is too narrow for a rare
    class. This one combines the strata's Jeffreys intervals by the method of variance estimates recovery (MOVER).
    """
    from scipy.special import betaincinv

    others, weights = counts.sum(1, keepdims=True) - counts, mapped_hectares[:, None]
    fractions = counts / (counts + others).clip(min=1)
    lower = np.where(counts > 0, betaincinv(counts + 0.5, others + 0.5, 0.025), 0)
    upper = np.where(others > 0, betaincinv(counts + 0.5, others + 0.5, 0.975), 1)
    lower_margin, upper_margin = (np.linalg.norm(weights * (limit - fractions), axis=0) for limit in (lower, upper))
    hectares = mapped_hectares @ fractions
    return hectares - lower_margin, hectares + upper_margin
