"""Matches the scenes of two lists by name or by extent, such as optical scenes and their radar or later date."""

import re
from collections import defaultdict

import numpy as np

from bimim.errors import format_truncated_list, require
from shards.reading.source import IMAGE_SUFFIXES, Source, read_source_grid


def match_sources(sources: list[Source], extras: list[Source], extra_path: str) -> list[Source]:
    """Return the one of `extras`, the scenes of `extra_path`, that matches each source's name or else its extent."""
    is_single_pair = len(extras) == len({source.files for source in sources}) == 1
    matches = extras * len(sources) if is_single_pair else pair_sources_by_name(sources, extras)
    extra_bounds = np.array([] if all(matches) else [*map(_read_geographic_bounds, extras)])

    def complete_match(source: Source, extra: Source | None) -> Source:
        if extra is None:
            bounds = _read_geographic_bounds(source)
            sizes = np.minimum(extra_bounds[:, 2:], bounds[2:]) - np.maximum(extra_bounds[:, :2], bounds[:2])
            fractions = np.nan_to_num(sizes.clip(0).prod(1) / np.prod(bounds[2:] - bounds[:2]))
            names = [extras[index].name for index in np.flatnonzero(fractions > 0.95 * fractions.max())]
            require(names, f"{extra_path} has nothing for {source.name}: no file matches its name or extent.")
            require(len(names) == 1, f"{format_truncated_list(names)} all cover {source.name}. Name one after it.")
            extra = extras[fractions.argmax()]
        return extra

    return [*map(complete_match, sources, matches)]


def pair_sources_by_name(sources: list[Source], extras: list[Source]) -> list[Source | None]:
    """Return each source's only match in `extras`, ignoring tokens that mark a whole list, as S2Hand and S1Hand do."""
    source_tokens, extra_tokens = ([_tokenize_name(source.name) for source in group] for group in (sources, extras))

    def build_keys(names: list[list[str]], other_names: list[list[str]]) -> list[tuple[str, ...]]:
        markers = set.intersection(*map(set, names)) - set().union(*other_names)
        return [tuple(token for token in tokens if token not in markers or token.isdigit()) for tokens in names]

    matches = defaultdict(list)
    for key, extra in zip(build_keys(extra_tokens, source_tokens), extras, strict=True):
        matches[key].append(extra)
    keys = build_keys(source_tokens, extra_tokens)
    return [matches[key][0] if key and len(matches[key]) == 1 else None for key in keys]


def _tokenize_name(name: str) -> list[str]:
    relative_name = name.lower().partition("/")[2] or name.lower()
    return [token for token in re.findall(r"[^\W_]+", relative_name) if f".{token}" not in IMAGE_SUFFIXES]


def _read_geographic_bounds(source: Source) -> np.ndarray:
    grid = read_source_grid(source)
    return np.array(grid.compute_bounds("EPSG:4326") if grid.is_georeferenced else [np.nan] * 4)
