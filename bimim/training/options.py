"""The options that every training command shares."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from bimim.errors import UserError, require, require_fraction, require_positive
from bimim.runtime.options import ComputeOptions

MAX_BATCH_SIZE = 2**20
# These set how a run is executed, not what it computes, so they may change when it resumes.
OPERATIONAL_OPTIONS = (
    "out", "steps", "epochs", "accumulate", "save_every", "keep", "log_every", "precision", "compile",
    "gradient_checkpointing", "workers", "threads", "timeout", "cache", "cuda_graph",
)  # fmt: skip


@dataclass(kw_only=True)
class OptimizerOptions:
    """The optimizer, with a linear warmup and then a decay of the learning rate."""

    name: Literal["adamw", "muon", "adam", "nadam", "sgd"] = "adamw"
    """The algorithm. `muon` is Muon for the hidden layers' matrices and AdamW for other parameters. The last three
    apply weight decay as an L2 term. The momentum of Muon and SGD is the first beta."""
    schedule: Literal["cosine", "steps", "constant"] = "cosine"
    """The decay of the learning rate. `steps` multiplies it by 0.9 after each tenth of the run."""
    lr: float = 1e-3
    """The peak learning rate. It is not scaled by the batch size."""
    final_lr: float | None = None
    """The learning rate of the last step: a hundredth of the peak by default."""
    warmup: float = 0.1
    """The fraction of the steps in which the learning rate rises."""
    cooldown: float = 0.0
    """The final fraction of the steps in which the learning rate falls to zero, which reduces the last steps' noise."""
    weight_decay: float = 0.05
    """The weight decay. Biases, normalisation layers and band codes are exempt."""
    decay_all: bool = False
    """Apply weight decay to all parameters."""
    betas: tuple[float, float] = (0.9, 0.95)
    """The decay rates of the first and second moments."""
    clip: float | None = 1.0
    """The maximum gradient norm."""
    layer_decay: float = 1.0
    """Each encoder layer's learning rate as a multiple of the next layer's."""
    gain_lr: float | None = None
    """A separate peak learning rate for the band gains, which must grow before imported weights use new bands."""
    head_lr: float | None = None
    """A separate peak learning rate for all parameters outside the encoder."""

    def __post_init__(self) -> None:
        require_positive(self, "lr", "clip", "layer_decay", "gain_lr", "head_lr", prefix="optimizer.")
        require_fraction(self, "warmup", "cooldown", "final_lr", "layer_decay", prefix="optimizer.")
        require(self.weight_decay >= 0, "--optimizer.weight-decay must not be negative.")
        require(all(0 <= beta < 1 for beta in self.betas), "--optimizer.betas must be at least 0 and below 1.")

    def compute_learning_rate(self, step: int, step_count: int) -> float:
        """Return the learning rate of `step`, which counts from 0, in a run of `step_count` steps."""
        if step < (warmup_steps := round(self.warmup * step_count)):
            rate = self.lr * (step + 1) / warmup_steps
        elif self.schedule == "cosine":
            final_rate = self.lr / 100 if self.final_lr is None else self.final_lr
            progress = (step - warmup_steps) / max(step_count - warmup_steps - 1, 1)
            rate = final_rate + (self.lr - final_rate) * (1 + math.cos(math.pi * progress)) / 2
        else:
            rate = self.lr * 0.9 ** (10 * step // step_count) if self.schedule == "steps" else self.lr
        return rate * min((step_count - step) / max(self.cooldown * step_count, 1), 1)


@dataclass(kw_only=True)
class TrainingOptions(ComputeOptions):
    """Training."""

    LENGTH_RESETS: ClassVar[tuple[str, ...]] = ("--steps=null",)

    out: str | None = None
    """The run directory. Running the same command again resumes the run."""
    steps: int | None = None
    """The number of updates. It overrides --epochs, and a larger number extends a finished run."""
    epochs: float | None = None
    """The number of passes over the data."""
    batch_size: int = 64
    """The images in one update, summed over all ranks."""
    accumulate: int = 1
    """The number of micro-batches on each rank. More of them need less memory and give the same update."""
    seed: int = 0
    """The seed of the initial weights, the sample order and the augmentation."""
    optimizer: OptimizerOptions = field(default_factory=OptimizerOptions)
    drop_path: float = 0.0
    """The rate of stochastic depth in the encoder's last block."""
    save_every: int = 500
    """Steps between checkpoints."""
    keep: int = 2
    """The number of checkpoints to keep."""
    log_every: int = 10
    """Steps between TensorBoard points. The host synchronises with a GPU only this often."""
    compile: bool | None = None
    """Use torch.compile. By default, only long runs on CUDA do."""
    cuda_graph: bool = True
    """On a GPU, replay each step as a CUDA graph."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    max_skipped_steps: int = 10
    """Stop after this many consecutive updates whose gradients are not finite."""
    workers: int = 2
    """Threads on each rank that prefetch batches. With 0, the training thread reads them."""

    def __post_init__(self) -> None:
        ComputeOptions.__post_init__(self)
        require_positive(self, "steps", "epochs", "batch_size", "accumulate", "save_every", "keep")
        require_positive(self, "log_every", "max_skipped_steps")
        require_fraction(self, "drop_path")
        require(self.seed >= 0 and self.workers >= 0, "--seed and --workers must not be negative.")
        require(self.batch_size <= MAX_BATCH_SIZE, f"--batch-size is limited to {MAX_BATCH_SIZE:,}.")

    def export_settings(self) -> dict[str, Any]:
        """Return the settings that a run stores."""
        return asdict(self)

    def check_ranks(self, rank_count: int) -> None:
        if self.batch_size < rank_count * self.accumulate:
            raise UserError(
                f"--batch-size {self.batch_size} counts all ranks together, and is too small for {rank_count} ranks "
                f"with --accumulate {self.accumulate}. It must be {rank_count * self.accumulate} or more."
            )

    def compute_step_count(self, sample_count: int) -> int:
        require(self.steps or self.epochs, "Give the length of the run with --steps or --epochs.")
        return self.steps or max(int((self.epochs or 0) * sample_count / self.batch_size), 1)
