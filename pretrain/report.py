"""The preview of masks and reconstructions, and the report of a pretraining run."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bimim.models.autoencoder import MaskDraws, MaskedAutoencoder, compute_masked_l1
from bimim.reporting.colors import compute_stretch_limits, convert_to_rgb, find_composites
from bimim.reporting.plots import plot_image_grid, plot_training_curves
from bimim.reporting.report import Section, write_report
from bimim.training.trainer import Trainer

ImageGrid = dict[str, list[np.ndarray]]  # a row of RGB images for each stage
_DISPLAYED_CHIP_COUNT, _MAX_DISPLAYED_BANDS, _MASK_COLOR = 8, 13, (222, 170, 160)


class Preview:
    """The reconstruction of `raw` (B, C, H, W). The baseline fills each band with the mean of its visible pixels."""

    def __init__(self, model: MaskedAutoencoder, raw: Tensor, draws: MaskDraws) -> None:
        loss, prediction, is_masked, _, target, _ = MaskedAutoencoder.forward(model, raw, draws)
        is_valid = raw.isfinite()
        is_visible = is_valid & ~is_masked
        mean = (target * is_visible).sum((2, 3), keepdim=True) / is_visible.sum((2, 3), keepdim=True).clamp(min=1)
        self.bands, self.loss = model.encoder.bands, loss.item()
        self.baseline_loss = compute_masked_l1(mean.expand_as(target), target, is_masked & is_valid).item()

        def convert_to_raw(pixels: Tensor, is_displayed: Tensor) -> np.ndarray:
            values = model.encoder.patch_embed.normalise.denormalize_pixels(pixels)
            return torch.where(is_displayed, values, torch.nan)[:_DISPLAYED_CHIP_COUNT].cpu().numpy()

        self.stages = {
            "input": convert_to_raw(target, is_valid),
            "masked": convert_to_raw(target, is_visible),
            "reconstruction": convert_to_raw(torch.where(is_masked, prediction, target), is_valid),
        }

    def render_composites(self) -> dict[str, ImageGrid]:
        """Return a grid for each colour composite. All stages use the input's stretch, so colour errors are visible."""
        grids = {}
        for title, band_indices in find_composites(self.bands).items():
            limits = compute_stretch_limits(self.stages["input"][:, band_indices])
            grids[title] = {
                stage: [convert_to_rgb(image[band_indices], limits) for image in images]
                for stage, images in self.stages.items()
            }
        return grids

    def render_bands(self) -> tuple[list[str], ImageGrid]:
        """Return band names, and those bands of the chip with the highest contrast, with masked pixels in red."""
        chip_index = np.nan_to_num(np.diff(self.stages["input"])).std((1, 2, 3)).argmax()
        band_indices = np.unique(np.linspace(0, len(self.bands) - 1, _MAX_DISPLAYED_BANDS).round().astype(int))
        grid: ImageGrid = {stage: [] for stage in self.stages}
        for band_index in band_indices:
            limits = compute_stretch_limits(self.stages["input"][chip_index, [band_index] * 3])
            for stage, images in self.stages.items():
                grid[stage].append(convert_to_rgb(images[chip_index, [band_index] * 3], limits))
            grid["masked"][-1][np.isnan(self.stages["masked"][chip_index, band_index])] = _MASK_COLOR
        return [self.bands[band_index] for band_index in band_indices], grid

    def render_mosaics(self) -> dict[str, np.ndarray]:
        """Return each grid as one image, for TensorBoard."""
        mosaics, border = {}, ((1, 1), (1, 1), (0, 0))
        for title, grid in (self.render_composites() | {"bands": self.render_bands()[1]}).items():
            rows = [np.hstack([np.pad(image, border, constant_values=255) for image in row]) for row in grid.values()]
            mosaics[title.replace(" ", "_")] = np.vstack(rows)
        return mosaics


def write_pretraining_report(trainer: Trainer, metrics: dict[str, Any], preview: Preview, loss_name: str) -> None:
    """Write report.html for the finished run of `trainer`, whose metrics.json holds `metrics`."""
    curves = plot_training_curves(trainer.history, loss_name)
    sections = [Section("Loss", "L1 is computed on masked, valid pixels, which lie in [-1, 1].", figures=[curves])]
    caption = "Grey is masked in all three bands, and a tint in some. Visible pixels are copied into the last row."
    for title, grid in preview.render_composites().items():
        sections.append(Section(f"Reconstructions: {title}", caption, figures=[plot_image_grid(grid)]))
    band_names, band_grid = preview.render_bands()
    figure = plot_image_grid(band_grid, band_names, 1.05)
    sections.append(Section("Each band's mask", "One chip. Red is masked.", figures=[figure]))
    baseline_name = "Filling each band with the mean of its visible pixels"
    write_run_report(trainer, metrics, sections, baseline_name, preview.baseline_loss)


def write_run_report(
    trainer: Trainer, metrics: dict[str, Any], sections: list[Section], baseline_name: str, baseline_loss: float
) -> None:
    """Write `sections` with the headline, the bands and the settings that every pretraining report has."""
    run, config = trainer.run, trainer.task.model.encoder.config
    headline = {
        "Loss, first to last": f"{metrics['loss_first']:.3f} → {metrics['loss_last']:.3f}",
        "Steps": f"{metrics['steps']:,}",
        "Images seen": f"{metrics['samples_seen']:,}",
        "Images per second": f"{metrics['images_per_second'] or 0:,.1f}",
        "Ranks": str(metrics["world_size"]),
        "Skipped updates": str(metrics["skipped_steps"]),
    }
    if "knn" in metrics:
        results = [(metrics[name], metrics["intervals"][name]) for name in ("knn", "linear")]
        results.append(tuple(metrics[name]["logistic_regression"]["oa"] for name in ("floors", "floor_intervals")))
        texts = (f"{accuracy:.1f} ({low:.1f} to {high:.1f})" for accuracy, (low, high) in results)
        headline["Probe OA: kNN, linear, baseline"] = ", ".join(texts)
    verb = "beats" if metrics["preview_l1"] < baseline_loss else "does not yet beat"
    comparison = (
        f"On the run's first chips the model's L1 is {metrics['preview_l1']:.3f}. {baseline_name} gives "
        f"{baseline_loss:.3f}, so the model {verb} that baseline."
    )
    statistics = zip(config.input.bands, config.input.units, config.input.mean, config.input.std, strict=True)
    band_rows = [[band, units, f"{mean:.5g}", f"{std:.5g}"] for band, units, mean, std in statistics]
    sections = [
        *sections,
        Section("Bands", table=[["Band", "Units", "Mean", "Standard deviation"], *band_rows]),
        Section("Settings", listing=run.config.read_text(encoding="utf-8")),
    ]
    write_report(run.report, f"Pretraining {config.name}: {run.path.name}", headline, sections, comparison)
