"""The options of fine-tuning."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from bimim.errors import require, require_fraction, require_positive
from bimim.pretrained.options import ModelOptions
from bimim.training.options import TrainingOptions
from finetune.augmentation import AugmentOptions
from finetune.data.records import DataOptions
from finetune.losses import LossOptions
from finetune.models.networks.registry import NETWORKS, NetworkOptions
from finetune.task_registry import TASKS
from shards.transforms import CropOptions

TaskName: Any = Literal[*TASKS]
MAX_WINDOW = 129


@dataclass(kw_only=True)
class HeadOptions:
    """The dense head."""

    width: int | None = None
    """UperNet's channels: by default a quarter of the encoder's width, from 32 to 256."""
    pixel_width: int = 32
    """The channels of the branch that processes each pixel's spectrum. 0 gives UperNet alone."""
    neighbourhood: bool = False
    """Give that branch each pixel's contrast with its surroundings, and the texture of each band around it."""
    levels: int = 1
    """The change model compares this many of the encoder's four levels, from the first. More are slower."""
    gated: bool = False
    """The change model weights each difference by the features of both dates, so that it depends on the land cover."""

    def __post_init__(self) -> None:
        require(self.width is None or (self.width > 0 and self.width % 8 == 0), "--head.width must be a multiple of 8.")
        require(self.pixel_width >= 0, "--head.pixel-width must not be negative.")
        require(1 <= self.levels <= 4, f"--head.levels must be from 1 to 4, not {self.levels}.")


@dataclass(kw_only=True)
class DistilOptions:
    """Distillation from a larger fine-tuned model, in addition to the labels."""

    teacher: str | None = None
    """A fine-tuned model with the same classes."""
    weight: float = 0.5
    """The weight of the teacher's loss, from 0 to 1."""
    temperature: float = 2.0
    """Divides the logits of both models."""

    def __post_init__(self) -> None:
        require_fraction(self, "weight", prefix="distil.")
        require_positive(self, "temperature", prefix="distil.")


@dataclass(kw_only=True)
class SeriesOptions:
    """The task `pixel_series`."""

    haze: float = 0.15
    """The probability that a date of a training series gets simulated haze, which cloud masks miss."""
    self_training: float = 1.0
    """The weight of the loss on the points of a table that have no label, or whose label --shots leaves out. They
    learn the model's own confident predictions. 0 ignores them."""

    def __post_init__(self) -> None:
        require_fraction(self, "haze", prefix="series.")
        require(self.self_training >= 0, "--series.self-training must not be negative.")


@dataclass(kw_only=True)
class FinetuneOptions(NetworkOptions, TrainingOptions, DataOptions):
    """Trains a model on labels, and evaluates it beside a baseline. Without --config, the labels select the recipe."""

    LENGTH_RESETS: ClassVar[tuple[str, ...]] = ("--steps=null", "--min_steps=1")

    init: str | None = None
    """The model to start from: by default `bimim-tiny-s2`, or `random` for a task-specific --network. It is a run or
    model directory, a Hub id, a URL, a public checkpoint from `bimim download --list`, `timm:<name>` or `random`."""
    task: TaskName | None = None
    """The task, which by default the labels imply. `regress` takes the masks' values as measurements, and `pixel`
    labels the centre of a window."""
    window: int = 7
    """The window size of the `pixel` task."""
    image_size: int = 96
    """The size that chips are resized to for classification, and the size of a training window for maps."""
    min_steps: int = 1
    """With a recipe's epochs, small datasets train for at least this many steps."""
    model: ModelOptions = field(default_factory=ModelOptions)
    head: HeadOptions = field(default_factory=HeadOptions)
    loss: LossOptions = field(default_factory=LossOptions)
    crop: CropOptions = field(default_factory=CropOptions)
    augment: AugmentOptions = field(default_factory=AugmentOptions)
    distil: DistilOptions = field(default_factory=DistilOptions)
    series: SeriesOptions = field(default_factory=SeriesOptions)
    balance: float = 0.0
    """Sample rare classes more often: 0 keeps their frequencies, and 1 samples all classes equally."""
    freeze: int = 0
    """Freeze this many of the encoder's first blocks."""
    lora_rank: int | None = None
    """Train low-rank adapters of this rank in place of the encoder's blocks. They are merged when saving."""
    patience: int | None = None
    """Stop after this many evaluations without a better validation metric. The reported metrics use other samples."""
    evaluate_every: int | None = None
    """Steps between evaluations on the validation split: a tenth of the run by default."""
    repeats: int = 1
    """Run this many seeds, each with its own draw of labels, and report their mean and standard deviation."""

    def __post_init__(self) -> None:
        TrainingOptions.__post_init__(self)
        NetworkOptions.__post_init__(self)
        DataOptions.__post_init__(self)
        require_positive(self, "lora_rank", "patience", "evaluate_every", "repeats", "min_steps")
        require_fraction(self, "balance")
        require(self.freeze >= 0, "--freeze must not be negative.")
        require(8 <= self.image_size <= 1024, f"--image-size must be from 8 to 1024, not {self.image_size}.")
        require(1 <= self.window <= MAX_WINDOW, f"--window must be from 1 to {MAX_WINDOW}, not {self.window}.")

    def export_settings(self) -> dict[str, Any]:
        unused_groups = {*NETWORKS} - {self.network} if self.network else {*NETWORKS, "spectra"}
        return {name: value for name, value in super().export_settings().items() if name not in unused_groups}

    def compute_step_count(self, sample_count: int) -> int:
        return self.steps or max(super().compute_step_count(sample_count), self.min_steps)
