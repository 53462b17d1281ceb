"""Training and evaluation leave out the pixels that a map leaves out."""

import numpy as np
import pytest

from bimim.bands import DEFAULT_BANDS
from bimim.errors import UserError
from helpers.imagery import (
    WEST,
    make_class_image,
    make_radar_image,
    make_stripe_labels,
    read_json,
    read_raster,
    write_raster,
)
from helpers.label_data import count_labels, open_dataset

LABELS = make_stripe_labels()
IS_CLOUDY = np.broadcast_to(np.arange(32)[:, None] >= 24, LABELS.shape)


def write_cloudy_scene(path, is_cloudy=IS_CLOUDY, **options):
    values = np.concatenate([np.where(is_cloudy, 6000, make_class_image(LABELS)), np.where(is_cloudy, 9, 4)[None]])
    return write_raster(path, values.astype(np.uint16), [*DEFAULT_BANDS, "SCL"], **options)


def test_evaluation_equals_the_accuracy_of_the_map(run_cli, segmenter_directory, tmp_path):
    scene, labels = write_cloudy_scene(tmp_path / "scene.tif"), write_raster(tmp_path / "labels.tif", LABELS)
    run_cli("predict", segmenter_directory / "run", scene, "--quick-look", "false", "--out", tmp_path / "map.tif")
    output = run_cli(
        "evaluate", segmenter_directory / "run", "--data", scene, "--labels", labels, "--out", tmp_path / "evaluation"
    )
    expected = 100 * (read_raster(tmp_path / "map.tif")[0] == LABELS)[~IS_CLOUDY].mean()
    assert read_json(tmp_path / "evaluation/metrics.json")["oa"] == pytest.approx(expected, abs=0.01)
    assert "384 labelled pixels" in output


@pytest.mark.parametrize(
    ("class_name", "options", "expected_count"),
    [
        ("town", {}, 24 * 48),
        ("town", {"task": "pixel"}, 24 * 48),
        ("town", {"mask_clouds": False}, 32 * 48),
        ("Thin cloud", {}, 32 * 48),
        ("Thin cloud", {"mask_clouds": True}, 24 * 48),
    ],
)
def test_labels_under_cloud_are_unused_without_a_cloud_class(tmp_path, class_name, options, expected_count):
    scene, labels = write_cloudy_scene(tmp_path / "scene.tif"), write_raster(tmp_path / "labels.tif", LABELS)
    (tmp_path / "classes.csv").write_text(f"code,name\n3,water\n11,crop\n40,{class_name}\n")
    assert sum(count_labels(scene, labels=labels, **options).values()) == expected_count


def test_radar_is_kept_under_cloud(tmp_path):
    scene, labels = write_cloudy_scene(tmp_path / "scene.tif"), write_raster(tmp_path / "labels.tif", LABELS)
    radar = write_raster(tmp_path / "radar.tif", make_radar_image(LABELS), ["VV", "VH"])
    with open_dataset(scene, labels=labels, extra=radar) as (dataset, _):
        valid_counts = sum(
            dataset.read_dense_batch([index])[0][0].isfinite().sum((1, 2)) for index in range(len(dataset.chips))
        )
        assert valid_counts.tolist() == [24 * 48] * 10 + [32 * 48] * 2
        assert dataset.counts.sum() == 32 * 48


def test_overcast_chip_is_not_classified(tmp_path):
    for index, is_cloudy in enumerate([IS_CLOUDY, IS_CLOUDY, np.ones_like(IS_CLOUDY)]):
        write_cloudy_scene(tmp_path / f"data/{'ab'[index % 2]}/{index}.tif", is_cloudy, west=WEST + 1000 * index)
    assert count_labels(tmp_path / "data") == {(0, "a"): 1, (1, "b"): 1}


def test_cloud_layer_used_as_labels_is_not_masked(tmp_path):
    for band, values in zip(DEFAULT_BANDS[:3], make_class_image(LABELS), strict=False):
        write_raster(tmp_path / f"scene/{band}.tif", values)
    labels = write_raster(tmp_path / "scene/SCL.tif", np.where(IS_CLOUDY, 9, 4).astype(np.uint8))
    assert count_labels(tmp_path / "scene", labels=labels) == {(4, "4"): 24 * 48, (9, "9"): 8 * 48}


def test_requested_masking_needs_a_cloud_layer(tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_class_image(LABELS), DEFAULT_BANDS)
    with pytest.raises(UserError, match="has no cloud layer"):
        count_labels(scene, labels=write_raster(tmp_path / "labels.tif", LABELS), mask_clouds=True)


def test_cloud_file_beside_a_named_stack_is_used(run_cli, segmenter_directory, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_class_image(LABELS), DEFAULT_BANDS)
    write_raster(tmp_path / "scene_SCL.tif", np.where(IS_CLOUDY, 9, 4).astype(np.uint8))
    write_raster(tmp_path / "scene_2_SCL.tif", np.full(LABELS.shape, 9, np.uint8))
    run_cli("predict", segmenter_directory / "run", scene, "--quick-look", "false", "--out", tmp_path / "map.tif")
    np.testing.assert_array_equal(read_raster(tmp_path / "map.tif")[0] == 255, IS_CLOUDY)
    assert sum(count_labels(scene, labels=write_raster(tmp_path / "labels.tif", LABELS)).values()) == 24 * 48


@pytest.mark.parametrize("second_name", ["{}_1", "post_{}"])
def test_each_date_of_a_stack_has_its_own_cloud_layer(tmp_path, second_name):
    scene_classes = [np.full((1, 32, 48), 4), np.where(IS_CLOUDY, 9, 4)[None]]
    values = np.concatenate([part for classes in scene_classes for part in (make_class_image(LABELS)[:2], classes)])
    names = ["B02", "B03", "SCL"]
    scene = write_raster(tmp_path / "data/a/0.tif", values.astype(np.uint16), [*names, *map(second_name.format, names)])
    with open_dataset(scene.parents[1]) as (dataset, _):
        assert (
            dataset.read_chips([0]).decode_chips()[0].isfinite().sum((1, 2)).tolist() == [32 * 48] * 2 + [24 * 48] * 2
        )
