"""Joins labelled sets, such as those of a repeated --data. Classes are matched by name where each set has names."""

from collections import Counter
from dataclasses import replace

from bimim.errors import UserError, format_truncated_list, require
from finetune.data.class_schema import Legend, parse_integer
from finetune.data.records import TRAIN, DataOptions, Example, LabelledSet
from finetune.data.split_files import find_predefined_split
from shards.reading.source import Source


def merge_labelled_sets(sets: dict[str, LabelledSet], options: DataOptions) -> LabelledSet:
    """Return the examples of all `sets`, which are keyed by their paths. Each keeps the split that it comes with."""
    (first_path, first), examples, paths_by_files = next(iter(sets.items())), list[Example](), dict[tuple, str]()
    legend: Legend | None = None
    allows_overlap = any(labelled.allows_overlap for labelled in sets.values())
    for path, labelled in sets.items():
        kinds = [(item.has_masks, item.date_layout) for item in (first, labelled)]
        require(kinds[0] == kinds[1], f"{path} has another kind of labels than {first_path}. Give sets of one kind.")
        require(
            labelled.ignore == first.ignore or options.ignore_label is not None,
            f"{first_path} and {path} differ in the values that mean unlabelled. List them with --ignore-label.",
        )
        shared = [
            item.source.name for item in labelled.examples if paths_by_files.setdefault(item.source.files, path) != path
        ]
        require(not shared, f"{path} repeats images of another --data: {format_truncated_list(shared)}.")
        own_examples, own_legend = labelled.examples, get_legend(labelled, path)
        if not options.split and (predefined := find_predefined_split(labelled, options)):
            allows_overlap |= predefined.is_published
            own_examples = [
                replace(item, split_name=name)
                for item, name in zip(own_examples, predefined.example_splits, strict=True)
            ]
        if legend and own_legend and [*own_legend.names.items()] != [*legend.names.items()]:
            names, recoding = merge_legends(legend, own_legend)
            legend, own_examples = Legend("--data", names), [recode_example(item, recoding) for item in own_examples]
        legend = legend or own_legend
        examples += [replace(item, split_name=item.split_name or TRAIN) for item in own_examples]
    sources = make_names_unique([example.source for example in examples])
    return replace(
        first,
        examples=[replace(example, source=source) for example, source in zip(examples, sources, strict=True)],
        names={},
        table_names={},
        legend=legend,
        has_label_columns=any(labelled.has_label_columns for labelled in sets.values()),
        allows_overlap=allows_overlap,
        split_file=None,
        implied_split_file=None,
    )


def get_legend(labelled: LabelledSet, path: str) -> Legend | None:
    """Return the set's file of class names, or else the names that its data defines."""
    return labelled.legend or (Legend(path, names) if (names := labelled.names or labelled.table_names) else None)


def make_names_unique(sources: list[Source]) -> list[Source]:
    """Prefix `2-` to the second source of a name, such as `images/0.tif` of another directory, and so on."""
    counts, renamed = Counter[str](), []
    for source in sources:
        counts[source.name] += 1
        renamed.append(
            source if (count := counts[source.name]) == 1 else replace(source, name=f"{count}-{source.name}")
        )
    return renamed


def merge_legends(legend: Legend, other: Legend) -> tuple[dict[int, str], dict[int, int]]:
    """Return the names of both by code, with the codes of `legend`, and the new value of each code of `other`."""
    if not (legend.has_codes and other.has_codes):
        raise UserError(f"{other.source_name} and {legend.source_name} list different classes. Add codes to both.")
    names = dict(legend.names)
    code_by_name, recoding = {name.casefold(): code for code, name in names.items()}, {}
    for code, name in other.names.items():
        recoding[code] = code_by_name.get(name.casefold(), max(*names, *other.names) + 1 if code in names else code)
        names.setdefault(recoding[code], name)
    return names, recoding


def recode_example(example: Example, recoding: dict[int, int]) -> Example:
    if example.mask:
        return replace(example, mask=replace(example.mask, recoding=tuple(recoding.items())))
    codes = [(label, parse_integer(label)) for label in example.classes]
    classes = tuple(label if code is None else str(recoding.get(code, code)) for label, code in codes)
    return replace(example, classes=classes)
