"""The chip cache: hits, misses, and the files that remain on disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from bimim.bands import DEFAULT_BANDS
from bimim.errors import UserError
from bimim.runtime.distributed import initialize_distributed
from bimim.runtime.options import ComputeOptions
from bimim.training.trainer import Trainer
from bimim.utils.files import CHIP_CACHE
from finetune.data import chipping, opening
from finetune.data.discovery import find_labelled_set
from finetune.data.records import DataOptions
from finetune.data.targets import PixelClassTargets
from helpers.imagery import (
    flip_byte,
    make_class_image,
    make_stripe_labels,
    snapshot_directory,
    write_class_directories,
    write_raster,
    write_safe_product,
    write_segmentation_dataset,
    write_shapes,
)
from helpers.runs import omit_data, run_distributed_job


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the scenes that were decoded."""
    names, store_example = [], chipping._store_example

    def record_scene(scene, *arguments):
        names.append(scene.name)
        return store_example(scene, *arguments)

    monkeypatch.setattr(chipping, "_store_example", record_scene)
    return names


@pytest.fixture
def load_values(tmp_path):
    """Open a dataset with a shared cache, and return its images, labels and chip records."""
    with initialize_distributed(ComputeOptions()) as accelerator:

        def load_dataset(data, **overrides):
            options = DataOptions(data=str(data), **{"cache": str(tmp_path / "cache")} | overrides)
            labelled = find_labelled_set(options)
            with opening.open_chip_dataset(labelled, options, PixelClassTargets(), tmp_path / "run", accelerator) as (
                dataset,
                _,
            ):
                tensors = [
                    tensor for index in range(len(dataset.chips)) for tensor in dataset.read_dense_batch([index])
                ]
                return [tensor.numpy().tobytes() for tensor in tensors], [chip.to_record() for chip in dataset.chips]

        yield load_dataset


def test_hit_skips_schema_inference_and_reading(load_values, decoded_names, tmp_path, monkeypatch):
    data = write_segmentation_dataset(tmp_path / "data")
    expected = load_values(data, cache=None)
    assert load_values(data) == expected and len(decoded_names) == 20
    monkeypatch.setattr(opening, "infer_model_schema", lambda *_: pytest.fail("inferred the schema on a cache hit"))
    assert load_values(data) == expected and len(decoded_names) == 20


@pytest.mark.parametrize("change", ["image", "mask", "sidecar", "bands", "scale", "label_step"])
def test_changed_input_misses(load_values, tmp_path, change):
    data = write_segmentation_dataset(tmp_path / "data")
    before = load_values(data)
    if change == "image":
        write_raster(data / "images/0.tif", make_class_image(make_stripe_labels(1), 5), DEFAULT_BANDS)
    if change == "mask":
        write_raster(data / "labels/0.tif", make_stripe_labels(1))
    if change == "sidecar":
        (data / "labels/0.tif.aux.xml").write_text(
            '<PAMDataset><PAMRasterBand band="1"><NoDataValue>3</NoDataValue></PAMRasterBand></PAMDataset>'
        )
    overrides = {"bands": {"bands": "B02,B03"}, "scale": {"scale": 2.0}, "label_step": {"label_step": 2}}.get(
        change, {}
    )
    assert before != load_values(data, **overrides) == load_values(data, cache=None, **overrides)


def test_changed_polygons_and_product_metadata_miss(load_values, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_class_image(make_stripe_labels(0, 120, 150)), DEFAULT_BANDS)
    polygons = str(write_shapes(tmp_path / "fields.geojson", "EPSG:4326"))
    before = load_values(scene, labels=polygons)
    os.remove(polygons)
    write_shapes(tmp_path / "fields.geojson", "EPSG:4326", shift=20)
    assert load_values(scene, labels=polygons) != before

    product, mask = (
        write_safe_product(tmp_path),
        str(write_raster(tmp_path / "mask.tif", make_stripe_labels(0, 60, 60))),
    )
    before, metadata = load_values(product, labels=mask), product / "MTD_MSIL2A.xml"
    metadata.write_text(metadata.read_text().replace("-1000", "-500"))
    assert load_values(product, labels=mask) != before


@pytest.mark.parametrize("suffix", [".geojson", ".tif"])
def test_changed_labels_reuse_imagery_until_that_changes(load_values, tmp_path, monkeypatch, suffix):
    def write_inputs(shift):
        (path := tmp_path / f"labels{suffix}").unlink(missing_ok=True)
        if suffix == ".tif":
            return str(write_raster(path, make_stripe_labels(shift, 120, 150)))
        return str(write_shapes(path, "EPSG:4326", shift))

    scene = write_raster(tmp_path / "scene.tif", make_class_image(make_stripe_labels(0, 120, 150)), DEFAULT_BANDS)
    before, labels = load_values(scene, labels=write_inputs(0)), write_inputs(10)
    expected = load_values(scene, labels=labels, cache=None)
    (tmp_path / "map.tif.aux.xml").write_text("<PAMDataset/>")
    with monkeypatch.context() as patch:
        patch.setattr(chipping, "_read_with_margin", lambda *_: pytest.fail("decoded cached imagery"))
        assert load_values(scene, labels=labels) == expected != before
    for path in (tmp_path / "cache").glob("*.chips"):
        flip_byte(path, 10)
    assert load_values(scene, labels=write_inputs(20)) == load_values(scene, labels=labels, cache=None)
    write_raster(scene, make_class_image(make_stripe_labels(1, 120, 150)), DEFAULT_BANDS)
    assert load_values(scene, labels=labels) == load_values(scene, labels=labels, cache=None)


def test_only_incomplete_files_are_rebuilt(load_values, decoded_names, tmp_path):
    data = write_segmentation_dataset(tmp_path / "data", 8)
    expected, complete_files = load_values(data), snapshot_directory(tmp_path / "cache")
    truncated, deleted, empty = sorted((tmp_path / "cache").glob("*.chips"))[:3]
    truncated.write_bytes(truncated.read_bytes()[:-100])
    deleted.unlink()
    empty.write_bytes(b"")
    next((tmp_path / "cache").glob("*.json")).write_text("{")
    assert load_values(data) == expected and len(decoded_names) == 8 + 3
    assert snapshot_directory(tmp_path / "cache") == complete_files


def test_corrupt_pixels_are_reported_and_then_rebuilt(load_values, tmp_path):
    data = write_segmentation_dataset(tmp_path / "data", 2)
    expected = load_values(data)
    flip_byte(next((tmp_path / "cache").glob("*.chips")), 10)
    with pytest.raises(UserError, match="corrupt"):
        load_values(data)
    assert load_values(data) == expected


def use_local_disk(parent, rank):
    """Make each rank a machine on which the relative --cache is another directory."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    (parent / f"machine-{rank}").mkdir()
    os.chdir(parent / f"machine-{rank}")


def test_machines_with_local_disks_write_the_files_of_a_single_rank(run_cli, pretrained_run, tmp_path):
    arguments = ["probe", pretrained_run, "--data", write_class_directories(tmp_path / "data")]
    run_cli(*arguments, "--cache", tmp_path / "cache", "--out", tmp_path / "one")
    run_distributed_job(
        2, [*arguments, "--cache", "cache", "--out", tmp_path / "two"], tmp_path, partial(use_local_disk, tmp_path)
    )
    expected = {path.name: path.read_bytes() for path in (tmp_path / "cache").glob("*.chips")}
    for rank in range(2):
        assert {path.name: path.read_bytes() for path in tmp_path.glob(f"machine-{rank}/cache/*.chips")} == expected


def test_concurrent_commands_share_one_entry(load_values, tmp_path):
    data = write_segmentation_dataset(tmp_path / "data", 8)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(load_values, [data] * 3))
    assert results == [load_values(data, cache=None)] * 3
    assert len(list((tmp_path / "cache").iterdir())) == 8 + 1


def test_cache_inside_input_or_output_is_rejected(load_values, tmp_path):
    data = write_segmentation_dataset(tmp_path / "data", 2)
    for parent in (data, tmp_path / "run"):
        with pytest.raises(UserError, match="--cache"):
            load_values(data, cache=str(parent / "cache"))
        assert not (parent / "cache").exists()


def test_finetune_probe_and_evaluate_share_chips(run_cli, finetune_arguments, pretrained_run, decoded_names, tmp_path):
    arguments = ["--data", write_class_directories(tmp_path / "data"), "--cache", tmp_path / "cache"]
    run_cli(*finetune_arguments, *arguments, "--out", tmp_path / "run")
    run_cli("probe", pretrained_run, *arguments, "--out", tmp_path / "probe")
    run_cli("evaluate", tmp_path / "run", *arguments, "--out", tmp_path / "evaluation")
    assert len(decoded_names) == 24


def test_private_cache_lasts_until_the_run_finishes(run_cli, finetune_arguments, decoded_names, tmp_path, monkeypatch):
    data, run_directory = write_class_directories(tmp_path / "data"), tmp_path / "run"
    arguments = [*finetune_arguments, "--data", data, "--out", run_directory]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_model", lambda _: False)  # as after a stop request
        run_cli(*arguments)
    retained_files = snapshot_directory(run_directory / CHIP_CACHE)
    other_data = shutil.copytree(data, tmp_path / "other", ignore=shutil.ignore_patterns("chip_0_0.tif"))
    assert "other settings" in run_cli.run_expecting_error(*omit_data(arguments), "--data", other_data)
    assert snapshot_directory(run_directory / CHIP_CACHE) == retained_files

    decoded_names.clear()
    run_cli(*arguments)
    assert not decoded_names and not (run_directory / CHIP_CACHE).exists()


def test_private_cache_keeps_foreign_files(load_values, tmp_path):
    notes = tmp_path / "run" / CHIP_CACHE / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("text")
    load_values(write_segmentation_dataset(tmp_path / "data", 2), cache=None)
    assert [path for path in notes.parent.iterdir() if not path.name.startswith(".")] == [notes]
