"""Fine-tuned models: an encoder with a head, or a task-specific network. They take raw values, with NaN for nodata."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.dates import DateLayout
from bimim.errors import require
from bimim.models.backbone import FeatureBackbone
from bimim.models.embeddings import check_input_shape
from bimim.models.pyramid import Pyramid
from bimim.models.serialization import save_pretrained
from bimim.pretrained.loading import from_pretrained
from bimim.runtime.cpu_tuning import use_fast_cpu_kernels
from finetune.models.domain import Descriptor, FeatureDescriptor, SpectralDescriptor, TrainingDomain
from finetune.models.heads import PixelBranch, UperNet, resize_like

# An input of another size than `image_size` is resized, is rejected as not being one window, or is mapped as it is.
InputMode = Literal["resize", "window", "dense"]
_LATER_FIELDS = ("temperature", "reference_count", "level_count", "is_gated", "has_neighbourhood")  # of `HeadConfig`


@dataclass(frozen=True)
class HeadConfig:
    task: str
    classes: list[str]
    codes: list[int]
    image_size: int  # what a classifier resizes chips to, the tile of a dense model, or the window around a pixel
    chip_size: int  # the median size of the training chips
    ignored: list[float] | None = None  # the label values that meant unlabelled
    width: int = 0
    pixel_width: int = 0
    target_mean: float = 0.0  # of continuous targets
    target_std: float = 1.0
    temperature: float | None = None  # divides the logits of a calibrated model
    reference_count: int | None = None  # of the `TrainingDomain`, if the model has one
    level_count: int = 1  # of the encoder's pyramid, in a change model
    is_gated: bool = False
    has_neighbourhood: bool = False


class TaskModel(nn.Module):
    kind: str  # stored in config.json
    input_mode: InputMode
    date_layout: DateLayout | None = None  # the channels of a model that takes several dates of `bands`
    restore_network: Any = None  # builds, from its `NetworkConfig`, a network that replaces the encoder

    def __init__(self, encoder: Any, config: HeadConfig) -> None:
        super().__init__()
        self.encoder, self.config = encoder, config
        count = config.reference_count
        self.domain = TrainingDomain(self.build_domain_descriptor(), count) if count else None

    @property
    def bands(self) -> list[str]:
        return self.encoder.bands

    @property
    def resizes_input(self) -> bool:
        return self.input_mode == "resize"

    @property
    def input_note(self) -> str:
        """The model card's sentence on a fixed input size, if there is one."""
        size = self.config.image_size
        return f"It labels the centre of a window of {size} x {size} px." if self.input_mode == "window" else ""

    def build_descriptor(self) -> SpectralDescriptor:
        return SpectralDescriptor(self.encoder.config.input, self.date_layout, self.resizes_input)

    def build_domain_descriptor(self) -> Descriptor:
        return self.build_descriptor()

    def compute_domain_inputs(self, images: Tensor) -> Tensor:
        """Return what the descriptor of `domain` takes for raw `images`."""
        return images

    def project_pixels(self, pixels: Tensor) -> Tensor:
        """Apply the layers that act on each pixel (..., C) alone, once for all the windows that contain it."""
        return pixels

    def classify_windows(self, features: Tensor) -> Tensor:
        """Apply the layers that follow `project_pixels` to (B, F, H, W)."""
        return self(features)

    def fit_input_size(self, images: Tensor) -> Tensor:
        shape = (self.config.image_size,) * 2
        if self.input_mode == "dense" or images.shape[2:] == shape:
            return images
        require(self.resizes_input, f"The input has the wrong size. {self.input_note} Map scenes with `bimim predict`.")
        return F.interpolate(images.float(), shape, mode="bilinear", align_corners=False)

    def scale_outputs(self, outputs: Tensor) -> Tensor:
        """Calibrate logits, or undo the standardisation of continuous targets."""
        if self.config.temperature:
            return outputs.float() / self.config.temperature
        mean, std = self.config.target_mean, self.config.target_std
        return outputs if (mean, std) == (0, 1) else outputs.float() * std + mean

    def get_settings(self) -> dict[str, Any]:
        """Unset fields are omitted, so that the settings of an earlier model, which identify its maps, stay equal."""
        unset_names = [name for name in _LATER_FIELDS if getattr(self.config, name) == getattr(HeadConfig, name)]
        head = {name: value for name, value in asdict(self.config).items() if name not in unset_names}
        return self.encoder.get_settings() | {"head": head}

    def save_pretrained(self, folder: str | Path) -> None:
        save_pretrained(self, folder)


class Classifier(TaskModel):
    """A linear layer on the pooled features. Returns logits (B, classes)."""

    kind, input_mode = "classifier", "resize"

    def __init__(self, encoder: FeatureBackbone, config: HeadConfig) -> None:
        super().__init__(encoder, config)
        self.head = nn.Linear(encoder.pooled_feature_count, len(config.classes))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.scale_outputs(self.head(self.encoder.compute_pooled_features(self.fit_input_size(images))))

    def build_domain_descriptor(self) -> Descriptor:
        return FeatureDescriptor(self.encoder.pooled_feature_count)

    def compute_domain_inputs(self, images: Tensor) -> Tensor:
        return self.encoder.compute_pooled_features(self.fit_input_size(images))[..., None, None]


class PixelClassifier(TaskModel):
    """A linear layer on a window's central token and its mean token. Returns logits (B, classes)."""

    kind, input_mode = "pixel_classifier", "window"

    def __init__(self, encoder: FeatureBackbone, config: HeadConfig) -> None:
        super().__init__(encoder, config)
        self.head = nn.Linear(2 * encoder.num_features, len(config.classes))

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Any:
        """With `targets`, return (logits, penalty) as `Specialist` does."""
        tokens = self.encoder.compute_feature_map(self.fit_input_size(images))
        centre = images.shape[2] // 2 // self.encoder.config.stride
        logits = self.scale_outputs(self.head(torch.cat([tokens[:, centre, centre], tokens.mean((1, 2))], 1)))
        return logits if targets is None else (logits, 0.0)


class Specialist(TaskModel):
    """A task-specific network in place of the model of the same `input_mode`, with outputs of the same shape."""

    kind = "specialist"

    def __init__(self, encoder: Any, config: HeadConfig, input_mode: InputMode) -> None:
        self.input_mode = input_mode
        super().__init__(encoder, config)

    def project_pixels(self, pixels: Tensor) -> Tensor:
        return self.encoder.project_pixels(pixels)

    def classify_windows(self, features: Tensor) -> Tensor:
        return self.scale_outputs(self.encoder(features))

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Any:
        """With `targets`, `images` are projected already, and the network's own loss terms are returned too."""
        if targets is not None:
            return self.encoder.forward_with_penalty(images, targets)
        check_input_shape(images, self.bands)
        pixels = self.fit_input_size(images).permute(0, 2, 3, 1)
        return self.classify_windows(self.project_pixels(pixels).permute(0, 3, 1, 2))


class PixelSampling(NamedTuple):
    """Restricts the computation of a segmenter with a pixel branch in one training step."""

    rows_columns: Tensor | None  # (B, 2, n): outputs are computed where these rows and columns of each image intersect
    uses_context: tuple[bool, ...]  # False for an image whose outputs depend on each pixel's spectrum alone


class Segmenter(TaskModel):
    """UperNet. Returns logits (B, classes, H, W) or, for regression, values (B, 1, H, W) in the labels' units."""

    kind, input_mode = "segmenter", "dense"

    def __init__(self, encoder: FeatureBackbone, config: HeadConfig) -> None:
        super().__init__(encoder, config)
        self.pyramid = Pyramid(encoder, config.width)
        self.upernet = UperNet(self.pyramid.channels, config.width)
        spec, output_count = encoder.config.input, len(config.classes)
        self.head: Any = (
            PixelBranch(spec, config.width, config.pixel_width, output_count, config.has_neighbourhood)
            if config.pixel_width
            else nn.Conv2d(config.width, output_count, 1)
        )

    def forward(self, images: Tensor, sampling: PixelSampling | None = None) -> Any:
        """With `sampling`, return the outputs and the magnitude of the context features, for `--loss.context`."""
        rows_columns, uses_context = sampling or (None, ())
        (height, width), stride = images.shape[2:], self.pyramid.strides[-1]
        if height % stride or width % stride:  # so that every level covers the same extent
            images = F.pad(images.float(), (0, -width % stride, 0, -height % stride), value=torch.nan)
        context = self._compute_context(images, uses_context)
        if self.config.pixel_width:
            outputs, neighbourhood_term = self.head(context, images, rows_columns, uses_context)
        else:
            outputs, neighbourhood_term = resize_like(self.head(context), images), None
        outputs = self.scale_outputs(outputs[..., :height, :width])
        return (outputs, self.head.compute_context_penalty(context, neighbourhood_term)) if sampling else outputs

    def _compute_context(self, images: Tensor, uses_context: tuple[bool, ...] = ()) -> Tensor:
        """Encode only the images that use context, but at least one: ranks wait for every parameter's gradient."""
        if all(uses_context):
            with use_fast_cpu_kernels(images.device, not torch.is_grad_enabled()):
                return self.upernet(self.pyramid(self.encoder, images))
        indices = [index for index, is_used in enumerate(uses_context) if is_used] or [0]
        context = self._compute_context(torch.stack([images[index] for index in indices])).unbind()
        zeros = 0 * context[0]
        rows = [context[indices.index(index)] if is_used else zeros for index, is_used in enumerate(uses_context)]
        return torch.stack(rows)


def load_task_model(ref: str) -> TaskModel:
    model = from_pretrained(ref)
    require(
        isinstance(model, TaskModel),
        f"{ref} is an encoder without classes. Train it on labels with `bimim finetune`, or use `bimim embed`.",
    )
    return model
