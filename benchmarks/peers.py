"""Pretrain a peer's autoencoder in BIMIM's loop, on the same shards and crops. Studies run it by `program`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.baselines import GroupedAutoencoder, TransformersAutoencoder
from bimim.cli import run_as_program
from bimim.models.config import EncoderConfig
from bimim.options import parse
from bimim.runtime.distributed import initialize_distributed
from bimim.training.run_directory import RunDirectory
from bimim.training.task import StepContext, Task
from bimim.training.trainer import Trainer
from bimim.utils.files import write_json
from pretrain.options import PretrainOptions
from shards.chip_batch import ChipBatch
from shards.loader import ShardLoader
from shards.transforms import CROP_DRAW_COUNT, build_random_grid


@dataclass(kw_only=True)
class PeerOptions(PretrainOptions):
    peer: Literal["vitmae", "mae", "satmae"] = "vitmae"
    normalised_targets: bool = False


class PeerPretraining(Task):
    def __init__(self, options: PeerOptions, stream: ShardLoader) -> None:
        self.options, self.stream, self.evaluate_every = options, stream, options.evaluate_every
        torch.manual_seed(options.seed)
        config = EncoderConfig.create_for_size(
            options.model.name or "vit_nano", stream.input_spec, image_size=max(options.shape)
        )
        if options.peer == "vitmae":
            self.model = TransformersAutoencoder(config, options.normalised_targets)
        else:
            self.model = GroupedAutoencoder(config, options.normalised_targets, stacked=options.peer == "mae")

    def read_batch(self, step: int, sample_range: range) -> ChipBatch:
        return self.stream.read_batch(step, sample_range)

    def prepare_batch(self, batch: ChipBatch, step: StepContext) -> tuple[ChipBatch, Tensor]:
        return batch.drop_metadata(), step.draw_uniform(CROP_DRAW_COUNT)

    def augment_batch(self, prepared: tuple[ChipBatch, Tensor]) -> Tensor:
        chips, draws = prepared
        return chips.sample_views(build_random_grid(chips.sizes, self.options.shape, self.options.crop, draws))

    def compute_loss(self, inputs: Tensor, sample_range: range) -> Tensor:
        return self.model(inputs)

    def evaluate_model(self, step: int, writer: object) -> None:
        """Do nothing, since the study probes the finished encoder."""


def main(arguments: Sequence[str]) -> dict[str, Any] | None:
    options = parse(PeerOptions, ["--optimizer.name=adamw", *arguments], "pretrain", recipe="nano")
    run = RunDirectory(str(options.out))
    with initialize_distributed(options) as accelerator:
        stream = ShardLoader(options.locations, options.bands, options.batch_size, options.seed, options.stream)
        task, steps = PeerPretraining(options, stream), options.compute_step_count(len(stream))
        with closing(stream), run.acquire_run(accelerator, options, steps, {"data": stream.fingerprint}):
            trainer = Trainer(task, options, steps, accelerator, run)
            if not trainer.train_model():
                return None
            task.model.export_encoder().save_pretrained(run.model)
            write_json(run.metrics, trainer.compute_metrics())
            return trainer.compute_metrics()


if __name__ == "__main__":
    run_as_program(main)
