"""The preview of reconstructed dates, and the report of pretraining on time series."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bimim.reporting.plots import plot_training_curves
from bimim.reporting.report import Section
from bimim.training.trainer import Trainer
from pretrain.report import write_run_report
from pretrain.series_model import SeriesReconstruction

_MAX_PIXEL_COUNT, _DISPLAYED_PIXEL_COUNT, _DISPLAYED_BAND_COUNT = 256, 4, 3


class SeriesPreview:
    """Some pixels of a `reconstruction`. The baseline interpolates each band linearly between its visible dates."""

    def __init__(self, reconstruction: SeriesReconstruction, bands: list[str]) -> None:
        _, *tensors, days = reconstruction
        pixels_per_sample = tensors[0][0, 0, 0].numel()
        indices = np.random.default_rng(0).permutation(len(days) * pixels_per_sample)[:_MAX_PIXEL_COUNT]
        samples, pixels = divmod(indices, pixels_per_sample)
        # Each is (pixels, dates, bands).
        self.prediction, self.target, self.is_visible, self.is_masked = (
            tensor.flatten(3).cpu().numpy()[samples, :, :, pixels] for tensor in tensors
        )
        self.bands, self.days, baseline = bands, days.cpu().numpy()[samples], np.zeros_like(self.target)
        for pixel, band in product(range(len(baseline)), range(len(bands))):
            if (is_known := self.is_visible[pixel, :, band]).any():
                known = self.days[pixel, is_known], self.target[pixel, is_known, band]
                baseline[pixel, :, band] = np.interp(self.days[pixel], *known)
        self.loss, self.baseline_loss = (
            float(np.abs(values - self.target)[self.is_masked].sum() / max(self.is_masked.sum(), 1))
            for values in (self.prediction, baseline)
        )

    def plot_series(self) -> Figure:
        """Plot a row for each of a few pixels, and a column for each of a few bands."""
        pixels = np.flatnonzero(self.is_masked.any((1, 2)))[:_DISPLAYED_PIXEL_COUNT]
        bands = np.unique(np.linspace(0, len(self.bands) - 1, _DISPLAYED_BAND_COUNT).round().astype(int))
        figure = Figure(figsize=(11, 1 + 1.7 * len(pixels)), layout="constrained")
        axes = figure.subplots(max(len(pixels), 1), len(bands), sharex=True, squeeze=False)
        for axis, (pixel, band) in zip(axes.ravel(), product(pixels, bands), strict=False):
            dates = np.nan_to_num(self.days[pixel]).astype("datetime64[D]")
            is_visible, is_masked = self.is_visible[pixel, :, band], self.is_masked[pixel, :, band]
            is_valid, target = is_visible | is_masked, self.target[pixel, :, band]
            axis.plot(dates[is_valid], self.prediction[pixel, is_valid, band], color="C0", label="reconstruction")
            axis.plot(dates[is_visible], target[is_visible], ".", color="black", label="visible")
            axis.plot(dates[is_masked], target[is_masked], "x", color="C3", label="masked")
            axis.tick_params("x", labelrotation=45)
        for axis, band in zip(axes[0], bands, strict=True):
            axis.set_title(self.bands[band])
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        return figure


def write_series_report(trainer: Trainer, metrics: dict[str, Any], preview: SeriesPreview) -> None:
    """Write report.html for the finished run of `trainer`, whose metrics.json holds `metrics`."""
    curves = plot_training_curves(trainer.history, "L1")
    sections = [
        Section("Loss", "L1 is computed on the masked, valid values, after normalisation.", figures=[curves]),
        Section("Reconstructed dates", "A row for each pixel, in normalised units.", figures=[preview.plot_series()]),
    ]
    write_run_report(trainer, metrics, sections, "Linear interpolation of the visible dates", preview.baseline_loss)
