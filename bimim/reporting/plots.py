"""Figures of training curves, matrices, images and labels. None uses pyplot or changes matplotlib's settings."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bimim.reporting.colors import assign_class_colors, compute_stretch_limits, convert_to_rgb, find_composites

_PRIMARY_COLOR, _LIGHT_COLOR, _ACCENT_COLOR = "#1f5f8b", "#b9d3e6", "#c8553d"
_IMAGE_GAP_INCHES = 0.06
_MAX_LEGEND_ENTRIES = 40
_WHITE = 255


def truncate_label(label: str, length: int = 26) -> str:
    return label if len(label) <= length else label[: length - 1] + "…"


def plot_training_curves(history: Any, loss_name: str, metric_name: str = "") -> Figure:
    """Plot the losses of a trainer's `history` with their moving average, and its validation metric if it has one."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes, losses = figure.subplots(1, 1 + bool(history.validation), squeeze=False)[0], np.array(history.losses)
    steps = np.flatnonzero(np.isfinite(losses))
    window_size = len(steps) // 30
    color = _LIGHT_COLOR if window_size > 1 else _PRIMARY_COLOR
    axes[0].plot(steps + 1, losses[steps], color=color, linewidth=0.8, marker="." * (not window_size))
    if window_size > 1:
        totals = np.cumsum(losses[steps], dtype=np.float64)
        averages = (totals[window_size:] - totals[:-window_size]) / window_size
        axes[0].plot(steps[window_size:] + 1 - window_size / 2, averages, color=_PRIMARY_COLOR)
    axes[0].set(xlabel="step", ylabel=loss_name, ylim=(0, None))
    if history.validation:
        axes[1].plot(*zip(*history.validation, strict=True), color=_PRIMARY_COLOR, marker=".")
        axes[1].axvline(history.best_step, color=_ACCENT_COLOR, linestyle=":", label="weights kept")
        axes[1].set(xlabel="step", ylabel=metric_name)
        axes[1].legend(frameon=False)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure


def plot_reliability(confidences: list[float], accuracies: list[float], fractions: list[float]) -> Figure:
    """Plot each bin's accuracy against its mean confidence, with a marker whose area is its fraction of the labels."""
    figure = Figure(figsize=(4.2, 4), layout="constrained")
    axis = figure.subplots(subplot_kw={"xlabel": "confidence", "ylabel": "fraction correct", "aspect": 1})
    axis.plot([0, 1], [0, 1], color=_LIGHT_COLOR, zorder=0)
    axis.scatter(confidences, accuracies, 4 + 500 * np.array(fractions), _PRIMARY_COLOR, linewidths=0, clip_on=False)
    axis.spines[["top", "right"]].set_visible(False)
    return figure


def plot_image_grid(
    rows: dict[str, list[np.ndarray]], titles: list[str] | None = None, cell_inches: float = 1.25
) -> Figure:
    """Plot labelled `rows` of images below the column `titles`. All share one axis, since axes are slow to draw."""
    aspect_ratio = max(image.shape[0] / image.shape[1] for images in rows.values() for image in images)
    column_count, height = max(map(len, rows.values())), float(np.clip(aspect_ratio, 0.25, 1))  # a cell's width is 1
    figure = Figure((cell_inches * column_count + 0.3, cell_inches * height * len(rows) + 0.3), layout="constrained")
    axis = figure.subplots(subplot_kw={"frame_on": False})
    for row, images in enumerate(rows.values()):
        for column, image in enumerate(images):
            shape = np.array(image.shape[:2])
            half_height, half_width = shape * min((np.array([height, 1]) - _IMAGE_GAP_INCHES / cell_inches) / shape) / 2
            extent = (column - half_width, column + half_width, row * height + half_height, row * height - half_height)
            axis.imshow(image, extent=extent, interpolation="nearest")
    axis.set(xlim=(-0.5, column_count - 0.5), ylim=((len(rows) - 0.5) * height, -height / 2))
    axis.tick_params(length=0, pad=1, labeltop=True, labelbottom=False)
    axis.set_xticks(range(len(titles or [])), titles or [], fontsize=8)
    axis.set_yticks(np.arange(len(rows)) * height, [*rows], fontsize=9, rotation=90, va="center")
    return figure


def plot_heatmap(
    values: np.ndarray, rows: list[str], columns: list[str], ylabel: str, xlabel: str, digits: int = 0
) -> Figure:
    """Plot the matrix `values` with named `rows` and `columns`. Up to 24 x 24, cells show `digits` decimal places."""
    cell_inches = min(0.45, 9 / max(len(rows), len(columns)))
    figure = Figure((cell_inches * len(columns) + 2.6, cell_inches * len(rows) + 1.8), layout="constrained")
    axis, font_size = figure.subplots(subplot_kw={"xlabel": xlabel, "ylabel": ylabel}), min(9, cell_inches * 45)
    axis.imshow(values, cmap="Blues", vmin=0)
    column_labels = [*map(truncate_label, columns)]
    axis.set_xticks(range(len(columns)), column_labels, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
    axis.set_yticks(range(len(rows)), [*map(truncate_label, rows)], size=font_size)
    if max(values.shape) <= 24:
        for (row, column), value in np.ndenumerate(values):
            if value >= 0.5 / 10**digits:
                color = "white" if value > 0.6 * np.nanmax(values) else "black"
                axis.text(column, row, f"{value:.{digits}f}", ha="center", va="center", color=color, fontsize=8)
    return figure


def render_composites(images: list[np.ndarray], bands: list[str]) -> list[np.ndarray]:
    """Convert `images` (C, H, W) to RGB with one shared contrast stretch, so that a dark chip stays dark."""
    channels = next(iter(find_composites(bands).values()))
    limits = compute_stretch_limits(np.concatenate([image[channels].reshape(3, 1, -1) for image in images], 2))
    return [convert_to_rgb(image[channels], limits) for image in images]


def colorize_classes(class_indices: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Map `class_indices` to RGB bytes. Negative indices are white."""
    return np.where(class_indices[..., None] >= 0, colors[class_indices], _WHITE).astype(np.uint8)


def colorize_values(values: np.ndarray, norm: Normalize, colormap: str = "viridis") -> np.ndarray:
    """Map `values` to RGB bytes. Non-finite values are white."""
    return np.where(np.isfinite(values)[..., None], colormaps[colormap](norm(values), bytes=True)[..., :3], _WHITE)


def overlay_heatmaps(images: list[np.ndarray], heatmaps: list[np.ndarray]) -> list[np.ndarray]:
    """Blend each RGB image with its heatmap, whose values are in [0, 1]."""
    overlays = (colorize_values(heatmap, Normalize(0, 1), "inferno") for heatmap in heatmaps)
    return [(0.4 * image + 0.6 * overlay).astype(np.uint8) for image, overlay in zip(images, overlays, strict=True)]


def add_legend(figure: Figure, class_names: list[str], class_indices: np.ndarray) -> None:
    """Extend `figure` downwards by a legend of the classes `class_indices`."""
    colors, indices = assign_class_colors(class_names), class_indices[:_MAX_LEGEND_ENTRIES]
    patches = [Patch(facecolor=colors[index] / 255, edgecolor="grey") for index in indices]
    labels = [
        " " + truncate_label(class_names[index]) for index in indices
    ]  # matplotlib omits labels that start with _
    column_count = max(int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, labels), default=0))), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(patches) // column_count) + 0.1)
    figure.legend(patches, labels, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9)


def add_colorbar(figure: Figure, norm: Normalize, colormap: str = "viridis") -> None:
    figure.colorbar(ScalarMappable(norm, colormap), ax=figure.axes, shrink=0.7)
