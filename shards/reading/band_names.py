"""Parses file names, layer descriptions and wavelengths into bands, sensors and auxiliary layers."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from bimim import bands
from bimim.bands import KNOWN_BANDS, LANDSAT_7, LANDSAT_8, MSS_3, MSS_5, SENTINEL_2, canonicalize_band
from bimim.errors import UserError, require
from bimim.utils.files import read_text
from shards.tables import Table

ANY_LANDSAT = "Landsat"  # the sensor of a name that does not identify which Landsat it is
MIN_CUBE_BANDS = 25  # fewer could be a multispectral sensor's, whose order matters


def compile_token(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to match in any letter case, between characters that are not alphanumeric."""
    return re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", re.IGNORECASE)


_COMMON_NAMES = [*(name for name, band in KNOWN_BANDS.items() if band.sensor == bands.GENERIC), *bands.COMMON_SPELLINGS]
# A numbered name such as `red_edge_1` is excluded, because in a file name the number may be a chip index.
_COLOURS = "|".join(sorted((name for name in _COMMON_NAMES if not re.search(r"_\d", name)), key=len, reverse=True))
_NUMBERED = compile_token(rf"(b(?:and[_ ]?)?(?:0?[1-9]|1[0-2]|0?8a)|[vh]{{2}})(?:[_-](?:{_COLOURS}))?")
_COLOUR, _RESOLUTION = compile_token(f"({_COLOURS})"), compile_token(r"r?(\d{1,3})m")
# Besides the band, the files of one scene differ in resolution, Landsat or THEIA product type and Sentinel-1 counter.
_FILE_SPECIFIC = compile_token(r"r?\d{1,3}m|s[rt]|[fs]re|(?<=-[0-9a-f]{6}-)00\d$")
_QUALITY = compile_token(
    r"msk|masks?|b?qa\d*|scl|fmask|clm|cld(?:prb)?|clp|udm2?|cloudmask|datamask|tci|pvi|aot|wvp|preview"
    r"|thumb(?:nail)?|quick-?look|qkl|ql|browse|labels?|reference_map|[sv][az]a|gm(?=_b\d)"
)
_QUALITY_DIRECTORIES = {"qi_data", "preview", "masks", "mask", "labels", "label", "reference_maps", "gap_mask"}
# These words also occur in class and location names, so they count only beside the scene that they belong to.
_AUXILIARY = compile_token(r"clouds?|probability|prob|quality|visual|overview|rgb|cl|conf")
_SENSOR_PATTERNS = {
    SENTINEL_2: compile_token(r"s2[a-d]?|s30|msil[12][ac]|sentinel[-_ ]?2[a-d]?|t\d\d[a-z]{3}(?=_\d{8}t)"),
    MSS_3: compile_token(r"lm0[123]|lm[123]\d{13}[a-z]{3}\d\d"),
    MSS_5: compile_token(r"lm0[45]|lm[45]\d{13}[a-z]{3}\d\d"),
    LANDSAT_7: compile_token(r"l[et]0[457]|l[et][457]\d{13}[a-z]{3}\d\d|landsat[-_ ]?0?[457]"),
    LANDSAT_8: compile_token(r"l[co]0[89]|l[co][89]\d{13}[a-z]{3}\d\d|l30|landsat[-_ ]?0?[89]"),
    "modis": compile_token(r"sur_refl|nadir_reflectance|m[oyc]d\d\d[a-z][a-z\d]"),
    "aster": compile_token(r"ast_(?:l1[abt]|0\d(?:xt)?)"),
    "cbers": compile_token(r"cbers[-_ ]?\d[ab]?"),
    ANY_LANDSAT: compile_token(r"landsat|sr_b\d"),
}
_LANDSAT_8_LAYER, _LANDSAT_7_LAYER = map(compile_token, ("sr_b6|st_b10|qa_aerosol", "st_b6|atmos_opacity|vcid"))
_BAND_NUMBER = re.compile(r"(?i)(?:s[rt]_)?b(?:and[_ ]?)?0*(\d+)")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?(?:e[+-]?\d+)?", re.IGNORECASE)
_WAVELENGTH_COLUMN = re.compile(r"wavelength|cent(?:re|er)|lambda|(?:nm|wl|cwl)(?![a-z])")


class BandFileName(NamedTuple):
    scene_key: str  # equal for all files of a scene
    prefix: str  # the text before the band token
    token: str
    resolution: int  # metres, or 0 if the name has none


def parse_band_file_name(stem: str) -> BandFileName | None:
    """Split `stem` at its last band token, or return None if it has none."""
    if not (matches := _match_band_tokens(stem)):
        return None
    before, after = stem[: matches[-1].start()], stem[matches[-1].end() :]
    scene_key = re.sub(r"[\W_]+", "_", _FILE_SPECIFIC.sub("", f"{before}_{after}")).strip("_")
    prefix, resolution = re.sub(r"(?i)(?:[\W_](?:s[rt]|[fs]re))?[\W_]*$", "", before), _RESOLUTION.search(stem)
    return BandFileName(scene_key.lower(), prefix, matches[-1][1], int(resolution[1]) if resolution else 0)


def find_band_tokens(stem: str) -> list[str]:
    """Return the band tokens in a name such as `stack_B4_B3_B2`."""
    return [match[1] for match in _match_band_tokens(stem)]


@lru_cache(maxsize=256)  # discovery and the layout key both search a chip's name
def _match_band_tokens(stem: str) -> list[re.Match[str]]:
    return [*_NUMBERED.finditer(stem)] or [*_COLOUR.finditer(stem)]


def is_quality_layer(stem: str, directories: Sequence[str] = ()) -> bool:
    return bool(_QUALITY.search(stem)) or any(name.lower() in _QUALITY_DIRECTORIES for name in directories)


@lru_cache(maxsize=4096)
def is_auxiliary_layer(name: str) -> bool:
    return bool(_QUALITY.search(name) or _AUXILIARY.search(name))


def detect_sensor(*names: str) -> str | None:
    """Return the sensor of the first of `names` that mentions one. A later name may identify which Landsat it is."""
    sensors = [*filter(None, map(_match_sensor, names))]
    if sensors[:1] == [ANY_LANDSAT]:
        return next((sensor for sensor in sensors if sensor not in (ANY_LANDSAT, SENTINEL_2)), ANY_LANDSAT)
    return sensors[0] if sensors else None


@lru_cache(maxsize=4096)
def _match_sensor(name: str) -> str | None:
    return next((sensor for sensor, pattern in _SENSOR_PATTERNS.items() if pattern.search(name)), None)


def infer_landsat_sensor(tokens: Sequence[str], layer_names: Sequence[str]) -> str | None:
    """Return the only Landsat sensor that has the bands `tokens` and `layer_names`, or None if several have."""
    numbers, text = {int(match[1]) for match in map(_BAND_NUMBER.fullmatch, tokens) if match}, " ".join(layer_names)
    if _LANDSAT_7_LAYER.search(text):
        return LANDSAT_7
    if _LANDSAT_8_LAYER.search(text) or not numbers or max(numbers) > 8 or (6 in numbers and 1 not in numbers):
        return LANDSAT_8
    return LANDSAT_7 if numbers >= {1, 2, 3, 4, 5, 7} and 6 not in numbers else None  # band 6 is thermal in TM


def has_landsat_numbering(tokens: Sequence[str]) -> bool:
    """B2 to B7, or TM's B1 to B5 and B7, without B8A, B12 or Sentinel-2's leading zeros, fit both sensors."""
    names = {token.upper().replace("AND", "") for token in tokens}
    return names >= {"B2", "B3", "B4", "B5", "B7"} and bool(names & {"B1", "B6"}) and not names & {"B8A", "B12"}


@lru_cache(maxsize=256)
def parse_layer_labels(descriptions: tuple[str | None, ...], sensor: str | None) -> list[str] | None:
    """Return a stack's layer labels, or None if `descriptions` are incomplete or only count: `Band 1`, `Band 2`."""
    if not all(descriptions):
        return None
    labels = [str(label).strip() for label in descriptions]
    is_known = [canonicalize_band(label) in KNOWN_BANDS for label in labels]
    if len({*labels}) < len(labels):
        # Stacked dates repeat their band names. `Band 1` repeats in any stack made of single-band files.
        if len({*labels}) == 1 or not all(is_known) or "band" in " ".join(labels).lower():
            return None
        occurrences = [labels[:index].count(label) for index, label in enumerate(labels)]
        return [f"{label}_{count}" if count else label for label, count in zip(labels, occurrences, strict=True)]
    numbers = ["".join(re.findall(r"\d+a?", label.lower())[-1:]).lstrip("0") for label in labels]
    is_counter = numbers == [*map(str, range(1, len(labels) + 1))]
    if is_counter and not (sensor and all(re.fullmatch(r"(SR_)?B0?\d", label) for label in labels)):
        return None
    names = [
        label if is_band or is_auxiliary_layer(label) else next(iter(find_band_tokens(label)), label)
        for label, is_band in zip(labels, is_known, strict=True)
    ]
    return names if len({*map(canonicalize_band, names)}) == len(names) else labels


def number_bands(band_count: int) -> list[str]:
    """Return names such as `17of200`, which no cube with another `band_count` has."""
    return [f"{number}of{band_count}" for number in range(1, band_count + 1)]


def find_bad_bands(dataset: Any) -> set[int]:
    """Return the band numbers, from 1, that ENVI's bad-band list `bbl` marks with 0."""
    if dataset.driver == "ENVI":
        flags = _NUMBER.findall(dataset.tags(ns="ENVI").get("bbl", "").replace(",", " "))
    else:
        flags = [dataset.tags(number).get("bbl", "1") for number in range(1, dataset.count + 1)]
    return {number for number, flag in enumerate(flags, 1) if re.fullmatch(r"0[.0]*(e[+-]?\d+)?", flag.strip())}


def read_wavelength_names(dataset: Any) -> list[str] | None:
    """Return a name such as `865nm` for each band, if the header of `dataset` gives all wavelengths."""
    texts = []
    for number in range(1, dataset.count + 1):
        tags = {key.lower(): value for key, value in dataset.tags(number).items()}
        texts.append(tags.get("wavelength", "").strip())
        is_other_quantity = tags.get("wavelength_units", "").lower() in ("index", "wavenumber", "ghz", "mhz")
        if is_other_quantity or not _NUMBER.fullmatch(texts[-1]):
            return None
    return _format_wavelength_names(texts)


def read_wavelengths(path: Path) -> list[str]:
    """Name bands by their centres in nanometres or micrometres: a table's column, one per line, or all on one line."""
    try:
        table = Table(path, lambda names: len(names) > 1 and any(map(_WAVELENGTH_COLUMN.match, names)), "wavelengths")
    except UserError:
        lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
        cells = [(f"{path}, line {number}", line) for number, line in lines if re.match(r"[\[{]?\s*\d", line)]
        if len(cells) == 1:
            cells = [(cells[0][0], cell) for cell in re.findall(r"[^\s,;\[\]{}]+", cells[0][1])]
    else:
        cells = [(location, row[next(filter(_WAVELENGTH_COLUMN.match, table.columns))]) for location, row in table]
    for location, cell in cells:
        require(_NUMBER.fullmatch(cell), f"{location} has {cell!r} where a wavelength such as 1419.62 should be.")
    if cells and (names := _format_wavelength_names([cell for _, cell in cells])):
        return names
    raise UserError(f"{path} must list one wavelength per band, all in nanometres or micrometres, not band numbers.")


def _format_wavelength_names(texts: list[str]) -> list[str] | None:
    """Return None if the numbers in `texts` count the bands, repeat or are too small to be wavelengths."""
    wavelengths = [float(text.replace(",", ".")) for text in texts]
    factor = 1000 if max(wavelengths) < 20 else 1
    names = [bands.format_wavelength(wavelength * factor) for wavelength in wavelengths]
    is_counter = len(wavelengths) > 1 and wavelengths == [*range(1, len(wavelengths) + 1)]
    return names if not is_counter and min(wavelengths) * factor >= 150 and len({*names}) == len(names) else None
