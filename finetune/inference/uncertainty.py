"""The rasters that tell how far to trust a map: the confidence of its class, and where the imagery is novel."""

from dataclasses import replace

import torch
from torch import Tensor

from bimim.errors import UserError
from bimim.runtime.inference import InferenceRuntime, TensorFunction
from finetune.inference.scene_predictor import ImageProduct
from finetune.inference.writers import MapProduct, RasterLayout
from finetune.models.task_models import TaskModel
from shards.reading.grid import reflect_indices

_NOVELTY_CLASSES = {0: "like training", 1: "unlike training"}
_CHIP_BATCH_SIZE = 32


def build_confidence_product() -> MapProduct:
    def compute_percentages(logits: Tensor) -> Tensor:
        return (100 / (logits - logits.amax(0)).exp().sum(0, keepdim=True)).round().to(torch.uint8)

    return MapProduct("_confidence", RasterLayout("uint8", 255, ["confidence"], scale=0.01), compute_percentages)


def build_novelty_function(model: TaskModel, model_name: str) -> TensorFunction:
    """Return a function from raw images (B, C, H, W) to a mask (B, H, W), or (B, 1, 1) for chips. 1 is novel."""
    if not (domain := model.domain):
        raise UserError(
            f"{model_name} has no summary of its training imagery, which --novelty needs. Fine-tune it anew."
        )

    def mark_novel_samples(images: Tensor) -> Tensor:
        return domain.measure_novelty(model.compute_domain_inputs(images)) > 1

    return mark_novel_samples


def build_novelty_product(mark_novel_samples: TensorFunction, runtime: InferenceRuntime, cell_size: int) -> MapProduct:
    run_function = replace(runtime, precision="fp32").wrap_function(mark_novel_samples)

    def mark_novel_cells(pixels: Tensor) -> Tensor:
        if cell_size == 1:
            return run_function(pixels[None]).to(torch.uint8)
        rows, columns = (reflect_indices(0, size + -size % cell_size, size) for size in pixels.shape[1:])
        cells = pixels[:, rows][:, :, columns].unfold(1, cell_size, cell_size).unfold(2, cell_size, cell_size)
        batches = cells.movedim(0, 2).flatten(0, 1).split(_CHIP_BATCH_SIZE)
        return torch.cat([*map(run_function, batches)]).view(1, *cells.shape[1:3]).to(torch.uint8)

    return ImageProduct("_novelty", RasterLayout("uint8", 255, ["novelty"], _NOVELTY_CLASSES), mark_novel_cells)
