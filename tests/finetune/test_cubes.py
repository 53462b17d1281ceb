"""Hyperspectral cubes and the pixel task."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

import bimim
from bimim.cli import dispatch_command
from bimim.models.serialization import load_tensors
from bimim.runtime.inference import InferenceRuntime
from finetune.inference.sliding_window import PixelWindows
from finetune.models.networks.spectral_blend import SpectralBlend
from helpers.imagery import (
    make_class_cube,
    make_stripe_labels,
    read_csv,
    read_json,
    read_raster,
    snapshot_directory,
    write_raster,
)
from helpers.runs import omit_data, run_distributed_job
from shards import read_image

LABELS = make_stripe_labels(0, 40, 54)
SHORT_RUN = ["--window", 5, "--steps", 2, "--batch-size", 4]


@pytest.fixture(scope="module")
def cube_directory(tmp_path_factory):
    """cube.mat, gt.mat and split.mat, whose TR has a label that gt.mat lacks."""
    directory, labels = tmp_path_factory.mktemp("scene"), LABELS.copy()
    labels[30:] = 0
    train, test = np.zeros_like(labels), labels.copy()
    train[12::20, ::3] = LABELS[12::20, ::3]
    test[12] = 0
    savemat(directory / "cube.mat", {"cube": make_class_cube(LABELS), "wavelengths": np.arange(40.0)})
    savemat(directory / "gt.mat", {"truth": labels, "thumbnail": np.ones((4, 4))})
    savemat(directory / "split.mat", {"TR": train, "TE": test})
    return directory


@pytest.fixture(scope="module")
def trained_arguments(cube_directory):
    """The arguments of a run on the predefined split, which is in run/."""
    data = [f"--data={cube_directory}/cube.mat", f"--split={cube_directory}/split.mat"]
    arguments = ["finetune", *data, "--window=5", "--steps=60"]
    dispatch_command([*arguments, f"--out={cube_directory}/run"])
    return arguments


def write_v73(path, cube):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["cube"] = cube.T


def write_envi(path, cube):
    cube.astype(">u2").transpose(0, 2, 1).tofile(path.with_suffix(".raw"))
    sizes = "".join(f"{key} = {size}\n" for key, size in zip(("lines", "samples", "bands"), cube.shape, strict=True))
    path.write_text(f"ENVI\n{sizes}data type = 12\ninterleave = bil\nbyte order = 1\n")


WRITERS = {
    "v5.mat": lambda path, cube: savemat(path, {"cube": cube, "mask": cube[..., 0]}),
    "v73.mat": write_v73,
    "cube.npy": np.save,
    "cube.npz": lambda path, cube: np.savez(path, cube=cube),
    "cube.hdr": write_envi,
    "cube.tif": lambda path, cube: write_raster(path, cube.transpose(2, 0, 1), [f"B{band}" for band in range(1, 41)]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_formats_give_same_cube(name, tmp_path):
    cube = make_class_cube(make_stripe_labels(0, 7, 9))
    cube[1, 2, 5], cube[3, 4] = 0, 0
    WRITERS[name](tmp_path / name, cube)
    image, expected = read_image(tmp_path / name), cube.transpose(2, 0, 1).astype(np.float32)
    expected[:, 3, 4] = np.nan  # fill has no value in any band; one dark band is a value
    np.testing.assert_array_equal(image.values, expected)
    assert image.bands[:2] == ["1of40", "2of40"]


def test_real_files_of_all_formats_are_equal(sample_directory):
    directory = sample_directory / "hyperspectral/formats"
    expected = np.load(directory / "crop.npy").transpose(2, 0, 1)
    for path in directory.glob("crop*"):
        np.testing.assert_array_equal(read_image(path).values, expected)
    corn = read_image(directory / "corn-kernel-hyperspectral.hdr")
    assert corn.values.sum(dtype=float) == 465_077_677 and corn.bands[0] == "366.551nm"
    assert read_image(directory / "muufl_subimage_v5.mat").values.shape == (72, 51, 88)


@pytest.mark.parametrize(
    "format_wavelengths",
    [
        lambda values: "\n".join(f"{value}" for value in values),
        lambda values: ", ".join(f"{value / 1000:.4f}" for value in values),
        lambda values: (
            "Band;nm;FWHM\n\n"
            + "\n".join(f"{band};{value};9".replace(".", ",") for band, value in enumerate(values, 1))
        ),
    ],
)
def test_wavelength_file_names_bands(format_wavelengths, cube_directory, tmp_path):
    (tmp_path / "nm.txt").write_text(format_wavelengths([400.5 + 10 * band for band in range(40)]))
    image = read_image(cube_directory / "cube.mat", file_bands=str(tmp_path / "nm.txt"), bands="1 - 2,40")
    assert image.bands == ["400.5nm", "410.5nm", "790.5nm"]
    np.testing.assert_array_equal(image.values[2], make_class_cube(LABELS)[..., 39])


def test_ambiguous_arrays_are_listed(run_cli, tmp_path):
    savemat(tmp_path / "two.mat", {"june": make_class_cube(LABELS), "july": make_class_cube(LABELS) + 1})
    assert "june (40 x 54 x 40), july (40 x 54 x 40)" in run_cli.run_expecting_error("inspect", tmp_path / "two.mat")
    assert read_image(f"{tmp_path}/two.mat:july").values[0, 0, 0] == make_class_cube(LABELS)[0, 0, 0] + 1
    assert "no image or map called may" in run_cli.run_expecting_error("inspect", f"{tmp_path}/two.mat:may")
    (tmp_path / "cut.mat").write_bytes((tmp_path / "two.mat").read_bytes()[:5000])
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    for name in ("cut.mat", "pickle.npy"):
        assert f"{name} cannot be read" in run_cli.run_expecting_error("inspect", tmp_path / name)


def test_split_maps_provide_labels_and_window_overlap_is_reported(cube_directory, trained_arguments):
    metrics = read_json(cube_directory / "run/metrics.json")
    assert (metrics["training_pixels"], metrics["count"]) == (36, 29 * 54) and metrics["oa"] > 95
    assert metrics["windows_with_training_pixel"] == pytest.approx(100 * 4 / 29)
    assert {*metrics["floors"]} == {"nearest_training_pixel", "svm", "svm_window_means", "pixel_forest"}
    # The corner of the first class lies over the second, where only the image distinguishes them.
    assert 85 < metrics["floors"]["nearest_training_pixel"]["oa"] < 95 < metrics["floors"]["svm"]["oa"]
    assert "14 % of the evaluated windows contain a training pixel" in (cube_directory / "run/report.html").read_text()
    assert (cube_directory / "run/pictures/class_maps.png").is_file()


def test_map_and_saved_split_reproduce_metrics(run_cli, cube_directory, trained_arguments, tmp_path):
    expected = read_json(cube_directory / "run/metrics.json")
    run_cli("predict", cube_directory / "run", cube_directory / "cube.mat", "--out", tmp_path / "map.tif")
    is_correct = (read_raster(tmp_path / "map.tif")[0] == LABELS)[np.r_[:12, 13:30]]
    assert 100 * is_correct.mean() == pytest.approx(expected["oa"])
    data = [
        "--data",
        cube_directory / "cube.mat",
        "--labels",
        cube_directory / "gt.mat",
        "--split",
        cube_directory / "run/split.csv",
    ]
    run_cli("evaluate", cube_directory / "run", *data, "--out", tmp_path / "again")
    assert read_json(tmp_path / "again/metrics.json")["confusion"] == expected["confusion"]
    snapshot = snapshot_directory(cube_directory / "run/model")
    assert (
        "is finished" in run_cli(*trained_arguments, "--out", cube_directory / "run")
        and snapshot_directory(cube_directory / "run/model") == snapshot
    )


def test_incompatible_cube_is_rejected(run_cli, cube_directory, trained_arguments, tmp_path):
    np.save(tmp_path / "deeper.npy", make_class_cube(LABELS, 44))
    np.save(tmp_path / "scaled.npy", make_class_cube(LABELS) / 10_000)
    out = ["--out", tmp_path / "map.tif"]
    assert "lacks the bands 1of40" in run_cli.run_expecting_error(
        "predict", cube_directory / "run", tmp_path / "deeper.npy", *out
    )
    assert "--scale" in run_cli.run_expecting_error("predict", cube_directory / "run", tmp_path / "scaled.npy", *out)
    run_cli("predict", cube_directory / "run", tmp_path / "scaled.npy", "--scale", 10_000, *out)
    assert (read_raster(tmp_path / "map.tif") == LABELS).mean() > 0.95


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 24), st.integers(0, 2))
def test_each_pixel_receives_its_mirrored_window(height, width, window, thread_count):
    image = torch.arange(2.0 * height * width).view(1, 2, height, width)
    windows = PixelWindows(
        lambda pixels: pixels, lambda windows: windows.flatten(1), InferenceRuntime(torch.device("cpu")), window
    )
    strips = windows.predict_strips(lambda top, rows: image[:, :, top : top + rows], height, width, thread_count)
    padded = np.pad(image.numpy(), [(0, 0)] * 2 + [(window // 2, (window - 1) // 2)] * 2, "symmetric")
    expected = torch.nn.functional.unfold(torch.from_numpy(padded), window).unflatten(2, (height, width))
    assert torch.equal(torch.cat([outputs for _, outputs in strips], 2), expected)


def read_positions(run, split_name):
    return np.array(
        [[int(row["row"]), int(row["column"])] for row in read_csv(run / "split.csv") if row["split"] == split_name]
    )


def test_default_split_is_spatial_with_buffer(run_cli, cube_directory, tmp_path):
    arguments = ["finetune", "--data", cube_directory / "cube.mat", "--labels", cube_directory / "gt.mat", *SHORT_RUN]
    run_cli(*arguments, "--out", tmp_path / "area")
    distances = np.abs(
        read_positions(tmp_path / "area", "train")[:, None] - read_positions(tmp_path / "area", "val")
    ).max(2)
    assert distances.min() == 3 and read_json(tmp_path / "area/metrics.json")["windows_with_training_pixel"] == 0
    assert bimim.from_pretrained(tmp_path / "area").config.codes == [3, 11, 40]
    changed = make_class_cube(LABELS)
    changed[*read_positions(tmp_path / "area", "val").T] += 500
    np.save(tmp_path / "changed.npy", changed)
    run_cli(*omit_data(arguments), "--data", tmp_path / "changed.npy", "--out", tmp_path / "changed")
    original, retrained = (bimim.from_pretrained(tmp_path / run).state_dict() for run in ("area", "changed"))
    # Validation pixels set the threshold of the novelty layer, and no other tensor.
    assert [name for name in original if not original[name].equal(retrained[name])] == ["domain.radius"]
    run_cli(*arguments, "--fraction", 0.003, "--patience", 1, "--out", tmp_path / "few")
    assert sorted(LABELS[*read_positions(tmp_path / "few", "train").T]) == [3, 3, 11, 11, 40, 40]
    assert "Lower --buffer" in run_cli.run_expecting_error(*arguments, "--buffer", 60, "--out", tmp_path / "none")


def test_scaling_is_fitted_on_training_pixels_and_saved(run_cli, cube_directory, tmp_path):
    data = [
        "--data",
        cube_directory / "cube.mat",
        "--labels",
        cube_directory / "split.mat",
        "--spectra.components",
        0.9,
    ]
    run_cli("finetune", "--config", "camft", *data, *SHORT_RUN, "--window", 7, "--camft.width", 16, "--out", tmp_path)
    features = bimim.from_pretrained(tmp_path).project_pixels(
        torch.tensor(make_class_cube(LABELS)[12::20, ::3]).flatten(0, 1)
    )
    torch.testing.assert_close(features.T @ features / 36, torch.eye(2), atol=1e-3, rtol=0)


def test_separate_split_maps_and_class_name_list_are_read(run_cli, tmp_path):
    labels = make_stripe_labels(codes=(1, 2, 3))
    np.save(tmp_path / "cube.npy", make_class_cube(labels))
    savemat(tmp_path / "TRLabel.mat", {"map": labels * (np.arange(32) < 12)[:, None]})
    savemat(tmp_path / "TSLabel.mat", {"map": labels * (np.arange(32) > 10)[:, None]})
    (tmp_path / "class_names.txt").write_text("Corn\r\nOats\r\nStone-Steel Towers\r\n\r\n")
    arguments = ["finetune", "--data", tmp_path / "cube.npy", "--split", tmp_path / "TRLabel.mat", *SHORT_RUN]
    assert "48 pixels are in two splits" in run_cli.run_expecting_error(*arguments, "--out", tmp_path / "run")
    savemat(tmp_path / "TSLabel.mat", {"map": labels * (np.arange(32) > 20)[:, None]})
    assert "--config pixel" in run_cli.run_expecting_error(
        *arguments, "--config", "segment", "--init", "random", "--out", tmp_path / "run"
    )
    run_cli(*arguments, "--out", tmp_path / "run")
    assert bimim.from_pretrained(tmp_path / "run").config.classes == ["Corn", "Oats", "Stone-Steel Towers"]


def test_masked_band_pretraining_runs_with_all_options(run_cli, cube_directory, tmp_path):
    options = "--spectralformer.masked-steps 30 --spectralformer.depth 3 --augment.noise 0.1 --augment.drop-bands 0.1 "
    options += (
        "--augment.mixup 0.2 --augment.cutmix 1 --loss.focal-gamma 2 --loss.class-weights 1 --patience 2 --balance 1"
    )
    data = [
        "--data",
        cube_directory / "cube.mat",
        "--split",
        cube_directory / "split.mat",
        "--spectralformer.width",
        16,
    ]
    run_cli("finetune", "--config", "spectralformer_patch", *data, *options.split(), *SHORT_RUN, "--out", tmp_path)
    losses = load_tensors(tmp_path / "masked-bands/checkpoints/step-30/losses.safetensors")["losses"]
    assert losses[-5:].mean() < losses[:5].mean() and len(read_positions(tmp_path, "val")) == 7


def test_study_pretrains_on_cube_and_tabulates_rows(run_cli, cube_directory, tmp_path):
    run_cli("shard", cube_directory / "cube.mat", "--chip", 20, "--out", tmp_path / "shards")
    (tmp_path / "study.yaml").write_text(
        "Seeds: 2\nrows:\n- {name: <b>ours|, reported: 91.3}\n"
        "- {Name: BIMIM, options: --config bimim_pixel, pretrain: --config cube --steps 2 --batch-size 2, seeds: 1}\n"
    )
    data = [
        "--data",
        cube_directory / "cube.mat",
        "--split",
        cube_directory / "split.mat",
        *SHORT_RUN,
        "--out",
        tmp_path / "study",
    ]
    assert "--shards" in run_cli.run_expecting_error("study", tmp_path / "study.yaml", *data)
    run_cli("study", tmp_path / "study.yaml", *data, "--shards", tmp_path / "shards")
    accuracies = [read_json(tmp_path / f"study/b-ours/seed-{seed}/metrics.json")["oa"] for seed in (0, 1)]
    assert f"| &lt;b>ours\\| | 91.3 | {np.mean(accuracies):.2f} ± {np.std(accuracies, ddof=1):.2f} |" in run_cli.out
    assert "<b>" not in (page := (tmp_path / "study/report.html").read_text()) and page.count("<img") == 3
    assert bimim.from_pretrained(tmp_path / "study/bimim/seed-0").encoder.config.band_group == 7
    run_cli("finetune", *data[:-1], tmp_path / "plain", "--init", tmp_path / "study/bimim/pretrain-0")
    assert bimim.from_pretrained(tmp_path / "plain").kind == "pixel_classifier"
    assert run_cli("study", tmp_path / "study.yaml", *data, "--only", "OURS").count("is finished") == 2
    assert "something other than a study" in run_cli.run_expecting_error("study", "camft", "--out", tmp_path)
    (tmp_path / "study.yaml").write_text("rows:\n- {name: a, option: --window 3}\n")
    assert "'option'" in run_cli.run_expecting_error("study", tmp_path / "study.yaml", *data)


def test_two_ranks_evaluate_saved_batch_norm_statistics(run_cli, cube_directory, tmp_path):
    data = ["--data", cube_directory / "cube.mat", "--split", cube_directory / "split.mat"]
    model = ["--network", "wavelet", "--wavelet.width", 4, "--window", 7, "--steps", 8, "--batch-size", 6]
    run_distributed_job(2, ["finetune", *data, *model, "--out", tmp_path / "run"], tmp_path)
    run_cli("evaluate", tmp_path / "run", *data, "--out", tmp_path / "again")
    assert (
        read_json(tmp_path / "again/metrics.json")["confusion"] == read_json(tmp_path / "run/metrics.json")["confusion"]
    )


def test_default_recipe_beats_all_baselines_on_indian_pines(run_cli, sample_directory, tmp_path):
    directory = sample_directory / "hyperspectral/indian_pines"
    data = ["--data", directory / "Indian_pines_corrected.mat", "--split", directory / "split_standard.mat"]
    run_cli("finetune", *data, "--steps", 400, "--out", tmp_path)
    metrics = read_json(tmp_path / "metrics.json")
    baselines = {name: metrics["floors"][name]["oa"] for name in ("svm", "svm_window_means", "nearest_training_pixel")}
    assert [*baselines.values()] == pytest.approx([77.0, 92.1, 91.6], abs=0.3)
    assert metrics["beats_floor"] and (metrics["training_pixels"], metrics["count"]) == (695, 9671)


def write_noisy_cube(directory, labels, noise):
    savemat(directory / "cube.mat", {"cube": make_class_cube(labels, noise=noise)})
    savemat(directory / "gt.mat", {"truth": labels.astype(np.uint8)})
    return ["--data", directory / "cube.mat", "--labels", directory / "gt.mat", "--shots", 60, "--window", 5]


def test_fine_detail_is_mapped_by_the_blended_spectrum(run_cli, tmp_path):
    labels = np.random.default_rng(0).permutation(LABELS.ravel()).reshape(LABELS.shape)
    arguments = ["finetune", *write_noisy_cube(tmp_path, labels, 250), "--steps", 60]
    assert "own spectrum" in run_cli(*arguments, "--out", tmp_path / "run")
    run_cli(*arguments, "--neighbours.blend", "false", "--out", tmp_path / "context")
    blended, unblended = (read_json(tmp_path / name / "metrics.json") for name in ("run", "context"))
    assert blended["oa"] > unblended["oa"] + 5
    run_cli("predict", tmp_path / "run", tmp_path / "cube.mat", "--quick-look", "false", "--out", tmp_path / "map.tif")
    assert 100 * (read_raster(tmp_path / "map.tif")[0] == labels).mean() == pytest.approx(blended["oa"], abs=3)


def test_blend_is_omitted_where_only_context_is_informative():
    targets, noise, block_ids = torch.eye(3).repeat(40, 1), torch.randn(120, 3), torch.arange(120) // 30
    assert SpectralBlend.fit_to_pixels(noise, targets, targets, block_ids) is None
    assert SpectralBlend.fit_to_pixels(targets, noise, targets, block_ids).weight >= 0.5
