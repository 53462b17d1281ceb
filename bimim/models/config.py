"""Serialisable descriptions of an encoder: its architecture and its expected input."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from bimim.bands import DECIBELS, EIGHT_BIT, PRESETS, REFLECTANCE, describe_band, get_band_indices
from bimim.errors import require

Embedding = Literal["see", "see-gain", "unshared", "stacked", "grouped"]
Normalization = Literal["clip", "log"]

# A ViT has one stage and a Swin has four. `heads` is the first stage's count; each later stage doubles it.
MODEL_SIZES: dict[str, dict[str, Any]] = {
    "vit_nano": {"width": 96, "depths": [4], "heads": 3, "image_size": 64},
    "vit_tiny": {"width": 192, "depths": [12], "heads": 3},
    "vit_small": {"width": 384, "depths": [12], "heads": 6},
    "vit_base": {"width": 768, "depths": [12], "heads": 12},
    "vit_large": {"width": 1024, "depths": [24], "heads": 16},
    "swin_nano": {"width": 32, "depths": [2, 2, 2, 2], "heads": 1, "image_size": 64, "patch_size": 4, "window": 4},
    "swin_tiny": {"width": 96, "depths": [2, 2, 6, 2], "heads": 3, "patch_size": 4, "window": 6},
    "swin_small": {"width": 96, "depths": [2, 2, 18, 2], "heads": 3, "patch_size": 4, "window": 6},
    "swin_base": {"width": 128, "depths": [2, 2, 18, 2], "heads": 4, "patch_size": 4, "window": 6},
}
MAX_PIXEL_SIZE_RATIO = 1.25  # two pixel sizes within this ratio are treated as equal
_MAX_UNGROUPED_BANDS = 32
_PER_BAND_FIELDS = ("units", "mean", "std")


def get_default_band_group(band_count: int) -> int | None:
    return math.ceil(math.sqrt(band_count)) if band_count > _MAX_UNGROUPED_BANDS else None


def merge_levels(level_lists: Iterable[Sequence[str]]) -> list[str]:
    """Return the union of processing levels. An empty list means unknown, and makes the union unknown."""
    distinct_lists = {tuple(levels) for levels in level_lists}
    return sorted(set().union(*distinct_lists)) if all(distinct_lists) else []


def describe_pixel_sizes(chip_counts: Mapping[tuple[float, float], int]) -> dict[str, Any]:
    """Return `InputSpec`'s `pixel_size` and `pixel_sizes` from the number of chips with each (x, y) size in metres."""
    rounded_counts: Counter[tuple[float, ...]] = Counter()
    for size, chip_count in sorted(chip_counts.items()):
        rounded_counts[tuple(float(f"{metres:.3g}") for metres in size)] += chip_count
    clusters: Counter[tuple[float, ...]] = Counter()
    for rounded_size, chip_count in rounded_counts.most_common():
        # The square root leaves a margin, so that every chip is accepted despite the rounding.
        matches = (centre for centre in clusters if _compute_ratio(centre, rounded_size) <= MAX_PIXEL_SIZE_RATIO**0.5)
        clusters[next(matches, rounded_size)] += chip_count
    sizes = [list(centre) for centre, _ in clusters.most_common()]
    return {"pixel_size": sizes[0][1] if sizes else None, "pixel_sizes": sizes}


def _compute_ratio(first_size: Sequence[float], second_size: Sequence[float]) -> float:
    return max(max(first / second, second / first) for first, second in zip(first_size, second_size, strict=True))


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The specification of raw input values. `bands`, `units`, `mean` and `std` have one entry for each band."""

    bands: list[str]
    units: list[str]
    mean: list[float]
    std: list[float]
    pixel_size: float | None = None  # metres along y, of most of the training data
    pixel_sizes: list[list[float]] = field(default_factory=list)  # every (x, y) size trained on, most common first
    levels: list[str] = field(default_factory=list)  # the processing levels trained on; empty if unknown

    def __post_init__(self) -> None:
        for name in _PER_BAND_FIELDS:
            count = len(getattr(self, name))
            require(count == len(self.bands), f"There are {len(self.bands)} bands but {count} {name} values.")

    def select_bands(self, bands: list[str], source_name: object = "The input") -> Self:
        """Return the specification of `bands`, in that order. A missing band raises an error naming `source_name`."""
        indices = get_band_indices(bands, self.bands, source_name)
        values: dict[str, Any] = {name: [getattr(self, name)[index] for index in indices] for name in _PER_BAND_FIELDS}
        return replace(self, bands=list(bands), **values)

    def get_resampling_factors(self, size: Sequence[float] | None) -> tuple[float, float]:
        """Return the (x, y) factors from pixels of `size` metres to the nearest size trained on; (1, 1) if it fits."""
        if not size or not self.pixel_size:
            return 1, 1
        # A model without `pixel_sizes` recorded the y axis only, so its aspect ratio is unknown.
        candidates = self.pixel_sizes or [[self.pixel_size * size[0] / size[1], self.pixel_size]]
        nearest = min(candidates, key=lambda candidate: _compute_ratio(candidate, size))
        if _compute_ratio(nearest, size) <= MAX_PIXEL_SIZE_RATIO:
            return 1, 1
        return nearest[0] / size[0], nearest[1] / size[1]

    @classmethod
    def create_nominal(cls, bands: list[str]) -> Self:
        """Return the specification without data: 0..5000 for reflectance, 0..255 for RGB, -30..0 dB for radar."""
        is_rgb = sorted(bands) == sorted(PRESETS["rgb"])
        optical = (EIGHT_BIT, 127.5, 63.75) if is_rgb else (REFLECTANCE, 2500.0, 1250.0)
        entries = ((DECIBELS, -15.0, 7.5) if describe_band(name).is_radar else optical for name in bands)
        units, mean, std = map(list, zip(*entries, strict=True))
        return cls(bands=bands, units=units, mean=mean, std=std)


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The architecture and input of an encoder, as stored in config.json."""

    name: str
    input: InputSpec
    embedding: Embedding = "see-gain"
    normalization: Normalization = "clip"
    image_size: int = 96  # determines the size of the position embedding, which is resampled for other inputs
    patch_size: int = 8
    width: int
    depths: list[int] = field(default_factory=list)
    heads: int
    window: int | None = None  # Swin only
    class_token: bool = False  # ViT only
    band_group: int | None = None  # for hyperspectral input, the number of adjacent bands that are fused first

    def __post_init__(self) -> None:
        choices = get_args(Embedding)
        require(self.embedding in choices, f"The embedding {self.embedding!r} is not one of {choices}.")
        require(self.embedding != "grouped" or not self.window, "The grouped embedding is for a ViT, not for Swin.")
        require(
            self.embedding != "unshared" or not self.band_group,
            f"The unshared embedding takes up to {_MAX_UNGROUPED_BANDS} bands. Use see-gain, or fewer --bands.",
        )
        require(self.width % self.heads == 0, f"{self.heads} heads do not divide the width {self.width}.")

    @property
    def stride(self) -> int:
        """The distance in pixels between adjacent tokens of the last stage."""
        return self.patch_size * 2 ** (len(self.depths) - 1)

    def has_size(self, name: str) -> bool:
        """Return whether `width` and `depths` are those of the model size `name`."""
        other = self.create_for_size(name, self.input)
        return (self.width, self.depths) == (other.width, other.depths)

    @classmethod
    def create_for_size(cls, name: str, spec: InputSpec, **overrides: Any) -> Self:
        """Return the configuration `MODEL_SIZES[name]`, with the `overrides` that are not None."""
        name = name if name in MODEL_SIZES else f"vit_{name}"
        require(name in MODEL_SIZES, f"There is no model {name.removeprefix('vit_')!r}. Use {', '.join(MODEL_SIZES)}.")
        fields = MODEL_SIZES[name] | {key: value for key, value in overrides.items() if value is not None}
        return cls(name=name, input=spec, band_group=get_default_band_group(len(spec.bands)), **fields)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return replace(cls(**content), input=InputSpec(**content["input"]))
