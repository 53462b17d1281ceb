"""Labels and class names from CSV files."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from bimim.errors import UserError, format_truncated_list, require
from finetune.data.class_schema import (
    CODE_COLUMNS,
    Legend,
    is_missing,
    normalize_name,
    pair_codes_and_names,
    parse_integer,
)
from finetune.data.label_readers import RasterLabels
from finetune.data.records import (
    DataOptions,
    Example,
    LabelledSet,
    NameIndex,
    find_split_column,
    parse_split_cell,
    parse_split_name,
)
from shards.reading.catalogues import has_fmow_columns, iterate_catalogue_rows
from shards.reading.source import Source
from shards.tables import PATH_COLUMNS, Table, normalize_column_name, unescape_cell

log = logging.getLogger("bimim.finetune")
LABEL_COLUMNS = ("label", "labels", "class", "classes", "class_name", "classname", "category", "tags", "target")
_MASK_COLUMNS = ("mask", "mask_path", "label_path")
SPLIT_COLUMNS = ("split", "suggested_split", "set", "subset", "partition")
IMAGE_COLUMNS = (*PATH_COLUMNS, "name", "image_name", "patch_id", "chip", "id", "image_id")
_FLAG_VALUES = dict.fromkeys(("1", "1.0", "true", "x"), True) | dict.fromkeys(("0", "0.0", "false", ""), False)
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")  # of a list as Python, NumPy or JSON writes it
_LIST_COLUMNS = ("labels", "classes", "tags")


def read_label_table(
    path: Path, options: DataOptions, images: list[Source] | None, legend: Legend | None, expects_lists: bool = False
) -> LabelledSet:
    """Read a table with a row per image, which it names among `images`, or without those by a path relative to it.

    With `expects_lists`, a label cell may hold several labels, whatever the name of its column.
    """
    expected = "a column of images (such as `path`)" + ", or longitude and latitude," * (images is not None)
    table = Table(path, _is_label_header, f"{expected} and one of labels (`label`)")
    image_column, named_split_column = str(table.find_column(*IMAGE_COLUMNS)), table.find_column(*SPLIT_COLUMNS)
    split_column = named_split_column or _infer_split_column(table, options)
    columns = _select_label_columns(table, options, excluded=(image_column, split_column, "group"))
    has_masks, has_label_columns = columns[0] in _MASK_COLUMNS, len(columns) > 1
    parse_labels = _build_label_parser(table, columns, legend, expects_lists or columns[0] in _LIST_COLUMNS)
    example_by_files, unlabelled_count = dict[tuple[str, ...], Example](), 0
    for location, row, source in _iterate_image_rows(table, image_column, images, options):
        group = f"{row['category']}/{row['location_id']}" if has_fmow_columns(table.columns) else row.get("group")
        example, cell = Example(source, group=group or None), row[columns[0]]
        if split_column and row[split_column]:
            example.split_name = parse_split_cell(row[split_column], location)
        if has_masks:
            mask_path = path.parent / cell.replace("\\", "/")
            require(mask_path.is_file(), f"{location} names the mask {mask_path}, but there is no such file.")
            example.mask = RasterLabels(Source(cell, (str(mask_path),)))
        else:
            example.classes = parse_labels(row)
        # NA means unknown. An empty cell may mean that no class is present, which the target format decides.
        if not (has_label_columns or has_masks or example.classes or cell in ("", "[]")):
            unlabelled_count += 1
        elif example_by_files.setdefault(source.files, example) != example:
            raise UserError(
                f"{location} lists {source.name} again, differently. Keep one row; several labels go in one cell, as "
                "`a|b`."
            )
    examples = sorted(example_by_files.values(), key=lambda example: example.source.name)
    require(any(example.classes or example.mask for example in examples), f"{path} has no labelled rows.")
    if unlabelled_count:
        log.warning(f"{path}: rows without a label are not used: {unlabelled_count:,}.")
    names = {} if has_masks or has_label_columns else _read_names(table, columns[0], image_column, options, legend)
    is_inferred = split_column != named_split_column
    return LabelledSet(examples, {}, names, has_label_columns=has_label_columns, has_inferred_splits=is_inferred)


def _infer_split_column(table: Table, options: DataOptions) -> str | None:
    """Find a column such as `fold` or `phase`. Only those whose first cell is a split name are read."""
    first_row = next((row for _, row in table), {})
    excluded = (*LABEL_COLUMNS, normalize_column_name(options.label_column or ""))
    names = [name for name, cell in first_row.items() if name not in excluded and parse_split_name(cell)]
    rows = [row for _, row in table] if names and len(table.columns) > 2 else []
    return find_split_column({name: [row[name] for row in rows] for name in names})


def _read_names(
    table: Table, label_column: str, image_column: str, options: DataOptions, legend: Legend | None
) -> dict[int, str]:
    """Return the names by code if a second column gives the codes of the labels' names, or the reverse."""
    other_columns = [name for name in (*CODE_COLUMNS, *LABEL_COLUMNS, "id") if name in table.columns]
    for other_column in (name for name in other_columns if name not in (label_column, image_column)):
        pairs = {(row[label_column], row[other_column]) for _, row in table}
        rows = sorted(pair for pair in pairs if not is_missing(pair[0]))
        for code_index in (0, 1):
            codes = [parse_integer(row[code_index]) for row in rows]
            texts = [normalize_name(row[1 - code_index]) for row in rows]
            if None in codes or not all(text and parse_integer(text) is None and "|" not in text for text in texts):
                continue
            names, mismatch = pair_codes_and_names(codes, texts)
            remedy = "Correct them, or name the column to use with --label-column."
            require(
                names or options.label_column or other_column == "id",
                f"The columns {label_column} and {other_column} of {table.path} do not match one to one: "
                f"{mismatch}. {remedy}",
            )
            if names and legend and not options.label_column:
                legend.check_agreement(names, str(table.path), remedy)
            if names:
                return names
    return {}


def _is_label_header(header: list[str]) -> bool:
    return len(header) > 1 and any(name in header for name in IMAGE_COLUMNS)


def _select_label_columns(table: Table, options: DataOptions, excluded: tuple[str | None, ...]) -> list[str]:
    """Return the only label column, or a boolean column for each class."""
    requested = [normalize_column_name(options.label_column)] if options.label_column else []
    if column := table.find_column(*requested or (*_MASK_COLUMNS, *LABEL_COLUMNS, *CODE_COLUMNS)):
        return [column]
    columns = [name for name in table.columns if name and name not in excluded]
    is_boolean = all(row[name].lower() in _FLAG_VALUES for _, row in table for name in columns)
    if requested or not columns or (len(columns) > 1 and not is_boolean):
        column_list = format_truncated_list(table.columns, 12)
        raise UserError(f"{table.path} has the columns {column_list}. Select the label with --label-column.")
    return columns


def _build_label_parser(
    table: Table, columns: list[str], legend: Legend | None, expects_lists: bool
) -> Callable[[dict[str, str]], tuple[str, ...]]:
    """Return the function from a row to its labels. Labels that differ only in letter case get the first spelling."""
    if len(columns) > 1:
        class_names = {column: normalize_name(table.get_header_text(column)) for column in columns}
        return lambda row: tuple(class_names[column] for column in columns if _FLAG_VALUES[row[column].lower()])
    listed_names = {name.casefold() for name in legend.names.values()} if legend else set()
    cells, spellings = {normalize_name(row[columns[0]]).casefold() for _, row in table}, dict[str, str]()
    has_brackets = all(is_missing(cell) or cell[0] + cell[-1] == "[]" for cell in cells) and not cells & listed_names
    unlisted_cells = set() if has_brackets else cells - listed_names
    separator = _find_separator(unlisted_cells, listed_names, table, columns[0], expects_lists)

    def parse_labels(row: dict[str, str]) -> tuple[str, ...]:
        cell = normalize_name(unescape_cell(row[columns[0]]))
        if has_brackets:
            labels = ["".join(groups) for groups in _LIST_ITEM.findall(cell)]
        else:
            labels = [cell] if cell.casefold() in listed_names else re.split(separator, cell)
        names = [normalize_name(label) if (code := parse_integer(label)) is None else str(code) for label in labels]
        spelled_names = (spellings.setdefault(name.casefold(), name) for name in names if not is_missing(name))
        return tuple(dict.fromkeys(spelled_names))

    return parse_labels


def _find_separator(cells: set[str], listed_names: set[str], table: Table, column: str, expects_lists: bool) -> str:
    """Return the pattern between several labels. `|` always is one; other separators may occur inside names."""
    if any("|" in cell for cell in cells) or (expects_lists and any(";" in cell for cell in cells)):
        return "[;|]"
    single_labels = cells | listed_names
    for separator in ";, " if column == "tags" else ";,":
        lists = {cell: [*map(str.strip, cell.split(separator))] for cell in cells}
        lists |= {cell: [cell] for cell in cells if parse_integer(cell) is not None}  # 3,0 is one code
        use_counts = Counter(label for labels in lists.values() for label in {*labels})
        use_counts.update(listed_names)
        repeated_labels = {label for label, count in use_counts.items() if count > 1}
        recurring = [cell for cell in cells if len(lists[cell]) > 1 and {*lists[cell]} <= repeated_labels]
        # "Crop, irrigated" is one name unless "Crop" and "irrigated" are labels too.
        if any(f"{separator} " not in cell or {*lists[cell]} <= single_labels for cell in recurring):
            return separator
        if recurring and all(parse_integer(label) is not None for label in use_counts):
            return separator
        if recurring and expects_lists:
            raise UserError(
                f"{table.path} has the label {min(recurring)!r}, which may be one name or several. Separate several "
                "labels with `|`, or list the names with --classes."
            )
    return r"\|"


def _iterate_image_rows(
    table: Table, image_column: str, images: list[Source] | None, options: DataOptions
) -> Iterator[tuple[str, dict[str, str], Source]]:
    """Yield each row's location for messages, its cells and its image."""
    if images is None:
        for location, row, source in iterate_catalogue_rows(table, image_column):
            require(source.size, f"{location} labels {source.name}, but there is no such image.")
            yield location, row, source
        return
    name_index = NameIndex([image.name for image in images])
    for location, row in table:
        if (index := name_index.find_index(row[image_column], location)) is None:
            raise UserError(
                f"{location} labels {row[image_column]}, but {options.data_name} has no such image. "
                "If the rows are points, name the columns longitude and latitude."
            )
        yield location, row, images[index]
