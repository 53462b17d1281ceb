"""Assigns chips to splits, so that no ground pixel, polygon or `group` value lies in two of them.

In every function, `counts` is (sample_count, class_count): each sample's number of labels of each class.
"""

import logging
from dataclasses import dataclass

import numpy as np

from bimim.errors import format_count
from finetune.data.footprints import ChipLinks
from finetune.data.records import HELD_OUT, TEST, TRAIN, UNUSED, VALIDATION, DataOptions
from shards.sampler import create_permutation

log = logging.getLogger("bimim.finetune")
HOLDOUT_FRACTION = 0.2


@dataclass
class Split:
    """The split of each sample. `split[TRAIN]` returns the indices of the training samples."""

    names: np.ndarray  # (sample_count,), of dtype object
    is_drawn: bool = False  # False if every name was predefined
    failure: str | None = None  # why no split without leakage could be drawn
    overlap_percent: float | None = None  # of the evaluation chips that are linked to another split, if accepted

    def __getitem__(self, split_name: str) -> np.ndarray:
        return np.flatnonzero(self.names == split_name)

    @property
    def held_out_indices(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.names, HELD_OUT))

    @property
    def evaluation_name(self) -> str:
        """The split whose metrics are reported."""
        return TEST if len(self[TEST]) else VALIDATION

    @property
    def evaluation_indices(self) -> np.ndarray:
        return self[self.evaluation_name]

    @property
    def validation_indices(self) -> np.ndarray:
        """The samples that may select the checkpoint: the validation split, unless its metrics are reported."""
        return self[VALIDATION] if self.evaluation_name == TEST else np.zeros(0, int)


def draw_split(
    links: ChipLinks, counts: np.ndarray, names: np.ndarray, options: DataOptions, seed: int, needs_validation: bool
) -> Split:
    """Complete the predefined split `names`. If none is held out, evaluation chips are drawn from the training chips.

    With `needs_validation`, early stopping gets validation chips besides the test chips.
    """
    split = Split(names := names.copy(), is_drawn=not np.isin(names, HELD_OUT).any())
    if not len(pool := split[TRAIN]):
        return split
    if options.shots or options.fraction:
        is_present = counts > 0
        quotas = _compute_quotas(is_present[pool].sum(0), options)
        if split.is_drawn:
            names[pool] = _draw_training_subset(links.select_chips(pool), is_present[pool], quotas, seed)
        else:
            names[pool] = UNUSED
            names[draw_quotas(pool, is_present, quotas, seed)] = TRAIN
    elif split.is_drawn:
        names[pool] = _draw_holdout(links.select_chips(pool), counts[pool], seed)
    if needs_validation and not len(split.validation_indices) and len(pool := split[TRAIN]):
        names[split.evaluation_indices] = TEST
        names[pool], split.is_drawn = _draw_holdout(links.select_chips(pool), counts[pool], seed), True
    is_incomplete = not len(split.validation_indices if needs_validation else split.evaluation_indices)
    if is_incomplete and links.group_count < len(links):
        split.failure = (
            f"{options.label_source} cannot be split without a leak: its {len(links):,} chips form "
            f"{format_count(links.group_count, 'group')} by shared ground, polygons and `group` values, and training "
            "needs all of them. Label each class at several separate locations, lower any --shots or --fraction, or "
            "pass --allow-overlap for a random split."
        )
    return split


def draw_quotas(pool: np.ndarray, is_present: np.ndarray, quotas: np.ndarray, seed: int) -> np.ndarray:
    """Return random indices from `pool`, with `quotas` samples of each class. `is_present` is `counts > 0`."""
    return _fill_quotas(pool[create_permutation(len(pool), seed, 1)], is_present, quotas)


def find_leaks(links: ChipLinks, splits: np.ndarray) -> np.ndarray:
    """Return the indices of held-out chips that are linked to chips used for training or checkpoint selection."""
    is_train, is_validation, is_test = (splits == name for name in (TRAIN, VALIDATION, TEST))
    return np.flatnonzero(
        (is_validation & links.find_linked(is_train)) | (is_test & links.find_linked(is_train | is_validation))
    )


def _draw_holdout(links: ChipLinks, counts: np.ndarray, seed: int) -> np.ndarray:
    """Hold out a fifth of each class by connected group, or a region of a large group. The holdout may be empty."""
    splits = _hold_out_groups(links, counts, seed)
    if not links.is_in_large_group.any() or (region_splits := _hold_out_region(links, counts)) is None:
        return splits
    class_count, region_class_count = (
        np.count_nonzero(counts[candidate == VALIDATION].any(0)) for candidate in (splits, region_splits)
    )
    has_usable_size = HOLDOUT_FRACTION / 2 <= np.mean(splits == VALIDATION) <= 0.5
    return splits if (class_count, has_usable_size) >= (region_class_count, True) else region_splits


def _hold_out_groups(links: ChipLinks, counts: np.ndarray, seed: int) -> np.ndarray:
    """Return split names that hold out HOLDOUT_FRACTION of the connected groups of each class."""
    group_counts = np.zeros((links.group_count, counts.shape[1]), np.int64)
    np.add.at(group_counts, links.group_ids, counts)
    is_present = group_counts > 0
    order, available = create_permutation(len(group_counts), seed, 2), is_present.sum(0)
    # One group of each class is reserved for training before any is held out.
    reserved = _fill_quotas(order[::-1], is_present, np.minimum(available, 1))
    candidates = order[~np.isin(order, reserved)]
    holdout = _fill_quotas(candidates, is_present, np.maximum((available * HOLDOUT_FRACTION).round(), 1))
    holdout = _limit_holdout_to_half(holdout, order, group_counts)
    return np.where(np.isin(links.group_ids, holdout), VALIDATION, TRAIN).astype(object)


def _compute_quotas(available: np.ndarray, options: DataOptions) -> np.ndarray:
    """Return the number of training chips per class for --shots or --fraction, of the `available` ones."""
    if not options.shots:
        return np.maximum((available * options.fraction).round(), 1)
    if class_count := np.count_nonzero((available < options.shots) & (available > 0)):
        log.warning(f"{class_count} classes have fewer than {options.shots} labelled chips, and train on all of them.")
    return np.full_like(available, options.shots)


def _draw_training_subset(links: ChipLinks, is_present: np.ndarray, quotas: np.ndarray, seed: int) -> np.ndarray:
    """Train on `quotas` chips of each class, and test on every chip that is not linked to one of them."""

    def assign_splits(order: np.ndarray) -> np.ndarray:
        is_train = np.zeros(len(links), bool)
        is_train[_fill_quotas(order, is_present, quotas)] = True
        return np.where(is_train, TRAIN, np.where(links.find_linked(is_train), UNUSED, TEST)).astype(object)

    random_order = create_permutation(len(links), seed, 1)
    splits = assign_splits(random_order)
    if (is_present[splits == UNUSED].sum(0) <= is_present[splits == TEST].sum(0)).all():
        return splits
    # Scattered chips exclude most of the rest, so groups are used up one at a time, each from one end.
    group_ranks = np.full(len(links), len(links))
    np.minimum.at(group_ranks, links.group_ids[random_order], np.arange(len(links)))
    coordinates = links.compute_map_coordinates()
    direction = np.random.default_rng(seed).normal(size=2)
    return assign_splits(np.lexsort((coordinates @ direction, group_ranks[links.group_ids])))


def _fill_quotas(order: np.ndarray, is_present: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Take indices from `order` until each class has its quota, starting with the rarest class."""
    is_taken, ordered = np.zeros(len(order), bool), is_present[order]
    for class_index in np.argsort(ordered.sum(0), kind="stable"):
        missing_count = int(quotas[class_index]) - np.count_nonzero(ordered[is_taken, class_index])
        is_taken[np.flatnonzero(ordered[:, class_index] & ~is_taken)[: max(missing_count, 0)]] = True
    return order[is_taken]


def _limit_holdout_to_half(holdout: np.ndarray, order: np.ndarray, group_counts: np.ndarray) -> np.ndarray:
    """Replace held-out groups that would leave a class with under half of its labels for training."""
    totals, holdout_counts, selected = group_counts.sum(0), np.zeros(group_counts.shape[1]), []
    if (2 * group_counts[holdout].sum(0) <= totals).all():
        return holdout
    for position, group_id in enumerate([*holdout, *order[~np.isin(order, holdout)]]):
        if position >= len(holdout) and holdout_counts.sum() >= HOLDOUT_FRACTION * totals.sum():
            break
        if (2 * (holdout_counts + group_counts[group_id]) <= totals).all():
            holdout_counts += group_counts[group_id]
            selected.append(group_id)
    return np.array(selected) if selected else holdout


def _hold_out_region(links: ChipLinks, counts: np.ndarray) -> np.ndarray | None:
    """Hold out one end of the area, and leave the chips that are linked to it unused.

    Returns None if no end leaves every class a training chip.
    """
    coordinates, has_labels = links.compute_map_coordinates(), counts.any(0)
    best_splits, best_score = None, (0, 0)
    for positions in (*coordinates.T, *-coordinates.T):
        # Rounding keeps a column of chips together, although the meridians converge.
        positions = (100 * (positions - positions.min()) / max(np.ptp(coordinates, axis=0).max(), 1e-12)).round()
        is_holdout = positions >= np.quantile(positions, 1 - HOLDOUT_FRACTION, method="higher")
        is_train = ~links.find_linked(is_holdout)
        if not is_train.any() or (counts[is_train].any(0) != has_labels).any():
            continue
        if (score := (int(counts[is_holdout].any(0).sum()), int(is_train.sum()))) > best_score:
            best_splits, best_score = np.where(is_holdout, VALIDATION, np.where(is_train, TRAIN, UNUSED)), score
    return None if best_splits is None else best_splits.astype(object)
