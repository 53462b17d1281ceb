"""The user's overrides of what imagery declares about itself."""

from dataclasses import dataclass, fields
from datetime import date
from typing import ClassVar, Literal

from bimim.bands import LANDSAT_7, LANDSAT_8, MSS_3, MSS_5, SENTINEL_2
from bimim.dates import parse_period
from bimim.errors import UserError, require, require_positive

SENSORS = {
    "sentinel-2": SENTINEL_2,
    **dict.fromkeys(("landsat-8", "landsat-9"), LANDSAT_8),
    **dict.fromkeys(("landsat-4", "landsat-5", "landsat-7"), LANDSAT_7),
    "mss-1-3": MSS_3,
    "mss-4-5": MSS_5,
}
SensorName = Literal[
    "sentinel-2", "landsat-4", "landsat-5", "landsat-7", "landsat-8", "landsat-9", "mss-1-3", "mss-4-5"
]


@dataclass(kw_only=True)
class ReadOptions:
    """Reading imagery."""

    file_bands: list[str] | str | None = None
    """The bands in each multi-band file, in order, if it does not name them: a list or a preset (s2-l1c, s2-l2a,
    s2-10, eurosat, marida, landsat8, s1, rgb, rgbn). For a cube, a text file of its wavelengths."""
    bands: list[str] | str | None = None
    """The bands to use, or `all`, `optical` or `radar`. A cube's can be given by number, as in `1-103,109-149`."""
    extra: str | None = None
    """A second source with the same extent, such as radar or elevation: a file, or a directory with one per image."""
    extra_bands: list[str] | str | None = None
    """The bands in the files of --extra, if they do not name them, such as `VV,VH` or `height`."""
    offset: float | None = None
    """Added to the stored optical values, overriding the metadata: -1000 or 0 for Sentinel-2."""
    scale: float | None = None
    """The stored optical values are multiplied by this first: 10000 for reflectance stored as 0..1."""
    sensor: SensorName | None = None
    """The sensor that band numbers such as B5 refer to, if no file name or metadata identifies it."""
    level: Literal["L1C", "L2A", "L1", "L2"] | None = None
    """The processing level, overriding the metadata: L1C or L2A for Sentinel-2, L1 or L2 for Landsat."""
    radar_units: Literal["db", "db-x100", "power", "amplitude"] | None = None
    """The units of the stored radar values, overriding the metadata. They are converted to dB."""

    def __post_init__(self) -> None:
        require_positive(self, "scale")
        message = "--offset is added to the stored values. To remove Sentinel-2's +1000, pass --offset -1000."
        require(self.offset != 1000, message)

    def extract_read_options(self) -> "ReadOptions":
        """Return a plain `ReadOptions`, without the fields of a subclass."""
        return ReadOptions(**{field.name: getattr(self, field.name) for field in fields(ReadOptions)})


@dataclass(kw_only=True)
class SelectionOptions(ReadOptions):
    """Selecting imagery."""

    FILTERS_CHIPS_BY_CLOUD: ClassVar[bool] = False  # if so, `max_cloud` has a meaning without STAC

    aoi: list[float] | str | None = None
    """The area of interest: a file of polygons, or `W,S,E,N` in degrees. Only the pixels inside it are read."""
    collection: str | None = None
    """The STAC collection to search, such as `sentinel-2-l2a`."""
    dates: list[str] | str | None = None
    """The period of STAC items: `2024-06-01/2024-08-31`, a month or a year. Or, with --time-series, the dates of a
    stack whose layers have only suffixes such as B2_1, in order: `2020-06-04,2020-06-20`."""
    max_cloud: float | None = None
    """Use the STAC items with at most this much cloud: a fraction up to 1, or else a percentage."""
    mosaic: bool | None = None
    """Read several scenes as one, with each pixel from the first that is clear. By default STAC items are mosaicked,
    and so are other scenes if --aoi is given and the output is one map."""

    def __post_init__(self) -> None:
        ReadOptions.__post_init__(self)
        if self.max_cloud is not None:
            require(0 <= self.max_cloud <= 100, f"--max-cloud must be from 0 to 100 %, not {self.max_cloud}.")
            self.max_cloud /= 100 if self.max_cloud > 1 else 1
        for text in self._date_texts:
            parse_period(text)

    @property
    def _date_texts(self) -> list[str]:
        return [
            text
            for value in ([self.dates] if isinstance(self.dates, str) else self.dates or [])
            for text in value.split(",")
        ]

    def parse_periods(self) -> list[tuple[date, date]]:
        """Return the first and the last day of each period in `dates`, for a search."""
        periods = [*map(parse_period, texts := self._date_texts)]
        if len(texts) == 2 and not any("/" in text for text in texts):
            first, last = texts
            raise UserError(
                f"--dates {first},{last} may be a range or a list. Write {first}/{last} for the range, or "
                f"{first}/{first},{last}/{last} for the two alone."
            )
        return periods

    def parse_dates(self) -> list[date]:
        """Return `dates` as the days of a stack."""
        for text in self._date_texts:
            require(len({*parse_period(text)}) == 1, f"--dates has {text!r} where a date such as 2020-06-04 should be.")
        return [parse_period(text)[0] for text in self._date_texts]


@dataclass(kw_only=True)
class DateOptions(SelectionOptions):
    """Reading several dates."""

    time_series: bool = False
    """Read the dates of one footprint as one sample. A table of points and a time-series model imply it."""
    after: str | None = None
    """The second date for change detection: a scene, or a directory with one for each image."""
    after_dates: str | None = None
    """The period of the STAC items of --after, as --dates is that of the first date."""

    def __post_init__(self) -> None:
        SelectionOptions.__post_init__(self)
        require(not (self.time_series and self.after), "Give --time-series or --after, not both.")
        require(not (self.extra and (self.time_series or self.after)), "--extra is for imagery of one date.")
