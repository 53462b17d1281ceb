"""Ranks labels by how strongly the model, and the labels of similar imagery, contradict them.

A model partly memorises its training labels, wrong ones included. The vote of similar imagery excludes the label.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from bimim.errors import format_count
from bimim.reporting.report import Section
from finetune.data.chip_dataset import ChipDataset
from finetune.data.feature_files import Row, write_points
from finetune.data.footprints import Footprint, locate_pixel
from finetune.data.pixel_dataset import PixelDataset
from finetune.data.records import TRAIN
from finetune.data.splits import Split
from finetune.evaluation.label_outputs import LabelOutputs
from finetune.evaluation.novelty import iterate_sample_images, sample_images
from finetune.models.task_models import TaskModel
from shards.sampler import create_permutation

SUSPECT_FILE, MAX_SUSPECT_COUNT = "suspect_labels.geojson", 1_000
_TABLE_ROW_COUNT, _TABLE_COLUMNS = 10, ("name", "split", "label", "predicted", "pixel_count", "score")
_NEIGHBOUR_COUNT, _MAX_CLASS_REFERENCES, _DISTANCE_EXPONENT, _QUERY_BATCH_SIZE = 3, 300, 4, 4096


class _Regions(NamedTuple):
    """Groups N labels into R regions: a connected patch of pixels of one class in one chip, or else one sample."""

    region_indices: np.ndarray  # (N,)
    descriptors: torch.Tensor  # (N, D)
    chip_indices: np.ndarray | None = None  # (N,), of pixels
    offsets: np.ndarray | None = None  # (N, 2): their rows and columns in those chips


def audit_labels(
    model: TaskModel, evaluator: Any, split: Split, labels: LabelOutputs | None, directory: Path
) -> tuple[dict[str, int], list[Section]]:
    """Write `SUSPECT_FILE` for `labels`, and return its entries of metrics.json and its section of the report."""
    if not (labels and labels.has_class_indices):
        return {}, []
    dataset, names = evaluator.dataset, model.config.classes
    regions = _find_regions(model, evaluator, labels)
    first_labels = np.unique(regions.region_indices, return_index=True)[1]
    targets, group_ids = labels.targets[first_labels], evaluator.group_ids[labels.sample_indices[first_labels]]

    def average_regions(values: torch.Tensor) -> torch.Tensor:
        sums = values.new_zeros(len(targets), values.shape[1]).index_add_(
            0, torch.from_numpy(regions.region_indices), values
        )
        return sums / torch.from_numpy(np.bincount(regions.region_indices))[:, None]

    probabilities = average_regions(torch.from_numpy(labels.outputs).softmax(1)).numpy()
    votes = vote_with_neighbours(average_regions(regions.descriptors), targets, group_ids, len(names))
    is_trained = split.names[labels.sample_indices[first_labels]] == TRAIN
    scores, predictions = compute_suspicion(blend_probabilities(probabilities, votes, targets, is_trained), targets)
    suspects, rows = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)], list[Row]()
    for rank, region in enumerate(suspects[:MAX_SUSPECT_COUNT], 1):
        members = np.flatnonzero(regions.region_indices == region)
        row = {"rank": rank, "split": split.names[labels.sample_indices[members[0]]], "label": names[targets[region]]}
        row |= {"predicted": names[predictions[region]], "score": round(float(scores[region]), 3)}
        rows.append(row | _describe_region(dataset, labels, regions, members))
    write_points(directory / SUSPECT_FILE, "suspect_labels", rows)
    noun = dataset.sample_noun if regions.offsets is None else "labelled region"
    text = (
        f"For {len(suspects):,} of the {format_count(len(targets), noun)} checked, the model and the labels of similar "
        f"imagery together prefer another class. The score is 1 minus the probability of the label. "
        f"{SUSPECT_FILE} has up to {MAX_SUSPECT_COUNT:,} of them for QGIS. Some are correct, and only hard to classify."
    )
    columns = [name for name in _TABLE_COLUMNS if rows and name in rows[0]]
    table = [[name.replace("_", " ").capitalize() for name in columns]] if rows else []
    table += [[row[name] for name in columns] for row in rows[:_TABLE_ROW_COUNT]]
    return {"checked_labels": len(targets), "suspect_labels": len(suspects)}, [Section("Suspect labels", text, table)]


def vote_with_neighbours(
    descriptors: torch.Tensor, targets: np.ndarray, unit_ids: np.ndarray, class_count: int
) -> np.ndarray:
    """Return probabilities (R, K) from each class's nearest `descriptors` in other units, whatever its frequency.

    A row is NaN if its own class has no label in another unit.
    """
    distances, units = torch.full((len(targets), class_count), torch.inf), torch.from_numpy(unit_ids)
    order = create_permutation(len(targets), 0, 7)
    for class_index in np.unique(targets):
        references = order[targets[order] == class_index][:_MAX_CLASS_REFERENCES]
        for batch in torch.arange(len(targets)).split(_QUERY_BATCH_SIZE):
            matrix = torch.cdist(descriptors[batch], descriptors[references])
            matrix.masked_fill_(units[batch, None] == units[references], torch.inf)
            nearest = matrix.topk(min(_NEIGHBOUR_COUNT, len(references)), largest=False).values
            distances[batch, class_index] = nearest.nan_to_num(posinf=torch.nan).nanmean(1).nan_to_num(torch.inf)
    votes = (-_DISTANCE_EXPONENT * (distances + 1e-6).log()).softmax(1).numpy()
    votes[distances[np.arange(len(targets)), targets].isinf().numpy()] = np.nan
    return votes


def blend_probabilities(
    probabilities: np.ndarray, votes: np.ndarray, targets: np.ndarray, is_trained: np.ndarray
) -> np.ndarray:
    """Average the model's `probabilities` (R, K) and the `votes`.

    On training labels the model's weight is its error rate there over that on held-out labels, so it is 0 for a
    model that has memorised them.
    """
    is_error = probabilities.argmax(1) != targets
    train_rate, held_out_rate = (is_error[mask].sum() / max(mask.sum(), 1) for mask in (is_trained, ~is_trained))
    weights = np.where(is_trained, min(train_rate / max(held_out_rate, 1e-9), 1), 1)[:, None]
    return np.where(np.isnan(votes), probabilities, (weights * probabilities + votes) / (weights + 1))


def compute_suspicion(probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return scores and the most probable classes. A score is 1 minus the target's probability, or 0 if they agree."""
    predictions = probabilities.argmax(1)
    return (1 - probabilities[np.arange(len(targets)), targets]) * (predictions != targets), predictions


def _find_regions(model: TaskModel, evaluator: Any, labels: LabelOutputs) -> _Regions:
    dataset, indices = evaluator.dataset, labels.sample_indices
    descriptor = model.build_descriptor()
    descriptor.fit_whitening(sample_images(model, evaluator, np.unique(indices), seed=0)[0])

    def describe_images(images: torch.Tensor) -> torch.Tensor:
        return descriptor(images.cpu()).flatten(1)

    if not dataset.is_dense:
        batches = iterate_sample_images(model, evaluator, indices)
        return _Regions(np.arange(len(indices)), torch.cat([*map(describe_images, batches)]))
    if isinstance(dataset, PixelDataset):
        chip_indices, chip_dataset = dataset.chip_indices[indices], dataset.chip_dataset
        offsets = dataset.positions[indices] - np.array([chip.corner for chip in chip_dataset.chips])[chip_indices]
    else:
        chip_indices, chip_dataset, widths = indices, dataset, np.array([chip.shape[1] for chip in dataset.chips])
        offsets = np.stack(np.divmod(labels.positions, widths[indices]), 1)
    splits = np.flatnonzero(np.diff(chip_indices)) + 1
    parts = zip(chip_indices[np.r_[0, splits]], np.split(offsets, splits), strict=True)
    chips = (_read_components(chip_dataset, *part) for part in parts)
    components, descriptors = zip(*((ids, describe_images(spectra)) for ids, spectra in chips), strict=True)
    keys = (chip_indices.astype(np.int64) << 32) + np.concatenate(components)
    return _Regions(np.unique(keys, return_inverse=True)[1], torch.cat(descriptors), chip_indices, offsets)


def _read_components(dataset: ChipDataset, index: int, offsets: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    """Return the connected component and the spectrum (N, C, 1, 1) of the pixels at `offsets` (N, 2) of one chip."""
    (images, targets), step = dataset.read_dense_batch([index]), dataset.options.label_step
    top, left = offsets[0] % step
    mask = targets[0].numpy()[top::step, left::step]
    components, class_indices = np.zeros(mask.shape, np.int64), np.flatnonzero(dataset.counts[index])
    for position, class_index in enumerate(class_indices):
        class_components = ndimage.label(mask == class_index, np.ones((3, 3)))[0]
        components += (class_components > 0) * (class_components * len(class_indices) + position)
    return components[*(offsets // step).T], images[0][:, *(offsets + dataset.margin).T].T[..., None, None]


def _describe_region(dataset: Any, labels: LabelOutputs, regions: _Regions, members: np.ndarray) -> Row:
    """Return the name and the location of the sample in `members`, or of the pixel nearest to their centroid."""
    index = labels.sample_indices[members[0]]
    if regions.chip_indices is None or regions.offsets is None:
        if dataset.labelled.points:
            location = dataset.labelled.points.coordinates[dataset.centres[index]]
        else:
            footprint: Footprint = dataset.chips[index].footprint
            location = locate_pixel(footprint, *np.divide(footprint.shape, 2))
        row = {"name": dataset.get_sample_name(index)}
    else:
        chip, offsets = (
            getattr(dataset, "chip_dataset", dataset).chips[regions.chip_indices[members[0]]],
            regions.offsets[members],
        )
        offset = offsets[np.square(offsets - offsets.mean(0)).sum(1).argmin()]
        location, (top, left) = locate_pixel(chip.footprint, *(offset + 0.5)), offset + chip.corner
        name = f"{dataset.labelled.examples[chip.example_index].source.name}, row {top}, column {left}"
        row = {"name": name, "pixel_count": round(labels.weights[members].sum())}
    return row | dict(zip(("longitude", "latitude"), location or (None, None), strict=True))
