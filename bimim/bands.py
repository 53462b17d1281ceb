"""Band names: their sensors, wavelengths, alternative spellings and presets."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from bimim.errors import UserError, format_truncated_list, require

BandList = Sequence[str] | str

REFLECTANCE, UNIT_REFLECTANCE = "reflectance x 10000", "reflectance 0..1"
EIGHT_BIT, DECIBELS, RAW = "8-bit", "dB", "raw"

SENTINEL_2, SENTINEL_1, LANDSAT_8, LANDSAT_7 = "Sentinel-2", "Sentinel-1", "Landsat 8/9", "Landsat 4-7"
MSS_5, MSS_3 = "Landsat 4/5 MSS", "Landsat 1-3 MSS"
GENERIC, SPECTROMETER = "generic", "spectrometer"
_PREFIXES = {LANDSAT_8: "L8", LANDSAT_7: "L7", MSS_5: "M5", MSS_3: "M3"}
LANDSAT_SENSORS = tuple(_PREFIXES)
UNTABULATED_SENSORS = ("modis", "aster", "cbers")  # their bands get names such as `modis_b1`, and no wavelength
_SENSORS_BY_PREFIX = {"s2": SENTINEL_2, "l8": LANDSAT_8, "l9": LANDSAT_8, "m5": MSS_5, "m3": MSS_3}
_SENSORS_BY_PREFIX |= dict.fromkeys(("l4", "l5", "l6", "l7"), LANDSAT_7)


@dataclass(frozen=True)
class Band:
    name: str
    sensor: str = GENERIC
    nanometres: float | None = None  # the central wavelength
    role: str = ""

    @cached_property
    def is_known(self) -> bool:
        return self.sensor != GENERIC or self.nanometres is not None

    @cached_property
    def is_radar(self) -> bool:
        return self.sensor == SENTINEL_1

    @cached_property
    def is_reflective(self) -> bool:
        """Whether it is a multispectral band of reflected sunlight. A spectrometer's may be radiance or counts."""
        return self.nanometres is not None and self.nanometres < 3000 and self.sensor != SPECTROMETER

    @cached_property
    def is_optical(self) -> bool:
        return self.nanometres is not None or self.sensor == SPECTROMETER


_SENSOR_BANDS: dict[str, dict[str, tuple[float | None, str]]] = {
    SENTINEL_2: {
        "B01": (442.7, "aerosol"), "B02": (492.7, "blue"), "B03": (559.8, "green"), "B04": (664.6, "red"),
        "B05": (704.1, "red edge 1"), "B06": (740.5, "red edge 2"), "B07": (782.8, "red edge 3"),
        "B08": (832.8, "NIR"), "B8A": (864.7, "narrow NIR"), "B09": (945.1, "water vapour"),
        "B10": (1373.5, "cirrus"), "B11": (1613.7, "SWIR 1"), "B12": (2202.4, "SWIR 2"),
    },
    LANDSAT_8: {
        "L8_B1": (443, "aerosol"), "L8_B2": (482, "blue"), "L8_B3": (561, "green"), "L8_B4": (655, "red"),
        "L8_B5": (865, "NIR"), "L8_B6": (1609, "SWIR 1"), "L8_B7": (2201, "SWIR 2"),
        "L8_B8": (590, "panchromatic"), "L8_B9": (1373, "cirrus"),
        "L8_B10": (10895, "thermal"), "L8_B11": (12005, "thermal"),
    },
    LANDSAT_7: {
        "L7_B1": (485, "blue"), "L7_B2": (560, "green"), "L7_B3": (660, "red"), "L7_B4": (835, "NIR"),
        "L7_B5": (1650, "SWIR 1"), "L7_B6": (11450, "thermal"), "L7_B7": (2220, "SWIR 2"),
        "L7_B8": (710, "panchromatic"),
    },
    MSS_5: {"M5_B1": (550, "green"), "M5_B2": (650, "red"), "M5_B3": (750, "red edge"), "M5_B4": (950, "NIR")},
    MSS_3: {"M3_B4": (550, "green"), "M3_B5": (650, "red"), "M3_B6": (750, "red edge"), "M3_B7": (950, "NIR")},
    SENTINEL_1: dict.fromkeys(("VV", "VH", "HH", "HV"), (None, "radar")),
    # STAC's common names, for RGB images and for providers that name files by colour.
    GENERIC: {
        "coastal": (443, "aerosol"), "blue": (490, "blue"), "green": (560, "green"), "red": (665, "red"),
        "rededge1": (704, "red edge 1"), "rededge": (725, "red edge"), "rededge2": (740, "red edge 2"),
        "rededge3": (783, "red edge 3"), "nir": (833, "NIR"), "nir08": (865, "narrow NIR"),
        "nir09": (945, "water vapour"), "cirrus": (1374, "cirrus"), "swir16": (1614, "SWIR 1"),
        "swir22": (2202, "SWIR 2"), "green_i": (531, "green I"), "yellow": (610, "yellow"),
    },
}  # fmt: skip
KNOWN_BANDS = {
    name: Band(name, sensor, *entry) for sensor, bands in _SENSOR_BANDS.items() for name, entry in bands.items()
}
COMMON_SPELLINGS = {
    "swir1": "swir16", "swir2": "swir22", "coastal_blue": "coastal", "green_ii": "green", "red_edge": "rededge",
    "red_edge_1": "rededge1", "red_edge_2": "rededge2", "red_edge_3": "rededge3", "nir1": "nir", "nir2": "nir09",
    "near_infrared": "nir",
}  # fmt: skip
_SPELLINGS = {name.lower(): name for name in KNOWN_BANDS} | COMMON_SPELLINGS
# The bands that STAC's common names stand for in each sensor's products.
_COMMON_NAMES = {
    SENTINEL_2: {
        "coastal": "B01", "blue": "B02", "green": "B03", "red": "B04", "rededge1": "B05", "rededge2": "B06",
        "rededge3": "B07", "nir": "B08", "nir08": "B8A", "nir09": "B09", "cirrus": "B10", "swir16": "B11",
        "swir22": "B12",
    },
    LANDSAT_8: {
        "coastal": "L8_B1", "blue": "L8_B2", "green": "L8_B3", "red": "L8_B4", "nir08": "L8_B5", "nir": "L8_B5",
        "swir16": "L8_B6", "swir22": "L8_B7", "cirrus": "L8_B9",
    },
    LANDSAT_7: {
        "blue": "L7_B1", "green": "L7_B2", "red": "L7_B3", "nir08": "L7_B4", "nir": "L7_B4", "swir16": "L7_B5",
        "swir22": "L7_B7",
    },
    MSS_5: {"green": "M5_B1", "red": "M5_B2", "nir08": "M5_B3", "nir09": "M5_B4"},
    MSS_3: {"green": "M3_B4", "red": "M3_B5", "nir08": "M3_B6", "nir09": "M3_B7"},
}  # fmt: skip
_NUMBERED_BAND = re.compile(r"(?:(l[4-9]|s2|m[35])[_:])?(?:s[rt]_)?b(?:and[ _]?)?0*(\d{1,2}a?)")
_WAVELENGTH = re.compile(r"(\d+(?:\.\d+)?) ?nm")
_CUBE_BAND = re.compile(r"\d+of\d+")
_BAND_RANGE = re.compile(r"(\d+)(?:[-\N{EN DASH}:](\d+))?")

_S2_BANDS, _ATMOSPHERIC_BANDS = list(_SENSOR_BANDS[SENTINEL_2]), ("B01", "B09", "B10")
DEFAULT_BANDS = [name for name in _S2_BANDS if name not in _ATMOSPHERIC_BANDS]
PRESETS = {
    "s2-l1c": _S2_BANDS,
    "s2-l2a": [name for name in _S2_BANDS if name != "B10"],
    "s2-10": DEFAULT_BANDS,
    "eurosat": [*(name for name in _S2_BANDS if name != "B8A"), "B8A"],
    "marida": [name for name in _S2_BANDS if name not in ("B09", "B10")],
    "landsat8": [f"L8_B{number}" for number in range(1, 8)],
    "s1": ["VV", "VH"],
    "rgb": ["red", "green", "blue"],
    "rgbn": ["red", "green", "blue", "nir"],
}
MAX_BANDS = 1024


@cache
def describe_band(name: str) -> Band:
    """Return the metadata of the band `name`. Unknown names such as `dem` are valid, and have no wavelength."""
    if wavelength := _WAVELENGTH.fullmatch(name):
        return Band(name, SPECTROMETER, float(wavelength[1]))
    if band := KNOWN_BANDS.get(get_base_band(name)):
        return replace(band, name=name)
    return Band(name, SPECTROMETER if _CUBE_BAND.fullmatch(name) else GENERIC)


@cache
def get_base_band(name: str) -> str:
    """Return `B02` for `B02#1`, a further layer of that band such as a second date. Other names are unchanged."""
    return name.partition("#")[0]


def _parse_repeated_band(name: str, sensor: str) -> str:
    """Return `B02#1` for `b2_1` and `B02#post` for `post_b2`, or `name` if it is not one band and a qualifier."""
    if name in KNOWN_BANDS:
        return name
    splits = [(name[: match.start()], name[match.end() :]) for match in re.finditer(r"[_#. -]", name)]
    for band, qualifier in [*splits, *(split[::-1] for split in splits)]:
        tokens = re.split(r"[\W_]+", qualifier)
        is_derived = "ratio" in tokens or any(canonicalize_band(token, sensor) in KNOWN_BANDS for token in tokens)
        if canonicalize_band(band, sensor) in KNOWN_BANDS and not is_derived:
            return f"{canonicalize_band(band, sensor)}#{qualifier}"
    return name


def name_repeated_bands(names: Sequence[str], sensor: str) -> list[str]:
    """Rename the further layers of each band in `names`, as in an Earth Engine stack `B2, B3, B2_1, B3_1`."""
    if not KNOWN_BANDS.keys() & {*names}:
        return list(names)
    renamed = [_parse_repeated_band(name, sensor) for name in names]
    return renamed if len({*renamed}) == len(renamed) else list(names)


def resolve_common_name(name: str, sensor: str | None) -> str:
    """Return the band of `sensor` that a common name such as `nir08` stands for, or else `name`."""
    return _COMMON_NAMES.get(sensor or GENERIC, {}).get(name, name)


def format_wavelength(nanometres: float) -> str:
    return f"{nanometres:g}nm"


@cache
def canonicalize_band(spelling: str, sensor: str = SENTINEL_2) -> str:
    """Return the canonical name for `spelling`. A band number without a sensor prefix, such as B5, is `sensor`'s."""
    text = spelling.strip().lower()
    if match := _NUMBERED_BAND.fullmatch(text):
        sensor = _SENSORS_BY_PREFIX.get(match[1], sensor)
        if sensor in UNTABULATED_SENSORS:
            return f"{sensor}_b{match[2]}"
        prefix, number = _PREFIXES.get(sensor), match[2].upper()
        return f"{prefix}_B{number}" if prefix else f"B{number:0>2}"
    if wavelength := _WAVELENGTH.fullmatch(text):
        return format_wavelength(float(wavelength[1]))
    if "#" in text and (base_band := canonicalize_band(get_base_band(text), sensor)) in KNOWN_BANDS:
        return f"{base_band}#{text.partition('#')[2]}"
    return _SPELLINGS.get(re.sub(r"[ -]", "_", text), text)


def parse_bands(bands: BandList, sensor: str = SENTINEL_2) -> list[str]:
    """Return the canonical names for a preset, a list, or names separated by commas, semicolons or spaces."""
    return list(_parse_band_text(bands if isinstance(bands, str) else ",".join(bands), sensor))


@lru_cache(maxsize=256)  # the reader calls it for each file of a collection
def _parse_band_text(text: str, sensor: str) -> list[str]:
    text, names = re.sub(r"(?i)(?<=band) (?=\d)|(?<=\d) (?=nm|-)|(?<=-) (?=\d)", "", text), []
    for token in re.findall(r"[^\s,;\[\]'\"]+", text):
        names += PRESETS.get(token.lower().replace("_", "-"), [canonicalize_band(token, sensor)])
    require(names, f"The band list is empty. Name the bands, or a preset: {', '.join(PRESETS)}.")
    require(len(names) <= MAX_BANDS, f"{len(names)} bands are more than the limit of {MAX_BANDS}.")
    duplicates = sorted(name for name, count in Counter(names).items() if count > 1)
    require(not duplicates, f"The band list names {format_truncated_list(duplicates)} more than once.")
    return name_repeated_bands(names, sensor)


def format_band_list(bands: Sequence[str]) -> str:
    """Format `bands` for the log. More than 20 are abbreviated to a range."""
    return ", ".join(bands) if len(bands) <= 20 else f"{bands[0]} to {bands[-1]} ({len(bands)})"


def get_sensor(bands: Sequence[str]) -> str:
    return describe_band(bands[0]).sensor


def sort_bands(names: Iterable[str]) -> list[str]:
    """Sort `names` in their sensors' order, so that a model is independent of a file's. Other names follow unsorted."""
    ranks = {name: rank for rank, name in enumerate(KNOWN_BANDS) if KNOWN_BANDS[name].sensor != GENERIC}

    def get_sort_key(name: str) -> tuple[bool, bool, int]:
        band = describe_band(name)
        return not band.is_optical, band.sensor != SPECTROMETER, ranks.get(name, len(KNOWN_BANDS))

    return sorted(names, key=get_sort_key)


def group_by_source(bands: Sequence[str]) -> list[list[int]]:
    """Return the indices of the first optical sensor's bands and, if there are any, of all others, such as radar."""
    kinds = [(band.is_optical, band.sensor) for band in map(describe_band, bands)]
    primary = next((kind for kind in kinds if kind[0]), kinds[0])
    groups = ([index for index, kind in enumerate(kinds) if (kind == primary) == match] for match in (True, False))
    return [indices for indices in groups if indices]


def group_by_spectrum(bands: Sequence[str]) -> list[list[int]]:
    """Return the band indices of SatMAE's groups (visible and NIR; red edge and narrow NIR; SWIR) and of the rest."""
    groups: dict[str, list[int]] = {}
    for index, band in enumerate(map(describe_band, bands)):
        if band.nanometres is None or band.nanometres >= 3000:
            kind = "other"
        elif band.nanometres > 1000:
            kind = "SWIR"
        else:
            kind = "visible" if band.nanometres < 700 or band.role == "NIR" else "red edge"
        groups.setdefault(kind, []).append(index)
    return list(groups.values())


def choose_bands(requested: BandList | None, available: Sequence[str], source_name: object) -> list[str]:
    """Resolve `requested` against the `available` bands. None selects all but Sentinel-2's three atmospheric bands."""
    if requested is None:
        return sort_bands([name for name in available if get_base_band(name) not in _ATMOSPHERIC_BANDS] or available)
    names = parse_bands(requested, get_sensor(available))
    if names == ["all"]:
        return sort_bands(available)
    if names in (["optical"], ["radar"]) and names[0] not in available:
        matches = [name for name in available if getattr(describe_band(name), f"is_{names[0]}")]
        require(matches, f"{source_name} has no {names[0]} band. It has {format_truncated_list(available, 15)}.")
        return choose_bands(None, matches, source_name)
    if names == PRESETS["rgb"]:
        names_by_role = {describe_band(name).role: name for name in available if name in KNOWN_BANDS}
        names = [names_by_role.get(name, name) for name in names]
    names = [_match_spelling(name, available) for name in names]
    if cube_bands := [name for name in available if describe_band(name).sensor == SPECTROMETER]:
        ranges = (_expand_band_range(token, cube_bands, source_name) for token in names)
        names = list(dict.fromkeys(name for band_range in ranges for name in band_range))
    get_band_indices(names, available, source_name)
    return names


def _match_spelling(name: str, available: Sequence[str]) -> str:
    sensor = get_sensor(available)
    spellings = (name, resolve_common_name(name, sensor), _parse_repeated_band(name, sensor))
    return next((spelling for spelling in spellings if spelling in available), name)


def _expand_band_range(token: str, bands: list[str], source_name: object) -> list[str]:
    """Return the `bands` that a 1-based `token` such as `5` or `1-103` selects. Any other token is a band name."""
    if not (match := _BAND_RANGE.fullmatch(token)):
        return [token]
    first, last, count = int(match[1]), int(match[2] or match[1]), len(bands)
    require(1 <= first <= last <= count, f"{source_name} has the bands 1-{count}, so --bands cannot take {token}.")
    return bands[first - 1 : last]


def get_band_indices(requested: Sequence[str], available: Sequence[str], source_name: object) -> list[int]:
    """Return the index in `available` of each `requested` band, or raise `UserError` that lists the missing ones."""
    if missing := [name for name in requested if name not in available]:
        raise UserError(
            f"{source_name} lacks the band{'s' * (len(missing) > 1)} {format_truncated_list(missing, 13)}. It has "
            f"{format_truncated_list(available, 15)}. Use imagery with all bands, or choose others with --bands."
        )
    return [available.index(name) for name in requested]


def list_presets(band_count: int) -> list[str]:
    return [name for name, bands in PRESETS.items() if len(bands) == band_count]


def find_nearest_band(name: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate most similar to `name`: itself, the nearest wavelength, or another radar polarisation."""
    if name in candidates:
        return name
    if (band := describe_band(name)).is_radar:
        return next((candidate for candidate in candidates if describe_band(candidate).is_radar), None)
    return find_nearest_wavelength(band.nanometres, candidates) if band.nanometres else None


def find_nearest_wavelength(nanometres: float, candidates: Sequence[str]) -> str | None:
    gaps = {band.name: abs(band.nanometres - nanometres) for band in map(describe_band, candidates) if band.nanometres}
    return min(gaps, key=gaps.__getitem__, default=None)
