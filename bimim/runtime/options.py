"""The options of the device and the ranks. Reader processes import this module, so it does not import torch."""

from dataclasses import dataclass
from typing import Literal

from bimim.errors import require_positive


@dataclass(kw_only=True)
class ComputeOptions:
    """The device and the ranks."""

    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` trains in bfloat16 where the hardware has it, and predicts in TF32 on CUDA and float32 elsewhere."""
    threads: int | None = None
    """Compute threads on each rank. By default the ranks of a machine share its cores."""
    timeout: float = 600.0
    """Seconds to wait for an unresponsive rank."""

    def __post_init__(self) -> None:
        require_positive(self, "threads", "timeout")

    def check_ranks(self, rank_count: int) -> None:
        """Raise `UserError` if these options cannot run on `rank_count` ranks."""


@dataclass(kw_only=True)
class InferenceOptions(ComputeOptions):
    """The device and the ranks."""

    batch_size: int | None = None
    """Chips, tiles or pixel windows in one forward pass on each rank. A GPU's free memory sets the default."""

    def __post_init__(self) -> None:
        ComputeOptions.__post_init__(self)
        require_positive(self, "batch_size")
