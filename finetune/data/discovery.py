"""Detects the layout of a labelled set, and pairs its images with their labels."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bimim.bands import SPECTROMETER, describe_band
from bimim.dates import SERIES
from bimim.errors import UserError, format_truncated_list, require
from finetune.data.class_schema import Legend, read_legend
from finetune.data.label_coverage import attach_vectors
from finetune.data.label_readers import RasterLabels
from finetune.data.label_tables import IMAGE_COLUMNS, read_label_table
from finetune.data.merging import get_legend, make_names_unique, merge_labelled_sets
from finetune.data.point_series import is_point_table, read_labelled_points
from finetune.data.point_tables import TABLE_SUFFIXES, has_coordinate_columns, open_point_table
from finetune.data.public_datasets import LEGEND_PRESETS, read_public_dataset
from finetune.data.records import (
    TRAIN,
    UNUSED,
    VALIDATION,
    VALIDATION_PREFIX,
    DataOptions,
    Example,
    LabelledSet,
    NameIndex,
    normalize_path,
    parse_directory_split,
)
from finetune.data.split_files import (
    SPLIT_MAP_SUFFIXES,
    attach_split_maps,
    find_predefined_split,
    find_split_file,
    find_split_maps,
    find_training_list,
)
from finetune.data.vector_labels import VectorFile
from shards.reading.area_selection import restore_whole_chip, select_area
from shards.reading.arrays import ARRAY_SUFFIXES, parse_array_path
from shards.reading.dated_sources import attach_after, find_series
from shards.reading.discovery import (
    attach_cloud_files,
    attach_extras,
    check_stac_options,
    find_sources,
    get_directory_class,
    is_stac,
    list_sources,
)
from shards.reading.mosaic_sources import merge_scenes
from shards.reading.pairing import pair_sources_by_name
from shards.reading.scene import Scene
from shards.reading.shapes import VECTOR_SUFFIXES
from shards.reading.source import Source

log = logging.getLogger("bimim.finetune")
_LEGEND_FILES = ("classes.csv", "class_names.csv", "class_names.txt")
_MAX_OPEN_ATTEMPTS = 8
_IMAGE_DIRECTORIES = ("images", "image", "img", "imgs")
_LABEL_DIRECTORIES = ("labels", "label", "masks", "mask", "annotations", "ann", "gt", "targets", "fields")
_LABEL_SUFFIX = re.compile(r"[_.-](labels?|masks?|gt|cl|seg|target|ann)$")
_IMAGE_SUFFIX = re.compile(r"[_.-](images?|img|sat|merged)$")


def find_labelled_set(options: DataOptions, expects_multiple_labels: bool = False) -> LabelledSet:
    """Find the examples of --data, --labels and --val-data. No pixel is read.

    With `expects_multiple_labels`, a cell of a label table is parsed as a list, whatever its column's name.
    """
    require(options.data, "Give the labelled data with --data.")
    if point_tables := [*filter(is_point_table, options.data_paths)]:
        require(not options.data_paths[1:], f"{point_tables[0]} is a table of points, which takes no other --data.")
        return replace(read_labelled_points(options), legend=_find_legend(point_tables[0], options))
    require(not (options.after and options.val_data), "With --after, mark the validation pairs with --split.")
    if label_path := options.labels or _get_split_map_path(options):
        labelled = _read_labelled_set(options, _find_legend(label_path, options), expects_multiple_labels)
    else:
        sets = {
            path: _read_labelled_set(replace(options, data=path), _find_legend(path, options), expects_multiple_labels)
            for path in options.data_paths
        }
        labelled = merge_labelled_sets(sets, options) if len(sets) > 1 else sets[options.data_paths[0]]
    if options.val_data:
        labelled = _add_validation_data(labelled, options.val_data, options, expects_multiple_labels)
    paths = [*options.data_paths, *filter(None, [options.val_data])]
    sources = select_area([example.source for example in labelled.examples], options)
    sources = sources if labelled.has_masks else [*map(restore_whole_chip, sources)]
    sources = attach_extras(attach_cloud_files(sources, paths), options)
    source_by_files = {source.files: source for source in sources}
    if options.after:
        require(not sources[0].members, f"{options.data_name} holds both dates already. Leave --after out.")
        # A pair keeps its name, but has the files of its earlier date, which may be the scene of --after.
        pairs = {pair.name: pair for pair in attach_after(sources, options)}
        source_by_files = {source.files: pairs[source.name] for source in sources if source.name in pairs}
    require(
        not options.time_series or all(source.date_layout == SERIES for source in sources),
        f"The layout of {options.data_name} has no time series. Put each footprint's dates in a directory of its own.",
    )
    labelled.examples = [
        replace(example, source=source_by_files[example.source.files])
        for example in labelled.examples
        if example.source.files in source_by_files
    ]
    if labelled.has_masks and not labelled.date_layout:
        labelled.is_hyperspectral = _is_hyperspectral(labelled.examples, options)
        labelled.zero_is_unlabelled |= labelled.is_hyperspectral or bool(parse_array_path(options.labels))
    return labelled


def _read_labelled_set(options: DataOptions, legend: Legend | None, expects_multiple_labels: bool) -> LabelledSet:
    return replace(_detect_layout(options, legend, expects_multiple_labels), legend=legend)


def _get_split_map_path(options: DataOptions) -> Path | None:
    is_map = options.split and options.split.lower().endswith(SPLIT_MAP_SUFFIXES)
    return Path(str(options.split)).expanduser() if is_map else None


def _is_hyperspectral(examples: list[Example], options: DataOptions) -> bool:
    """Inspect the first image that opens. If none of the first few does, raise the first error."""
    errors = []
    for example in examples[:_MAX_OPEN_ATTEMPTS]:
        try:
            with Scene(example.source, options) as scene:
                return describe_band(scene.available_bands[0]).sensor == SPECTROMETER
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _add_validation_data(
    labelled: LabelledSet, path: str, options: DataOptions, expects_multiple_labels: bool
) -> LabelledSet:
    require(not options.split, "Give --val-data or --split, not both.")
    legend, dates = _find_legend(path, options), options.dates if options.time_series else None
    validation_options = replace(options, data=path, labels=None, collection=None, dates=dates, max_cloud=None)
    validation = _detect_layout(validation_options, legend or labelled.legend, expects_multiple_labels)
    require(validation.has_masks == labelled.has_masks, "--val-data has another kind of labels than --data.")
    files = [{example.source.files[0] for example in subset.examples} for subset in (labelled, validation)]
    shared_files = sorted(files[0] & files[1])
    require(not shared_files, f"--data and --val-data both hold {format_truncated_list(shared_files)}.")
    # Images that --data marks for validation or testing are never trained on, and --val-data is evaluated instead.
    predefined = find_predefined_split(labelled, options)
    splits = predefined.example_splits if predefined else [TRAIN] * len(labelled.examples)
    if unused_count := len(splits) - splits.count(TRAIN):
        log.warning(f"{unused_count:,} images of --data are marked for another split than train, and are not used.")
    examples = [
        replace(example, split_name=TRAIN if split == TRAIN else UNUSED)
        for example, split in zip(labelled.examples, splits, strict=True)
    ]
    for example in validation.examples:
        source = replace(example.source, name=VALIDATION_PREFIX + example.source.name)
        examples.append(replace(example, source=source, split_name=VALIDATION))
    legend = legend or get_legend(validation, path)
    return replace(
        labelled, examples=examples, has_inferred_splits=False, validation_legend=legend, allows_overlap=False
    )


def _find_legend(label_path: Path | str | None, options: DataOptions) -> Legend | None:
    """Read --classes, or else the file of class names beside `label_path`."""
    if options.classes in LEGEND_PRESETS:
        return Legend(f"--classes {options.classes}", LEGEND_PRESETS[options.classes])
    if options.classes:
        return read_legend(Path(options.classes).expanduser())
    path = Path(str(label_path)).expanduser()
    for directory in [path] if path.is_dir() and path.name.lower() not in _LABEL_DIRECTORIES else [path, path.parent]:
        files = [directory / name for name in _LEGEND_FILES]
        if legends := [read_legend(file) for file in files if file.is_file() and file != path]:
            first, name_lists = legends[0], [[name for _, name in sorted(legend.names.items())] for legend in legends]
            for other, names in zip(legends, name_lists, strict=True):
                require(
                    first.names == other.names if other.has_codes else names == name_lists[0],
                    f"{first.source_name} and {other.source_name} list different classes. Choose one with --classes.",
                )
            return first
    return None


def _detect_layout(options: DataOptions, legend: Legend | None, expects_multiple_labels: bool) -> LabelledSet:
    """Without --labels or split maps, `options` has one --data."""
    root = Path(options.data_paths[0]).expanduser()
    if map_path := _get_split_map_path(options):
        return attach_split_maps(_find_images(options), find_split_maps(map_path), map_path)
    if label_path := options.labels or parse_array_path(root):
        labels = Path(label_path).expanduser()
        training_list = find_training_list(root) if root.is_dir() and labels.suffix.lower() != ".txt" else None
        training_list = None if options.data_paths[1:] else training_list  # it would describe the first alone
        labelled = _attach_labels(labels, options, legend, expects_multiple_labels)
        return replace(labelled, implied_split_file=training_list)
    require(not is_stac(options.data_paths[0]), f"{options.data_name} has no labels. Give them with --labels.")
    require(root.exists(), f"There is no file or directory {root}.")
    check_stac_options(options)
    if root.suffix.lower() in TABLE_SUFFIXES:
        return read_label_table(root, options, None, legend, expects_multiple_labels)
    if root.is_dir() and (public_dataset := read_public_dataset(root.absolute(), options)):
        return public_dataset
    files = find_sources([root], labels=True).sources
    # Without a directory of images beside it, `fields` or `targets` is the name of a class.
    has_image_directory = any(_is_in_directory(source, _IMAGE_DIRECTORIES) for source in files)
    directories = _LABEL_DIRECTORIES if has_image_directory else ("labels", "masks")
    masks = [file for file in files if _is_in_directory(file, directories) or _has_label_suffix(file.name)]
    images = _find_images(options, {mask.files[0] for mask in masks})
    if masks:
        if has_image_directory:
            images = [image for image in images if _is_in_directory(image, _IMAGE_DIRECTORIES)]
            masks = [mask for mask in masks if _is_in_directory(mask, _LABEL_DIRECTORIES)] or masks
        labelled = _pair_masks(images, masks, root)
    elif (root / "labels.csv").is_file():
        labelled = read_label_table(root / "labels.csv", options, images, legend, expects_multiple_labels)
    else:
        labelled = LabelledSet([])
        for image in images:  # the last directory is the class, whatever its name
            split = parse_directory_split(image.name.rpartition("/")[0])
            labelled.examples.append(Example(image, (get_directory_class(image),), split_name=split))
    return replace(labelled, split_file=find_split_file(root))


def _find_images(options: DataOptions, excluded_files: Collection[str] = ()) -> list[Source]:
    if options.time_series:
        return make_names_unique(find_series(options.data_paths, options, excluded_files))
    sources = list_sources(options.data_paths, options).sources
    return make_names_unique([source for source in sources if source.files[0] not in excluded_files])


def _select_scenes(images: list[Source], options: DataOptions) -> list[Source]:
    """Return the scenes for labels that are located by their coordinates, mosaicked as they are for a map."""
    images = select_area(images, options)
    if options.time_series or not (options.mosaic or any(image.stac for image in images)):
        return images
    return merge_scenes(attach_extras(attach_cloud_files(images, options.data_paths), options), options)


def _attach_labels(path: Path, options: DataOptions, legend: Legend | None, expects_lists: bool) -> LabelledSet:
    """Label the images of --data with the table, vectors, split maps or masks at `path`."""
    array_path, suffix = parse_array_path(path), path.suffix.lower()
    require(Path(array_path or path).exists(), f"There is no file or directory {path}.")
    # A file of arrays may hold both the cube and its labels.
    images = _find_images(options, [] if array_path else [str(path.absolute())])
    require(images, f"{options.data_name} holds no imagery besides the labels.")
    if suffix in TABLE_SUFFIXES and not _has_points(path, images):
        return read_label_table(path, options, images, legend, expects_lists)
    if suffix in (*TABLE_SUFFIXES, *VECTOR_SUFFIXES) or path.name.lower().endswith(".shp.zip"):
        return attach_vectors(_select_scenes(images, options), VectorFile(path, options.label_layer), options)
    if suffix in ARRAY_SUFFIXES and (maps := find_split_maps(path)):
        return attach_split_maps(images, maps, path)
    masks = find_sources([path], labels=True).sources
    if not path.is_dir() and len(masks) == 1:
        return LabelledSet([Example(image, mask=RasterLabels(masks[0])) for image in _select_scenes(images, options)])
    return _pair_masks(images, masks, path)


def _has_points(path: Path, images: list[Source]) -> bool:
    """Whether the table's rows are points. A table that names `images` may have their coordinates too."""
    if not has_coordinate_columns(path):
        return False
    table, name_index = open_point_table(path), NameIndex([image.name for image in images])
    column = table.find_column(*IMAGE_COLUMNS)
    matches = [name_index.find_index(row[column], location) is not None for location, row in table if column]
    return 2 * sum(matches) <= len(matches)


def _is_in_directory(source: Source, directory_names: tuple[str, ...]) -> bool:
    return any(name in directory_names for name in source.name.lower().split("/")[1:-1])


def _has_label_suffix(name: str) -> bool:
    return bool(_LABEL_SUFFIX.search(normalize_path(name)))


def _get_pairing_key(source: Source, suffix_pattern: re.Pattern[str]) -> str:
    """Return the name of `source` without the components and the suffix that distinguish an image from its mask."""
    *directories, stem = normalize_path(source.name).split("/")
    shared_directories = [name for name in directories[1:] if name not in (*_IMAGE_DIRECTORIES, *_LABEL_DIRECTORIES)]
    return "/".join([*shared_directories, suffix_pattern.sub("", stem)])


def _pair_masks(images: list[Source], masks: list[Source], root: Path) -> LabelledSet:
    image_by_key = {_get_pairing_key(image, _IMAGE_SUFFIX): image for image in images}
    require(len(image_by_key) == len(images), f"{root}: two images differ only in their suffix, so a mask fits both.")
    masks_by_key: dict[str, list[Source]] = {}
    for mask in masks:
        key = _get_pairing_key(mask, _LABEL_SUFFIX)
        # A scene with a file per band is a directory, and then its mask lies in a directory of the same name.
        masks_by_key.setdefault(key if key in image_by_key else str(PurePosixPath(key).parent), []).append(mask)
    # Names such as ROI_s2_7 and ROI_dfc_7 have no key in common.
    if not masks_by_key.keys() & image_by_key.keys() and all(paired_images := pair_sources_by_name(masks, images)):
        pairs = zip(paired_images, masks, strict=True)
        return LabelledSet([Example(image, mask=RasterLabels(mask)) for image, mask in pairs if image])
    unpaired = sorted(mask.name for key in masks_by_key.keys() - image_by_key.keys() for mask in masks_by_key[key])
    require(not unpaired, f"There is no image for the label {format_truncated_list(unpaired)}. Their names must match.")
    examples = []
    for key, candidates in sorted(masks_by_key.items()):
        image, matches = image_by_key[key], candidates
        if len(candidates) > 1:
            matches = [mask for mask in candidates if _has_label_suffix("_" + PurePosixPath(mask.name).name)]
            mask_names = format_truncated_list(mask.name for mask in candidates)
            require(len(matches) == 1, f"{image.name} has several masks: {mask_names}.")
        examples.append(Example(image, mask=RasterLabels(matches[0]), split_name=parse_directory_split(image.name)))
    if unlabelled_names := sorted(image_by_key[key].name for key in image_by_key.keys() - masks_by_key.keys()):
        log.warning(f"Images without a mask are not used: {format_truncated_list(unlabelled_names)}.")
    return LabelledSet(examples)
