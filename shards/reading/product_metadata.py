"""What a product declares about itself: its metadata files and the identifiers in its path."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from bimim.bands import LANDSAT_7, LANDSAT_8, MSS_3, MSS_5, PRESETS, SENTINEL_2
from bimim.errors import UserError
from shards.reading import instance_property
from shards.reading.archives import read_optional_text
from shards.reading.band_names import detect_sensor
from shards.reading.source import Source

_SENTINEL_2_FILES = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml", "product_metadata.xml", "product-metadata.xml")
_IDENTIFIER = re.compile(
    r"(?P<esa>MSI(?P<esa_level>L1C|L2A)_\d{8}T\d{6}(?P<baseline>_N0[4-9]\d\d_)?)"
    r"|(?P<earth_search>S2[A-D]_\d\d?[A-Z]{3}_\d{8}_\d+_(?P<earth_search_level>L1C|L2A))"
    r"|(?P<collection_1>S2[A-D]_T\d\d[A-Z]{3}_\d{8}T\d{6}_(?P<collection_1_level>L1C|L2A))"
    r"|(?P<theia>SENTINEL2[A-DX]_\d{8}-\d{6}-\d{3}_(?P<theia_level>L1C|L2A))"
    r"|(?P<landsat>L[COTEM]0\d_(?P<landsat_level>L[12])[A-Z]{2}_\d{6}_)"
    r"|(?P<hls>HLS\.(?P<hls_sensor>[SL])30\.)"
)
_LEVEL_WORD = re.compile(r"(?i)(?<![a-z0-9])(?:s2|msi)?(?:l|level[-_ ]?)(1c|2a)(?![a-z0-9])")
_BROWSER_EXPORT = re.compile(r"(?i)B\d[\dA][_ ]\(Raw\)|Sentinel-2_L(1C|2A)_B\d[\dA]_+Raw")
_COLLECTION_2_SURFACE = re.compile(r"(?i)_L2S[PR]_.*_02_(T[12]|RT)(_SR_B\d|/(coastal|blue|green|red|nir|swir)\d*\.)")
_HYP3 = re.compile(r"_RTC\d\d_G_[gs]([pad])[uw][nf][ec][dm]_")
_RADAR_UNITS = {
    "db": re.compile(r"(?i)(?<![a-z])(?:db|decibels?)(?![a-z])"),
    "amplitude": re.compile(r"(?i)(?<![a-z])amp(?:litude)?(?![a-z])"),
    "power": re.compile(r"(?i)(?<![a-z])(?:power|intensity)(?![a-z])"),
}


class PathHints(NamedTuple):
    sensor: str | None = None  # from a product identifier
    level: str | None = None  # from a product identifier or the file name
    directory_level: str | None = None  # from a directory such as `L2A`
    has_offset_baseline: bool = False  # processing baseline 04.00 or later
    is_earth_search: bool = False  # the `sentinel-2-l2a` collection, which removed the offset from most products
    is_theia: bool = False
    is_browser_export: bool = False
    is_collection_2_surface: bool = False


def parse_path(path: str) -> PathHints:
    directory, _, file_name = (path := path.partition("?")[0]).rpartition("/")
    hints = _parse_directory(directory)
    if match := _IDENTIFIER.search(file_name):
        hints = _parse_identifier(match, hints.has_offset_baseline)
    elif not hints.level and (level := _parse_level(file_name)):
        hints = hints._replace(level=level)
    if "raw" in file_name.lower() and _BROWSER_EXPORT.search(file_name):
        return hints._replace(is_browser_export=True, has_offset_baseline=False)
    is_surface = "_02_" in path and _COLLECTION_2_SURFACE.search(path)
    return hints._replace(is_collection_2_surface=True) if is_surface else hints


@lru_cache(maxsize=1024)
def _parse_directory(directory: str) -> PathHints:
    if matches := [*_IDENTIFIER.finditer(directory)]:
        return _parse_identifier(matches[-1])
    return PathHints(directory_level=next(filter(None, map(_parse_level, directory.split("/")[:-3:-1])), None))


def _parse_identifier(match: re.Match[str], has_offset_baseline: bool = False) -> PathHints:
    sensor: str | None
    if match["hls"]:
        sensor, level = (SENTINEL_2, "L2A") if match["hls_sensor"] == "S" else (LANDSAT_8, "L2")
    else:
        sensor = detect_sensor(match[0]) if match["landsat"] else SENTINEL_2
        level = match[f"{match.lastgroup}_level"]
    has_offset_baseline |= bool(match["baseline"])
    return PathHints(sensor, level, None, has_offset_baseline, bool(match["earth_search"]), bool(match["theia"]))


def _parse_level(name: str) -> str | None:
    levels = {*map(str.upper, _LEVEL_WORD.findall(name))}
    return f"L{levels.pop()}" if len(levels) == 1 else None


def parse_radar_units(file_name: str, *labels: str | None) -> str | None:
    """Return the radar units in a layer's `labels` (unit tag, description), or else in its `file_name`."""
    for label in filter(None, labels):
        if units := next((units for units, pattern in _RADAR_UNITS.items() if pattern.search(label)), None):
            return units
    if match := _HYP3.search(file_name):
        return {"p": "power", "a": "amplitude", "d": "db"}[match[1]]
    # `power` is left out here, because it also occurs in location names.
    return next((units for units in ("db", "amplitude") if _RADAR_UNITS[units].search(file_name)), None)


class ProductMetadata:
    """The path hints of `source`, and the text of its Landsat MTL or Sentinel-2 XML file if it has one."""

    def __init__(self, source: Source) -> None:
        self.source, self.hints = source, parse_path(source.files[0])
        if item := source.stac:
            self.hints = self.hints._replace(
                sensor=item.sensor or self.hints.sensor,
                level=item.level or self.hints.level,
                has_offset_baseline=item.has_offset_baseline or self.hints.has_offset_baseline,
                is_earth_search=item.is_offset_removed is not None or self.hints.is_earth_search,
            )
        self.landsat_text = self.sentinel_2_text = None
        if source.product_directory:
            # Files named by STAC asset key have no prefix, and their directory has the product's identifier.
            prefix = source.metadata_prefix or source.product_directory.rpartition("/")[2]
            suffixes = () if self.hints.sensor in (None, SENTINEL_2) else ("txt", "xml", "json")
            names = [f"{source.metadata_prefix}_MTL.txt", "MTL.txt", *(f"{prefix}_MTL.{suffix}" for suffix in suffixes)]
            self.landsat_text, self.sentinel_2_text = map(self._read_first_file, (names, _SENTINEL_2_FILES))

    @property
    def sensor(self) -> str | None:
        if text := self.landsat_text:
            if re.search(r"SENSOR_ID\W+MSS", text):
                return MSS_3 if re.search(r"LANDSAT_[123]", text) else MSS_5
            return LANDSAT_7 if re.search(r"LANDSAT_[457]", text) else LANDSAT_8
        return SENTINEL_2 if self.sentinel_2_text else self.hints.sensor

    @property
    def level(self) -> str | None:
        if match := re.search(r"(?:PROCESSING_LEVEL|DATA_TYPE)\W+(L[12])", self.landsat_text or ""):
            return match[1]
        if self.sentinel_2_text:
            return "L2A" if "BOA_QUANTIFICATION_VALUE" in self.sentinel_2_text else "L1C"
        return self.hints.level

    @instance_property
    def declares_offset_removed(self) -> bool:
        """Whether its STAC item, or one beside the bands, says so. Earth Search's `false` is unreliable."""
        if self.source.stac:
            return bool(self.source.stac.is_offset_removed)
        item = self._read_first_file([f"{self.source.product_directory.rpartition('/')[2]}.json", "item.json"])
        return bool(item and re.search(r'boa_offset_applied"\s*:\s*true', item))

    def get_sentinel_2_scaling(self, band: str) -> tuple[float, float] | None:
        """Return the scale and offset to reflectance x 10,000 in the product's XML."""
        if not (text := self.sentinel_2_text):
            return None
        quantification = re.search(r"<(?:BOA_|L2A_BOA_)?QUANTIFICATION_VALUE[^>]*>\s*([\d.]+)", text)
        if not quantification or not re.search(r"</[\w:-]+>\s*$", text[-200:]):
            raise UserError(f"The product metadata of {self.source.name} is corrupt. Download it again.")
        offset = re.search(rf"_ADD_OFFSET\s+band_id=.{PRESETS['s2-l1c'].index(band)}.\s*>\s*(-?[\d.]+)", text)
        scale = 10_000 / float(quantification[1])
        return scale, float(offset[1]) * scale if offset else 0.0

    def get_landsat_scaling(self, band: str) -> tuple[float, float] | None:
        """Return the scale and offset to reflectance x 10,000 in the MTL file."""
        # A level-2 MTL holds each key twice, the level-2 value first and then level 1's.
        keys = [rf"REFLECTANCE_{term}_BAND_{band[4:]}[\s\"=:>]+(-?\d[\d.eE+-]*)" for term in ("MULT", "ADD")]
        scale, offset = (re.search(key, self.landsat_text or "") for key in keys)
        return (round(float(scale[1]) * 1e4, 9), round(float(offset[1]) * 1e4, 6)) if scale and offset else None

    def _read_first_file(self, names: Sequence[str]) -> str | None:
        """Return the text of the first of `names` that exists in a local product directory."""
        if not (directory := self.source.product_directory) or "://" in directory:
            return None
        return next(filter(None, (read_optional_text(f"{directory}/{name}") for name in names)), None)
