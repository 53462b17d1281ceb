"""Public datasets, recognised by their directory layouts."""

import json
from dataclasses import replace
from pathlib import Path

from bimim.errors import import_extra, require
from bimim.utils.files import read_text
from finetune.data.label_readers import RasterLabels
from finetune.data.label_tables import read_label_table
from finetune.data.records import TEST, TRAIN, VALIDATION, DataOptions, Example, LabelledSet, parse_split_name
from shards.reading.catalogues import find_catalogue
from shards.reading.dated_sources import join_pair
from shards.reading.discovery import find_sources
from shards.reading.source import Source

SEGMUNICH = {
    0: "background", 21: "arable land", 22: "permanent crops", 23: "pastures", 31: "forests", 5: "surface water",
    32: "shrub", 33: "open spaces", 41: "wetlands", 13: "mine, dump", 14: "artificial vegetation",
    11: "urban fabric", 12: "buildings",
}  # fmt: skip
# BigEarthNet's 19 classes, each with the names of version 1 that are merged into it.
BIGEARTHNET = {
    "Urban fabric": ("Continuous urban fabric", "Discontinuous urban fabric"),
    "Industrial or commercial units": (),
    "Arable land": ("Non-irrigated arable land", "Permanently irrigated land", "Rice fields"),
    "Permanent crops": (
        "Vineyards", "Fruit trees and berry plantations", "Olive groves",
        "Annual crops associated with permanent crops",
    ),
    "Pastures": (),
    "Complex cultivation patterns": (),
    "Land principally occupied by agriculture, with significant areas of natural vegetation": (),
    "Agro-forestry areas": (),
    "Broad-leaved forest": (),
    "Coniferous forest": (),
    "Mixed forest": (),
    "Natural grassland and sparsely vegetated areas": ("Natural grassland", "Sparsely vegetated areas"),
    "Moors, heathland and sclerophyllous vegetation": ("Moors and heathland", "Sclerophyllous vegetation"),
    "Transitional woodland, shrub": ("Transitional woodland/shrub",),
    "Beaches, dunes, sands": (),
    "Inland wetlands": ("Inland marshes", "Peatbogs"),
    "Coastal wetlands": ("Salt marshes", "Salines"),
    "Inland waters": ("Water courses", "Water bodies"),
    "Marine waters": ("Coastal lagoons", "Estuaries", "Sea and ocean"),
}  # fmt: skip
MARIDA = dict(enumerate((
    "Marine Debris", "Dense Sargassum", "Sparse Sargassum", "Natural Organic Material", "Ship", "Clouds",
    "Marine Water", "Sediment-Laden Water", "Foam", "Turbid Water", "Shallow Water", "Waves", "Cloud Shadows", "Wakes",
    "Mixed Water",
), 1))  # fmt: skip
# Values of --classes that are not files. MARIDA's paper counts the last four classes as marine water.
LEGEND_PRESETS = {"marida-11": MARIDA | dict.fromkeys(range(12, 16), MARIDA[7])}


def read_public_dataset(root: Path, options: DataOptions) -> LabelledSet | None:
    """Return the public dataset in the directory `root`, or None if it has no known layout."""
    bigearthnet_readers = (_read_bigearthnet_v2, _read_bigearthnet_v1)
    for read_layout in (
        _read_fmow,
        _read_segmunich,
        _read_sen1floods11,
        _read_marida,
        _read_oscd,
        *bigearthnet_readers,
    ):
        if labelled := read_layout(root, options):
            # Official splits are kept as published, although some have several dates of one area in different splits.
            return replace(labelled, allows_overlap=True)
    return None


def _find_first_path(root: Path, *patterns: str) -> Path | None:
    return next((path for pattern in patterns for path in root.glob(pattern)), None)


def _build_example(image: Path, mask: Path, root: Path, split: str | None, preset: str | None = None) -> Example:
    """Pair `image` with `mask`. They are named relative to `root`, and `preset` names the image's bands."""
    image_source, mask_source = (
        Source(f"{root.name}/{path.relative_to(root)}", (str(path),), status.st_size, status.st_mtime)
        for path, status in ((image, image.stat()), (mask, mask.stat()))
    )
    return Example(replace(image_source, preset=preset), mask=RasterLabels(mask_source), split_name=split)


def _read_fmow(root: Path, options: DataOptions) -> LabelledSet | None:
    if not find_catalogue(root):
        return None
    # Published metrics are on val.csv, so that is evaluated, and test_gt.csv is not read.
    splits, examples = [split for split in (TRAIN, VALIDATION) if (root / f"{split}.csv").is_file()], []
    for split in splits:
        for example in read_label_table(root / f"{split}.csv", options, None, None).examples:
            examples.append(replace(example, split_name=split if len(splits) > 1 else None))
    return LabelledSet(examples)


def _read_segmunich(root: Path, options: DataOptions) -> LabelledSet | None:
    if not (training_list := _find_first_path(root, "dataset/train.txt", "TUM_128/dataset/train.txt")):
        return None
    root, examples = training_list.parents[1], []
    for split in (TRAIN, VALIDATION):
        for name in read_text(root / f"dataset/{split}.txt").split():
            image, mask = (root / split / directory / f"{name}.tif" for directory in ("img", "label"))
            require(image.is_file() and mask.is_file(), f"{split}.txt lists {name}, but {image} or its mask is absent.")
            examples.append(_build_example(image, mask, root, split, "s2-10"))
    return LabelledSet(examples, SEGMUNICH, ignore="255")


def _read_sen1floods11(root: Path, options: DataOptions) -> LabelledSet | None:
    subpath = "data/flood_events/HandLabeled/LabelHand"
    if not (mask_directory := _find_first_path(root, "LabelHand", "HandLabeled/LabelHand", subpath, f"*/{subpath}")):
        return None
    layer = "S1Hand" if "V" in "".join(options.bands or "").upper() and not options.extra else "S2Hand"
    masks = {path.stem.removesuffix("_LabelHand"): path for path in mask_directory.glob("*.tif")}
    splits, examples = dict[str, str](), []
    for split, spelling in ((TRAIN, "train"), (VALIDATION, "valid"), (TEST, "test")):
        parents = ("splits/flood_handlabeled/", "*/splits/flood_handlabeled/", "")
        if path := _find_first_path(root, *(f"{parent}flood_{spelling}_data.csv" for parent in parents)):
            splits |= {line.partition("_S1Hand")[0]: split for line in read_text(path).split()}
    for image in sorted((mask_directory.parent / layer).glob("*.tif")):
        if (name := image.stem.removesuffix(f"_{layer}")) in masks and (name in splits or not splits):
            examples.append(_build_example(image, masks[name], root, splits.get(name)))
    require(examples, f"{mask_directory.parent} has no {layer} image that has a label.")
    return LabelledSet(examples, {0: "dry", 1: "water"}, ignore="-1")


def _read_marida(root: Path, options: DataOptions) -> LabelledSet | None:
    pattern, roots = "patches/S2_*/S2_*_cl.tif", [root.parent] if root.name == "patches" else [root, root / "MARIDA"]
    if not (directory := next((path for path in roots if _find_first_path(path, pattern)), None)):
        return None
    examples = []
    for mask in sorted(directory.glob(pattern), key=lambda path: str(path).replace("_cl.tif", "")):
        image = mask.with_name(mask.name.replace("_cl.tif", ".tif"))
        require(image.is_file(), f"There is no image for the label {mask}. Download it again, or remove the label.")
        examples.append(_build_example(image, mask, directory, None, "marida"))
    split_file = _find_first_path(directory, "splits/train_X.txt")
    return LabelledSet(examples, MARIDA, ignore="0", split_file=split_file, name_prefix="S2_")


def _read_oscd(root: Path, options: DataOptions) -> LabelledSet | None:
    examples, prefix = [], "Onera Satellite Change Detection dataset - "
    root = root.parent if root.name == f"{prefix}Images" else root
    for split, name in ((TRAIN, "Train"), (TEST, "Test")):
        for mask in sorted(root.glob(f"{prefix}{name} Labels/*/cm/*-cm.tif")):
            city = mask.parents[1].name
            directories = [root / f"{prefix}Images" / city / f"imgs_{number}_rect" for number in (1, 2)]
            before, after = (
                replace(find_sources([path]).sources[0], name=f"{root.name}/{city}") for path in directories
            )
            labels = RasterLabels(find_sources([mask]).sources[0])
            examples.append(Example(join_pair(before, after), mask=labels, split_name=split))
    return LabelledSet(examples, {1: "unchanged", 2: "changed"}) if examples else None


def _read_bigearthnet_v2(root: Path, options: DataOptions) -> LabelledSet | None:
    if not ((path := root / "metadata.parquet").is_file() and (root / "BigEarthNet-S2").is_dir()):
        return None
    table = import_extra("pyarrow.parquet", "parquet").read_table(path, columns=["patch_id", "labels", "split"])
    rows = {row["patch_id"]: row for row in table.to_pylist()}
    examples = [
        Example(source, tuple(row["labels"]), split_name=parse_split_name(row["split"]))
        for source in find_sources([root / "BigEarthNet-S2"]).sources
        if (row := rows.get(Path(source.product_directory).name))
    ]
    require(examples, f"{path} lists none of the patches in BigEarthNet-S2.")
    return LabelledSet(examples, dict(enumerate(BIGEARTHNET)))


def _read_bigearthnet_v1(root: Path, options: DataOptions) -> LabelledSet | None:
    # `bimim download` unpacks the archive, which has a top-level directory, into another directory.
    patterns = (f"{parents}S2*/*_labels_metadata.json" for parents in ("", "*/", "BigEarthNet*/*/"))
    if not (first_path := _find_first_path(root, *patterns)):
        return None
    merged_names = {alias: name for name, aliases in BIGEARTHNET.items() for alias in (name, *aliases)}
    examples = []
    for source in find_sources([first_path.parents[1]]).sources:
        path = Path(source.product_directory, f"{source.metadata_prefix}_labels_metadata.json")
        labels = [merged_names[name] for name in json.loads(path.read_bytes())["labels"] if name in merged_names]
        examples += [Example(source, tuple(dict.fromkeys(labels)))] if labels else []
    directories = [root, *(path.parent for path in (root, root.parent) if path.name.startswith("BigEarthNet"))]
    lists = (_find_first_path(path, "train.csv", "bigearthnet-train.csv", "splits/train.csv") for path in directories)
    return LabelledSet(examples, dict(enumerate(BIGEARTHNET)), split_file=next(filter(None, lists), None))
