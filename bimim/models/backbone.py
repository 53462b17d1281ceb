"""The protocols that tasks and heads depend on in place of a model class. This module imports no torch or timm."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor


@runtime_checkable
class Backbone(Protocol):
    """An `nn.Module` that can be trained and saved: an encoder or a task-specific network."""

    config: Any
    """A dataclass with at least `name` and `input`, an `InputSpec`."""

    @property
    def bands(self) -> list[str]:
        """The names of the input bands, in channel order."""

    def __call__(self, images: "Tensor", /) -> "Tensor":
        """Run the forward pass on `images` (B, C, H, W)."""

    def get_settings(self) -> dict[str, Any]:
        """Return the `settings` of config.json, from which the backbone is rebuilt."""

    def group_matcher(self, coarse: bool = False) -> Any:
        """Return timm's matcher, which assigns parameters to layers for layer-wise decay and freezing."""

    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that are excluded from weight decay."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute activations in the backward pass, or raise `UserError` if that is unsupported."""


@runtime_checkable
class FeatureBackbone(Backbone, Protocol):
    """A backbone to which heads are attached. `raw` is (B, C, H, W) with NaN for nodata; D is `num_features`."""

    num_features: int
    feature_info: list[dict[str, Any]]
    """The `num_chs` and the stride `reduction` of each map of `forward_intermediates`, as timm defines them."""

    @property
    def pooled_feature_count(self) -> int:
        """The width of the result of `compute_pooled_features`."""

    def compute_pooled_features(self, raw: "Tensor") -> "Tensor":
        """Return one vector for each image, as (B, `pooled_feature_count`)."""

    def compute_feature_map(self, raw: "Tensor") -> "Tensor":
        """Return the tokens of the last stage as (B, h, w, D), `config.stride` pixels apart."""

    def forward_intermediates(self, raw: "Tensor", indices: list[int], **options: Any) -> Any:
        """Return the feature maps of the blocks or stages `indices`, as timm defines it."""
