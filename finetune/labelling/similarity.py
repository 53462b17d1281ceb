"""The similarity of imagery to that at example points, by an encoder's tokens and by the spectra."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from bimim.errors import UserError, format_truncated_list
from finetune.data.point_tables import project_points
from finetune.inference.inputs import Inputs
from finetune.inference.sliding_window import Tiling
from finetune.labelling.locations import FeatureSet
from finetune.labelling.windows import open_located_scene, read_square, sample_windows
from finetune.models.domain import SpectralDescriptor

_SAMPLED_WINDOW_COUNT, _MIN_STD = 32, 1e-6


def build_feature_tiling(token_tiling: Tiling, descriptor: SpectralDescriptor, sample: Tensor) -> Tiling:
    """Return a tiling whose output is a unit vector for each cell: its token and its spectrum, with equal weight.

    Both are centred on the host tiles `sample` (N, C, H, W), which removes what all of the imagery has in common.
    """
    runtime, cell_size = token_tiling.runtime, token_tiling.cell_size
    descriptor.fit_whitening(sample)
    descriptor.to(runtime.device)

    def describe_cells(tiles: Tensor) -> list[Tensor]:
        return [token_tiling.function(tiles), F.avg_pool2d(descriptor(runtime.copy_to_device(tiles)), cell_size)]

    is_valid = runtime.copy_to_device(F.avg_pool2d(sample.isfinite().any(1).float(), cell_size) > 0)
    batches = map(describe_cells, sample.split(token_tiling.batch_size))
    tokens, spectra = (
        torch.cat(parts).movedim(1, 3)[is_valid][..., None, None] for parts in zip(*batches, strict=True)
    )
    means, scales = (
        (tokens.mean(0), spectra.mean(0)),
        (tokens.std(0, correction=0).clamp(min=_MIN_STD), spectra.new_ones(())),
    )

    def compute_features(tiles: Tensor) -> Tensor:
        parts = zip(describe_cells(tiles), means, scales, strict=True)
        return torch.cat([F.normalize((values - mean) / scale) for values, mean, scale in parts], 1) / 2**0.5

    return replace(token_tiling, function=compute_features)


def build_similarity_tiling(inputs: Inputs, token_tiling: Tiling, points: FeatureSet, source_name: str) -> Tiling:
    """Return a tiling whose one output is each cell's mean cosine similarity to the cells at `points`."""
    windows = sample_windows(inputs, token_tiling.tile_size, _SAMPLED_WINDOW_COUNT, seed=0)
    descriptor = SpectralDescriptor(inputs.spec, inputs.sources[0].date_layout, describes_chips=False)
    tiling = build_feature_tiling(
        token_tiling, descriptor, torch.from_numpy(np.stack([window.values for window in windows]))
    )
    query = _embed_points(inputs, tiling, points, source_name).mean(0)[:, None, None]
    return replace(tiling, function=lambda tiles: (tiling.function(tiles) * query).sum(1, keepdim=True))


def find_peaks(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the local maxima of `similarity` (H, W), the highest first. NaN is nodata."""
    rows, columns = np.nonzero(similarity == ndimage.maximum_filter(np.nan_to_num(similarity, nan=-np.inf), 3))
    order = np.argsort(-similarity[rows, columns], kind="stable")
    return rows[order], columns[order]


def _embed_points(inputs: Inputs, tiling: Tiling, points: FeatureSet, source_name: str) -> Tensor:
    """Return the outputs (E, D) of `tiling` at each point, in the first scene that has data there."""
    vectors, cell_size, is_swapped = dict[int, Tensor](), tiling.cell_size, np.zeros(len(points.coordinates), bool)
    for source in inputs.sources:
        if len(vectors) == len(points.coordinates):
            break
        with open_located_scene(inputs, source) as scene:
            shape = np.array([scene.grid.height, scene.grid.width])
            pixels, swapped_pixels = (
                np.transpose(~scene.grid.transform @ tuple(project_points(coordinates, scene.grid).T))[:, ::-1]
                for coordinates in (points.coordinates, points.coordinates[:, ::-1])
            )
            is_inside, is_swapped_inside = (
                ((values >= 0) & (values < shape)).all(1) for values in (pixels, swapped_pixels)
            )
            is_swapped |= is_swapped_inside & ~is_inside
            for index in sorted({*np.flatnonzero(is_inside)} - {*vectors}):
                pixel = pixels[index].astype(int)
                first_cell = np.minimum(
                    pixel // cell_size - tiling.span // 2, -(-shape // cell_size) - tiling.span
                ).clip(0)
                (top, left), (row, column) = (first_cell * cell_size).tolist(), pixel // cell_size - first_cell
                window = read_square(inputs, scene, top, left, tiling.tile_size)
                if window.is_valid[*pixel - first_cell * cell_size]:
                    values = torch.from_numpy(window.values[None, :, : window.grid.height, : window.grid.width])
                    vectors[index] = tiling.predict_images(values)[0, :, row, column]
    if missing := [index for index in range(len(points.coordinates)) if index not in vectors]:
        locations = format_truncated_list((points.locations[index].rpartition(", ")[2] for index in missing), 10)
        remedy = "Longitude and latitude are swapped." if is_swapped[missing].all() else "Correct or remove them."
        raise UserError(
            f"{source_name} has points outside the imagery, or on its nodata or cloud: {locations}. {remedy}"
        )
    return torch.stack([*vectors.values()])
