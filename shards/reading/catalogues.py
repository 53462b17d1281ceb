"""CSV files that list images: fMoW-Sentinel's, and any with a column of paths."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bimim.errors import UserError, require
from shards.reading.file_discovery import FileEntry, build_file_source, find_file_sources
from shards.reading.source import Source
from shards.tables import PATH_COLUMNS, Table

_FMOW_COLUMNS, _FMOW_SPLITS = ("category", "location_id", "image_id"), ("train", "val", "test_gt", "test")


def find_catalogue(path: Path) -> Path | None:
    """Return `path` if it is a CSV, or the training list of an fMoW directory, which also holds failed downloads."""
    if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
        return path
    with suppress(UserError, OSError):
        return path / "train.csv" if has_fmow_columns(_open_catalogue(path / "train.csv").columns) else None
    return None


def has_fmow_columns(columns: list[str]) -> bool:
    return {*_FMOW_COLUMNS} <= {*columns}


def read_catalogue(path: Path) -> list[Source]:
    sources = [source for _, _, source in iterate_catalogue_rows(_open_catalogue(path))]
    require(sources, f"{path} lists no images.")
    return sources


def _open_catalogue(path: Path) -> Table:
    expected = f"a column of image paths (such as `path`), or fMoW's {', '.join(_FMOW_COLUMNS)}"
    expected += ". A table of points' band values is for `finetune`, `evaluate` and `predict`"
    return Table(path, lambda columns: has_fmow_columns(columns) or bool({*columns} & {*PATH_COLUMNS}), expected)


def iterate_catalogue_rows(table: Table, column: str | None = None) -> Iterator[tuple[str, dict[str, str], Source]]:
    """Yield each row's location, cells and source. `column` has the paths if none of `PATH_COLUMNS` exists."""
    directory, is_fmow = table.path.absolute().parent, has_fmow_columns(table.columns)
    column = table.find_column(*PATH_COLUMNS) or (None if is_fmow else column)
    split = next((name for name in _FMOW_SPLITS if name in table.path.stem.lower()), None)
    splits = ["test_gt", "test"] if split in ("test", "test_gt") else [split] if split else _FMOW_SPLITS
    roots = [root / name for root in (directory / "fmow-sentinel", directory) for name in splits]
    roots = [root for root in roots if root.is_dir()]
    for location, row in table:
        name = row[column].replace("\\", "/") if column else ""
        candidates = {name: directory / os.path.expanduser(name)} if name else {}
        if is_fmow and not any(path.is_file() for path in candidates.values()):
            category, site, image = (re.sub(r"[.,]0+$", "", row[key].lower()) for key in _FMOW_COLUMNS)
            name = f"{category}/{category}_{site}/{category}_{site}_{image}.tif"
            candidates = {f"{root.name}/{name}": root / name for root in roots} or candidates
            require(candidates, f"{table.path} lists fMoW-Sentinel, but no fmow-sentinel/{splits[0]} is beside it.")
        require(candidates, f"{location} has no image path.")
        existing = {name: path for name, path in candidates.items() if path.exists()}
        advice = "Put the split's name (train, val) in the CSV's name."
        require(len(existing) < 2, f"{location} fits both {' and '.join(existing)}. {advice}")
        name, path = next(iter((existing or candidates).items()))
        if path.is_dir():
            sources = find_file_sources([str(path)]).sources
            require(len(sources) == 1, f"{location}: {path} holds {len(sources)} scenes, not one.")
            yield location, row, replace(sources[0], name=name)
            continue
        status = (path.stat().st_size, path.stat().st_mtime) if existing else (0, 0.0)
        if is_fmow:
            yield location, row, Source(name, (str(path),), *status, preset="s2-l1c")
        else:
            yield location, row, build_file_source(FileEntry(str(path), name, *status))
