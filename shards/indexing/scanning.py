"""Locates the members of each sample in one file, without reading their pixels."""

import json
import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from bimim.errors import require
from bimim.utils.files import encode_text
from shards.index_format import MEMBER_DTYPE
from shards.indexing.files import SourceFile, open_parquet
from shards.indexing.layouts import COPERNICUS, Layout, explain_member_errors
from shards.indexing.members import PARQUET, open_member
from shards.indexing.tars import TarMember, iterate_members, split_suffix
from shards.indexing.zip_archive import compute_checksum

_MEMBER_FIELDS = MEMBER_DTYPE.names or ()
_COPERNICUS_PATCH = re.compile(r"[^/]+/([^/]+)/\d{8}")  # its JSON lists images as <cell>/<patch>/<date>


class Scan(NamedTuple):
    """The complete samples of one file."""

    keys: np.ndarray  # (n,) hashes
    members: np.ndarray  # (n, columns) of `MEMBER_DTYPE`
    incomplete_count: int  # of the samples that lack a member


def hash_key(key: str) -> int:
    return xxh3_64_intdigest(encode_text(key))


def match_keys(keys: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the index of the first of `candidates` that equals each of `keys`, or -1."""
    if not len(candidates):
        return np.full(len(keys), -1)
    order = np.argsort(candidates, kind="stable")
    indices = order[np.searchsorted(candidates, keys, sorter=order).clip(max=len(order) - 1)]
    return np.where(candidates[indices] == keys, indices, -1)


def has_duplicates(keys: np.ndarray) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def scan_file(file: SourceFile, layout: Layout, with_checksums: bool, with_keys: bool) -> Scan:
    """`with_keys` asks for keys also where they cost a read, as in Parquet."""
    if layout.suffixes == [PARQUET]:
        with explain_member_errors(file):
            return _scan_parquet(file, with_keys)
    # Each record is a key's hash and the fields of `MEMBER_DTYPE`. Lists would take five times the memory.
    records, all_keys, first_keys = {suffix: array("Q") for suffix in layout.suffixes}, array("Q"), array("Q")
    for member, item_keys in _iterate_items(file, layout):
        all_keys.append(hash_key(member.key))
        if member.suffix == layout.suffixes[0]:
            first_keys.append(all_keys[-1])
        checksum = compute_checksum(file.select_range(member.start, member.size)) if with_checksums and item_keys else 0
        for item, key in enumerate(item_keys):
            records[member.suffix].extend((hash_key(key), member.start, member.size, item, 0, checksum))
    columns = [np.frombuffer(values, np.uint64).reshape(-1, 1 + len(_MEMBER_FIELDS)) for values in records.values()]
    keys = columns[0][:, 0]
    require(
        len(columns) == 1 or not has_duplicates(keys),
        f"{file.name} repeats a key, so its members cannot be joined. Write it again with unique keys.",
    )
    indices = np.array([np.arange(len(keys)), *(match_keys(keys, column[:, 0]) for column in columns[1:])])
    indices = indices[:, (indices >= 0).all(0)]
    members = np.empty(indices.shape[::-1], MEMBER_DTYPE)
    for column_index, column in enumerate(columns):
        for field_index, name in enumerate(_MEMBER_FIELDS, 1):
            members[name][:, column_index] = column[indices[column_index], field_index]
    absent_count = len(np.unique(all_keys)) - len(np.unique(first_keys))
    return Scan(keys[indices[0]], members, absent_count + len(keys) - len(members))


def _iterate_items(file: SourceFile, layout: Layout) -> Iterator[tuple[TarMember, list[str]]]:
    """Yield each member with the keys of the samples in it: none if `layout` does not use it."""
    if not layout.has_sample_axis:
        yield from ((member, [member.key] * (member.suffix in layout.suffixes)) for member in iterate_members(file))
        return
    members, sample_format = [*iterate_members(file)], layout.sample_format
    parts = {layout.suffixes[part.member]: part for part in (sample_format.cloud_mask, *sample_format.parts) if part}
    is_joined_by_patch = layout.known_set == COPERNICUS and len(parts) > 1
    descriptions = {member.key: member for member in members if member.suffix == "json" and is_joined_by_patch}
    for member in members:
        names = []
        if part := parts.get(member.suffix):
            with explain_member_errors(file, member.name):
                opened = open_member(file, sample_format.extensions[part.member], member.start, member.size)
                count = opened.get_array(part.array).get_image_shape(part.band_axis)[0]
                names = _read_patch_names(file, descriptions.get(member.key), split_suffix(member.suffix)[0])
            names = names if len({*names}) == len(names) == count else [f"{item}/{count}" for item in range(count)]
        yield member, [f"{member.key}/{name}" for name in names]


def _read_patch_names(file: SourceFile, description: TarMember | None, field: str) -> list[str]:
    """The modalities of a Copernicus-Pretrain cell need not have the same patches in the same order."""
    if description is None:
        return []
    patches = json.loads(file.read_range(description.start, description.size)).get(field, [])
    return [match[1] for patch in patches if (match := _COPERNICUS_PATCH.search(json.dumps(patch)))]


def _scan_parquet(file: SourceFile, with_keys: bool) -> Scan:
    metadata = file.parquet_metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    members = np.zeros((metadata.num_rows, 1), MEMBER_DTYPE)
    members[:, 0] = [
        (group_index, min(group.total_byte_size, 2**32 - 1), row, 0, 0)
        for group_index, group in enumerate(groups)
        for row in range(group.num_rows)
    ]
    keys = open_parquet(file, metadata).read(["grid_cell"], use_threads=False)[0].to_pylist() if with_keys else []
    return Scan(np.array([*map(hash_key, keys)] or [0] * len(members), np.uint64), members, 0)
