"""Exact properties of the chip and pixel splitters, on small inputs and without training."""

from collections import Counter
from copy import copy
from dataclasses import replace
from zlib import crc32

import numpy as np
import pytest

from bimim.errors import UserError
from finetune.data.footprints import ChipLinks, Footprint
from finetune.data.records import DataOptions
from finetune.data.split_files import PredefinedSplit
from finetune.data.splits import Split, draw_split, find_leaks
from helpers.imagery import NORTH, WEST, write_raster
from helpers.label_data import open_dataset, write_image

SPLIT_BY_SYMBOL = {"-": "train", "V": "val", "T": "test", ".": "unused"}


def parse_splits(symbols):
    return np.array([SPLIT_BY_SYMBOL[symbol] for symbol in symbols], object)


def format_splits(split):
    symbol_by_split = {name: symbol for symbol, name in SPLIT_BY_SYMBOL.items()}
    return "".join(symbol_by_split[name] for name in split.names)


def build_links(chip_count, stride=32, column_count=1000, groups=()):
    """Lay chips of 32 px on a grid from the north-west. With a `stride` below 32, neighbours overlap."""
    cells = [divmod(index, column_count) for index in range(chip_count)]
    transforms = [(10, 0, WEST + 10 * stride * column, 0, -10, NORTH - 10 * stride * row) for row, column in cells]
    footprints = [Footprint("EPSG:32633", transform, (32, 32)) for transform in transforms]
    return ChipLinks.from_footprints(footprints, [[group] for group in groups])


def encode_labels(labels):
    return np.eye(max(labels) + 1, dtype=int)[labels]


def split_chips(links, counts, predefined=None, seed=0, needs_validation=False, **options):
    names = parse_splits(predefined or "-" * len(links))
    return draw_split(links, np.array(counts), names, DataOptions(**options), seed, needs_validation)


def count_by_class(counts, split, split_name):
    return np.array(counts)[split[split_name]].sum(0).tolist()


@pytest.mark.parametrize(
    ("symbols", "evaluation", "validation"), [("-VT.", [2], [1]), ("-V-.", [1], []), ("-T-.", [1], []), ("--", [], [])]
)
def test_validation_split_is_evaluated_only_without_a_test_split(symbols, evaluation, validation):
    split = Split(parse_splits(symbols))
    assert (split.evaluation_indices.tolist(), split.validation_indices.tolist()) == (evaluation, validation)


@pytest.mark.parametrize(
    ("symbols", "expected"), [("-V", [1]), ("-T", [1]), ("TV", [0]), ("VV", []), ("TT", []), ("-.", []), (".V", [])]
)
def test_leak_is_a_held_out_chip_linked_to_an_earlier_split(symbols, expected):
    assert find_leaks(build_links(4, groups="aabc"), parse_splits(symbols + "VT")).tolist() == expected


def test_holdout_has_a_fifth_of_each_class_and_never_its_only_chip():
    counts = encode_labels([0] * 20 + [1] * 8 + [2] * 2 + [3])
    for seed in range(4):
        split = split_chips(build_links(31), counts, seed=seed)
        assert count_by_class(counts, split, "val") == [4, 2, 1, 0] and len(split["train"]) == 24
        assert split.is_drawn and split.failure is None


@pytest.mark.parametrize("predefined", ["-" * 25, "-" * 20 + "VVVVV", "-" * 20 + "TTTTT"])
def test_early_stopping_gets_validation_chips_besides_the_test_chips(predefined):
    split = split_chips(build_links(25), np.ones((25, 1), int), predefined, needs_validation=True)
    assert tuple(len(split[name]) for name in ("train", "val", "test")) == (16, 4, 5) and split.is_drawn
    assert predefined[-1] == "-" or format_splits(split).endswith("TTTTT")


def test_complete_predefined_split_is_unchanged():
    split = split_chips(build_links(6), np.ones((6, 1), int), "---VT.", needs_validation=True)
    assert format_splits(split) == "---VT." and not split.is_drawn


@pytest.mark.parametrize(("options", "expected"), [({"shots": 3}, [3, 3, 1]), ({"fraction": 0.3}, [3, 1, 1])])
@pytest.mark.parametrize(("last_symbol", "remainder"), [("-", "test"), ("V", "unused")])
def test_training_subset_has_the_quota_of_each_class(options, expected, last_symbol, remainder, caplog):
    counts = encode_labels([2] + [1] * 3 + [0] * 11) @ np.eye(3, 4, dtype=int)  # the fourth class is absent
    split = split_chips(build_links(15), counts, "-" * 14 + last_symbol, **options)
    assert count_by_class(counts, split, "train") == [*expected, 0]
    assert len(split[remainder]) == 15 - sum(expected) - (last_symbol == "V")
    assert ("1 classes have fewer than 3" in caplog.text) == ("shots" in options)


def test_chip_with_several_classes_counts_towards_every_quota():
    counts = [[1, 0]] * 8 + [[1, 1]] * 2
    assert format_splits(split_chips(build_links(10), counts, shots=1)).startswith("T" * 8)
    assert format_splits(split_chips(build_links(10), counts, shots=2)) == "T" * 8 + "--"


def test_holdout_leaves_half_of_each_class_for_training():
    counts = [[10, 50]] + [[10, 1]] * 9
    for seed in range(12):
        split = split_chips(build_links(10), counts, seed=seed)
        assert split.names[0] == "train" and len(split["val"]) in (2, 3)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1] * 5, "-------.VV"),
        ([0, 1] * 4 + [2, 1], "VV.-------"),  # the only chip of class 2 must train
        ([0, 1, 0, 1, 0, 1, 0, 1, 1, 1], "VV.-------"),  # the western end evaluates more classes
    ],
)
def test_overlapping_chips_are_split_at_one_end_with_a_gap(labels, expected):
    assert format_splits(split_chips(build_links(10, stride=24), encode_labels(labels))) == expected


@pytest.mark.parametrize(
    ("strip_length", "symbols", "is_drawn"),
    [(9, "---------V", True), (10, "----------V", False), (5, "VVVVV-----", True), (6, "VVVVVV----", False)],
)
def test_groups_are_held_out_only_if_they_have_a_tenth_to_half_of_the_chips(strip_length, symbols, is_drawn):
    """A strip of overlapping chips is followed by isolated ones. Otherwise one end of the area is held out."""
    isolated_count = len(symbols) - strip_length
    indices = [*range(strip_length), *range(strip_length + 1, strip_length + 2 * isolated_count, 2)]
    links, counts = build_links(30, stride=24).select_chips(np.array(indices)), [[1]] * strip_length
    splits = {format_splits(split_chips(links, counts + [[9]] * isolated_count, seed=seed)) for seed in range(20)}
    assert (symbols in splits) == is_drawn


def test_holdout_may_have_exactly_half_of_a_class():
    counts = [[10, 5], [10, 5], [10, 0], [10, 0], [10, 0]]
    for seed in range(6):
        split = split_chips(build_links(5), counts, seed=seed)
        assert count_by_class(counts, split, "val") == [10, 5]


def test_chip_splits_equal_those_of_earlier_releases():
    """Published results name only their seed, so a change of this checksum is a breaking change."""
    generator, symbols = np.random.default_rng(0), ""
    for seed in range(120):
        chip_count, stride, column_count = generator.integers(4, 21), generator.choice([24, 32]), 1 + seed % 7
        groups = generator.geometric(0.5, chip_count) if stride == 32 else ()
        counts = generator.geometric(0.4, (chip_count, 3)) * (generator.random((chip_count, 3)) < [0.9, 0.5, 0.2])
        options = [{}, {}, {}, {"shots": 2}, {"fraction": 0.1}][seed % 5]
        links = build_links(chip_count, stride, column_count, groups)
        symbols += format_splits(split_chips(links, counts, None, seed, seed % 4 == 0, **options))
    assert crc32(symbols.encode()) == 978661524


def test_failure_is_reported_only_if_links_prevent_the_split():
    assert "2 chips form 1 group" in split_chips(build_links(2, groups="aa"), [[1], [1]]).failure
    assert "3 chips form 2 groups" in split_chips(build_links(3, groups="aab"), [[1]] * 3, "--T", 0, True).failure
    assert split_chips(build_links(2), encode_labels([0, 1])).failure is None


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    """A scene of 16 blocks of 16 px, with 10 labelled pixels of class 0 and 3 of class 1 in each, and 1 of class 2."""
    directory, block = tmp_path_factory.mktemp("pixels"), np.full((16, 16), 255, np.uint8)
    block[8, [0, 1, 2, 3, 4, 11, 12, 13, 14, 15]], block[[0, 7, 15], 7] = 0, 1
    labels = np.tile(block, (4, 4))
    labels[5, 5] = 2
    scene, mask = write_image(directory / "scene.tif", 64, 64), write_raster(directory / "mask.tif", labels)
    with open_dataset(scene, "pixel", labels=mask, ignore_label=255) as (dataset, _):
        return dataset


def split_pixels(pixels, block_symbols=None, needs_validation=False, is_scattered=True, **options):
    """Split with other `options`. `block_symbols` predefines the split of each block."""
    pixels = copy(pixels)
    pixels.options = replace(pixels.options, **options)
    if not is_scattered:
        pixels.allows_scattered_split = False
    names = [chip.name for chip in pixels.chip_dataset.chips]
    predefined = block_symbols and PredefinedSplit(
        ["train"], dict(zip(names, parse_splits(block_symbols), strict=True))
    )
    return pixels.build_split(predefined, 0, needs_validation)


@pytest.mark.parametrize(
    ("options", "expected", "warning"),
    [
        ({"shots": 5}, [5, 5, 1], "1 classes have 5 pixels or fewer"),
        ({"shots": 48}, [48, 24, 1], "2 classes have 48 pixels or fewer"),
        ({"shots": 200}, [80, 24, 1], "3 classes have 200 pixels or fewer"),
        ({"fraction": 0.1}, [16, 5, 1], ""),
        ({"fraction": 0.001}, [2, 2, 1], ""),
    ],
)
def test_scattered_subset_tests_on_every_other_pixel(pixels, options, expected, warning, caplog):
    split = split_pixels(pixels, **options)
    assert count_by_class(pixels.counts, split, "train") == expected
    assert len(split["test"]) == len(pixels.labels) - sum(expected)
    assert warning in caplog.text if warning else not caplog.text


def test_early_stopping_takes_a_fifth_of_the_training_pixels(pixels):
    split = split_pixels(pixels, needs_validation=True, shots=10)
    assert [count_by_class(pixels.counts, split, name) for name in ("train", "val")] == [[8, 8, 1], [2, 2, 0]]
    split = split_pixels(pixels, "-" * 15 + "V", needs_validation=True)
    assert [count_by_class(pixels.counts, split, name) for name in ("val", "test")] == [[30, 9, 0], [10, 3, 0]]


def test_pixel_splits_equal_those_of_earlier_releases(pixels):
    splits = [split_pixels(pixels, needs_validation=True, **options) for options in ({}, {"shots": 9})]
    assert crc32("".join(map(format_splits, splits)).encode()) == 1660114972


def test_pixels_are_scattered_only_without_polygons_or_in_a_legacy_run(pixels):
    assert pixels.allows_scattered_split
    for changes in ({}, {"is_legacy_run": True}, {"is_split_by_pixel": True}):
        dataset = copy(pixels.chip_dataset)
        dataset.chips = [replace(dataset.chips[0], shape_ids=[7]), *dataset.chips[1:]]
        linked = copy(pixels)
        linked.chip_dataset, linked.labelled = dataset, replace(pixels.labelled, **changes)
        del linked.allows_scattered_split
        assert linked.allows_scattered_split == bool(changes)


def test_subset_of_a_predefined_split_leaves_the_other_pixels_unused(pixels):
    split = split_pixels(pixels, "-" * 15 + "T", shots=45, buffer=9)
    assert Counter(split.names) == {"train": 45 + 45 + 1, "unused": 105, "test": 13}


@pytest.mark.parametrize("block_symbols", [None, "-" * 15 + "T"])
def test_linked_pixels_are_held_out_by_whole_chips(pixels, block_symbols):
    split = split_pixels(pixels, block_symbols, needs_validation=True, is_scattered=False, shots=2)
    assert count_by_class(pixels.counts, split, "train") == [2, 2, 1]
    for name in ("val", "test"):
        assert {*Counter(pixels.chip_indices[split[name]]).values()} == {13}


@pytest.mark.parametrize("buffer", [0, 1, 3, 12, 17])
def test_buffer_matches_a_brute_force_search(pixels, buffer):
    is_held_out = split_pixels(pixels, buffer=0).names == "val"
    is_near = np.abs(pixels.positions[:, None] - pixels.positions).max(2) <= buffer
    is_train = ~is_held_out
    for is_class in pixels.counts.T:
        is_dropped = is_train & is_class & is_near[is_held_out].any(0)
        if is_dropped.sum() <= (is_train & is_class).sum() / 2:
            is_train &= ~is_dropped
    expected = np.select([is_train, is_held_out & ~is_near[is_train].any(0)], ["train", "val"], "unused")
    if "val" in expected:
        assert split_pixels(pixels, buffer=buffer).names.tolist() == expected.tolist()
    else:
        with pytest.raises(UserError, match="Lower --buffer"):
            split_pixels(pixels, buffer=buffer)


@pytest.mark.parametrize(("columns", "expected"), [([0, 9, 10, 20], "-.VV"), ([8, 9, 10, 20], "--.V")])
def test_buffer_drops_at_most_half_of_the_training_pixels_of_a_class(pixels, columns, expected):
    pixels, split = copy(pixels), Split(parse_splits("--VV"))
    pixels.labels = pixels.scene_indices = np.zeros(4, int)
    pixels.positions, pixels.radius = np.column_stack([np.zeros(4), columns]), 2
    pixels._apply_buffer(split)
    assert format_splits(split) == expected


def test_nearest_pixel_is_searched_within_one_scene(pixels):
    pixels = copy(pixels)
    pixels.positions, pixels.scene_indices = np.array([(0, 0), (3, 4), (9, 9), (0, 0)]), np.array([0, 0, 0, 1])
    distances, indices = pixels.find_nearest(np.array([0, 3]), np.array([2, 1]), 2)
    assert distances.tolist() == [5, np.inf] and indices[0] == 1
    assert pixels.find_nearest(np.array([0]), np.zeros(0, int), 2)[0].tolist() == [np.inf]
