"""The options that `suggest` and `search` share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from bimim.errors import import_extra, require
from bimim.reporting.tables import format_text_table
from bimim.utils.files import check_output_path
from finetune.data.feature_files import Row
from finetune.inference.inputs import InputOptions

MAX_COUNT = 2_000


@dataclass(kw_only=True)
class LocationOptions(InputOptions):
    out: str | None = None
    count: int = 50
    """The number of locations."""
    spacing: float | None = None
    """The least distance in metres between two locations, or to a given point."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.count <= MAX_COUNT, f"--count must be from 1 to {MAX_COUNT:,}, not {self.count}.")
        require((self.spacing or 0) >= 0, f"--spacing must not be negative, but is {self.spacing}.")

    @property
    def has_single_output(self) -> bool:
        """A table of locations describes one mosaic, unlike a table of chips."""
        return True

    def check_output_file(self, read_paths: Iterable[str | Path | None], suffixes: Collection[str]) -> Path | None:
        """Return --out, if it is set. It must be neither an input nor one of `read_paths`."""
        if not self.out:
            return None
        out = check_output_path(self.out, [*self.input_paths, *read_paths], suffixes=suffixes, allow_directory=False)
        require(self.overwrite or not out.exists(), f"{out} exists. Pass --overwrite, or choose another --out.")
        for module in ("pyogrio", "shapely") if out.suffix.lower() == ".gpkg" else ():
            import_extra(module, "vector")
        return out

    def print_rows(self, rows: list[Row]) -> None:
        """Print `rows` unless they were written to --out."""
        if not self.out:
            names = [name for name, value in rows[0].items() if value is not None]
            print(format_text_table([names, *([str(row[name]) for name in names] for row in rows)]))
