"""`bimim predict`: maps of scenes and tables of chips."""

import gc
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.inference import writers
from helpers.imagery import (
    make_class_image,
    make_stripe_labels,
    read_csv,
    read_json,
    read_raster,
    snapshot_directory,
    write_raster,
)
from helpers.runs import run_distributed_job

LABELS = make_stripe_labels(2, 100, 140)
NO_QUICK_LOOK = ["--quick-look", "false"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def segmenter(segmenter_directory):
    return segmenter_directory / "run"


@pytest.fixture
def classifier(classifier_directory):
    return classifier_directory / "run"


def write_scene(name, values, **options):
    return write_raster(Path(name), values, DEFAULT_BANDS[: len(values)], **options)


def test_map_is_a_cog_on_the_scene_grid_with_the_class_codes(run_cli, segmenter):
    values = make_class_image(LABELS)
    values[:, 90:, 100:] = 0
    run_cli("predict", segmenter, write_scene("scene.tif", values), "--probabilities", "--out", "map.tif")
    with rasterio.open("map.tif") as file, rasterio.open("scene.tif") as source:
        assert (file.crs, file.transform, file.shape) == (source.crs, source.transform, source.shape)
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and file.tags()["CLASS_11"] == "<script>"
        assert len({file.colormap(1)[code] for code in (3, 11, 40)}) == 3
        codes = file.read(1, masked=True)
    assert codes.mask[90:, 100:].all() and codes.mask.sum() == 400 and (codes == LABELS).mean() > 0.95
    percentages = read_raster("map_probabilities.tif").astype(int)
    assert np.abs(percentages.sum(0)[:90] - 100).max() <= 2 and (percentages[:, 90:, 100:] == 255).all()
    assert Image.open("map.png").width > 1000 and "&lt;script&gt;" in Path("map.tif.aux.xml").read_text()


@pytest.mark.parametrize("kind", ["segmenter", "classifier"])
def test_predictions_reproduce_the_reported_confusion_matrix(run_cli, finetune_arguments, request, kind):
    directory = request.getfixturevalue(f"{kind}_directory")
    run_cli(*finetune_arguments, "--data", directory / "data", "--steps", 3, "--out", "run")
    run_cli("evaluate", "run", "--data", directory / "data", "--split", "run/split.csv", "--out", "evaluation")
    expected, evaluated = read_json("run/metrics.json"), read_json("evaluation/metrics.json")
    assert evaluated["confusion"] == expected["confusion"] and evaluated["floors"] == expected["floors"]
    paths = [directory / row["name"] for row in read_csv("run/split.csv") if row["split"] == "val"]
    if kind == "segmenter":
        run_cli("predict", "run", *paths, *NO_QUICK_LOOK, "--out", "maps")
        targets, predictions = (
            np.searchsorted([3, 11, 40], [read_raster(parent / path.name) for path in paths]).ravel()
            for parent in (directory / "data/labels", Path("maps"))
        )
        assert expected["oa"] < 100  # three steps leave errors to compare
    else:
        run_cli("predict", "run", *paths, "--out", "chips.csv")
        targets, predictions = np.array(
            [(row["name"].split("_")[1], row["code"]) for row in read_csv("chips.csv")], int
        ).T
    assert np.bincount(3 * targets + predictions, minlength=9).reshape(3, 3).tolist() == expected["confusion"]


def test_class_names_are_escaped_in_a_csv(run_cli, classifier, classifier_directory):
    arguments = ["predict", classifier, classifier_directory / "data", "--probabilities", "--out", "chips.csv"]
    run_cli(*arguments)
    rows = read_csv("chips.csv")
    assert {row["class"] for row in rows} == {"<script>", "'=1+1", "Forest $x$"}
    assert all(row["confidence"] == row["p_" + row["class"].lstrip("'")] for row in rows)
    assert (float(rows[0]["longitude"]), float(rows[0]["latitude"])) == pytest.approx((15.002, 45.152), abs=0.002)
    assert "--overwrite" in run_cli.run_expecting_error(*arguments)


def test_model_without_a_pixel_size_takes_chips(run_cli, finetune_arguments):
    for index in range(6):
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (40 * index, 100, 9)).save(f"data/{index % 2}/{index}.jpg")
    run_cli(*finetune_arguments, "--init", "random", "--data", "data", "--out", "run")
    run_cli("predict", "run", "data", "--out", "chips.csv")
    assert [row["class"] in ("0", "1") for row in read_csv("chips.csv")] == [True] * 6
    run_cli("embed", "random", "data", "--out", "chips.npz")
    assert len(np.unique(np.load("chips.npz")["embedding"], axis=0)) == 6


def test_classifier_map_has_one_cell_for_each_chip(run_cli, classifier):
    cells = np.array([[0, 1, 2], [2, 2, 0]])
    scene = write_scene("scene.tif", make_class_image(np.kron(cells, np.ones((32, 32))))[:, :, :80])
    run_cli("predict", classifier, scene, "--out", "map.tif")
    with rasterio.open("map.tif") as file:
        assert file.res == (320, 320) and file.read(1).tolist() == cells.tolist()


@pytest.mark.parametrize(
    ("convert_values", "cause", "remedy"),
    [
        (lambda values: (values / 1e4).astype(np.float32), "holds reflectance 0..1", ["--scale", 10_000]),
        (lambda values: (values / 40).astype(np.float32), "values around", ["--scale", 40]),
        (lambda values: values + 800, "+1000 offset", ["--offset", -800]),
    ],
)
def test_other_scale_is_rejected_without_its_flag(run_cli, segmenter, convert_values, cause, remedy):
    values = make_class_image(LABELS)
    values[:3, :3] = 250  # a shadow, as in real scenes
    arguments = [
        "predict",
        segmenter,
        write_scene("scene.tif", convert_values(values)),
        *NO_QUICK_LOOK,
        "--out",
        "map.tif",
    ]
    assert cause in run_cli.run_expecting_error(*arguments) and not Path("map.tif").exists()
    run_cli(*arguments, *remedy)
    assert (read_raster("map.tif") == LABELS).mean() > 0.85


def test_missing_bands_encoders_and_output_paths_are_rejected(run_cli, segmenter, pretrained_run):
    scene, run_expecting_error = write_scene("scene.tif", make_class_image(LABELS)[:8]), run_cli.run_expecting_error
    assert "lacks the bands B11, B12" in run_expecting_error("predict", segmenter, scene, "--out", "map.tif")
    assert "bimim finetune" in run_expecting_error("predict", pretrained_run, scene, "--out", "map.tif")
    assert "one of the inputs" in run_expecting_error("predict", segmenter, scene, "--out", scene, "--overwrite")
    assert "--out is required" in run_expecting_error("predict", segmenter, scene)


def test_other_pixel_size_is_resampled_or_rejected(run_cli, segmenter, classifier):
    values = make_class_image(LABELS)
    fine, native = (
        write_scene("fine.tif", values.repeat(2, 1).repeat(2, 2), metres=5),
        write_scene("native.tif", values),
    )
    assert "resampled" in run_cli("predict", segmenter, fine, native, "--out", "maps")
    np.testing.assert_array_equal(
        read_raster("maps/fine.tif"), read_raster("maps/native.tif").repeat(2, 1).repeat(2, 2)
    )
    assert "5 m and the model of 10 m" in run_cli.run_expecting_error("predict", classifier, fine, "--out", "a.csv")
    coarse = write_scene("coarse.tif", values, metres=300)
    assert "--pixel-size keep" in run_cli.run_expecting_error("predict", segmenter, coarse, "--out", "b.tif")


def test_interrupted_job_leaves_complete_maps_and_resumes(
    run_cli, segmenter, segmenter_directory, tmp_path, monkeypatch
):
    arguments = ["predict", segmenter, segmenter_directory / "data/images", *NO_QUICK_LOOK, "--out"]
    write_rows = rasterio.io.DatasetWriter.write

    def interrupt_third_map(file, *arguments, **options):
        if "2.tif" in file.name:
            raise KeyboardInterrupt
        write_rows(file, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(rasterio.io.DatasetWriter, "write", interrupt_third_map)
        run_cli(*arguments, "maps")
    assert sorted(path.name for path in Path("maps").iterdir() if path.suffix != ".xml") == ["0.tif", "1.tif"]
    assert "2 of 10 maps are done" in run_cli(*arguments, "maps")
    assert "--overwrite" in run_cli.run_expecting_error(*arguments, "maps", "--overlap", 0.5)
    run_distributed_job(2, [*arguments, tmp_path / "distributed"], tmp_path)
    assert snapshot_directory("distributed") == snapshot_directory("maps")


def test_memory_does_not_grow_with_the_scene_height(segmenter, monkeypatch):
    """tracemalloc sees NumPy's memory but not torch's, so live tensors are measured whenever a strip is written."""
    model, compute_checksum, tensor_bytes, peaks = bimim.from_pretrained(segmenter), writers._compute_checksum, [], []
    model.forward = lambda raw: raw[:, :3].clone()

    def measure_tensors(values):
        tensor_bytes.append(
            sum(item.untyped_storage().nbytes() for item in gc.get_objects() if type(item) is torch.Tensor)
        )
        return compute_checksum(values)

    monkeypatch.setattr(writers, "_compute_checksum", measure_tensors)
    for height in (1300, 1300, 5200):  # the first call also imports modules
        scene = write_scene(
            "scene.tif", np.tile(make_class_image(make_stripe_labels(0, 100, 290)), (1, height // 100, 1))
        )
        tensor_bytes.clear()
        gc.freeze()  # so that `get_objects` lists only what the call creates
        tracemalloc.start()
        bimim.predict_map(model, scene, out="map.tif", overlap=0, quick_look=False, overwrite=True)
        peaks.append((tracemalloc.get_traced_memory()[1], max(tensor_bytes)))
        tracemalloc.stop()
    # The number of strips in flight depends on the timing of threads. Retaining all of them would give 4 times.
    assert peaks[2][0] < 1.5 * peaks[1][0] and 0 < peaks[2][1] < 2 * peaks[1][1]


def test_worker_processes_and_threads_give_the_same_predictions(run_cli, classifier, classifier_directory, monkeypatch):
    def predict_and_evaluate(name, *options):
        run_cli("predict", classifier, classifier_directory / "data", *options, "--out", f"{name}.csv")
        run_cli(
            "evaluate", classifier, "--data", classifier_directory / "data", "--batch-size", 2, *options, "--out", name
        )
        rows = [(row["name"], row["class"], row["longitude"]) for row in read_csv(f"{name}.csv")]
        return rows, read_json(f"{name}/metrics.json")["confusion"]

    expected = predict_and_evaluate("serial")
    for name, value in (("_JOB_COUNT_THRESHOLD", 2), ("_CHIPS_PER_JOB", 2), ("_CORE_COUNT_THRESHOLD", 0)):
        monkeypatch.setattr(f"finetune.inference.chip_predictor.{name}", value)
    assert predict_and_evaluate("parallel", "--threads", 2) == expected and torch.get_num_threads() == 1
    for index in range(60):
        write_scene(f"data/{index:02}.tif", make_class_image(make_stripe_labels(0, 32, 600 if index == 9 else 32)))
    assert "09.tif is 600 x 32" in run_cli.run_expecting_error("predict", classifier, "data", "--out", "chips.csv")
