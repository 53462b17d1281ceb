"""Target formats: how label files become the targets of a loss. Each task has one, or subclasses one."""

import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bimim.errors import format_truncated_list, require
from finetune.data.chipping import Chip, CuttingOptions
from finetune.data.class_schema import (
    MAX_UNCHECKED_CODES,
    MAX_ZERO_FRACTION,
    ClassSchema,
    Legend,
    check_names_listed,
    check_not_decimals,
    invert_names,
    list_distinct_names,
    parse_ignored_values,
    parse_integer,
)
from finetune.data.class_table import ClassTable
from finetune.data.label_readers import MAX_FILL_VALUE, RasterLabels, RasterTargets
from finetune.data.merging import merge_legends, recode_example
from finetune.data.records import VALIDATION_PREFIX, DataOptions, LabelledSet
from finetune.data.vector_labels import ShapeSelection, attach_shape_values, read_class_codes, read_measurements

log = logging.getLogger("bimim.finetune")
IGNORED = -1  # the class index of an unlabelled pixel
_MAX_SPARSE_CODES = 128
_CHANGE_BLOCK_SIZE = 112  # two overlapping tiles of the recipe; whole scenes would have too few anchors
_NO_CHANGE = re.compile(r"(?i)unchanged|no[nt]?[ _-]?change|stable|background")


class TargetFormat(ABC):
    """The task-dependent steps of opening a dataset. Instances are stateless."""

    is_dense = False  # whether there is a label per pixel, and not per image
    keeps_unlabelled_chips = False
    expects_label_lists = False  # whether a cell of a label table is a list, whatever its column's name
    min_class_count = 2  # in the training split

    @abstractmethod
    def resolve_labels(self, labelled: LabelledSet, options: DataOptions) -> LabelledSet:
        """Return a copy of `labelled` whose examples have the label readers of this format."""

    def map_labels(
        self, labelled: LabelledSet, options: DataOptions, chips: list[Chip], maps: Iterable, schema: ClassSchema | None
    ) -> tuple[ClassSchema, dict[Any, int]]:
        """Return the classes, and the class index of each pixel value or image label.

        `maps` lazily yields the stored labels (H, W) of a sample of dense `chips`. `schema` has the classes of
        the model to evaluate, or None to build one from the labels. The labels that --class-table drops get no index.
        """
        if not options.class_table:
            return self.find_classes(labelled, options, chips, maps, schema)
        table = ClassTable.read_csv(options.class_table)
        labels = {label for example in labelled.examples for label in example.classes}
        has_names = labelled.legend or labelled.names or self.is_dense
        has_codes = not labelled.has_ranked_codes and bool(has_names or None not in map(parse_integer, labels))
        original = self.find_classes(labelled, options, chips, maps, None)
        classes, index_by_label = table.regroup_classes(*original, has_codes, options.label_source)
        if schema is None:
            return classes, index_by_label
        codes = classes.codes if has_codes else [*map(parse_integer, classes.names)]
        pairs = {label: (codes[index], classes.names[index]) for label, index in index_by_label.items()}
        return schema, schema.map_labels(pairs, options.label_source)

    @abstractmethod
    def find_classes(
        self, labelled: LabelledSet, options: DataOptions, chips: list[Chip], maps: Iterable, schema: ClassSchema | None
    ) -> tuple[ClassSchema, dict[Any, int]]:
        """As `map_labels`, without --class-table."""

    def build_cutting_options(self, options: DataOptions, margin: int) -> CuttingOptions:
        """Return how scenes are read into chips, with `margin` pixels of imagery around dense chips."""
        if not self.is_dense:
            return CuttingOptions()
        keep_nodata = parse_ignored_values(options.ignore_label) == []
        return CuttingOptions(keep_nodata=keep_nodata, margin=margin, label_step=options.label_step)

    def build_encoder(self, labelled: LabelledSet, index_by_label: dict[Any, int]) -> nn.Module:
        """Return the module that maps stored pixel labels to targets."""
        return ClassTargetEncoder(index_by_label if self.is_dense else {})


class ImageClassTargets(TargetFormat):
    """One class per image. An image with an empty label cell is unlabelled."""

    def resolve_labels(self, labelled: LabelledSet, options: DataOptions) -> LabelledSet:
        # Format 3 kept negative samples only from tables with a column per class.
        if not self.keeps_unlabelled_chips or (labelled.is_legacy_run and not labelled.has_label_columns):
            examples = [example for example in labelled.examples if example.classes]
            if row_count := len(labelled.examples) - len(examples):
                log.warning(f"{options.label_source}: rows without a label are not used: {row_count:,}.")
            labelled = replace(labelled, examples=examples)
        if labelled.table_names and not labelled.is_legacy_run:
            labelled = replace(labelled, names=labelled.table_names)
        return _recode_validation_data(labelled)

    def find_classes(
        self, labelled: LabelledSet, options: DataOptions, chips: list[Chip], maps: Iterable, schema: ClassSchema | None
    ) -> tuple[ClassSchema, dict[Any, int]]:
        """Integer labels are their own codes. Names take theirs from the class names, or else their sorted rank."""
        labels = [*dict.fromkeys(label for example in labelled.examples for label in example.classes)]
        names = labelled.legend.names if labelled.legend else labelled.names
        codes = {label: code for label in labels if (code := parse_integer(label)) is not None}
        pairs: dict[str, tuple[int | None, str | None]]
        if len({*codes.values()}) == len(labels):
            if labelled.legend:
                names = labelled.legend.assign_codes(dict.fromkeys(codes.values(), 1), False, schema)
            pairs = {label: (code, names.get(code)) for label, code in codes.items()}
            spellings = {code: label for label, code in codes.items()}
            schema = schema or ClassSchema.from_names(spellings | names, spellings)
            return schema, schema.map_labels(pairs, options.label_source)
        code_by_name = invert_names(names)
        if schema is None and names:
            check_names_listed(labels, names, options.label_source)
            spellings = {code_by_name[label.casefold()]: label for label in reversed(labels)}
            schema = ClassSchema.from_names(spellings, spellings)
        elif schema is None:
            check_not_decimals(labels, options.label_source)
            schema = ClassSchema.from_names(ranked_names := dict(enumerate(list_distinct_names(labels))), ranked_names)
        pairs = {label: (code_by_name.get(label.casefold(), codes.get(label)), label) for label in labels}
        return schema, schema.map_labels(pairs, options.label_source)


class MultilabelTargets(ImageClassTargets):
    """Any number of classes per image. An empty label cell means that no class is present."""

    keeps_unlabelled_chips = expects_label_lists = True


class PixelClassTargets(TargetFormat):
    """A class index per pixel, or IGNORED."""

    is_dense = True

    def resolve_labels(self, labelled: LabelledSet, options: DataOptions) -> LabelledSet:
        mask = labelled.examples[0].mask
        if isinstance(mask, ShapeSelection):
            codes, names, has_ranked_codes = read_class_codes(
                mask.file, options.label_column, labelled.legend, uses_ids=not labelled.is_legacy_run
            )
            ignore = "none" if labelled.ignore is None else labelled.ignore  # every shape is a label
            labelled = replace(labelled, names=names, legend=None, has_ranked_codes=has_ranked_codes, ignore=ignore)
            labelled = attach_shape_values(labelled, mask.file, codes, are_classes=True)
        elif labelled.legend and options.ignore_label is None and not labelled.is_legacy_run:
            mask.check_nodata_is_unlabelled(labelled.legend)
        return _recode_validation_data(labelled)

    def find_classes(
        self, labelled: LabelledSet, options: DataOptions, chips: list[Chip], maps: Iterable, schema: ClassSchema | None
    ) -> tuple[ClassSchema, dict[Any, int]]:
        counts = Counter[int]()
        for chip in chips:
            counts.update({int(code): count for code, count in chip.counts.items()})
        names, ignored, source_name = labelled.names, parse_ignored_values(labelled.ignore), options.label_source
        is_raster = isinstance(labelled.examples[0].mask, RasterLabels)
        if is_raster and not (schema or names or labelled.legend or labelled.is_legacy_run):
            _check_not_measurements(counts, maps, source_name)
        if labelled.legend:
            candidates = _drop_fill_values({*counts}, set()) - {code for code in ignored or () if code}
            zero_is_unlabelled = labelled.zero_is_unlabelled if ignored is None else 0 in ignored
            class_counts = {code: counts[code] for code in candidates}
            names = labelled.legend.assign_codes(class_counts, zero_is_unlabelled, schema)
        if schema and ignored is not None and options.ignore_label is None:
            # A model records the ignored values of its training labels, whose codes and format may have differed.
            known_codes = {code for code, name in names.items() if schema.find_index(None, name) is not None}
            ignored = None if is_raster and not ignored else [code for code in ignored if code not in known_codes]
        if ignored is None:
            declared_codes = {*names} or {*(schema.codes if schema else [])}
            codes = _select_class_codes(counts, declared_codes, labelled.zero_is_unlabelled, source_name)
        else:
            codes = {*counts} - {*ignored}
        value_list = format_truncated_list(sorted(counts))
        require(codes, f"{source_name} has only values that mean unlabelled: {value_list}. Check --ignore-label.")
        if schema is None:
            if names and (unnamed_codes := format_truncated_list(sorted(codes - {*names}))):
                log.warning(f"The class names do not list the codes {unnamed_codes} of {source_name}.")
            schema = ClassSchema.from_names(names, codes)
        pairs = {code: (None if labelled.has_ranked_codes else code, names.get(code)) for code in codes}
        return schema, schema.map_labels(pairs, source_name)


class ChangeTargets(PixelClassTargets):
    """The lowest code means no change, and each other code is a kind of change."""

    def map_labels(
        self, labelled: LabelledSet, options: DataOptions, chips: list[Chip], maps: Iterable, schema: ClassSchema | None
    ) -> tuple[ClassSchema, dict[Any, int]]:
        classes, index_by_label = super().map_labels(labelled, options, chips, maps, schema)
        if schema is None and len(classes) == 2 and not (labelled.names or labelled.legend or options.class_table):
            classes = ClassSchema(classes.codes, ["unchanged", "changed"])
        unchanged_names = [name for name in classes.names if _NO_CHANGE.search(name)]
        require(
            classes.names[0] in unchanged_names or not (unchanged_names or labelled.has_ranked_codes),
            f"The lowest code of {options.label_source} must mean no change, but it is {classes.names[0]!r}. "
            "Give the unchanged class the code 0, in the labels or with --classes.",
        )
        return classes, index_by_label

    def build_cutting_options(self, options: DataOptions, margin: int) -> CuttingOptions:
        return replace(super().build_cutting_options(options, margin), max_block_size=_CHANGE_BLOCK_SIZE)


class RegressionTargets(TargetFormat):
    """A physical value per pixel, or NaN. All measured pixels are counted as one class."""

    is_dense, min_class_count = True, 0

    def resolve_labels(self, labelled: LabelledSet, options: DataOptions) -> LabelledSet:
        require(not options.class_table, "--class-table is for classes, and regression has measurements. Leave it out.")
        mask, ignored = labelled.examples[0].mask, parse_ignored_values(labelled.ignore)
        if isinstance(mask, ShapeSelection):
            values = read_measurements(mask.file, options.label_column, ignored)
            labelled = attach_shape_values(labelled, mask.file, values, are_classes=False)
        examples = [
            replace(example, mask=RasterTargets(example.mask.source, ignored))
            if isinstance(example.mask, RasterLabels) and not labelled.is_legacy_run
            else example
            for example in labelled.examples
        ]
        return replace(labelled, examples=examples)

    def find_classes(self, *_: Any, **__: Any) -> tuple[ClassSchema, dict[Any, int]]:
        return ClassSchema([0], ["value"]), {0: 0}

    def build_cutting_options(self, options: DataOptions, margin: int) -> CuttingOptions:
        return replace(super().build_cutting_options(options, margin), has_class_codes=False)

    def build_encoder(self, labelled: LabelledSet, index_by_label: dict[Any, int]) -> nn.Module:
        # `RasterTargets` has removed the fill values, except in a legacy run, which does not use that reader.
        return RegressionTargetEncoder(parse_ignored_values(labelled.ignore) if labelled.is_legacy_run else [])


def _check_not_measurements(counts: Mapping[int, int], label_maps: Iterable[np.ndarray], source_name: str) -> None:
    """Reject an integer raster of many unnamed values that vary like a quantity, and not like regions of classes."""
    if len(counts) <= MAX_UNCHECKED_CODES:
        return
    steps = np.abs(np.concatenate([np.diff(labels, axis=axis).ravel() for labels in label_maps for axis in (0, 1)]))
    steps = steps[np.isfinite(steps)]
    changes = steps[steps > 0]
    is_noisy, is_smooth = 2 * len(changes) > len(steps), np.count_nonzero(changes <= 2) > 0.9 * len(changes)
    is_unrepeated = np.median([*counts.values()]) <= 2
    has_gaps = len(counts) > _MAX_SPARSE_CODES and sorted(counts)[-2] >= len(counts)
    require(
        not (is_noisy or is_smooth or is_unrepeated or has_gaps),
        f"{source_name} holds {len(counts)} different values, from {min(counts)} to {max(counts)}, that vary like "
        "measurements. For a quantity such as biomass, use --config regress; for classes, name them with --classes.",
    )


def _select_class_codes(
    counts: Counter[int], declared_codes: set[int], zero_is_unlabelled: bool, source_name: str
) -> set[int]:
    """Apply the conventions for unlabelled pixels that hold without --ignore-label."""
    codes = _drop_fill_values({*counts}, declared_codes)
    if (declared_codes or (zero_is_unlabelled and len(codes) > 2)) and 0 not in declared_codes:
        codes -= {0}
    zero_fraction = counts[0] / max(sum(counts[code] for code in codes), 1)
    require(
        0 not in codes or 0 in declared_codes or len(codes) < 3 or zero_fraction < MAX_ZERO_FRACTION,
        f"{zero_fraction:.0%} of the pixels in {source_name} are 0. If that means unlabelled, pass --ignore-label 0. "
        "If 0 is a class, pass --ignore-label 255 or --ignore-label none.",
    )
    return codes


def _drop_fill_values(codes: set[int], declared_codes: set[int]) -> set[int]:
    """Remove undeclared negative values, and 255 and 65535 unless the other codes reach up to them."""
    codes = {code for code in codes if code >= 0 or code in declared_codes}
    highest_code = max(codes - {255, 65535}, default=0)
    for fill_value in (65535, 255):
        # Alone with one other value, it is a class of a binary mask.
        if len(codes - {fill_value}) > 1 and fill_value not in declared_codes and highest_code < fill_value - 1:
            codes -= {fill_value}
    return codes


def _recode_validation_data(labelled: LabelledSet) -> LabelledSet:
    """Translate the codes of --val-data, if it has a separate legend, to the codes of the same names in --data."""
    legend, training_legend = labelled.validation_legend, labelled.legend or Legend("--data", labelled.names)
    if not (legend and training_legend.names) or [*legend.names.items()] == [*training_legend.names.items()]:
        return labelled
    names, recoding = merge_legends(training_legend, legend)
    examples = [
        recode_example(example, recoding) if example.source.name.startswith(VALIDATION_PREFIX) else example
        for example in labelled.examples
    ]
    return replace(labelled, examples=examples, names=names, legend=None)


class ClassTargetEncoder(nn.Module):
    """Maps label values to their class indices, and any other value to IGNORED."""

    values: Tensor
    class_indices: Tensor

    def __init__(self, index_by_value: Mapping[int, int]) -> None:
        super().__init__()
        values = sorted(index_by_value)
        self.register_buffer("values", torch.tensor(values, dtype=torch.float32))
        self.register_buffer("class_indices", torch.tensor([index_by_value[value] for value in values]))

    def forward(self, labels: Tensor) -> Tensor:
        positions = torch.searchsorted(self.values, labels.contiguous()).clamp(max=len(self.values) - 1)
        return torch.where(self.values[positions] == labels, self.class_indices[positions], IGNORED)


class RegressionTargetEncoder(nn.Module):
    """Replaces the `ignored` values, or by default fill values, with NaN."""

    ignored: Tensor | None

    def __init__(self, ignored: Sequence[float] | None) -> None:
        super().__init__()
        self.register_buffer("ignored", None if ignored is None else torch.tensor(ignored, dtype=torch.float32))

    def forward(self, labels: Tensor) -> Tensor:
        is_ignored = labels <= MAX_FILL_VALUE if self.ignored is None else (labels[..., None] == self.ignored).any(-1)
        return labels.masked_fill(is_ignored, torch.nan)
