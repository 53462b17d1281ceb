"""Inference on the test device, against float32 on the CPU."""

import numpy as np
import pytest
import rasterio
import torch

import bimim
from bimim.bands import DEFAULT_BANDS
from bimim.runtime.inference import InferenceRuntime, configure_cuda_backend, fit_batch_size
from finetune.inference.inputs import InputOptions, Inputs
from finetune.inference.scene_predictor import SceneReader
from finetune.models.task_models import Segmenter
from finetune.tasks.base import get_task
from helpers.imagery import make_class_image, make_stripe_labels, read_csv, read_json, read_raster, write_raster
from shards import read_image

CPU_FLOAT32 = InferenceRuntime(torch.device("cpu"), "fp32")
MIN_AGREEMENT = 0.999  # TF32 may decide a near tie differently


def predict_reference_codes(run_directory, path):
    model, pixels = bimim.from_pretrained(run_directory), torch.from_numpy(read_image(path).values)[None]
    strips = (
        get_task(model.config.task)
        .build_tiling(model, CPU_FLOAT32)
        .predict_strips(lambda top, row_count: pixels[:, :, top : top + row_count], *pixels.shape[2:])
    )
    return np.array(model.config.codes)[torch.cat([logits for _, logits in strips], 2)[0].argmax(0).numpy()]


def write_wide_scene(path, **layout):
    values = np.tile(make_class_image(make_stripe_labels(2, 100, 140)), (1, 1, 16))
    values[:, 60:, 1000:1200] = 0
    write_raster(path, values, DEFAULT_BANDS)
    with rasterio.open(path) as dataset:
        profile = dataset.profile | layout
    with rasterio.open(path, "w", **profile) as dataset:
        dataset.write(values)
        dataset.descriptions = DEFAULT_BANDS
    return path


@pytest.mark.parametrize("options", [[], ["--batch-size", 200]], ids=["automatic", "explicit"])
@pytest.mark.parametrize("kind", ["classifier", "segmenter"])
def test_map_has_the_classes_of_cpu_float32(run_cli, request, tmp_path, kind, options):
    run_directory = request.getfixturevalue(f"{kind}_directory") / "run"
    scene = write_wide_scene(tmp_path / "scene.tif", tiled=True, blockxsize=64, blockysize=64)
    run_cli("predict", run_directory, scene, *options, "--quick-look", "false", "--out", tmp_path / "map.tif")
    actual, expected = read_raster(tmp_path / "map.tif")[0], predict_reference_codes(run_directory, scene)
    is_valid = actual != 255
    assert 0.9 < is_valid.mean() < 1 and len(np.unique(expected)) == 3
    assert (actual == expected)[is_valid].mean() >= MIN_AGREEMENT


def test_pixel_model_has_the_classes_of_cpu_float32(run_cli, build_job_arguments, job_data_directory, tmp_path):
    run_cli(*build_job_arguments("pixel", "--steps", 30))
    run_cli(
        "predict",
        tmp_path / "run",
        job_data_directory / "cube.mat",
        "--quick-look",
        "false",
        "--out",
        tmp_path / "map.tif",
    )
    expected = predict_reference_codes(tmp_path / "run", job_data_directory / "cube.mat")
    assert len(np.unique(expected)) > 1 and (read_raster(tmp_path / "map.tif") == expected).mean() >= MIN_AGREEMENT


def test_chip_commands_have_the_results_of_cpu_float32(run_cli, classifier_directory, tmp_path):
    run_directory, data = classifier_directory / "run", classifier_directory / "data"
    run_cli("predict", run_directory, data, "--batch-size", 5, "--out", tmp_path / "chips.csv")
    run_cli("evaluate", run_directory, "--data", data, "--batch-size", 5, "--out", tmp_path / "evaluation")
    run_cli("embed", run_directory, data, "--out", tmp_path / "chips.npz")
    rows, model = read_csv(tmp_path / "chips.csv"), bimim.from_pretrained(run_directory)
    images = torch.from_numpy(np.stack([read_image(classifier_directory / row["name"]).values for row in rows]))
    with torch.no_grad():
        expected_indices, expected_embeddings = (
            model(images).argmax(1).numpy(),
            model.encoder.compute_pooled_features(images),
        )
    assert [int(row["code"]) for row in rows] == np.array(model.config.codes)[expected_indices].tolist()
    confusion = np.array(read_json(tmp_path / "evaluation/metrics.json")["confusion"])
    assert confusion.sum(0).tolist() == np.bincount(expected_indices).tolist()
    np.testing.assert_allclose(np.load(tmp_path / "chips.npz")["embedding"], expected_embeddings, atol=0.02)


@pytest.mark.parametrize("layout", [{"tiled": True, "blockxsize": 64, "blockysize": 64}, {}], ids=["tiles", "strips"])
def test_parallel_reading_equals_serial_reading(device, segmenter_directory, tmp_path, layout):
    path = write_wide_scene(tmp_path / "scene.tif", **layout)
    inputs = Inputs(
        InputOptions(inputs=[str(path)]), bimim.from_pretrained(segmenter_directory / "run").encoder.config.input
    )
    scene, _ = inputs.open_resampled(inputs.sources[0])
    with scene, SceneReader(inputs, scene, InferenceRuntime(device), thread_count=3) as reader:
        pixels, is_valid = reader.read_rows(17, 70)
    expected = read_image(path).values[:, 17:87]
    np.testing.assert_array_equal(pixels, expected)
    np.testing.assert_array_equal(is_valid, np.isfinite(expected[0]))


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_out_of_memory_names_batch_size(run_cli, device, segmenter_directory, tmp_path, monkeypatch, command):
    def exhaust_memory(*_):
        if device.type == "cuda":
            return torch.empty(2**42, dtype=torch.uint8, device=device)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Segmenter, "forward", exhaust_memory)
    data = [segmenter_directory / "data/images"] if command == "predict" else ["--data", segmenter_directory / "data"]
    message = run_cli.run_expecting_error(
        command, segmenter_directory / "run", *data, "--batch-size", 64, "--out", tmp_path / "out"
    )
    assert "--batch-size below 64" in message and not (tmp_path / "out").exists()


@pytest.mark.parametrize("allow_tf32", [True, False])
def test_backend_settings_are_restored(monkeypatch, allow_tf32):
    def read_settings():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    initial_settings = read_settings()
    with pytest.raises(KeyError), configure_cuda_backend(allow_tf32):
        assert read_settings() == (allow_tf32, allow_tf32, False)
        raise KeyError
    assert read_settings() == initial_settings


def test_batch_size_follows_free_memory():
    batch_sizes = [fit_batch_size(free_bytes, 1e7, (10, 64, 64)) for free_bytes in (10**6, 10**9, 10**11)]
    assert batch_sizes == [1, 60, 1024]


def test_automatic_batch_size_fits_in_little_free_memory(device, segmenter_directory, monkeypatch):
    if device.type != "cuda":
        pytest.skip("only CUDA reports its free memory")
    model, free_bytes = bimim.from_pretrained(segmenter_directory / "run").to(device), 2**28
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, free_bytes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    runtime = InferenceRuntime(device)
    with runtime.configure_backend():
        tiling = get_task(model.config.task).build_tiling(model, runtime)
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        tiling.function(torch.zeros(tiling.batch_size, len(model.bands), tiling.tile_size, tiling.tile_size))
    assert 1 < tiling.batch_size < 4096 and torch.cuda.max_memory_allocated() - initial_bytes < free_bytes
