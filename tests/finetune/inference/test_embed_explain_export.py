"""`bimim embed`, `bimim explain` and `bimim export`."""

import json

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import rasterio
import torch

import bimim
from bimim.bands import DEFAULT_BANDS
from finetune.evaluation.explanation import compute_grad_cam
from helpers.imagery import make_class_image, make_stripe_labels, read_csv, write_raster
from shards import read_image


def test_chip_embeddings_equal_the_encoder_outputs(run_cli, pretrained_run, classifier_directory, tmp_path):
    for name in ("a.npz", "a.parquet"):
        run_cli("embed", pretrained_run, classifier_directory / "data", "--out", tmp_path / name)
    arrays, table = np.load(tmp_path / "a.npz"), pyarrow.parquet.read_table(tmp_path / "a.parquet")
    model, image = bimim.from_pretrained(pretrained_run), read_image(classifier_directory / arrays["name"][5]).values
    np.testing.assert_allclose(arrays["embedding"][5], model(torch.from_numpy(image)[None]).detach()[0], atol=1e-3)
    assert table["embedding"].to_pylist() == arrays["embedding"].tolist() and np.isfinite(arrays["latitude"]).all()


def test_token_map_equals_the_feature_map(run_cli, pretrained_run, tmp_path):
    values = make_class_image(make_stripe_labels(2, 100, 140))
    values[:, 90:, 100:] = 0
    scene = write_raster(tmp_path / "scene.tif", values, DEFAULT_BANDS)
    run_cli("embed", pretrained_run, scene, "--out", tmp_path / "tokens.tif")
    with rasterio.open(tmp_path / "tokens.tif") as file:
        tokens = file.read()
        assert file.res == (80, 80) and tokens.shape == (96, 13, 18)
    first_tile = torch.from_numpy(read_image(scene).values[None, :, :32, :32])
    expected = bimim.from_pretrained(pretrained_run).compute_feature_map(first_tile).detach()[0, 1, 2]
    np.testing.assert_allclose(tokens[:, 1, 2], expected, atol=1e-4)
    assert np.isnan(tokens[:, -1, -1]).all()


@pytest.mark.parametrize("kind", ["classifier", "segmenter"])
def test_explanation_has_band_weights_and_figures(run_cli, request, tmp_path, kind):
    directory = request.getfixturevalue(f"{kind}_directory")
    run_cli("explain", directory / "run", "--data", directory / "data", "--out", tmp_path)
    rows = read_csv(tmp_path / "fusion_weights.csv")
    assert "'=1+1" in {row["class"] for row in rows} and "<script>" not in (tmp_path / "report.html").read_text()
    assert [sum(float(row[band]) for band in DEFAULT_BANDS) for row in rows] == pytest.approx([100] * 3, abs=0.1)
    assert {path.name for path in tmp_path.glob("*.png")} == {"fusion_weights.png", "band_weights.png", "grad_cam.png"}


def test_grad_cam_is_higher_in_the_half_of_its_class(classifier_directory):
    model = bimim.from_pretrained(classifier_directory / "run")
    image = torch.from_numpy(make_class_image(np.repeat([[0, 2]], 16, 1).repeat(32, 0))).float()
    first, last = (compute_grad_cam(model, image, class_index) for class_index in (0, 2))
    assert first[:, :16].mean() > first[:, 16:].mean() and last[:, 16:].mean() > last[:, :16].mean()


@pytest.mark.parametrize(("kind", "is_quantized"), [("classifier", True), ("segmenter", False)])
def test_onnx_model_takes_raw_values_in_any_batch_size(run_cli, request, tmp_path, kind, is_quantized):
    run, path = request.getfixturevalue(f"{kind}_directory") / "run", tmp_path / "model.onnx"
    if is_quantized:
        run_cli("export", run, "--int8", "--out", path)
    else:
        assert bimim.export_onnx(run, path) == path
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["bands"]) == DEFAULT_BANDS
    for batch_size in (1, 3):
        images = np.stack([make_class_image(np.full((32, 32), code)) for code in range(batch_size)]).astype(np.float32)
        expected = bimim.from_pretrained(run)(torch.from_numpy(images)).detach().numpy()
        np.testing.assert_allclose(
            session.run(None, {"image": images})[0], expected, atol=0.2 if is_quantized else 1e-3
        )
    size_ratio = path.stat().st_size / (run / "model/model.safetensors").stat().st_size
    assert (size_ratio < 0.7) == is_quantized and b"finetune/" not in path.read_bytes()
