"""Runs a model on a sample of windows, and describes random locations in them as candidates for labelling."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bimim.runtime.inference import InferenceRuntime
from bimim.utils.iteration import create_progress_bar, prefetch_map
from finetune.inference.inputs import Inputs
from finetune.inference.sliding_window import Tiling
from finetune.labelling.locations import locate_pixels
from finetune.labelling.selection import compute_margins
from finetune.labelling.windows import SampledWindow, sample_windows
from finetune.models.domain import pool_chips
from finetune.models.task_models import TaskModel
from finetune.tasks.base import get_task

_CANDIDATE_COUNT, _MIN_WINDOW_SIZE, _BATCH_PIXELS = 20_000, 16, 2**16
_PATCH_SIZE = 3  # pixels whose margins are averaged, so that the edge between two certain classes does not qualify


class Candidates(NamedTuple):
    scene_names: np.ndarray  # (N,)
    coordinates: np.ndarray  # (N, 2): longitude and latitude
    margins: np.ndarray  # (N,)
    probabilities: np.ndarray  # (N, K)
    images: np.ndarray  # (N, C, H, W), for the model's `SpectralDescriptor`
    keys: np.ndarray  # (N,), uniformly random: the candidates with the lowest ones are a random sample

    def select_rows(self, indices: np.ndarray) -> "Candidates":
        return Candidates(*(array[indices] for array in self))


def find_candidates(
    model: TaskModel, inputs: Inputs, runtime: InferenceRuntime, window_limit: int, seed: int
) -> Candidates:
    """Return up to `_CANDIDATE_COUNT` random locations with data, from about `window_limit` windows."""
    task, generator = get_task(model.config.task), np.random.default_rng(seed)
    tiling = task.build_tiling(model, runtime, 0.0)
    # The windows of a batch lie side by side, where a pixel near their edge would see another window.
    border = 0 if isinstance(tiling, Tiling) else model.config.image_size // 2
    size = tiling.tile_size if isinstance(tiling, Tiling) else _MIN_WINDOW_SIZE + 2 * border
    is_multilabel = task.target_format.expects_label_lists

    def predict_batch(windows: list[SampledWindow]) -> tuple[list[SampledWindow], Tensor]:
        row = torch.from_numpy(np.concatenate([window.values for window in windows], 2))[None]
        strips = tiling.predict_strips(lambda top, count: row[:, :, top : top + count], size, row.shape[3])
        outputs = torch.cat([outputs for _, outputs in strips], 2)[0].unflatten(2, (len(windows), -1)).movedim(2, 0)
        return windows, task.compute_probabilities(outputs).cpu()

    windows, batch_size = sample_windows(inputs, size, window_limit, seed), max(_BATCH_PIXELS // size**2, 1)
    batches = iter(lambda: [*islice(windows, batch_size)], [])
    parts, threshold = list[Candidates](), 1.0
    with runtime.distribute_threads() as thread_count, create_progress_bar("Sampling", unit="window", delay=1) as bar:
        for batch, probabilities in prefetch_map(predict_batch, batches, 0 if runtime.is_cuda else thread_count):
            for window, values in zip(batch, probabilities, strict=True):
                parts.append(_describe_window(window, values, border, is_multilabel, generator, threshold))
            bar.update(len(batch))
            if sum(len(part.keys) for part in parts) > 2 * _CANDIDATE_COUNT:
                parts = [_merge_candidates(parts)]
                threshold = parts[0].keys.max()
    return _merge_candidates(parts)


def _merge_candidates(parts: list[Candidates]) -> Candidates:
    merged = Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    return merged.select_rows(np.argsort(merged.keys)[:_CANDIDATE_COUNT])


def _describe_window(
    window: SampledWindow,
    probabilities: Tensor,
    border: int,
    is_multilabel: bool,
    generator: np.random.Generator,
    threshold: float,
) -> Candidates:
    """Return the candidates of `window` whose keys are at most `threshold`. `probabilities` is (K, cells, cells)."""
    pixels = probabilities.flatten(1).T.numpy()
    margins = np.abs(2 * pixels - 1).min(1) if is_multilabel else compute_margins(pixels)
    if len(pixels) == 1:  # a chip
        centres = np.array([[window.grid.height - 1], [window.grid.width - 1]]) / 2
        images, is_valid = pool_chips(torch.from_numpy(window.values)[None]).numpy(), window.is_valid.mean() >= 0.5
    else:
        inner = np.s_[border : len(window.is_valid) - border]
        layers = np.stack([margins.reshape(window.is_valid.shape), window.is_valid])[:, inner, inner]
        margins, valid_fractions = F.avg_pool2d(torch.from_numpy(layers), _PATCH_SIZE).numpy()
        centres = np.indices(margins.shape).reshape(2, -1) * _PATCH_SIZE + _PATCH_SIZE // 2 + border
        pixels, images = probabilities.numpy()[:, *centres].T, window.values[:, *centres].T[..., None, None]
        margins, is_valid = margins.ravel(), valid_fractions.ravel() > 0.99
    indices = np.flatnonzero(((keys := generator.random(len(margins))) <= threshold) & is_valid)
    names, coordinates = (
        np.full(len(indices), window.scene_name, object),
        locate_pixels(window.grid, *centres[:, indices]),
    )
    return Candidates(names, coordinates, margins[indices], pixels[indices], images[indices], keys[indices])
