"""Fits a model's `TrainingDomain` to the imagery under its training labels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.records import TRAIN, VALIDATION
from finetune.data.splits import Split
from finetune.evaluation.evaluator import DenseEvaluator, PixelEvaluator
from finetune.models.domain import Descriptor, FeatureDescriptor, TrainingDomain, pool_chips
from finetune.models.task_models import TaskModel
from shards.sampler import create_permutation

MAX_REFERENCE_COUNT, COVERED_FRACTION = 256, 0.99
_MAX_PIXEL_COUNT, _MAX_CHIP_COUNT, _MIN_RADIUS = 50_000, 2_000, 0.05
_MAX_ENCODED_CHIP_COUNT, _PIXEL_BATCH_SIZE = 1_000, 4096


def attach_domain(model: TaskModel, evaluator: Any, split: Split, seed: int) -> None:
    """Give `model` the domain of its training samples. Validation samples help to set its radius.

    Every rank calls this.
    """
    descriptor, parts = model.build_domain_descriptor(), []
    for indices in filter(len, (split[TRAIN], split[VALIDATION])):
        if isinstance(descriptor, FeatureDescriptor):
            indices = _draw_subset(indices, _MAX_ENCODED_CHIP_COUNT, seed)
            features = evaluator.compute_features(model.compute_domain_inputs, indices, model.config.image_size)
            parts.append((torch.from_numpy(features), evaluator.group_ids[indices]))
        else:
            parts.append(sample_images(model, evaluator, indices, seed))
    domain = fit_domain(descriptor, *parts[0], seed, *(inputs for inputs, _ in parts[1:]))
    model.config = replace(model.config, reference_count=len(domain.references))
    model.domain = domain.eval().to(evaluator.runtime.device)


def sample_images(model: TaskModel, evaluator: Any, indices: np.ndarray, seed: int) -> tuple[Tensor, np.ndarray]:
    """Return the host images that a `SpectralDescriptor` takes for some labels of `indices`, and their units."""
    indices = _draw_subset(
        indices, _MAX_PIXEL_COUNT if isinstance(evaluator, PixelEvaluator) else _MAX_CHIP_COUNT, seed
    )
    if isinstance(evaluator, DenseEvaluator):
        _, spectra, unit_ids = evaluator.sample_pixels(indices, _MAX_PIXEL_COUNT, seed)
        return torch.from_numpy(spectra)[..., None, None], unit_ids
    images = torch.cat([images.cpu() for images in iterate_sample_images(model, evaluator, indices)])
    return images, evaluator.group_ids[indices]


def _draw_subset(indices: np.ndarray, limit: int, seed: int) -> np.ndarray:
    return np.sort(indices[create_permutation(len(indices), seed, 6)[:limit]])


def iterate_sample_images(model: TaskModel, evaluator: Any, indices: np.ndarray) -> Iterator[Tensor]:
    """Yield batches of the images that a `SpectralDescriptor` takes, for samples that have one label each."""
    if isinstance(evaluator, PixelEvaluator):
        yield from evaluator.dataset.get_spectra(indices)[..., None, None].split(_PIXEL_BATCH_SIZE)
    else:
        for batch in evaluator.list_batches(indices):
            yield pool_chips(evaluator.read_images(batch, model.config.chip_size))


def fit_domain(
    descriptor: Descriptor, inputs: Tensor, unit_ids: np.ndarray, seed: int, validation_inputs: Tensor | None = None
) -> TrainingDomain:
    """Select references among `inputs` by k-means++ seeding, which keeps rare ones.

    Within the radius, `COVERED_FRACTION` of all inputs have a reference from another of `unit_ids`. That imitates new
    imagery, which shares no chip or polygon with a reference.
    """
    descriptor.fit_whitening(inputs)
    descriptors, generator = descriptor(inputs).flatten(1), np.random.default_rng(seed)
    values, norms = descriptors.T.contiguous(), descriptors.square().sum(1)
    indices, nearest, nearest_elsewhere = list[int](), *np.full((2, len(inputs)), np.inf)
    while len(indices) < MAX_REFERENCE_COUNT and nearest.any():
        weights = np.cumsum(nearest if indices else np.ones(len(inputs)))
        indices.append(index := int(np.searchsorted(weights, generator.random() * weights[-1], "right")))
        squares = (norms + norms[index] - 2 * descriptors[index] @ values).clamp(min=0).numpy()
        squares[index] = 0
        np.minimum(nearest, squares, out=nearest)
        np.minimum(nearest_elsewhere, squares, out=nearest_elsewhere, where=unit_ids != unit_ids[index])
    domain = TrainingDomain(descriptor, len(indices))
    domain.references.copy_(descriptors[indices])
    distances = np.sqrt(np.where(np.isfinite(nearest_elsewhere), nearest_elsewhere, nearest))
    if validation_inputs is not None:
        distances = np.append(distances, domain.measure_novelty(validation_inputs).numpy())  # the radius is still 1
    domain.radius.fill_(max(np.quantile(distances, COVERED_FRACTION), _MIN_RADIUS))
    return domain
