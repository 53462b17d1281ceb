"""Scale, offset, units and processing level come from a product's metadata, whatever bands are selected."""

import json
from collections import Counter

import numpy as np
import pytest
import rasterio

from bimim import UserError
from bimim.bands import PRESETS
from bimim.models.config import InputSpec, describe_pixel_sizes
from helpers.imagery import read_json, write_raster, write_segmentation_dataset
from shards import read_image
from shards.loader import ShardLoader
from shards.reading.discovery import find_scenes
from shards.reading.options import ReadOptions
from shards.reading.scene import Scene
from shards.reading.schema import check_level, has_unexpected_offset, infer_schema

BANDS = ["B02", "B03", "B04", "B08"]
ESA_NAME = "S2B_MSIL2A_20240102T101319_N0510_R022_T32TQM_20240102T120000"
EARTH_SEARCH_NAME = "S2B_32TQM_20240102_0_L2A"
FOREST, LAKE, DESERT = (250, 450, 260, 3600), (320, 380, 220, 90), (1700, 2400, 3300, 3900)


def make_reflectance(*spectra):
    """Return (4, 24, 24) with one horizontal stripe per spectrum."""
    stripes = np.repeat(np.array(spectra).T, 24 // len(spectra), 1)[..., None]
    return stripes + np.random.default_rng(0).integers(-15, 16, (4, 24, 24))


def write_product(directory, values, names=BANDS, has_xml=False):
    for name, band_values in zip(names, values, strict=True):
        write_raster(directory / f"{name}.tif", band_values.astype(np.uint16))
    if has_xml:
        offsets = "".join(f'<BOA_ADD_OFFSET band_id="{index}">-1000</BOA_ADD_OFFSET>' for index in range(13))
        text = f"<Product><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{offsets}</Product>"
        (directory / "product_metadata.xml").write_text(text)
    return directory


def open_scene(path, **options):
    read_options = ReadOptions(**options)
    return Scene(find_scenes([path], read_options)[0], read_options)


@pytest.mark.parametrize("has_xml", [False, True])
@pytest.mark.parametrize("bands", ["B02", "B04", "B08,B03", None])
def test_negative_reflectance_does_not_disable_offset(tmp_path, bands, has_xml):
    expected = make_reflectance(FOREST, LAKE)
    expected[0, :2], expected[3, 12:] = -120, -70
    image = read_image(write_product(tmp_path / ESA_NAME, expected + 1000, has_xml=has_xml), bands=bands)
    np.testing.assert_array_equal(image.values, expected[[*map(BANDS.index, image.bands)]])
    assert image.level == "L2A"


def test_removed_offset_is_detected_from_unselected_bands(tmp_path):
    expected = make_reflectance(FOREST)
    image = read_image(write_product(tmp_path / ESA_NAME, expected), bands="B08")
    np.testing.assert_array_equal(image.values[0], expected[3])


@pytest.mark.parametrize(
    ("added_offset", "first_spectrum", "offset"), [(1000, (-90, 30, -20, -70), -1000), (0, FOREST, 0)]
)
def test_inconclusive_products_follow_their_collection(run_cli, tmp_path, added_offset, first_spectrum, offset):
    for index, spectrum in enumerate([first_spectrum, DESERT, DESERT]):
        write_product(tmp_path / f"in/{ESA_NAME}_{index}", make_reflectance(spectrum) + added_offset)
    run_cli("shard", tmp_path / "in", "--out", tmp_path / "out")
    assert [(entry["offset"], entry["scenes"]) for entry in read_json(tmp_path / "out/manifest.json")["offsets"]] == [
        (offset, 3)
    ]


@pytest.mark.parametrize("added_offset", [0, 1000])
def test_earth_search_offset_is_subtracted_at_most_once(tmp_path, added_offset):
    expected = make_reflectance(FOREST, LAKE)
    product = write_product(tmp_path / EARTH_SEARCH_NAME, expected + added_offset, has_xml=True)
    np.testing.assert_array_equal(read_image(product).values, expected)


def test_bright_earth_search_product_needs_stac_item_or_flag(tmp_path):
    expected = make_reflectance(DESERT)
    product = write_product(tmp_path / EARTH_SEARCH_NAME, expected, has_xml=True)
    with pytest.raises(UserError, match="--offset 0"):
        read_image(product)
    (product / f"{EARTH_SEARCH_NAME}.json").write_text('{"properties": {"earthsearch:boa_offset_applied": true}}')
    np.testing.assert_array_equal(read_image(product).values, expected)


def test_pixels_that_contradict_xml_stop_reading(tmp_path):
    product = write_product(tmp_path / "scene", make_reflectance(FOREST), has_xml=True)
    with pytest.raises(UserError, match="impossibly negative"):
        read_image(product, bands="B08")
    np.testing.assert_array_equal(read_image(product, offset=0).values, make_reflectance(FOREST))


def test_single_band_file_uses_product_metadata(tmp_path):
    expected = make_reflectance(FOREST)
    product = write_product(tmp_path / "scene", expected + 1000, has_xml=True)
    np.testing.assert_array_equal(read_image(product / "B04.tif").values[0], expected[2])


def test_stac_asset_keys_are_bands_of_the_product_sensor(tmp_path):
    expected = make_reflectance(FOREST)
    product = write_product(tmp_path / ESA_NAME, expected + 1000, ["blue", "green", "red", "nir08"])
    image = read_image(product)
    assert image.bands == ["B02", "B03", "B04", "B8A"] and read_image(product, bands="red").bands == ["B04"]
    np.testing.assert_array_equal(image.values, expected)
    landsat = tmp_path / "LC09_L2SP_190031_20240102_20240103_02_T1"
    image = read_image(write_product(landsat, np.full((2, 8, 8), 10_000), ["red", "nir08"]))
    assert image.bands == ["L8_B4", "L8_B5"] and image.level == "L2" and (image.values == 750).all()


def test_copernicus_browser_export_is_rescaled(tmp_path):
    names = [f"2024-01-02-00_00_2024-01-02-23_59_Sentinel-2_L2A_{band}_(Raw)" for band in BANDS]
    expected = make_reflectance(FOREST, (10_000,) * 4).clip(max=10_000)
    image = read_image(write_product(tmp_path, (expected * 6.5535).round(), names))
    np.testing.assert_allclose(image.values, expected, atol=0.1)


def test_offset_guard_tolerates_negative_reflectance(run_cli, tmp_path):
    with_offset = make_reflectance(FOREST, LAKE) + 1000
    with_offset[:, 0] = 900
    for name, values in {"a": make_reflectance(FOREST), "b": make_reflectance(LAKE), "offset": with_offset}.items():
        write_raster(tmp_path / f"in/{name}.tif", values.astype(np.uint16), BANDS)
    assert "offset.tif seems to keep" in run_cli.run_expecting_error(
        "shard", tmp_path / "in", "--out", tmp_path / "out"
    )


def test_offset_guard_accepts_four_band_eurosat_chips(run_cli, sample_directory, tmp_path):
    for index, path in enumerate(sorted((sample_directory / "eurosat_ms").glob("[AIP]*/*.tif"))):
        write_raster(tmp_path / f"in/{index}.tif", read_image(path, file_bands="eurosat", bands=BANDS).values, BANDS)
    run_cli("shard", tmp_path / "in", "--max-skipped", 0, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/manifest.json")["samples"] == index + 1


def test_model_accepts_its_own_bright_training_scene(tmp_path):
    values = make_reflectance((1300, 1250, 1200, 1100), (1300, 1250, 1200, 1100), (1300, 1250, 1200, 9000))
    statistics = {"bands": BANDS, "units": ["reflectance x 10000"] * 4, "std": values.std((1, 2)).tolist()}
    with open_scene(write_raster(tmp_path / "scene.tif", values.astype(np.uint16), BANDS)) as scene:
        assert not has_unexpected_offset(scene, InputSpec(mean=values.mean((1, 2)).tolist(), **statistics))
        assert has_unexpected_offset(scene, InputSpec(mean=(values.mean((1, 2)) - 1000).tolist(), **statistics))


def make_decibels(co_polarised, cross_polarised):
    return np.random.default_rng(0).normal([[[co_polarised]], [[cross_polarised]]], 2.5, (2, 24, 24))


@pytest.mark.parametrize("bands", ["VV", None])
def test_bright_decibels_are_not_converted(tmp_path, bands):
    expected = make_decibels(12, -4).astype(np.float32)
    image = read_image(write_raster(tmp_path / "port.tif", expected, ["VV", "VH"]), bands=bands)
    np.testing.assert_array_equal(image.values[0], expected[0])


@pytest.mark.parametrize(
    ("file_name", "names", "options"),
    [
        ("scene.tif", ["Amplitude_VV", "Amplitude_VH"], {}),
        ("S1A_IW_20240102T050000_DVP_RTC30_G_gauned_1A2B_stack.tif", ["VV", "VH"], {}),
        ("scene.tif", ["VV", "VH"], {"radar_units": "amplitude"}),
    ],
)
def test_declared_amplitude_gives_full_decibels(tmp_path, file_name, names, options):
    expected = make_decibels(-9, -16)
    path = write_raster(tmp_path / file_name, 10 ** (expected / 20), names)
    np.testing.assert_allclose(read_image(path, **options).values, expected, atol=1e-3)


def test_undeclared_amplitude_is_rejected_although_dark_chips_resemble_power(run_cli, tmp_path):
    for index, means in enumerate([(-9, -16), (-10, -17), (-21, -28)]):
        write_raster(tmp_path / f"{index}.tif", 10 ** (make_decibels(*means) / 20), ["VV", "VH"])
    assert "--radar-units" in run_cli.run_expecting_error("inspect", tmp_path)


def test_bright_power_chip_follows_its_collection(tmp_path):
    for index, means in enumerate([(-2, -6), (-10, -17), (-9, -16), (-21, -28)]):
        write_raster(tmp_path / f"{index}.tif", 10 ** (make_decibels(*means) / 10), ["VV", "VH"])
    sources = find_scenes([tmp_path], ReadOptions())
    with infer_schema(sources, ReadOptions()).open_scene(sources[0]) as scene:
        np.testing.assert_allclose(scene.read_values(), make_decibels(-2, -6), atol=1e-3)


def test_integer_radar_units(tmp_path):
    expected = make_decibels(-9, -16)
    image = read_image(write_raster(tmp_path / "a.tif", (100 * expected).round().astype(np.int16), ["VV", "VH"]))
    np.testing.assert_allclose(image.values, expected, atol=0.006)
    amplitudes = (500 * 10 ** (expected / 20)).astype(np.int16)
    assert image.units == ["dB"] * 2
    assert read_image(write_raster(tmp_path / "b.tif", amplitudes, ["VV", "VH"])).units == ["raw"] * 2


@pytest.mark.parametrize(
    ("name", "bands", "level"),
    [
        ("chip.tif", PRESETS["s2-l1c"], "L1C"),
        ("chip.tif", PRESETS["s2-l2a"], "L2A"),
        ("chip.tif", BANDS, None),
        ("chip.tif", [*BANDS, "SCL"], "L2A"),
        ("S2L2A/chip.tif", BANDS, "L2A"),
        ("S2A_MSIL1C_20170101T100000_N0204_R022.tif", PRESETS["s2-l2a"], "L1C"),
    ],
)
def test_level_is_independent_of_selected_bands(tmp_path, name, bands, level):
    path = write_raster(tmp_path / name, np.full((len(bands), 8, 8), 400, np.uint16), bands)
    assert read_image(path, bands="B04").level == read_image(path).level == level


def test_levels_reach_input_spec_and_reject_other_level(run_cli, tmp_path):
    for level in ("L1C", "L2A"):
        write_raster(tmp_path / f"{level}.tif", make_reflectance(FOREST).astype(np.uint16), BANDS)
        run_cli("shard", tmp_path / f"{level}.tif", "--out", tmp_path / level)
    top_of_atmosphere = ShardLoader([f"{tmp_path}/L1C"], None, 1).input_spec
    mixed_levels = ShardLoader([f"{tmp_path}/L1C", f"{tmp_path}/L2A"], None, 1).input_spec
    assert top_of_atmosphere.select_bands(["B04"]).levels == ["L1C"] and mixed_levels.levels == ["L1C", "L2A"]
    check_level(open_scene(tmp_path / "L2A.tif"), mixed_levels)
    check_level(open_scene(tmp_path / "L2A.tif", level="L1C"), top_of_atmosphere)
    with pytest.raises(UserError, match="L2A.*trained on L1C.*--level L1C"):
        check_level(open_scene(tmp_path / "L2A.tif"), top_of_atmosphere)


def test_fine_tuned_model_records_level_and_rejects_the_other(run_cli, finetune_arguments, tmp_path):
    data = write_segmentation_dataset(tmp_path / "data", count=5)
    run_cli(*finetune_arguments, "--data", data, "--level", "L1C", "--out", tmp_path / "run")
    scene = tmp_path / "scene_L2A.tif"
    scene.write_bytes((data / "images/0.tif").read_bytes())
    arguments = ["predict", tmp_path / "run", scene, "--out", tmp_path / "map.tif"]
    assert "trained on L1C" in run_cli.run_expecting_error(*arguments) and not (tmp_path / "map.tif").exists()
    run_cli(*arguments, "--level", "L1C")
    assert (tmp_path / "map.tif").exists()


def test_mixed_resolutions_are_all_recorded(run_cli, tmp_path):
    for index, (metres, size) in enumerate([(10, 96), (20, 16), (30, 16), (30, 16)]):
        write_raster(tmp_path / f"in/{index}.tif", np.full((4, size, size), 400, np.uint16), BANDS, metres)
    run_cli("shard", tmp_path / "in", "--chip", 16, "--out", tmp_path / "out")
    spec = ShardLoader([f"{tmp_path}/out"], None, 1).input_spec
    assert spec.pixel_size == 10 and spec.pixel_sizes == [[10, 10], [30, 30], [20, 20]]
    assert spec.get_resampling_factors((30, 30)) == (1, 1) and spec.get_resampling_factors((60, 60)) == (0.5, 0.5)


def test_pixel_size_has_two_axes(tmp_path):
    location = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-4, 0, 10, 0, -1e-4, 60)}
    sizes = open_scene(write_raster(tmp_path / "a.tif", np.ones((4, 8, 8)), BANDS, **location)).grid.pixel_sizes
    assert sizes == pytest.approx((5.566, 11.132), abs=1e-3)
    statistics = {"bands": ["B04"], "units": ["raw"], "mean": [0], "std": [1]}
    square = InputSpec(**statistics, **describe_pixel_sizes(Counter({(11.1, 11.1): 1})))
    assert square.get_resampling_factors(sizes) == pytest.approx((2, 1), abs=0.01)
    assert InputSpec(**statistics, **describe_pixel_sizes({sizes: 1})).get_resampling_factors(sizes) == (1, 1)
    assert InputSpec(**statistics, pixel_size=11.1).get_resampling_factors(sizes) == (1, 1)


def convert_manifest_to_format_1(directory):
    """The archived format-1 shards have correct offsets, so shards with a wrong one are relabelled instead."""
    manifest = read_json(directory / "manifest.json") | {"format_version": 1}
    del manifest["levels"], manifest["pixel_sizes"]
    manifest["settings"]["offset"] = None
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("added_offset", "offset", "expected_error"),
    [(1000, 0, "1000 too high"), (0, -1000, "1000 too low"), (1000, -1000, None), (0, 0, None)],
)
def test_verify_reports_wrong_offset_of_format_1(run_cli, tmp_path, added_offset, offset, expected_error):
    product = write_product(tmp_path / ESA_NAME, make_reflectance(FOREST, LAKE) + added_offset)
    run_cli("shard", product, "--offset", offset, "--out", tmp_path / "out")
    convert_manifest_to_format_1(tmp_path / "out")
    assert ShardLoader([f"{tmp_path}/out"], None, 1).input_spec.levels == []
    assert (
        expected_error in run_cli.run_expecting_error("verify", tmp_path / "out")
        if expected_error
        else "intact" in run_cli("verify", tmp_path / "out")
    )
