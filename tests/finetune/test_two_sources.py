"""A second source beside the imagery: reading it, training on both, and predicting without one."""

import numpy as np
import pytest
from rasterio.warp import transform

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.cli import dispatch_command
from helpers.imagery import (
    NORTH,
    WEST,
    make_class_image,
    make_radar_image,
    make_stripe_labels,
    read_json,
    read_raster,
    read_shards,
    write_class_directories,
    write_raster,
    write_segmentation_dataset,
)
from shards import read_image

RADAR_BANDS = ["VV", "VH"]
WAVELET_OPTIONS = ["--config", "wavelet", "--wavelet.width", "4", "--image-size", "32", "--optimizer.lr", "0.01"]


@pytest.fixture(scope="module")
def pair_directory(tmp_path_factory):
    """data/ and radar/, whose names differ as a provider's do. Every other radar file is in linear power."""
    directory = tmp_path_factory.mktemp("pairs")
    write_segmentation_dataset(directory / "data")
    for index in range(10):
        decibels = make_radar_image(make_stripe_labels(index))
        values = 10 ** (decibels / 10) if index % 2 else decibels
        write_raster(directory / f"radar/{index}_S1.tif", values, RADAR_BANDS, west=WEST + 1000 * index)
    return directory


@pytest.fixture(
    scope="module", params=[WAVELET_OPTIONS, ["--init", "random", "--image-size", "32"]], ids=["wavelet", "BIMIM"]
)
def fused_run(request, pair_directory, tmp_path_factory):
    run, data = tmp_path_factory.mktemp("fused"), [f"--data={pair_directory}/data", f"--extra={pair_directory}/radar"]
    options = ["--augment.drop-source=0.6", "--steps=120", "--batch-size=6"]
    dispatch_command(["finetune", *data, *request.param, *options, f"--out={run}"])
    return run


def test_radar_is_sharded_in_decibels_as_extra_bands(run_cli, pair_directory, tmp_path):
    run_cli("shard", pair_directory / "data/images", "--extra", pair_directory / "radar", "--out", tmp_path / "shards")
    assert read_json(tmp_path / "shards/manifest.json")["units"][-3:] == ["reflectance x 10000", "dB", "dB"]
    for chip, metadata in read_shards(tmp_path / "shards"):
        index = int(metadata["source"].split("/")[-1].removesuffix(".tif"))
        labels = make_stripe_labels(index)
        np.testing.assert_allclose(chip, [*make_class_image(labels, index), *make_radar_image(labels)], rtol=1e-5)
    options = ["--image-size", 32, "--batch-size", 4, "--steps", 2]
    run_cli("pretrain", "--data", tmp_path / "shards", *options, "--out", tmp_path / "run")
    encoder, optical = (bimim.from_pretrained(tmp_path / "run", bands) for bands in (None, DEFAULT_BANDS))
    assert encoder.bands == DEFAULT_BANDS + RADAR_BANDS and encoder.patch_embed.radar_code is not None
    assert optical.patch_embed.radar_code is None


def test_other_grid_is_warped_and_uncovered_extent_is_nodata(pair_directory, tmp_path):
    (longitude,), (latitude,) = transform("EPSG:32633", "EPSG:4326", [WEST + 240], [NORTH + 100])
    heights = np.zeros((60, 60), np.int16)  # a height of 0 is a value
    write_raster(tmp_path / "dem.tif", heights, metres=3e-4, west=longitude, north=latitude, crs="EPSG:4326")
    image = read_image(pair_directory / "data/images/0.tif", extra=str(tmp_path / "dem.tif"))
    assert image.bands == [*DEFAULT_BANDS, "extra1"] and image.values.shape == (11, 32, 48)
    assert np.isnan(image.values[-1, :, :23]).all() and (image.values[-1, :, 25:] == 0).all()


def test_linear_radar_in_corner_of_large_scene_becomes_decibels(tmp_path):
    write_raster(tmp_path / "scene.tif", np.ones((1, 1500, 1500), np.uint16), ["B04"])
    write_raster(tmp_path / "radar.tif", np.full((2, 50, 50), 0.1, np.float32), RADAR_BANDS)
    assert read_image(tmp_path / "scene.tif", extra=str(tmp_path / "radar.tif")).values[1, 5, 5] == pytest.approx(-10)


def test_sources_with_other_names_are_paired_by_extent(pair_directory, tmp_path):
    for name, index in (("east", 4), ("west", 3)):
        radar = make_radar_image(make_stripe_labels(index))
        write_raster(tmp_path / f"{name}.tif", radar, RADAR_BANDS, west=WEST + 1000 * index)
    image = read_image(pair_directory / "data/images/4.tif", extra=str(tmp_path), bands="radar")
    np.testing.assert_array_equal(image.values, make_radar_image(make_stripe_labels(4)))


def test_unaligned_or_unnamed_source_is_rejected(run_cli, pair_directory, tmp_path):
    def get_error_message(extra, *options, image=pair_directory / "data/images/0.tif"):
        return run_cli.run_expecting_error("inspect", image, "--extra", extra, *options)

    assert "does not overlap" in get_error_message(pair_directory / "radar/5_S1.tif")
    np.save(tmp_path / "small.npy", np.ones((16, 24, 2)))
    assert "--extra-bands" in get_error_message(tmp_path / "small.npy")
    assert "is 24 x 16 px" in get_error_message(tmp_path / "small.npy", "--extra-bands", "s1")
    assert "both have B02" in get_error_message(pair_directory / "data/images/1.tif")
    write_raster(tmp_path / "far.tif", make_class_image(make_stripe_labels()), DEFAULT_BANDS, west=WEST + 90_000)
    assert "has nothing for far.tif" in get_error_message(pair_directory / "radar", image=tmp_path / "far.tif")


def test_single_source_requires_allow_missing(run_cli, fused_run, pair_directory, tmp_path):
    image, radar = pair_directory / "data/images/3.tif", pair_directory / "radar/3_S1.tif"

    def measure_accuracy(*arguments):
        run_cli("predict", fused_run, *arguments, "--overwrite", "--quick-look", "false", "--out", tmp_path / "map.tif")
        return (read_raster(tmp_path / "map.tif") == make_stripe_labels(3)).mean()

    assert measure_accuracy(image, "--extra", radar) > 0.9
    for single_source in (image, radar):
        assert "--allow-missing" in run_cli.run_expecting_error(
            "predict", fused_run, single_source, "--out", tmp_path / "other.tif"
        )
        assert measure_accuracy(single_source, "--allow-missing") > 0.8
    clouded = np.concatenate([make_class_image(make_stripe_labels(3), 3), np.full((1, 32, 48), 4, np.uint16)])
    clouded[:, 16:], clouded[-1, 16:] = 7000, 9
    write_raster(tmp_path / "clouded.tif", clouded, [*DEFAULT_BANDS, "SCL"], west=WEST + 3000)
    assert measure_accuracy(tmp_path / "clouded.tif", "--extra", radar, "--mask-clouds") > 0.8
    assert "no cloud layer" in run_cli.run_expecting_error(
        "predict", fused_run, image, "--extra", radar, "--mask-clouds", "--out", tmp_path / "no.tif"
    )


def test_wavelet_classifier_is_trained_explained_and_exported(run_cli, tmp_path):
    radar = make_radar_image(make_stripe_labels(0, 32, 32))
    for path in write_class_directories(tmp_path / "data", count=4).glob("*/*.tif"):
        write_raster(tmp_path / "radar" / path.relative_to(tmp_path / "data"), radar, RADAR_BANDS, crs=None)
    data = ["--data", tmp_path / "data", "--extra", tmp_path / "radar"]
    run_cli(
        "finetune", *data, *WAVELET_OPTIONS[2:], "--config", "wavelet_patch", "--steps", 30, "--out", tmp_path / "run"
    )
    assert read_json(tmp_path / "run/metrics.json")["oa"] == 100
    assert {"spatial_gate.png", "grad_cam.png"} <= {path.name for path in (tmp_path / "run/pictures").iterdir()}
    run_cli("explain", tmp_path / "run", *data, "--out", tmp_path / "explanation")
    assert (tmp_path / "explanation/grad_cam.png").is_file()
    assert "differs from PyTorch" in run_cli("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    options = ["--config", "wavelet_patch", "--init", tmp_path / "run", "--steps", 1, "--optimizer.lr", 1e-6]
    run_cli("finetune", *data, *WAVELET_OPTIONS[2:], *options, "--out", tmp_path / "continued")
    assert read_json(tmp_path / "continued/metrics.json")["oa"] == 100


@pytest.mark.parametrize("recipe", ["wpanet", "fusatnet", "fusion_hct", "asyffnet", "dfinet"])
def test_fusion_recipe_resumes_exactly(recipe, run_cli, pair_directory, tmp_path):
    width_option = [f"--{recipe}.width", 8] * (recipe != "fusion_hct")
    data = ["--data", pair_directory / "data", "--label-step", 12]
    arguments = ["finetune", "--config", recipe, *data, *width_option, "--batch-size", 4]
    assert "--extra" in run_cli.run_expecting_error(*arguments, "--out", tmp_path / "rejected")
    for name, step_counts in (("complete", [4]), ("resumed", [2, 4])):
        for steps in step_counts:
            run_cli(*arguments, "--extra", pair_directory / "radar", "--steps", steps, "--out", tmp_path / name)
    assert len({(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("complete", "resumed")}) == 1


def test_real_sources_with_different_names_are_paired(run_cli, sample_directory, tmp_path):
    directory = sample_directory / "dense/dfc2020/ROIs0000_validation"
    data = ["--data", directory / "s2_validation", "--labels", directory / "dfc_validation"]
    data += ["--extra", directory / "s1_validation"]
    names = ["--file-bands", "s2-l1c", "--extra-bands", "s1", "--label-step", 8]
    run_cli("finetune", *data, *names, *WAVELET_OPTIONS, "--steps", 2, "--out", tmp_path)
    assert bimim.from_pretrained(tmp_path).bands == DEFAULT_BANDS + RADAR_BANDS
    floods = sample_directory / "dense/sen1floods11"
    paired = read_image(floods / "S2Hand/Spain_7370579_S2Hand.tif", extra=str(floods / "S1Hand"), bands="radar")
    np.testing.assert_array_equal(paired.values, read_raster(floods / "S1Hand/Spain_7370579_S1Hand.tif"))
