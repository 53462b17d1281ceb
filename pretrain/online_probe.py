"""kNN and linear probes during pretraining, on a few chips in class directories."""

from dataclasses import dataclass

import numpy as np
import torch

from bimim.errors import UserError, require_positive
from bimim.models.config import InputSpec
from bimim.models.encoders import Encoder
from bimim.probes import fit_linear_probe, predict_with_probes
from shards.sampler import create_permutation
from shards.transforms import resize_images

_MAX_EVALUATED_CHIPS, _BATCH_SIZE = 1000, 64


@dataclass(kw_only=True)
class ProbeOptions:
    """Monitoring the quality of the features."""

    data: str | None = None
    """Class directories, or a zip of them. Use validation chips, since decisions based on this curve tune on them."""
    file_bands: str | None = None
    """The bands in those files, if they do not name them."""
    shots: int = 10
    """The training chips of each class. Up to 1,000 other chips are evaluated."""

    def __post_init__(self) -> None:
        require_positive(self, "shots", prefix="probe.")


class OnlineProbe:
    """Holds the chips in memory, training chips first. The baseline is logistic regression on band statistics."""

    def __init__(self, options: ProbeOptions, spec: InputSpec, image_size: int) -> None:
        # Deferred, because pretraining without probes must not need GDAL.
        from shards.reading.discovery import find_sources, get_directory_class
        from shards.reading.options import ReadOptions
        from shards.reading.schema import infer_schema

        sources = find_sources([str(options.data)], may_be_stacks=True).sources
        sources = [sources[index] for index in create_permutation(len(sources), 0)]
        labels = np.array([*map(get_directory_class, sources)])
        train_indices = np.concatenate([np.flatnonzero(labels == name)[: options.shots] for name in np.unique(labels)])
        evaluation_indices = np.setdiff1d(np.arange(len(labels)), train_indices)[:_MAX_EVALUATED_CHIPS]
        if len({*labels}) < 2 or not len(evaluation_indices):
            raise UserError(f"{options.data} needs two classes, and over --probe.shots chips in one.")
        schema = infer_schema(sources, ReadOptions(file_bands=options.file_bands), spec.bands)
        if schema.units != spec.units:
            raise UserError(f"{options.data} holds {schema.units[0]} values, but the shards {spec.units[0]}.")
        images = []
        for index in (*train_indices, *evaluation_indices):
            with schema.open_scene(sources[index]) as scene:
                images.append(resize_images(torch.from_numpy(scene.read_values())[None], image_size))
        self.images = torch.cat(images)
        self.train_labels, self.evaluation_labels = labels[train_indices], labels[evaluation_indices]
        pixels, train_count = self.images.flatten(2).numpy(), len(train_indices)
        statistics = np.nan_to_num(np.hstack([np.nanmean(pixels, 2), np.nanstd(pixels, 2)]))
        baseline = fit_linear_probe(statistics[:train_count], self.train_labels)
        self._baseline_predictions = baseline.predict(statistics[train_count:])

    @torch.no_grad()
    def evaluate_encoder(self, encoder: Encoder) -> dict[str, float]:
        """Return the accuracy in percent of `knn`, `linear` and the baseline, whose key is `floor`."""
        device, train_count = next(encoder.parameters()).device, len(self.train_labels)
        batches = (batch.to(device) for batch in self.images.split(_BATCH_SIZE))
        features = torch.cat([encoder.compute_pooled_features(batch).cpu() for batch in batches]).numpy()
        predictions = predict_with_probes(features[:train_count], self.train_labels, features[train_count:])
        predictions["floor"] = self._baseline_predictions
        return {name: 100 * float(np.mean(labels == self.evaluation_labels)) for name, labels in predictions.items()}

    def compute_interval(self, accuracy: float) -> list[float]:
        """Return the exact binomial 95 % interval of `accuracy`, in percent, over the evaluated chips."""
        from scipy.stats import binomtest  # slow to import

        chip_count = len(self.evaluation_labels)
        interval = binomtest(round(accuracy * chip_count / 100), chip_count).proportion_ci()
        return [100 * float(bound) for bound in interval]
