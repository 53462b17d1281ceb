"""Decides which files an index covers, and which of them are joined by key."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from bimim.bands import describe_band
from bimim.errors import UserError, format_truncated_list, require
from shards.index_format import IndexedFile, SampleFormat
from shards.indexing import discovery
from shards.indexing.files import FileStore, SourceFile
from shards.indexing.layouts import Layout, detect_layout
from shards.indexing.options import IndexOptions
from shards.indexing.tars import split_suffix


@dataclass
class Modality:
    """Files whose samples have the same bands."""

    layout: Layout
    files: list[IndexedFile]
    is_extra: bool


@dataclass(frozen=True)
class IndexPlan:
    """Each sample of the first modality is joined with one of each other. `urls` may have passwords or queries."""

    modalities: list[Modality]
    urls: list[str]

    @property
    def files(self) -> list[IndexedFile]:
        return [file for modality in self.modalities for file in modality.files]

    def merge_formats(self) -> SampleFormat:
        merged = self.modalities[0].layout.sample_format
        for other in (modality.layout.sample_format for modality in self.modalities[1:]):
            parts = [replace(part, member=part.member + len(merged.extensions)) for part in other.parts]
            merged = replace(merged, extensions=merged.extensions + other.extensions, parts=merged.parts + parts)
        return merged


def plan_index(options: IndexOptions) -> IndexPlan:
    """List and describe the files of `options.sources`. Only the first samples of each directory are read."""
    require(options.sources, "Name the files to index: a directory, a brace pattern or a URL.")
    with closing(FileStore()) as store:
        directories = discovery.select_directories(discovery.list_source_files(options.sources, store), options)
        extra_urls = [*discovery.list_source_files([options.extra], store)] if options.extra else []
    urls = [url for directory in (*directories, extra_urls) for url in directory]
    modalities: list[Modality] = []
    with ThreadPoolExecutor(options.workers) as pool, closing(FileStore(signed_urls=urls)) as store:
        for directory in filter(None, (*directories, extra_urls)):
            files = [*pool.map(lambda url: _describe_file(url, store), directory)]
            store.check_range_support(directory[0])
            layout = detect_layout(SourceFile(store, files[0]), options, is_extra=directory is extra_urls)
            _add_directory(modalities, Modality(layout, files, directory is extra_urls))
    modalities.sort(key=lambda modality: (modality.is_extra, not _is_optical(modality)))
    _check_modalities(modalities, options)
    return IndexPlan(modalities, urls)


def _describe_file(url: str, store: FileStore) -> IndexedFile:
    try:
        return store.describe_file(url)
    except FileNotFoundError:
        name = discovery.get_directory(url) + "/" + discovery.get_file_name(url)
        raise UserError(f"There is no file {name}. Check the path and the range of its brace pattern.") from None


def _is_optical(modality: Modality) -> bool:
    return any(describe_band(band).is_optical for band in modality.layout.sample_format.bands)


def _add_directory(modalities: list[Modality], directory: Modality) -> None:
    """Append the files of `directory` to the modality that has their bands, or add it as a new one."""
    layout = directory.layout
    for modality in modalities:
        first = modality.layout
        if (
            (first.known_set, first.suffixes, first.has_sample_axis)
            == (layout.known_set, layout.suffixes, layout.has_sample_axis)
            and first.sample_format == layout.sample_format
            and not directory.is_extra
        ):
            modality.files += directory.files
            return
        shares_bands = {*first.sample_format.bands} & {*layout.sample_format.bands}
        if shares_bands or (_is_optical(modality) and _is_optical(directory) and not directory.is_extra):
            first_name, name = (discovery.get_directory(entry.files[0].url) for entry in (modality, directory))
            raise UserError(
                f"{first_name} and {name} differ in their layout or their optical bands, so one index cannot hold "
                "both. Index each with `bimim index`, and give both indexes to --data."
            )
    modalities.append(directory)


def _check_modalities(modalities: list[Modality], options: IndexOptions) -> None:
    names = {split_suffix(suffix)[0] for modality in modalities for suffix in modality.layout.suffixes}
    names |= {file.url.rsplit("/", 2)[1] for modality in modalities for file in modality.files}
    if missing := [name for name in options.modality_names if name not in names]:
        raise UserError(
            f"--modalities names {format_truncated_list(missing)}, but the sources have no such directory or member. "
            "Check the spelling."
        )
