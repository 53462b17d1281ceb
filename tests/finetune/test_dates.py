"""Time series and change detection, from files to maps."""

import csv
import shutil
from datetime import date, timedelta

import numpy as np
import pytest
import torch
import xarray as xr

import bimim
from bimim.dates import parse_date
from finetune.evaluation.metrics import ChangeMetrics
from finetune.evaluation.series_analysis import fill_gaps
from helpers.dated_imagery import (
    BANDS,
    DATES,
    make_changed_pair,
    make_series,
    write_change_dataset,
    write_chip_series,
    write_point_table,
    write_series,
)
from helpers.imagery import NORTH, WEST, read_raster, write_raster, write_safe_product
from shards.reading.dated_sources import attach_after, find_series
from shards.reading.discovery import find_sources
from shards.reading.options import DateOptions
from shards.reading.schema import infer_schema

LABELS = np.arange(24)[None].repeat(20, 0) // 12
SERIES = make_series(LABELS)


def read_channels(sources, options):
    with infer_schema(sources, options, BANDS).open_scene(sources[0]) as scene:
        return scene.read_values()


def read_rows(path):
    return [*csv.DictReader(path.read_text().splitlines())]


def build_dataset(values):
    coordinates = {"time": np.array(DATES, "datetime64[ns]")}
    coordinates |= {"y": NORTH - 5.0 - 10 * np.arange(20), "x": WEST + 5.0 + 10 * np.arange(24)}
    variables = {band: (("time", "y", "x"), values[:, index].astype(np.int16)) for index, band in enumerate(BANDS)}
    return xr.Dataset(variables, coordinates)


@pytest.fixture(scope="module")
def point_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("points")
    return bimim.finetune_model(write_point_table(directory / "points.csv"), directory / "run", steps=60)


@pytest.fixture(scope="module")
def change_run(tmp_path_factory):
    directory = write_change_dataset(tmp_path_factory.mktemp("change"))
    paths = {"labels": directory / "labels", "after": directory / "after"}
    return bimim.finetune_model(
        directory / "before", directory / "run", init="random", steps=30, image_size=32, **paths
    )


@pytest.mark.parametrize(
    "name",
    [
        "S2A_MSIL2A_20200604T143729_N0500_R096_T20LKP_20230101T000000.SAFE",
        "LC08_L2SP_231067_20200604_20200824_02_T1_SR_B4",
        "HLS.S30.T20LKP.2020156T143729.v2.0.B04",
        "MOD09GA.A2020156.h12v10",
        "20201399_B04_2020-06-04",
        "B2_2020_06_04",
    ],
)
def test_acquisition_date_is_parsed(name):
    assert parse_date(name) == date(2020, 6, 4)


@pytest.mark.parametrize("layout", ["band files", "dated layers", "suffixes", "netcdf", "zarr"])
def test_every_layout_gives_the_same_channels(layout, tmp_path):
    path, dates, stack = tmp_path / "stack.tif", None, SERIES.reshape(-1, 20, 24)
    if layout == "band files":
        path = tmp_path / "files"
        for value, image in zip(DATES, SERIES, strict=True):
            for band, layer in zip(BANDS, image, strict=True):
                write_raster(path / f"S2_{band}_{value}.tif", layer)
    elif layout == "dated layers":
        names = [f"{value:%Y%m%d}T101010_{value:%Y%m%d}T101011_T33UUP_{band}" for value in DATES for band in BANDS]
        write_raster(path, stack[::-1], names[::-1])
    elif layout == "suffixes":
        write_raster(path, stack, [band + f"_{index}" * bool(index) for index in range(len(DATES)) for band in BANDS])
        dates = ",".join(map(str, DATES))
    elif layout == "netcdf":
        build_dataset(SERIES).to_netcdf(path := tmp_path / "cube.nc", engine="scipy")
    else:
        build_dataset(SERIES).to_zarr(path := tmp_path / "cube.zarr", consolidated=False)
    options = DateOptions(time_series=True, dates=dates)
    values = read_channels(find_series([path], options), options).reshape(len(DATES), -1, 20, 24)
    np.testing.assert_array_equal(values[:, :-1], SERIES)
    np.testing.assert_array_equal(values[:, -1, 0, 0], np.array(DATES, "datetime64[D]").astype(int))


def test_points_model_maps_imagery_in_any_file_order(point_run, tmp_path):
    assert point_run.metrics["oa"] == 100 and point_run.metrics["floors"]["series_forest"]["oa"] == 100
    assert {"temporal_profiles.png", "which_dates_mattered.png"} <= {
        path.name for path in (point_run.run_directory / "pictures").iterdir()
    }
    paths = sorted(write_series(tmp_path / "cube", SERIES).iterdir())
    codes, probabilities = bimim.predict_map(point_run, paths, probabilities=True)
    np.testing.assert_array_equal(codes, LABELS)
    np.testing.assert_array_equal(bimim.predict_map(point_run, paths[::-1], probabilities=True)[1], probabilities)
    array = build_dataset(SERIES).isel(time=[3, 0, 5, 1, 2, 4])
    np.testing.assert_allclose(bimim.predict_map(point_run, array, probabilities=True)[1], probabilities, atol=0.011)


def test_cloudy_date_equals_absent_date_and_no_date_is_nodata(point_run, tmp_path):
    values = SERIES.copy()
    values[:, :, :2], values[0, :, 2:] = 0, 9000
    for index, (value, image) in enumerate(zip(DATES, values, strict=True)):
        for band, layer in zip([*BANDS, "SCL"], [*image, np.full_like(image[0], 4 if index else 9)], strict=True):
            write_raster(tmp_path / f"cloudy/S2_{band}_{value}.tif", layer)
    write_series(tmp_path / "clear", values[1:], DATES[1:])
    cloudy, clear = (bimim.predict_map(point_run, tmp_path / name, probabilities=True) for name in ("cloudy", "clear"))
    np.testing.assert_allclose(cloudy[1], clear[1], atol=0.011)
    assert (cloudy[0][:2] == 255).all() and (cloudy[0][2:] == LABELS[2:]).all()


def test_point_table_is_predicted_and_evaluated_in_any_row_order(point_run, tmp_path):
    header, *lines = write_point_table(tmp_path / "points.csv").read_text().splitlines()
    (tmp_path / "reversed.csv").write_text("\n".join([header, *lines[::-1]]))
    first, second = (
        read_rows(bimim.predict_map(point_run, tmp_path / f"{name}.csv", out=tmp_path / f"{name}_classes.csv"))
        for name in ("points", "reversed")
    )
    assert first == second and [row["class"] for row in first] == ["early", "late"] * 20
    assert bimim.evaluate_model(point_run, tmp_path / "reversed.csv", tmp_path / "scores").metrics["count"] == 40


def test_split_keeps_groups_of_points_together(point_run):
    splits = {int(row["name"]): row["split"] for row in read_rows(point_run.run_directory / "split.csv")}
    assert len(splits) == 40 and {*splits.values()} == {"train", "val"}
    assert all(split == splits[index // 4 * 4] for index, split in splits.items())


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("0,early,0,0,0,2020-03-01,1,1,1,1", "repeats the date 2020-03-01"),
        ("0,early,0,0,0,spring,1,1,1,1", "'spring' where a date"),
        ("0,late,0,0,0,2020-12-01,1,1,1,1", "the label 'late', after 'early'"),
        ("0,early,0,0,0,2020-12-01,1,high,1,1", "'high' where a number"),
    ],
)
def test_invalid_row_is_rejected_with_its_line(row, expected, tmp_path):
    path = write_point_table(tmp_path / "points.csv")
    path.write_text(path.read_text() + row)
    with pytest.raises(bimim.UserError, match=rf"points.csv, line \d+ .*{expected}"):
        bimim.finetune_model(path, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "west", "expected"),
    [
        ("mosaic.tif", WEST, "no acquisition date in the name of cube/mosaic.tif"),
        ("S2_20200301_copy.tif", WEST, "cube/S2_2020-03-01.tif, cube/S2_20200301_copy.tif have the same date"),
        ("S2_2020-01-01.tif", WEST + 5000, "cube/S2_2020-01-01.tif does not overlap .*cube/S2_2020-03-01.tif"),
    ],
)
def test_invalid_dates_are_rejected_by_file_name(name, west, expected, point_run, tmp_path):
    write_raster(write_series(tmp_path / "cube", SERIES) / name, SERIES[0], BANDS, west=west)
    with pytest.raises(bimim.UserError, match=expected):
        bimim.predict_map(point_run, tmp_path / "cube")


def test_masks_on_series_train_a_pixel_model(tmp_path):
    labels = np.arange(64)[None].repeat(64, 0) // 4 % 2
    write_series(tmp_path / "cube", make_series(labels))
    write_raster(tmp_path / "truth.tif", labels.astype(np.uint8) + 1)
    options = {"labels": tmp_path / "truth.tif", "time_series": True, "steps": 40, "label_step": 3}
    assert bimim.finetune_model(tmp_path / "cube", tmp_path / "run", **options).metrics["oa"] > 95


def test_chip_series_is_one_sample_in_every_command(tmp_path):
    data, options = write_chip_series(tmp_path / "chips"), {"time_series": True, "image_size": 16}
    run = bimim.finetune_model(data, tmp_path / "run", init="random", steps=30, **options)
    assert run.metrics["oa"] == 100 and len(read_rows(tmp_path / "run/split.csv")) == 12
    rows = read_rows(bimim.predict_map(run, data, out=tmp_path / "classes.csv"))
    assert [row["class"] for row in rows] == ["early"] * 6 + ["late"] * 6
    assert bimim.predict_map(run, data / "late/field_0").tolist() == [[1]]
    assert bimim.probe_encoder(run, data, tmp_path / "probe", **options).metrics["linear"] == 100
    encoder = run.model.encoder
    assert bimim.compute_embeddings(run, data, time_series=True).shape == (12, 3 * encoder.pooled_feature_count)
    tokens = bimim.compute_embeddings(run, data / "late/field_0", time_series=True)
    assert tokens.shape[0] == 3 * encoder.num_features and np.isfinite(tokens).all()


def test_gap_filling_equals_linear_interpolation():
    generator = np.random.default_rng(0)
    days = 18_400 + np.sort(generator.permuted(np.tile(np.arange(200.0), (30, 1)), axis=1)[:, :9])
    series = np.dstack([generator.random((30, 9, 2)), days])
    series[:, 1:][generator.random((30, 8, 3)) < 0.3] = np.nan
    grid, filled = fill_gaps(series)
    for sample, actual in zip(series, filled, strict=True):
        is_valid = np.isfinite(sample[:, 1:]).all(1)
        np.testing.assert_allclose(actual[:, 1], np.interp(grid, sample[is_valid, 2], sample[is_valid, 1]), atol=1e-5)


def test_change_metrics_count_every_kind_of_change():
    targets, predictions = np.array([0, 0, 0, 1, 2, 2, 1]), np.array([0, 1, 0, 2, 2, 0, 0])
    summary = ChangeMetrics.from_predictions(targets, predictions, 3, np.arange(7)).compute_summary()
    actual = [summary[f"change_{name}"] for name in ("precision", "recall", "f1")]
    assert actual == pytest.approx([200 / 3, 50, 400 / 7])


def test_change_model_maps_shifted_and_cloudy_pair(change_run, tmp_path):
    assert change_run.metrics["change_f1"] > 85 and {*change_run.metrics["floors"]} == {"change_vector", "pair_forest"}
    before, after, labels = make_changed_pair(99)
    write_raster(tmp_path / "before.tif", before, BANDS)
    write_raster(tmp_path / "after.tif", after[:, :, 3:], BANDS, west=WEST + 30)
    write_raster(
        tmp_path / "after_SCL.tif", np.repeat(np.uint8([9] * 4 + [4] * 28), 29).reshape(32, 29), west=WEST + 30
    )
    path = bimim.predict_map(
        change_run, tmp_path / "before.tif", after=tmp_path / "after.tif", out=tmp_path / "map.tif"
    )
    codes = read_raster(path)[0]
    assert (codes[:4] == 255).all() and (codes[:, :3] == 255).all() and (codes[4:, 3:] == labels[4:, 3:]).mean() > 0.95


def test_equal_dates_give_no_change_for_any_weights(change_run):
    model, image = bimim.from_pretrained(change_run.run_directory), make_changed_pair(5)[1]
    for name, parameter in model.named_parameters():
        if not name.startswith("encoder"):
            torch.nn.init.normal_(parameter, std=0.1)
    assert not bimim.predict_map(model, image, BANDS, after=image).any()
    assert np.abs(bimim.predict_map(model.encoder, image, BANDS, after=image)).max() < 1e-6


def test_dated_pair_is_read_in_chronological_order(change_run, tmp_path):
    before, after, labels = make_changed_pair(7)
    first, second = sorted(write_series(tmp_path, [before, after], DATES[:2]).iterdir())
    codes = bimim.predict_map(change_run, first, after=second)
    np.testing.assert_array_equal(bimim.predict_map(change_run, second, after=first), codes)
    scores = bimim.predict_map("random", first, after=second)
    assert scores[labels == 1].mean() > 2 * scores[labels == 0].mean()


def test_products_of_different_baselines_are_calibrated_separately(tmp_path):
    before = write_safe_product(tmp_path)
    after = write_safe_product(tmp_path, "02.14", None, 0, "20200101")
    options = DateOptions(after=str(after))
    np.testing.assert_array_equal(
        *np.split(read_channels(attach_after(find_sources([before]).sources, options), options), 2)
    )
    (series,) = find_series([tmp_path], DateOptions())
    assert series.members[1].date - series.members[0].date == timedelta(365)


def test_oscd_layout_gives_pairs_and_split(change_run, tmp_path):
    prefix = tmp_path / "oscd/Onera Satellite Change Detection dataset - "
    for seed, (city, split) in enumerate((("pisa", "Train"), ("rio", "Test"))):
        *images, labels = make_changed_pair(seed)
        for number, image in enumerate(images, 1):
            for band, layer in zip(BANDS, image, strict=True):
                write_raster(f"{prefix}Images/{city}/imgs_{number}_rect/{band}.tif", layer, west=WEST + 1000 * seed)
        write_raster(f"{prefix}{split} Labels/{city}/cm/{city}-cm.tif", labels + 1, west=WEST + 1000 * seed)
    metrics = bimim.evaluate_model(change_run, tmp_path / "oscd", tmp_path / "scores").metrics
    assert (metrics["scored_part"], metrics["count"]) == ("test", 32 * 32) and metrics["change_f1"] > 80


def test_mismatched_dates_name_the_flag(change_run, point_run, tmp_path):
    scene = write_series(tmp_path / "cube", SERIES) / f"S2_{DATES[0]}.tif"
    shutil.copy(scene, copy := tmp_path / "copy.tif")
    write_raster(far := tmp_path / "far.tif", SERIES[0], BANDS, west=WEST + 5000)
    write_raster(mask := tmp_path / "mask.tif", LABELS.astype(np.uint8))
    for expected, function in {
        "second date with --after": lambda: bimim.predict_map(change_run, scene),
        "is no change model": lambda: bimim.predict_map(point_run, scene, after=copy),
        "far.tif does not overlap": lambda: bimim.predict_map(change_run, scene, after=far),
        "only date of its footprint": lambda: bimim.predict_map(point_run, scene),
        r"takes two dates \(--after\)": lambda: bimim.finetune_model(
            scene, tmp_path / "a", labels=mask, config="change"
        ),
        "cannot be exported": lambda: bimim.export_onnx(change_run, tmp_path / "model.onnx"),
    }.items():
        with pytest.raises(bimim.UserError, match=expected):
            function()
