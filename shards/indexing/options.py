"""The options of an index."""

from dataclasses import dataclass, field

from bimim.errors import require, require_fraction, require_positive
from shards.reading.options import ReadOptions


@dataclass(kw_only=True)
class IndexOptions(ReadOptions):
    """Indexes the tars, zipped Zarr or Parquet files in SOURCES, so that pretraining streams them in place. A source
    is a file, a directory or a brace pattern, on disk or at an http, s3 or hf URL."""

    sources: list[str] = field(default_factory=list)
    out: str | None = None
    """The output directory. Running the same command again resumes or updates the index."""
    modalities: list[str] | str | None = None
    """The directories (S2L2A S1GRD) or members (s2_toa s1_grd) to join by key. By default, the optical one."""
    extra: str | None = None
    """The tars of a second modality, such as radar, whose samples have the same keys."""
    mixed_offsets: bool = False
    """Decide from each sample's pixel values whether it has Sentinel-2's +1000 offset."""
    chip: int | None = None
    """The size of the random window that is read from an image. By default 264, for images above 512 px only."""
    min_valid: float = 0.5
    """Use an image if at least this fraction of every band is valid."""
    max_cloud: float = 0.5
    """Use an image if at most this fraction is cloud, where the sample has a cloud mask."""
    statistics_samples: int | None = None
    """The number of samples that the statistics are measured on. By default one in 32, from 8 to 512."""
    checksums: bool = False
    """Read every member and store its checksum. Without it, a changed bit in a .npy member can go unnoticed."""
    workers: int = 16
    """The number of files that each rank reads concurrently. The output does not depend on it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "chip", "statistics_samples", "workers")
        require_fraction(self, "min_valid", "max_cloud")
        require(self.offset is None or not self.mixed_offsets, "Pass either --offset or --mixed-offsets, not both.")

    @property
    def modality_names(self) -> list[str]:
        names = [self.modalities] if isinstance(self.modalities, str) else self.modalities or []
        return ",".join(names).replace(",", " ").split()
