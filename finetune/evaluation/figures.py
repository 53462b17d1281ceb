"""Labels beside a model's predictions, for the report."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from bimim.dates import split_channels
from bimim.reporting import plots
from bimim.reporting.colors import assign_class_colors, convert_to_rgb, find_composites
from bimim.reporting.report import Section
from finetune.data.pixel_dataset import PixelDataset
from finetune.data.records import TRAIN
from finetune.data.splits import Split
from finetune.evaluation.evaluator import ChipEvaluator, EvaluationResult
from finetune.evaluation.explanation import build_wavelet_sections
from finetune.models.networks.wavelet import WaveletNet
from finetune.models.task_models import TaskModel

ExamplePlotter = Callable[[TaskModel, ChipEvaluator, np.ndarray], Figure]  # the array holds chip indices
_EXAMPLE_COUNT, _MAX_TITLE_CLASSES, _MAX_SCENE_COUNT = 7, 4, 3
_MAX_MAP_SIZE = 240  # no more cells than the panel has pixels, or single labels would vanish


def build_example_sections(
    model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray, result: EvaluationResult, plot: ExamplePlotter
) -> list[Section]:
    """Plot evenly spaced chips of `indices`, and those with the largest errors in `result`."""
    spaced = np.unique(np.linspace(0, len(indices) - 1, _EXAMPLE_COUNT).astype(int))
    errors = result.sample_values
    worst = np.argsort(-errors, kind="stable")[:_EXAMPLE_COUNT]
    selections = [
        ("Sample predictions", "Chips evenly spaced over the evaluated split. In masks, white is unlabelled.", spaced),
        ("The worst mistakes", "The largest errors, or the most confident wrong classes.", worst[errors[worst] != 0]),
    ]
    sections = [
        Section(title, text, figures=[plot(model, evaluator, indices[positions])])
        for title, text, positions in selections
        if len(positions)
    ]
    if isinstance(model.encoder, WaveletNet):
        sections += build_wavelet_sections(model, evaluator, indices)
    return sections


def plot_chip_classes(model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray) -> Figure:
    """Plot each chip below its labels and its predicted classes."""
    task, names, titles = evaluator.task, np.array(model.config.classes), []
    outputs = evaluator.build_predictor(model)[0](indices)[1]
    for index, probabilities in zip(indices, task.compute_probabilities(outputs).cpu().numpy(), strict=True):
        labels = [plots.truncate_label(name, 20) for name in names[evaluator.dataset.counts[index] > 0]]
        selected = task.select_classes(probabilities)[:_MAX_TITLE_CLASSES]
        predicted = [f"{plots.truncate_label(names[column], 15)} {probabilities[column]:.0%}" for column in selected]
        titles.append("\n".join(labels[:_MAX_TITLE_CLASSES]) + "\n→ " + "\n".join(predicted))
    chips = evaluator.read_images(indices, model.config.chip_size).cpu().numpy()
    images = plots.render_composites([*chips], model.bands)
    figure = plots.plot_image_grid({"label → model": images}, titles, cell_inches=1.4)
    figure.set_figheight(figure.get_figheight() + 0.14 * max(title.count("\n") for title in titles))
    return figure


def plot_class_masks(model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray) -> Figure:
    """Plot each chip with its labelled and its predicted classes."""
    (masks, values), colors = _predict_masks(model, evaluator, indices), assign_class_colors(model.config.classes)
    figure = _plot_masks(evaluator, indices, [plots.colorize_classes(mask, colors) for mask in masks])
    plots.add_legend(figure, model.config.classes, np.unique(values[values >= 0]))
    return figure


def plot_value_masks(model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray) -> Figure:
    """Plot each chip with its labelled and its predicted values, on one colour scale."""
    masks, values = _predict_masks(model, evaluator, indices)
    scale = Normalize(*np.nanpercentile(values, [1, 99]))
    figure = _plot_masks(evaluator, indices, [plots.colorize_values(mask, scale) for mask in masks])
    plots.add_colorbar(figure, scale)
    return figure


def _predict_masks(
    model: TaskModel, evaluator: ChipEvaluator, indices: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each chip's targets followed by its predictions, and the values of all of them in one vector."""
    predict_batch, step, masks = evaluator.build_predictor(model)[0], evaluator.dataset.options.label_step, []
    for index in indices:
        (targets, outputs), (top, left) = predict_batch(index[None]), evaluator.dataset.chips[index].corner
        # Subsampled labels are drawn as squares, since single pixels would be invisible on white.
        masks.append(targets[0].numpy()[-top % step :: step, -left % step :: step])
        masks.append(evaluator.task.decode_outputs(outputs)[0].cpu().numpy())
    return masks, np.concatenate(masks, axis=None)


def _plot_masks(evaluator: ChipEvaluator, indices: np.ndarray, masks: list[np.ndarray]) -> Figure:
    """`masks` are those of `_predict_masks`, as RGB."""
    dataset = evaluator.dataset
    chips = [dataset.read_dense_batch([index])[0][0].numpy() for index in indices]
    bands, layout, _ = split_channels(dataset.bands)
    rows = {"before" if layout else "image": plots.render_composites(chips, bands)}
    if layout:
        rows["after"] = plots.render_composites([chip[len(bands) :] for chip in chips], bands)
    titles = [plots.truncate_label(Path(dataset.chips[index].name.replace(".tif", "")).name, 19) for index in indices]
    return plots.plot_image_grid(rows | {"labels": masks[::2], "model": masks[1::2]}, titles, cell_inches=1.4)


def build_scene_section(dataset: PixelDataset, split: Split, predictions: np.ndarray) -> Section:
    """Map the labels and the `predictions` for `split.evaluation_indices`, in the scenes that have the most of them."""
    scene_indices, counts = np.unique(dataset.scene_indices[split.evaluation_indices], return_counts=True)
    scene_indices = scene_indices[np.argsort(-counts)[:_MAX_SCENE_COUNT]]
    figures = [_plot_scene(dataset, index, split, predictions) for index in scene_indices]
    return Section("Class maps", "White is unlabelled, or in another split.", figures=figures)


def _plot_scene(dataset: PixelDataset, scene_index: int, split: Split, predictions: np.ndarray) -> Figure:
    chips = list(dataset.iterate_scene_chips(scene_index))
    origin = np.min([corner for corner, _ in chips], 0)
    extent = np.max([np.add(corner, image.shape[:2]) for corner, image in chips], 0) - origin
    step = max(-(-extent.max() // _MAX_MAP_SIZE), dataset.options.label_step)
    shape, band_indices = -(-extent // step), next(iter(find_composites(dataset.bands).values()))
    mosaic = np.full((*shape, 3), np.nan, np.float32)
    for corner, image in chips:
        (top, left), tile = (corner - origin) // step, image[::step, ::step][..., band_indices]
        mosaic[top : top + len(tile), left : left + tile.shape[1]] = tile[: shape[0] - top, : shape[1] - left]

    def render_classes(indices: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        is_in_scene, class_map = dataset.scene_indices[indices] == scene_index, np.full(shape, -1)
        class_map[*((dataset.positions[indices[is_in_scene]] - origin) // step).T] = class_indices[is_in_scene]
        return plots.colorize_classes(class_map, assign_class_colors(dataset.classes.names))

    scene_name = plots.truncate_label(dataset.scene_names[scene_index].rpartition("/")[2], 34)
    panels = {
        scene_name: convert_to_rgb(mosaic.transpose(2, 0, 1)),
        "training labels": render_classes(split[TRAIN], dataset.labels[split[TRAIN]]),
        "evaluated labels": render_classes(split.evaluation_indices, dataset.labels[split.evaluation_indices]),
        "model": render_classes(split.evaluation_indices, predictions),
    }
    figure = plots.plot_image_grid({"": [*panels.values()]}, [*panels], cell_inches=2.5)
    plots.add_legend(figure, dataset.classes.names, np.unique(dataset.labels[dataset.scene_indices == scene_index]))
    return figure
