"""The frozen teachers of distillation, and a cache of their features."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.bands import EIGHT_BIT, REFLECTANCE, describe_band, find_nearest_wavelength, format_band_list
from bimim.errors import UserError, require_positive
from bimim.models.config import InputSpec
from bimim.pretrained.loading import HUB_ERRORS
from bimim.pretrained.options import TIMM_PREFIX
from bimim.runtime.precision import create_autocast
from shards.chip_batch import ChipBatch
from shards.transforms import build_center_grid

START_TEACHER, DEFAULT_TEACHER = "start", "timm:vit_small_patch14_dinov2.lvd142m"
_RGB_NANOMETRES, _MAX_GAP_NANOMETRES = (665, 560, 490), 40
_WHITE_LEVELS = {REFLECTANCE: 2750.0, EIGHT_BIT: 255.0}  # as in EuroSAT's RGB images


@dataclass(kw_only=True)
class PublicOptions:
    """These apply with `--init timm:<name>`, or a model that was trained from such weights."""

    teacher: str | None = None
    """`timm:<name>`, which takes each chip in true colour and works with any --init, or `start`, a frozen copy of the
    initial encoder. By default DINOv2's ViT-small; `start` with --model.timm.weights or without visible bands."""
    teacher_weights: str | None = None
    """A file with that timm model's weights, for a machine without a network."""
    teacher_size: int = 112
    """The size in pixels to which a chip is resized for the timm teacher."""
    cache_gb: float = 8.0
    """The device memory limit for the timm teacher's features. If the data needs more, each step computes them."""
    distil: float = 2.0
    """The weight of the term for the teacher's pooled features. With 0 there is no teacher."""
    dense: float = 1.0
    """The weight of the term for the timm teacher's feature map."""
    lr: float | Literal["auto"] | None = "auto"
    """The encoder's maximum learning rate; new layers use --optimizer.lr. `auto` is 6e-4, or 5e-5 with the teacher
    `start`, which also replaces Muon with AdamW."""
    gain_lr: float = 3e-2
    """The peak learning rate of the band gains, which start at zero for bands that the timm weights lack."""

    def __post_init__(self) -> None:
        if min(self.distil, self.dense, self.cache_gb) < 0:
            raise UserError("--public.distil, --public.dense and --public.cache-gb must not be negative.")
        if self.teacher not in (None, START_TEACHER) and not str(self.teacher).startswith(TIMM_PREFIX):
            raise UserError(f"--public.teacher must be `start` or timm:<name>, not {self.teacher}.")
        require_positive(self, "teacher_size", "gain_lr", *["lr"] * (self.lr != "auto"), prefix="public.")


def find_rgb_indices(bands: list[str]) -> list[int] | None:
    """Return the indices of the red, green and blue bands, or None if one is missing."""
    indices = []
    for nanometres in _RGB_NANOMETRES:
        name = find_nearest_wavelength(nanometres, bands)
        if name is None or abs((describe_band(name).nanometres or 0) - nanometres) > _MAX_GAP_NANOMETRES:
            return None
        indices.append(bands.index(name))
    return indices


class TimmTeacher(nn.Module):
    """Computes features of each full chip's true-colour image. It is neither saved nor synchronised between ranks.

    Pooled features (B, P) are the mean token, then the class token if there is one. Dense features are (B, F, h, w).
    """

    def __init__(self, ref: str, weights: str | None, spec: InputSpec, input_size: int, precision: str) -> None:
        super().__init__()
        if (indices := find_rgb_indices(spec.bands)) is None:
            raise UserError(
                f"--public.teacher {ref} needs red, green and blue, but the bands are "
                f"{format_band_list(spec.bands)}. Pass --public.teacher start, or --public.distil 0."
            )
        self.network, self.input_size, self.precision = _load_network(ref, weights, input_size), input_size, precision
        config, self.rgb_indices = self.network.pretrained_cfg, nn.Buffer(torch.tensor(indices))
        white = [_WHITE_LEVELS.get(spec.units[index], spec.mean[index] + 3 * spec.std[index]) for index in indices]
        self.band_mean, self.white_level, self.input_mean, self.input_std = (
            nn.Buffer(torch.tensor(values, dtype=torch.float32)[:, None, None])
            for values in ([spec.mean[index] for index in indices], white, config["mean"], config["std"])
        )
        pooled, dense = self._encode_images(torch.zeros(1, 3, input_size, input_size))
        self.pooled_size, self.dense_shape = pooled.shape[1], dense.shape[1:]
        self.feature_count = self.pooled_size + self.dense_shape.numel()
        self.feature_mean: Tensor = nn.Buffer(torch.zeros(self.feature_count))
        self.feature_std: Tensor = nn.Buffer(torch.ones(self.feature_count))

    def fit_statistics(self, batches: Iterable[ChipBatch]) -> None:
        """Measure each feature on `batches`, for `forward` to standardise. Otherwise the mean dominates all targets."""
        pooled, dense = self.split_features(torch.cat([self._encode_chips(batch) for batch in batches]))
        pooled_moments, dense_moments = torch.std_mean(pooled, 0, correction=0), torch.std_mean(dense, (0, 2, 3))
        self.feature_std, self.feature_mean = (
            torch.cat([pooled_moment, dense_moment.repeat_interleave(self.dense_shape[1:].numel())])
            for pooled_moment, dense_moment in zip(pooled_moments, dense_moments, strict=True)
        )
        self.feature_std += 1e-3 * self.feature_std.mean() + 1e-6

    def forward(self, chips: ChipBatch) -> Tensor:
        """Return standardised features (B, feature_count) in float16."""
        return ((self._encode_chips(chips) - self.feature_mean) / self.feature_std).clamp(-100, 100).half()

    def split_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled and the dense features in `features` (B, feature_count)."""
        pooled, dense = features.float().tensor_split([self.pooled_size], 1)
        return pooled, dense.unflatten(1, self.dense_shape)

    def _encode_chips(self, chips: ChipBatch) -> Tensor:
        height, width = (max(group.raw.shape[axis] for group in chips.groups) for axis in (2, 3))
        size = height if len(chips.groups) == 1 and height == width < self.input_size else self.input_size
        rgb = chips.sample_views(build_center_grid(chips.sizes, (size, size), None)).index_select(1, self.rgb_indices)
        rgb = (torch.where(rgb.isnan(), self.band_mean, rgb) / self.white_level).clamp(0, 1)
        rgb = F.interpolate(rgb, self.input_size, mode="bicubic")
        with create_autocast(self.precision, rgb.device):
            pooled, dense = self._encode_images((rgb - self.input_mean) / self.input_std)
        return torch.cat([pooled, dense.flatten(1)], 1).float()

    @torch.no_grad()
    def _encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.forward_features(images)
        if features.ndim == 4:
            dense = features.permute(0, 3, 1, 2) if getattr(self.network, "output_fmt", "") == "NHWC" else features
            return dense.mean((2, 3)), dense
        prefix_count = getattr(self.network, "num_prefix_tokens", 0)
        tokens = features[:, prefix_count:]
        pooled = torch.cat([tokens.mean(1), features[:, : min(prefix_count, 1)].flatten(1)], 1)
        return pooled, tokens.mT.unflatten(2, (round(tokens.shape[1] ** 0.5), -1))


def _load_network(ref: str, weights: str | None, input_size: int) -> Any:
    options: dict[str, Any] = {"pretrained": True, "num_classes": 0}
    if weights:
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    try:
        try:
            network = timm.create_model(ref.removeprefix(TIMM_PREFIX), img_size=input_size, **options)
        except TypeError:  # a convolutional network takes any size, and no img_size
            network = timm.create_model(ref.removeprefix(TIMM_PREFIX), **options)
    except (RuntimeError, *HUB_ERRORS) as error:
        raise UserError(
            f"Cannot load the teacher {ref}: {str(error).strip().splitlines()[0]} Offline, give its file with "
            "--public.teacher-weights, or pass --public.teacher start."
        ) from None
    return network.requires_grad_(False).eval()


class FeatureCache:
    """Keeps the features of `capacity` chips on the device, by checksum, so that each is computed about once."""

    def __init__(self, teacher: TimmTeacher, capacity: int) -> None:
        self.teacher, self.capacity = teacher, capacity
        self._slots: dict[int, int] = {}
        self._table: Tensor | None = None

    def get_features(self, chips: ChipBatch) -> Tensor:
        """A miss computes the full batch, so that rounding does not depend on what a resumed run has cached."""
        if not self.capacity or chips.checksums is None:
            return self.teacher(chips)
        device, cached_count = chips.sizes.device, len(self._slots)
        if self._table is None:
            self._table = torch.empty(self.capacity, self.teacher.feature_count, dtype=torch.half, device=device)
        slots = torch.tensor([self._slots.setdefault(key, len(self._slots)) for key in chips.checksums.tolist()])
        slots = (slots.pin_memory() if device.type == "cuda" else slots).to(device, non_blocking=True)
        if len(self._slots) > cached_count:
            self._table[slots] = self.teacher(chips)
        return self._table[slots]
