"""The options of pretraining."""

from dataclasses import dataclass, field, replace

from bimim.errors import UserError, require, require_positive
from bimim.models.autoencoder import MaskOptions
from bimim.models.encoders import Encoder
from bimim.models.native import NativeEncoder
from bimim.pretrained.loading import has_imported_weights
from bimim.pretrained.options import RANDOM_INIT, ModelOptions
from bimim.training.options import OptimizerOptions, TrainingOptions
from pretrain.objectives import ViewOptions
from pretrain.online_probe import ProbeOptions
from pretrain.series_model import SeriesOptions
from pretrain.teacher import DEFAULT_TEACHER, START_TEACHER, PublicOptions, find_rgb_indices
from shards.loader import StreamOptions
from shards.transforms import CropOptions

MAX_IMAGE_SIZE = 1024


@dataclass(kw_only=True)
class PretrainOptions(TrainingOptions):
    """Pretrains an encoder on shards."""

    data: list[str] | str | None = None
    """One or more shard sets or indexes, or tars to index in the run directory: paths, brace patterns or URLs."""
    bands: list[str] | str | None = None
    """The bands that the model uses, or `all`. By default, all but Sentinel-2's B01, B09 and B10."""
    file_bands: list[str] | str | None = None
    """The bands in the members of tars that have no index and are not a known set, in order: a list or a preset."""
    two_dates: bool = False
    """Take the two views from two dates, where a sample has several. Otherwise both show one random date."""
    time_series: bool = False
    """Mask and reconstruct the dates of shards that `bimim shard --time-series` made. The default recipe is then
    `pixel_series`, or `chip_series` if --init is an encoder of images. --views, --texture and --public do not apply."""
    init: str = RANDOM_INIT
    """The initial weights: a run or model directory, a Hub id, a URL, a public checkpoint, `timm:<name>` or
    `random`."""
    image_size: int | tuple[int, int] = 96
    """The model's input size in pixels, as one number or [height, width]."""
    model: ModelOptions = field(default_factory=ModelOptions)
    mask: MaskOptions = field(default_factory=MaskOptions)
    series: SeriesOptions = field(default_factory=SeriesOptions)
    texture: float = 1.0
    """The weight of the texture term. It is 0 in the `*_described` recipes, and with --public.teacher start."""
    views: ViewOptions = field(default_factory=ViewOptions)
    public: PublicOptions = field(default_factory=PublicOptions)
    crop: CropOptions = field(default_factory=CropOptions)
    stream: StreamOptions = field(default_factory=StreamOptions)
    probe: ProbeOptions = field(default_factory=ProbeOptions)
    evaluate_every: int = 500
    """Steps between probes, and between the reconstructions logged to TensorBoard."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "evaluate_every")
        require(self.texture >= 0, "--texture must not be negative.")
        require(self.views.weight or not self.two_dates, "--two-dates needs two views. Set --views.weight above 0.")
        for flag, value in {"--two-dates": self.two_dates, "--probe.data": self.probe.data}.items():
            require(not (value and self.time_series), f"{flag} is for images of one date, and not for --time-series.")
        if not all(0 < size <= MAX_IMAGE_SIZE for size in self.shape):
            raise UserError(f"--image-size {self.image_size} must be above 0 and at most {MAX_IMAGE_SIZE}.")

    @property
    def shape(self) -> tuple[int, int]:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def locations(self) -> list[str]:
        return [self.data] if isinstance(self.data, str) else list(self.data or [])

    def select_teacher(self, encoder: Encoder) -> str | None:
        """Return `start`, `timm:<name>`, or None for no distillation."""
        teacher = self.public.teacher
        if not self.public.distil or (teacher in (None, START_TEACHER) and not has_imported_weights(self.init)):
            return None
        keeps_features = self.model.timm.weights or isinstance(encoder, NativeEncoder)
        return teacher or (START_TEACHER if keeps_features or not find_rgb_indices(encoder.bands) else DEFAULT_TEACHER)

    def resolve_optimizer(self, teacher: str | None) -> OptimizerOptions:
        """Return `optimizer`, with the learning rates of `public` if the initial weights are imported."""
        optimizer, rate = self.optimizer, self.public.lr
        if rate is None or self.time_series or not has_imported_weights(self.init):
            return optimizer
        has_start_teacher = START_TEACHER in (teacher, self.public.teacher)
        if rate == "auto":
            rate = 5e-5 if has_start_teacher else 6e-4
        return replace(
            optimizer,
            name="adamw" if has_start_teacher and optimizer.name == "muon" else optimizer.name,
            lr=min(rate, optimizer.lr),
            final_lr=optimizer.final_lr and optimizer.final_lr * min(rate / optimizer.lr, 1),
            head_lr=optimizer.head_lr or optimizer.lr,
            gain_lr=optimizer.gain_lr or self.public.gain_lr,
        )
