"""The interface between a task and the trainer.

A step has two halves. `prepare_batch` takes inputs of any shape and draws the random numbers. `compute_loss` has
fixed shapes and never synchronises with the host, so it is compiled and captured together with the optimizer.
`augment_batch` runs between them, as part of the second half for as long as the stored chips keep one shape.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.models.convnext import ConvNeXtBlock
from timm.models.eva import EvaBlock
from timm.models.resnet import BasicBlock, Bottleneck
from timm.models.swin_transformer import PatchMerging, SwinTransformerBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from bimim.models.embeddings import PatchEmbedding
from bimim.models.native import InputAdapter
from bimim.runtime.compilation import Region

_REGION_TYPES = (
    *(PatchEmbedding, Block, SwinTransformerBlock, PatchMerging),
    *(InputAdapter, EvaBlock, ConvNeXtBlock, BasicBlock, Bottleneck),
)


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])


def split_batch(batch_size: int, rank: int, rank_count: int, micro_batch_count: int) -> list[range]:
    """Return the ranges of the global batch that are the micro-batches of `rank`. Sizes differ by at most one."""
    indices = range(rank * micro_batch_count, (rank + 1) * micro_batch_count + 1)
    bounds = [batch_size * index // (rank_count * micro_batch_count) for index in indices]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def list_encoder_regions(encoder: nn.Module) -> list[Region]:
    """Return the embedding and the blocks of `encoder`, or its whole forward pass if it has neither."""
    modules = [module for module in encoder.modules() if isinstance(module, _REGION_TYPES)] or [encoder]
    return [(module, "forward") for module in modules]


class StepContext:
    """The random numbers of one micro-batch in the step `index`.

    They are drawn for the global batch and sliced to `sample_range`, so they do not depend on the number of ranks.
    What a task adds to `counts` is summed into metrics.json.
    """

    def __init__(self, seed: int, index: int, sample_range: range, batch_size: int, device: torch.device) -> None:
        self.seed, self.index, self.sample_range, self.batch_size = seed, index, sample_range, batch_size
        self.device, self.counts = device, Counter[str]()
        generator = torch.Generator(device if device.type == "cuda" else "cpu")
        self._generator = generator.manual_seed(derive_seed(seed, index))

    def select_samples(self, sample_range: range) -> "StepContext":
        """Return the context of the same step for another `sample_range`, before its first draw."""
        return StepContext(self.seed, self.index, sample_range, self.batch_size, self.device)

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return values in [0, 1) with the shape (len(sample_range), *shape)."""
        return self._draw_local_values(torch.rand, shape)

    def draw_normal(self, *shape: int) -> Tensor:
        return self._draw_local_values(torch.randn, shape)

    def _draw_local_values(self, draw_values: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        values = draw_values(self.batch_size, *shape, generator=self._generator, device=self.device)
        return values[self.sample_range.start : self.sample_range.stop]


class TensorBoardWriter(SummaryWriter):
    """Renders and encodes images on a background thread, so that a GPU does not wait for them."""

    def __init__(self, directory: Path, first_step: int) -> None:
        super().__init__(directory, purge_step=first_step)
        self._executor = ThreadPoolExecutor(1)
        self._pending_images: Future[None] | None = None

    def add_drawn_images(self, prefix: str, render_images: Callable[[], dict[str, np.ndarray]], step: int) -> None:
        """Log the images (H, W, 3) that `render_images` returns by name."""

        def write_images() -> None:
            for name, image in render_images().items():
                self.add_image(f"{prefix}/{name}", image, step, dataformats="HWC")

        if self._pending_images:
            self._pending_images.result()
        self._pending_images = self._executor.submit(write_images)

    def close(self) -> None:
        self._executor.shutdown()
        super().close()
        if self._pending_images:
            self._pending_images.result()


class Task(ABC):
    """A model with its batches, loss and evaluation."""

    model: Any  # an nn.Module with an `encoder`
    evaluate_every: int
    patience: int | None = None  # evaluations without improvement after which the run stops

    def move_to_device(self, device: torch.device) -> None:
        """Move the model, and every other tensor that a step uses, to `device`."""
        self.model.to(device)

    def list_regions(self) -> list[Region]:
        """Return the methods to compile. None of them calls another."""
        return [(self, "augment_batch"), *list_encoder_regions(self.model.encoder)]

    @abstractmethod
    def read_batch(self, step: int, sample_range: range) -> Any:
        """Return `sample_range` of the global batch of `step` as nested host tensors. Reader threads call this."""

    @abstractmethod
    def prepare_batch(self, batch: Any, step: StepContext) -> Any:
        """Return `batch`, which is on the device, with the random numbers of `step`, as nested tensors."""

    @abstractmethod
    def augment_batch(self, prepared: Any) -> Any:
        """Return the inputs of `compute_loss`, whose shapes are the same in every step."""

    def precompute_batch_context(self, inputs: list[Any], micro_batches: list[range]) -> None:  # noqa: B027
        """With accumulation, process all micro-batches first, for a loss that compares samples with each other."""

    @abstractmethod
    def compute_loss(self, inputs: Any, sample_range: range) -> Tensor:
        """Return the mean loss of the micro-batch that holds `sample_range` of the global batch."""

    @abstractmethod
    def evaluate_model(self, step: int, writer: TensorBoardWriter | None) -> float | None:
        """Evaluate on every rank; only rank 0 has a `writer`. The run keeps the weights with the highest result."""
