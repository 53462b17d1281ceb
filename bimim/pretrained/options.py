"""The options that select the initial encoder of a training run. This module imports no torch or timm."""

from dataclasses import dataclass, field
from typing import Literal

from bimim.errors import require_positive
from bimim.models.config import Embedding, Normalization

RANDOM_INIT, TIMM_PREFIX = "random", "timm:"
Statistics = Literal["auto", "model", "data"]


@dataclass(kw_only=True)
class ImportOptions:
    """For `--init timm:<name>` with weights that timm does not publish, such as TorchGeo's."""

    weights: str | None = None
    """A state dict for that architecture, as .safetensors or .pth."""
    bands: str | None = None
    """The input bands of those weights, in order. Required unless they are red, green and blue."""
    divisor: float = 10_000.0
    """The divisor of the raw values that those weights were trained on. 0 means that each band was standardised."""


@dataclass(kw_only=True)
class ModelOptions:
    """The encoder. With --init these values come from that model, and a value that contradicts it is rejected."""

    name: str | None = None
    """vit_nano, vit_tiny, vit_small, vit_base, vit_large, swin_nano, swin_tiny, swin_small or swin_base."""
    embedding: Literal[Embedding, "native"] | None = None
    """`see-gain` by default, `see` for the reference configuration, or one of the others for an ablation. `native`
    keeps the stem of a plain timm ViT or Swin, as is done for every other public checkpoint."""
    patch_size: int | None = None
    """The patch size in pixels: 8 for ViT and 4 for Swin by default, and its own for a native encoder."""
    normalization: Normalization | None = None
    """`clip`, the default, limits each band to its mean ± 2 standard deviations. `log` takes the logarithm of
    reflectance, which keeps the detail of dark water and of cloud."""
    statistics: Statistics = "auto"
    """The source of a saved model's band means and standard deviations. `auto` keeps the model's, unless most means
    of the data differ from them by more than one standard deviation. For a native encoder, `auto` is the
    checkpoint's normalisation after conversion to its processing level, and `model` omits that conversion."""
    timm: ImportOptions = field(default_factory=ImportOptions)

    def __post_init__(self) -> None:
        require_positive(self, "patch_size", prefix="model.")
