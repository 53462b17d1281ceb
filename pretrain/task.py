"""Masked pretraining as a task of the trainer."""

import logging
from copy import deepcopy
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bimim.errors import UserError
from bimim.models.autoencoder import MaskDraws, MaskedAutoencoder
from bimim.models.encoders import Encoder
from bimim.pretrained.loading import initialize_encoder
from bimim.pretrained.options import RANDOM_INIT
from bimim.runtime.collectives import all_reduce_sum
from bimim.runtime.compilation import Region
from bimim.training.task import StepContext, Task, TensorBoardWriter
from pretrain import objectives
from pretrain.online_probe import OnlineProbe
from pretrain.options import PretrainOptions
from pretrain.report import Preview
from pretrain.teacher import START_TEACHER, FeatureCache, TimmTeacher
from shards.chip_batch import ChipBatch
from shards.loader import ShardLoader
from shards.transforms import CROP_DRAW_COUNT, build_center_grid, build_random_grid

log = logging.getLogger("bimim.pretrain")
_PREVIEW_CHIP_COUNT = 32
_STATISTICS_STEP_COUNT, _STATISTICS_BATCH_SIZE = 16, 32  # the sample that standardises the teacher's features


class ModelOutputs(NamedTuple):
    loss: Tensor  # of the terms that need only the image itself
    projections: Tensor | None  # for the two-view term
    pooled_prediction: Tensor | None  # of the teacher's pooled features
    dense_prediction: Tensor | None  # (B, h, w, F), of its feature map


class PretrainingModel(MaskedAutoencoder):
    """The autoencoder, with a head for each further term of the loss. `translator` predicts pooled teacher features."""

    def __init__(self, encoder: Encoder, options: PretrainOptions, teacher: Encoder | TimmTeacher | None) -> None:
        super().__init__(encoder, options.mask)
        self.texture_weight = options.texture if teacher is None or isinstance(teacher, TimmTeacher) else 0
        pooled_dim, texture_dim = encoder.pooled_feature_count, objectives.count_texture_targets(len(encoder.bands))
        self.texture = nn.Linear(encoder.num_features, texture_dim) if self.texture_weight else None
        self.projector = objectives.Projector(pooled_dim) if options.views.weight else None
        self.translator: nn.Module | None = None
        self.dense_head: nn.Module | None = None
        if isinstance(teacher, TimmTeacher):
            self.translator = objectives.build_mlp_head(pooled_dim, teacher.pooled_size)
            if options.public.dense:
                self.dense_head = objectives.build_mlp_head(encoder.num_features, teacher.dense_shape[0])
        elif teacher:
            self.translator = objectives.build_identity_head(pooled_dim)

    def forward(self, raw: Tensor, draws: MaskDraws) -> ModelOutputs:  # type: ignore[override]
        image, masked_units = self.mask_image(raw, draws)
        return self.apply_heads(self.encode_image(image), raw, image.pixels, masked_units)

    def apply_heads(self, tokens: Tensor, raw: Tensor, target: Tensor, masked_units: Tensor) -> ModelOutputs:
        loss, *_, valid_mask = self.reconstruct_image(tokens, raw, target, masked_units)
        features = self.encoder.pool_tokens(tokens)
        token_map = self.encoder.reshape_to_map(tokens, raw.shape[2], raw.shape[3])
        if self.texture:
            texture_loss = objectives.compute_texture_loss(self.texture(token_map), target, valid_mask)
            loss = loss + self.texture_weight * texture_loss
        projections, pooled = (None if head is None else head(features) for head in (self.projector, self.translator))
        return ModelOutputs(loss, projections, pooled, None if self.dense_head is None else self.dense_head(token_map))


class PreparedBatch(NamedTuple):
    """Chips with uniform random numbers. V is the number of views of each chip."""

    chips: ChipBatch
    crop_draws: list[Tensor]  # V of (B, CROP_DRAW_COUNT)
    mask_noise: list[Tensor]  # V of (B, C, h, w)
    sample_draws: list[Tensor]  # V of (B, 4): two for the mask, two for the jitter
    band_draws: list[Tensor]  # V of (B, C + 2), or none without band dropout
    teacher_features: Tensor | None


class LossInputs(NamedTuple):
    first_view: Tensor  # (B, C, H, W), without jitter
    images: Tensor  # (V B, C, H, W): all first views, then all second views
    mask_draws: MaskDraws
    pooled_target: Tensor | None  # (B, P)
    dense_target: Tensor | None  # (V B, h, w, F)


class PretrainingTask(Task):
    """`teacher` is a timm model, a frozen copy of the initial encoder, or None."""

    def __init__(self, options: PretrainOptions, loader: ShardLoader) -> None:
        self.options, self.loader, self.evaluate_every = options, loader, options.evaluate_every
        spec, image_size, public = loader.input_spec, max(options.shape), options.public
        torch.manual_seed(options.seed)
        encoder = initialize_encoder(options.init, options.model, spec, image_size, drop_path_rate=options.drop_path)
        self.teacher_name = name = options.select_teacher(encoder)
        self.teacher: Encoder | TimmTeacher | None = None
        self.feature_cache: FeatureCache | None = None
        if name == START_TEACHER:
            self.teacher = deepcopy(encoder).requires_grad_(False).eval()
        elif name:
            self.teacher = TimmTeacher(name, public.teacher_weights, spec, public.teacher_size, options.precision)
            is_repeated = options.compute_step_count(len(loader)) * options.batch_size > len(loader)
            is_repeated &= loader.has_fixed_chips
            is_cached = is_repeated and 2 * self.teacher.feature_count * len(loader) <= public.cache_gb * 1e9
            self.feature_cache = FeatureCache(self.teacher, len(loader) * is_cached)
            log.info(f"Teacher: {name}, {'cached' if is_cached else 'computed in each step'}.")
        self.model = PretrainingModel(encoder, options, self.teacher)
        if (unit := self.model.masks.unit) >= image_size:
            raise UserError(f"--image-size {options.image_size} must be larger than --mask.unit ({unit}).")
        self.view_count = 2 if options.views.weight else 1
        self.view_shape = (
            options.views.compute_view_shape(options.shape, unit) if self.view_count > 1 else options.shape
        )
        self.online_probe = OnlineProbe(options.probe, spec, image_size) if options.probe.data else None
        self._global_projections: Tensor | None = None
        if options.init != RANDOM_INIT:
            log.info("Newly initialised: the decoder and the heads of the loss. The schedule starts from step 0.")

    def move_to_device(self, device: torch.device) -> None:
        super().move_to_device(device)
        if self.teacher:
            self.teacher.to(device)
        if isinstance(self.teacher, TimmTeacher):
            samples = range(min(_STATISTICS_BATCH_SIZE, self.options.batch_size))
            steps = range(min(_STATISTICS_STEP_COUNT, ceil(len(self.loader) / len(samples))))
            self.teacher.fit_statistics(self.read_batch(step, samples).to(device) for step in steps)

    def list_regions(self) -> list[Region]:
        regions = [(self.model, "mask_image"), (self.model, "apply_heads"), (self, "_add_loss_terms")]
        return super().list_regions() + regions

    def read_batch(self, step: int, sample_range: range) -> ChipBatch:
        return self.loader.read_batch(step, sample_range)

    def prepare_batch(self, batch: ChipBatch, step: StepContext) -> PreparedBatch:
        step.counts["skipped_samples"] += batch.substituted_count
        shapes = ((CROP_DRAW_COUNT,), self.model.masks.get_noise_shape(*self.view_shape), (4,))
        views, band_count = range(self.view_count), len(self.loader.input_spec.bands)
        crop_draws, mask_noise, sample_draws = ([step.draw_uniform(*shape) for _ in views] for shape in shapes)
        band_draws = [step.draw_uniform(band_count + 2) for _ in views if self.options.mask.drop_bands]
        features = self.feature_cache.get_features(batch) if self.feature_cache else None
        return PreparedBatch(batch.drop_metadata(), crop_draws, mask_noise, sample_draws, band_draws, features)

    def augment_batch(self, prepared: PreparedBatch) -> LossInputs:
        options, sizes, sample_draws = self.options, prepared.chips.sizes, torch.cat(prepared.sample_draws)
        grids = [
            build_random_grid(sizes, options.shape, options.crop, draws, self.view_shape)
            for draws in prepared.crop_draws
        ]
        views = prepared.chips.sample_each_view(grids)
        images = views[0]
        if options.views.weight:
            normalization = self.model.encoder.patch_embed.normalise
            images = objectives.apply_jitter(torch.cat(views), normalization, options.views.jitter, sample_draws[:, 2:])
        band_draws = torch.cat(prepared.band_draws) if prepared.band_draws else None
        mask_draws = MaskDraws(torch.cat(prepared.mask_noise), sample_draws[:, :2], band_draws)
        if not isinstance(self.teacher, TimmTeacher) or prepared.teacher_features is None:
            return LossInputs(views[0], images, mask_draws, None, None)
        pooled, dense = self.teacher.split_features(prepared.teacher_features)
        stride = self.model.encoder.config.stride
        dense = torch.cat([objectives.sample_feature_map(dense, sizes, grid, stride) for grid in grids])
        return LossInputs(views[0], images, mask_draws, pooled, dense)

    def precompute_batch_context(self, inputs: list[LossInputs], micro_batches: list[range]) -> None:
        if self.options.views.weight:
            outputs = [self.model(micro_batch.images, micro_batch.mask_draws) for micro_batch in inputs]
            projections = torch.cat([output.projections.unflatten(0, (2, -1)) for output in outputs], 1)
            sample_range = range(micro_batches[0].start, micro_batches[-1].stop)
            self._global_projections = self._gather_projections(projections, sample_range)

    def compute_loss(self, inputs: LossInputs, sample_range: range) -> Tensor:
        outputs, global_projections = self.model(inputs.images, inputs.mask_draws), self._global_projections
        if outputs.projections is not None and global_projections is None:
            local_projections = outputs.projections.detach().unflatten(0, (2, -1))
            global_projections = self._gather_projections(local_projections, sample_range)
        pooled_target = inputs.pooled_target
        if self.teacher and not isinstance(self.teacher, TimmTeacher):
            with torch.no_grad():
                pooled_target = self.teacher.compute_pooled_features(inputs.first_view)
        return self._add_loss_terms(outputs, global_projections, sample_range, pooled_target, inputs.dense_target)

    def _add_loss_terms(
        self, outputs: ModelOutputs, global_projections: Any, sample_range: range, pooled_target: Any, dense_target: Any
    ) -> Tensor:
        (loss, projections, pooled, dense), views, public = outputs, self.options.views, self.options.public
        if projections is not None:
            projections = projections.unflatten(0, (2, -1))
            term = objectives.compute_two_view_loss(projections, global_projections, sample_range, views.temperature)
            loss = loss + views.weight * term
        if pooled is not None:
            term = objectives.compute_cosine_loss(pooled.unflatten(0, (self.view_count, -1)), pooled_target)
            loss = loss + public.distil * term
        return loss if dense is None else loss + public.dense * objectives.compute_cosine_loss(dense, dense_target)

    def _gather_projections(self, local_projections: Tensor, sample_range: range) -> Tensor:
        """Gather `local_projections` from all ranks into (2, batch_size, PROJECTION_DIM), without gradients."""
        global_projections = local_projections.new_zeros(2, self.options.batch_size, objectives.PROJECTION_DIM)
        global_projections[:, sample_range.start : sample_range.stop] = local_projections
        return all_reduce_sum(global_projections)

    def evaluate_model(self, step: int, writer: TensorBoardWriter | None) -> None:
        if writer:
            preview = self.create_preview()
            writer.add_scalar("preview/l1", preview.loss, step)
            writer.add_scalar("preview/l1_floor", preview.baseline_loss, step)
            writer.add_drawn_images("preview", preview.render_mosaics, step)
        if writer and self.online_probe:
            for name, accuracy in self.online_probe.evaluate_encoder(self.model.encoder).items():
                writer.add_scalar(f"probe/{name}", accuracy, step)

    @torch.no_grad()
    def create_preview(self) -> Preview:
        """Reconstruct the run's first chips, uncropped, always under the same masks at the maximum ratio."""
        shape, device = self.options.shape, self.model.decoder.weight.device
        chip_count = min(_PREVIEW_CHIP_COUNT, self.options.batch_size, len(self.loader))
        batch = self.read_batch(0, range(chip_count)).to(device)
        images = batch.sample_views(build_center_grid(batch.sizes, shape, self.options.crop.max_shrink))
        step = StepContext(self.options.seed, 0, range(chip_count), chip_count, device)
        noise, sample_draws = step.draw_uniform(*self.model.masks.get_noise_shape(*shape)), step.draw_uniform(2)
        sample_draws[:, 0] = 1
        return Preview(self.model, images, MaskDraws(noise, sample_draws))
