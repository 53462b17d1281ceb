"""Native encoders in every command, and rankings of several encoders."""

import csv

import numpy as np
import pytest
import timm
import torch

import bimim
from bimim.bands import PRESETS
from bimim.models.autoencoder import MaskedAutoencoder
from helpers.checkpoints import create_checkpoint, shrink_timm_models
from helpers.imagery import read_json, read_raster, write_class_directories
from helpers.runs import assert_same_weights, load_weights, run_distributed_job

SHORT_RUN = ["--image-size", 32, "--batch-size", 4, "--steps", 3]


@pytest.fixture(autouse=True)
def use_small_models(monkeypatch):
    shrink_timm_models(monkeypatch)


@pytest.fixture
def resnet_state(tmp_path):
    """A ResNet whose residual branches are not zero, saved as resnet.pth."""
    state = timm.create_model("test_resnet", num_classes=0, zero_init_last=False).state_dict()
    torch.save(state, tmp_path / "resnet.pth")
    return state


@pytest.fixture
def resnet_arguments(resnet_state, job_data_directory, tmp_path):
    init = ["--init", "timm:test_resnet", "--model.timm.weights", tmp_path / "resnet.pth"]
    return ["finetune", *init, "--data", job_data_directory / "classes", *SHORT_RUN]


def write_checkpoint(name, directory):
    torch.save(create_checkpoint(name), directory / f"{name}.pth")
    return f"{name}:{directory}/{name}.pth"


def list_changed_weights(state, run_directory):
    weights = load_weights(run_directory)
    return {key for key, value in state.items() if not torch.equal(value, weights[f"encoder.network.{key}"])}


def test_resnet_keeps_its_statistics_and_trains_equally_on_two_ranks(run_cli, resnet_arguments, resnet_state, tmp_path):
    arguments = [*resnet_arguments, "--optimizer.name", "sgd", "--optimizer.lr", 0.01]
    run_cli(*arguments, "--out", tmp_path / "one")
    changed = list_changed_weights(resnet_state, tmp_path / "one")
    assert {"conv1.0.weight", "layer4.0.bn1.bias"} <= changed and not any("running" in key for key in changed)
    assert load_weights(tmp_path / "one")["encoder.patch_embed.band_gain"].all()
    run_distributed_job(2, [*arguments, "--out", tmp_path / "two"], tmp_path)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)


def test_freeze_lora_and_layer_decay_apply_to_a_resnet(run_cli, resnet_arguments, resnet_state, tmp_path):
    run_cli(*resnet_arguments, "--freeze", 2, "--optimizer.layer-decay", 0.25, "--out", tmp_path / "frozen")
    assert {key.split(".")[0] for key in list_changed_weights(resnet_state, tmp_path / "frozen")} == {
        "layer3",
        "layer4",
    }
    weights, keys = load_weights(tmp_path / "frozen"), [f"layer{stage}.0.conv1.weight" for stage in (3, 4)]
    early, late = ((weights[f"encoder.network.{key}"] - resnet_state[key]).abs().max() for key in keys)
    assert late / early == pytest.approx(4, rel=0.1)
    assert "has 4 blocks" in run_cli.run_expecting_error(*resnet_arguments, "--freeze", 5, "--out", tmp_path / "none")
    run_cli(*resnet_arguments, "--lora-rank", 2, "--steps", 4, "--out", tmp_path / "lora")
    changed = list_changed_weights(resnet_state, tmp_path / "lora")
    assert changed and all(key.startswith("layer") and resnet_state[key].ndim == 4 for key in changed)


@pytest.mark.parametrize("name", ["satmae-base", "ssl4eo-moco-resnet18"])
def test_segmenter_is_complete_without_its_checkpoint(run_cli, job_data_directory, tmp_path, name):
    data, run = ["--data", job_data_directory / "masks"], tmp_path / "run"
    run_cli("finetune", "--init", write_checkpoint(name, tmp_path), *data, *SHORT_RUN, "--out", run)
    (tmp_path / f"{name}.pth").unlink()
    assert str(tmp_path) not in (run / "model/README.md").read_text()
    scene = min((job_data_directory / "masks/images").iterdir())
    run_cli("predict", run, scene, "--out", tmp_path / "map.tif")
    assert read_raster(tmp_path / "map.tif").shape[1:] == read_raster(scene).shape[1:]
    run_cli("explain", run, *data, "--out", tmp_path / "explanation")
    assert {"band_occlusion.csv", "grad_cam.png"} <= {path.name for path in (tmp_path / "explanation").iterdir()}


def test_native_encoder_is_exported(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    ref, raw = write_checkpoint("satmae-base", tmp_path), 3000 * torch.rand(3, 10, 20, 20)
    session = onnxruntime.InferenceSession(bimim.export_onnx(ref, tmp_path / "model.onnx", image_size=20))
    expected = bimim.from_pretrained(ref)(raw).detach().numpy()
    np.testing.assert_allclose(session.run(None, {"image": raw.numpy()})[0], expected, atol=1e-3)


def test_pretraining_continues_with_the_bands_of_a_checkpoint(run_cli, job_data_directory, tmp_path):
    name, chips = "softcon-small", write_class_directories(tmp_path / "chips", count=2, bands=PRESETS["s2-l1c"])
    run_cli("shard", chips, "--file-bands", "s2-l1c", "--workers", 1, "--out", tmp_path / "shards")
    arguments = ["pretrain", "--init", write_checkpoint(name, tmp_path), "--data", tmp_path / "shards", *SHORT_RUN]
    run_cli(*arguments, "--mask.drop-bands", 0.5, "--out", tmp_path / "run")
    assert bimim.from_pretrained(tmp_path / "run").bands == PRESETS["s2-l1c"]
    provenance = read_json(tmp_path / "run/model/config.json")["provenance"]["pretraining"]
    assert (provenance["teacher"], provenance["peak learning rate"]) == ("start", 5e-5)
    data = ["--data", job_data_directory / "classes", "--bands", "B02,B03,B04,B08"]
    output = run_cli("finetune", "--init", tmp_path / "run", *data, *SHORT_RUN, "--out", tmp_path / "tuned")
    assert "B08 (as B8A)" in output and bimim.from_pretrained(tmp_path / "tuned").encoder.config.name == name


def test_masked_pixels_do_not_reach_a_native_encoder():
    model, raw = MaskedAutoencoder(bimim.from_pretrained("timm:test_resnet", "s2-10")), 3000 * torch.rand(2, 10, 32, 32)
    torch.nn.init.normal_(model.encoder.patch_embed.band_gain)
    result = model(raw, draws := model.masks.draw_noise(2, 32, 32))
    assert result.mask.any() and torch.equal(model(raw + 500 * result.mask, draws).tokens, result.tokens)
    assert not torch.equal(model(raw + 500 * ~result.mask, draws).tokens, result.tokens)


def test_embeddings_of_a_chip_do_not_depend_on_the_other_inputs(tmp_path):
    write_class_directories(tmp_path / "data", count=2, bands=PRESETS["s2-l1c"])
    ref, paths = write_checkpoint("dofa-base", tmp_path), sorted((tmp_path / "data").glob("*/*.tif"))
    vectors = bimim.compute_embeddings(ref, paths, file_bands="s2-l1c")
    np.testing.assert_allclose(bimim.compute_embeddings(ref, paths[:2], file_bands="s2-l1c"), vectors[:2], atol=1e-5)
    assert bimim.compute_embeddings(ref, paths[0], file_bands="s2-l1c").shape == (32, 2, 2)


def test_ranking_gives_each_encoder_the_results_of_its_own_probe(run_cli, tmp_path):
    write_class_directories(tmp_path / "data", bands=PRESETS["s2-l1c"])
    refs = ["timm:test_resnet", "random", write_checkpoint("terramind-tiny", tmp_path)]
    options = {"data": tmp_path / "data", "file_bands": "s2-l1c", "shots": 1, "repeats": 2, "image_size": 32}
    result = bimim.probe_encoder(refs, out=tmp_path / "ranking", **options)
    rows = {row["encoder"]: row for row in result.metrics["ranking"]}
    accuracies = [row["linear"] for row in rows.values()]
    assert rows.keys() == {*refs} and accuracies == sorted(accuracies, reverse=True)
    assert result.model_source == next(iter(rows)) and all(ref in repr(result) for ref in refs)
    for ref in refs[1:]:
        alone = bimim.probe_encoder(ref, out=tmp_path / ref[:6], **options).metrics
        assert [rows[ref][name] for name in ("linear", "knn")] == [alone["linear"], alone["knn"]]
        assert rows[ref]["intervals"]["linear"] == alone["intervals"]["linear"]
        assert (tmp_path / ref[:6] / "split.csv").read_text() == (tmp_path / "ranking/split.csv").read_text()
    # Four tokens of width 32: the band mixture, the stem, and two blocks with their attention.
    multiply_adds = 32**2 * 13**2 + 4 * 256 * 13 * 32 + 2 * (4 * 12 * 32**2 + 2 * 4**2 * 32)
    assert rows[refs[2]]["gflops"] == pytest.approx(2 * multiply_adds / 1e9)
    with (tmp_path / "ranking/ranking.csv").open() as file:
        lines = [*csv.DictReader(file)]
    assert [float(line["difference"]) for line in lines] == [accuracy - accuracies[0] for accuracy in accuracies]
    arguments = ["--data", tmp_path / "data", "--out", tmp_path / "rejected"]
    assert "more than once" in run_cli.run_expecting_error("probe", "random", "random", *arguments)
    assert "There is no file" in run_cli.run_expecting_error("probe", "random", "dofa-base:absent.pth", *arguments)
    assert not (tmp_path / "rejected").exists()
