"""Attribution figures: fusion weights or band occlusion, the wavelet network's spatial gate, and Grad-CAM."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from bimim.bands import describe_band, group_by_source
from bimim.models.encoders import SpectralEncoder
from bimim.models.native import NativeEncoder
from bimim.reporting import plots
from bimim.reporting.report import Section
from finetune.evaluation.evaluator import ChipEvaluator, is_labelled
from finetune.models.networks.wavelet import WaveletNet
from finetune.models.task_models import Segmenter, TaskModel
from shards.tables import write_table

_MAX_PLOTTED_CLASSES, _MAX_PLOTTED_BANDS = 10, 13
_GRAD_CAM_TEXT = "Bright where the image is evidence for the class named above it."


def build_encoder_sections(model: Any, evaluator: ChipEvaluator, indices: np.ndarray, directory: Path) -> list[Section]:
    """Plot the fusion weights, and Grad-CAM if `model` has a head. The mean weights are written to `directory` too."""
    encoder, dataset, bands = model.encoder, evaluator.dataset, model.bands
    class_indices, images, composites, titles = _select_class_examples(model, evaluator, indices)
    is_present = dataset.counts[indices].any(0)
    weights = _average_fusion_weights(encoder, evaluator, indices, model.config.image_size)[is_present]
    names = np.array(dataset.classes.names)[is_present].tolist()
    _write_band_table(directory / "fusion_weights.csv", names, bands, weights)
    text = (
        "Each band's mean weight in a location's token, in percent. With the see-gain embedding a band also acts "
        "through its gains, so equal weights do not imply equal influence."
    )
    figure = plots.plot_heatmap(weights, names, bands, "class", "band", digits=1)
    sections = [Section("Fusion weights", text, figures=[figure])]

    maps = 100 * _compute_fusion_maps(encoder, images).numpy()
    scale = Normalize(0, np.percentile(maps, 99.5))
    band_indices = np.sort(np.argsort(-maps.mean((0, 2, 3)))[:_MAX_PLOTTED_BANDS])
    rows = {bands[index]: [plots.colorize_values(values, scale) for values in maps[:, index]] for index in band_indices}
    figure = plots.plot_image_grid({"image": composites} | rows, titles, cell_inches=1.0)
    plots.add_colorbar(figure, scale)
    sections.append(Section("Band weights", "The same weights at each location of one chip a class.", figures=[figure]))
    return sections + _build_grad_cam_sections(model, class_indices, images, composites, titles)


def build_native_sections(model: Any, evaluator: ChipEvaluator, indices: np.ndarray, directory: Path) -> list[Section]:
    """Plot the effect of occluding each band, and Grad-CAM if `model` has a head. The former is also written as CSV."""
    class_indices, images, composites, titles = _select_class_examples(model, evaluator, indices)
    compute_features, distances = evaluator.runtime.wrap_function(model.encoder.compute_pooled_features), []
    features = compute_features(images)
    for index in range(len(model.bands)):
        occluded_features = compute_features(images.index_fill(1, torch.tensor(index), torch.nan))
        distances.append((occluded_features - features).norm(dim=1) / features.norm(dim=1))
    changes = 100 * torch.stack(distances, 1).cpu().numpy()
    names = [evaluator.dataset.classes.names[index] for index in class_indices]
    _write_band_table(directory / "band_occlusion.csv", names, model.bands, changes)
    text = (
        "The change of the pooled features when a band is set to nodata, in percent of their norm, on one chip a class."
    )
    figure = plots.plot_heatmap(changes, names, model.bands, "class", "band", digits=1)
    sections = [Section("Band occlusion", text, figures=[figure])]
    return sections + _build_grad_cam_sections(model, class_indices, images, composites, titles)


def _write_band_table(path: Path, class_names: list[str], bands: list[str], values: np.ndarray) -> None:
    rows = zip(class_names, values.tolist(), strict=True)
    write_table(path, ["class", *bands], [[name, *(round(value, 2) for value in row)] for name, row in rows])


def _build_grad_cam_sections(
    model: Any, class_indices: np.ndarray, images: Tensor, composites: list[np.ndarray], titles: list[str]
) -> list[Section]:
    if not isinstance(model, TaskModel):
        return []
    heatmaps = [compute_grad_cam(model, *pair) for pair in zip(images, class_indices, strict=True)]
    figure = _plot_overlays(composites, {"Grad-CAM": heatmaps}, titles, cell_inches=1.1)
    return [Section("Grad-CAM", _GRAD_CAM_TEXT, figures=[figure])]


def build_wavelet_sections(model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray) -> list[Section]:
    """Plot the spatial gate, and Grad-CAM with each source alone and with both."""
    class_indices, images, composites, titles = _select_class_examples(model, evaluator, indices)
    sources, inputs, sections = group_by_source(model.bands), {"Grad-CAM": images}, []
    if model.encoder.options.attention != "none":
        gates = {"gate": [_compute_spatial_gate(model, image) for image in images]}
        text = "Bright where the spatial gate of the first block is highest."
        sections.append(Section("Spatial gate", text, figures=[_plot_overlays(composites, gates, titles)]))
    if len(sources) > 1:
        second_name = "radar" if describe_band(model.bands[sources[1][0]]).is_radar else "second source"
        masked_bands = {"optical only": sources[1], f"{second_name} only": sources[0]}
        inputs = {name: images.index_fill(1, torch.tensor(bands), torch.nan) for name, bands in masked_bands.items()}
        inputs["both"] = images
    heatmaps = {
        name: [compute_grad_cam(model, *pair) for pair in zip(batch, class_indices, strict=True)]
        for name, batch in inputs.items()
    }
    text = f"{_GRAD_CAM_TEXT} An omitted source is set to its mean."
    return [*sections, Section("Grad-CAM", text, figures=[_plot_overlays(composites, heatmaps, titles)])]


def compute_grad_cam(model: TaskModel, image: Tensor, class_index: int) -> np.ndarray:
    """Return the last block's evidence for `class_index` in `image` (C, H, W), as (H, W) from 0 to 1."""
    encoder, captured = model.encoder, []
    if is_convolutional := isinstance(encoder, WaveletNet):
        layer = encoder.deep[2]
    elif isinstance(encoder, NativeEncoder):
        layer, is_convolutional = encoder.get_attribution_layer(), not encoder.config.has_tokens
    else:
        layer = (encoder.layers[-1] if encoder.config.window else encoder).blocks[-1].norm1
    with torch.enable_grad(), layer.register_forward_hook(lambda _, __, output: captured.append(output)):
        outputs = model(image[None].to(next(model.parameters()).device))
        centred_outputs = outputs - outputs.mean(1) * (outputs.shape[1] > 1)
        (gradients,) = torch.autograd.grad(centred_outputs[:, class_index].sum(), captured[-1])
    features, gradients = (_move_channels_last(encoder, tensor.detach()) for tensor in (captured[-1], gradients))
    evidence = (features * gradients.flatten(1, -2).mean(1)).sum(-1)
    # A normalised token's evidence has no true zero, and could be negative throughout the image.
    evidence = (evidence if is_convolutional else evidence - evidence.mean()).relu()
    if evidence.ndim == 2:
        size = math.isqrt(evidence.shape[1])  # inputs are square
        evidence = evidence[:, -(size**2) :].view(1, size, size)
    padded_shape = [*image.shape[1:]]
    if isinstance(encoder, NativeEncoder):
        stride = model.pyramid.strides[-1] if isinstance(model, Segmenter) else encoder.config.stride
        padded_shape = [size + -size % stride for size in padded_shape]
    heatmap = F.interpolate(evidence[None], padded_shape, mode="bilinear")[0, 0, : image.shape[1], : image.shape[2]]
    return (heatmap / heatmap.max().clamp(min=1e-12)).cpu().numpy()


def _move_channels_last(encoder: Any, features: Tensor) -> Tensor:
    if isinstance(encoder, NativeEncoder):
        return encoder.convert_to_map(features)
    return features.movedim(1, -1) if isinstance(encoder, WaveletNet) else features


def _compute_spatial_gate(model: TaskModel, image: Tensor) -> np.ndarray:
    """Return the wavelet network's first spatial gate, as (H, W) stretched from 0 to 1."""
    captured, layer = [], model.encoder.trunk[1].attention.spatial
    with torch.no_grad(), layer.register_forward_hook(lambda _, __, output: captured.append(output)):
        model(image[None].to(next(model.parameters()).device))
    gate = F.interpolate(captured[0], image.shape[1:], mode="bilinear")[0, 0]
    return ((gate - gate.min()) / (gate.max() - gate.min()).clamp(min=1e-12)).cpu().numpy()


def _compute_fusion_maps(encoder: SpectralEncoder, images: Tensor) -> Tensor:
    """Return each band's weight at each pixel, as (B, C, H, W)."""
    with torch.no_grad():
        weights = encoder.patch_embed.compute_fusion_map(images.to(encoder.norm.weight.device)).cpu()
    size = encoder.config.patch_size
    return weights.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., : images.shape[2], : images.shape[3]]


def _average_fusion_weights(
    encoder: SpectralEncoder, evaluator: ChipEvaluator, indices: np.ndarray, size: int
) -> np.ndarray:
    """Return (classes, C) in percent: the mean over each class's chips or, with masks, over its pixels."""
    dataset = evaluator.dataset
    sums = torch.zeros(len(dataset.classes), len(dataset.bands), dtype=torch.float64)
    for batch in evaluator.list_batches(indices):
        if dataset.is_dense:
            images, targets = dataset.read_dense_batch(batch)
            weights, mask = _compute_fusion_maps(encoder, images).permute(0, 2, 3, 1), is_labelled(targets)
            # Continuous targets have one class, to which the clamp maps them all.
            sums.index_add_(0, targets[mask].clamp(0, len(sums) - 1).long(), weights[mask].double())
        else:
            weights = _compute_fusion_maps(encoder, evaluator.read_images(batch, size)).mean((2, 3))
            sums += torch.from_numpy(dataset.counts[batch]).double().T @ weights.double()
    return (100 * sums / sums.sum(1, keepdim=True)).numpy()


def _select_class_examples(
    model: Any, evaluator: ChipEvaluator, indices: np.ndarray
) -> tuple[np.ndarray, Tensor, list[np.ndarray], list[str]]:
    """Return the first classes in the chips `indices`, and for each a model input, its RGB composite and a title."""
    dataset, size, counts = evaluator.dataset, model.config.image_size, evaluator.dataset.counts[indices]
    class_indices = np.flatnonzero(counts.any(0))[:_MAX_PLOTTED_CLASSES]
    # A mask of only one class is uninformative, so a chip is preferred in which the class covers half the pixels.
    priorities = counts * (counts.sum(1, keepdims=True) - counts + 1.0) if dataset.is_dense else counts

    def read_example(class_index: int) -> Tensor:
        batch = indices[[priorities[:, class_index].argmax()]]
        if not dataset.is_dense:
            return evaluator.read_images(batch, size)[0].cpu()
        anchors, shape = dataset.get_anchors(batch[0], class_index), np.array(dataset.chips[batch[0]].shape)
        centre = np.array(divmod(int(anchors[len(anchors) // 2]), shape[1]))
        top, left = np.maximum(np.minimum(centre - size // 2, shape - size), 0)
        window = dataset.read_dense_batch(batch)[0][0, :, top : top + size, left : left + size]
        return F.pad(window, (0, size - window.shape[2], 0, size - window.shape[1]), value=torch.nan)

    images = torch.stack([*map(read_example, class_indices)])
    titles = [plots.truncate_label(dataset.classes.names[index], 16) for index in class_indices]
    return class_indices, images, plots.render_composites([*images.numpy()], model.bands), titles


def _plot_overlays(images: list[np.ndarray], heatmaps: dict, titles: list[str], cell_inches: float = 1.7) -> Figure:
    """Plot a row of `images`, and below it one row of overlays for each entry of `heatmaps`."""
    rows = {name: plots.overlay_heatmaps(images, row) for name, row in heatmaps.items()}
    return plots.plot_image_grid({"image": images} | rows, titles, cell_inches=cell_inches)
