"""Building, resuming and repairing shard sets."""

import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

from bimim.bands import DEFAULT_BANDS, PRESETS
from helpers.imagery import (
    BAND_VALUES,
    flip_byte,
    make_constant_image,
    make_textured_image,
    read_json,
    read_shards,
    snapshot_directory,
    write_band_files,
    write_chips,
    write_raster,
)
from helpers.runs import omit_data
from shards import builder, chipping


def test_smaller_chip_size_is_suggested_only_for_large_images(run_cli, tmp_path):
    for size in (64, 512):
        for index in range(5):
            write_raster(tmp_path / f"{size}/{index}.tif", make_constant_image(["B02", "B03"], size), ["B02", "B03"])
        output = run_cli("shard", tmp_path / str(size), "--out", tmp_path / f"shards-{size}")
        assert ("--chip 64 would cut about 320" in output) == ("--chip" in output) == (size == 512)


def test_webdataset_reads_samples_with_dots_in_source_names(run_cli, tmp_path):
    for index, name in enumerate(("a.v1.tif", "a.v2.tif")):
        write_raster(tmp_path / "in" / name, make_textured_image(index, height=20 + index, width=30), DEFAULT_BANDS)
    run_cli("shard", tmp_path / "in", "--out", tmp_path / "out")
    samples = webdataset.WebDataset([*map(str, (tmp_path / "out").glob("*.tar"))], shardshuffle=False).decode()
    by_source = {sample["json"]["source"]: sample["npy"] for sample in samples}
    assert by_source.keys() == {"in/a.v1.tif", "in/a.v2.tif"} and by_source["in/a.v2.tif"].dtype == np.uint16
    np.testing.assert_array_equal(by_source["in/a.v2.tif"], make_textured_image(1, height=21, width=30))


def test_statistics_exclude_nodata_and_chips_with_empty_bands(run_cli, tmp_path):
    chips = [make_textured_image(index).astype(np.float32) for index in range(4)]
    chips[0][:, :5], chips[1][2, :, :7] = np.nan, 0
    chips[2][4], chips[3][9] = np.nan, 0
    for index, chip in enumerate(chips):
        write_raster(tmp_path / f"in/{index}.tif", chip, DEFAULT_BANDS)
    assert "too few valid pixels (--min-valid): 2" in run_cli("shard", tmp_path / "in", "--out", tmp_path / "out")
    manifest, kept_chips = read_json(tmp_path / "out/manifest.json"), np.stack(chips[:2]).astype(float)
    kept_chips[kept_chips == 0] = np.nan
    np.testing.assert_allclose(manifest["mean"], np.nanmean(kept_chips, (0, 2, 3)))
    np.testing.assert_allclose(manifest["std"], np.nanstd(kept_chips, (0, 2, 3)))


@pytest.mark.parametrize(("name", "clear", "cloud"), [("SCL", 4, 9), ("cloud_mask", 0, 1), ("Fmask", 64, 66)])
def test_cloudy_chips_are_filtered_and_counted(run_cli, tmp_path, name, clear, cloud):
    write_band_files(tmp_path / "in", "x_{band}.tif", size=120)
    layer = np.full((60, 60), clear, np.uint8)
    layer[:30] = cloud
    write_raster(tmp_path / f"in/x_{name}.tif", layer, metres=20)
    assert "(--max-cloud): 2" in run_cli("shard", tmp_path / "in", "--chip", 60, "--out", tmp_path / "out")
    assert [metadata["row"] for _, metadata in read_shards(tmp_path / "out")] == [60, 60]


def test_zip_of_jpegs_is_sharded(run_cli, tmp_path):
    for name in ("Forest/a.jpg", "cloud/cloud_1.JPG", "__MACOSX/Forest/._a.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        Image.new("RGB", (16, 16), (200, 100, 0)).save(tmp_path / "in" / name, "JPEG")
    run_cli("shard", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "in"), "--out", tmp_path / "out")
    manifest = read_json(tmp_path / "out/manifest.json")
    assert manifest["samples"] == 2 and manifest["bands"] == PRESETS["rgb"]
    assert manifest["mean"] == pytest.approx([200, 100, 0], abs=2)


@pytest.fixture
def shard_arguments(tmp_path, monkeypatch):
    """Return the arguments for six scenes: two in each round, each partitioned among the workers."""
    monkeypatch.setattr(builder, "ROUND_SCENES", 2)
    monkeypatch.setattr(builder, "_JOB_BYTES", 1000)
    for index in range(6):
        write_raster(tmp_path / f"in/{index}.tif", make_textured_image(index, height=100, width=130), DEFAULT_BANDS)
    return ["shard", tmp_path / "in", "--chip", 16, "--shard-mb", 0.1]


def test_chips_are_shuffled_and_record_their_position(run_cli, shard_arguments, tmp_path):
    run_cli(*shard_arguments, "--out", tmp_path / "out")
    chips = read_shards(tmp_path / "out")
    assert len(chips) == 6 * 7 * 8 and len({metadata["source"] for _, metadata in chips[:12]}) > 1
    for values, metadata in chips[::7]:
        original = make_textured_image(int(metadata["source"][3]), height=100, width=130)
        np.testing.assert_array_equal(values, original[:, metadata["row"] :, metadata["column"] :][:, :16, :16])


def test_output_is_independent_of_workers_and_interruptions(run_cli, shard_arguments, tmp_path, monkeypatch):
    run_cli(*shard_arguments, "--workers", 3, "--out", tmp_path / "uninterrupted")
    written_indices, write_scene_chips = [], chipping._write_scene_chips

    def interrupt_fourth_scene(job, index, *arguments):
        written_indices.append(index)
        if len(written_indices) == 4:
            raise KeyboardInterrupt
        return write_scene_chips(job, index, *arguments)

    monkeypatch.setattr(chipping, "_write_scene_chips", interrupt_fourth_scene)
    with pytest.raises(SystemExit):
        run_cli(*shard_arguments, "--out", tmp_path / "resumed")
    assert "run that command again" in run_cli.run_expecting_error("verify", tmp_path / "resumed")
    assert "unfinished build made with other --chip" in run_cli.run_expecting_error(
        *shard_arguments, "--chip", 32, "--out", tmp_path / "resumed"
    )
    run_cli(*shard_arguments, "--out", tmp_path / "resumed")
    assert len(written_indices) == 7
    assert snapshot_directory(tmp_path / "resumed") == snapshot_directory(tmp_path / "uninterrupted")


def test_unreadable_files_are_listed_up_to_max_skipped(run_cli, tmp_path):
    write_chips(tmp_path / "in", 120)
    original = (tmp_path / "in/chip_7.tif").read_bytes()
    (tmp_path / "in/chip_7.tif").write_bytes(original[: len(original) // 2])
    assert "in/chip_7.tif cannot be read" in run_cli("shard", tmp_path / "in", "--out", tmp_path / "out")
    manifest = read_json(tmp_path / "out/manifest.json")
    assert manifest["samples"] == 119 and [entry["source"] for entry in manifest["skipped"]] == ["in/chip_7.tif"]
    (tmp_path / "in/broken.zip").write_text("not an archive")
    message = run_cli.run_expecting_error("shard", tmp_path / "in", "--out", tmp_path / "second")
    assert "broken.zip" in message and "--max-skipped 0.01" in message and not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("rescale_chip", "cause"),
    [(lambda chip: (chip / 10_000).astype(np.float32), "0..1"), (lambda chip: chip // 4 + 1000, "+1000 offset")],
)
def test_mixed_value_scales_are_rejected(run_cli, tmp_path, rescale_chip, cause):
    write_chips(tmp_path / "in", 3)
    write_raster(tmp_path / "in/odd.tif", rescale_chip(make_textured_image(0)), DEFAULT_BANDS)
    message = run_cli.run_expecting_error("shard", tmp_path / "in", "--out", tmp_path / "out")
    assert message.startswith("in/odd.tif") and cause in message


def test_offset_is_rejected_for_scenes_without_one(run_cli, tmp_path):
    write_chips(tmp_path / "in", 1)
    write_raster(tmp_path / "in/raised.tif", make_textured_image(0) + 1000, DEFAULT_BANDS)
    assert "chip_0.tif negative" in run_cli.run_expecting_error(
        "shard", tmp_path / "in", "--offset", -1000, "--out", tmp_path / "out"
    )


def test_scene_with_missing_band_is_named(run_cli, tmp_path):
    for name in "abc":
        write_band_files(tmp_path / "in" / name)
    (tmp_path / "in/b/B05.tif").unlink()
    assert "in/b lacks the band B05" in run_cli.run_expecting_error("shard", tmp_path / "in", "--out", tmp_path / "out")


FMOW_ROWS = [
    'airport,0,6,2015-07-25T08:45:14Z,"POLYGON ((1 2, 3 4))"',
    'zoo,12,101,2016-01-01T00:00:00.5Z,"POLYGON ((5 6, 7 8))"',
]
FMOW_HEADER = "category,location_id,image_id,timestamp,polygon"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join([FMOW_HEADER, *FMOW_ROWS]), "utf-8"),
        ("\r\n".join(["," + FMOW_HEADER, *(f"{index},{row}" for index, row in enumerate(FMOW_ROWS))]), "utf-8-sig"),
        ("My list;;\n\nCategory;Location ID;IMAGE_ID\nAirport;0;6\n;;\n zoo ;12.0;101\n", "utf-8-sig"),
    ],
)
def test_fmow_table_selects_the_sharded_files(run_cli, tmp_path, text, encoding):
    train = tmp_path / "fmow/fmow-sentinel/train"
    write_raster(train / "airport/airport_0/airport_0_6.tif", make_constant_image(BAND_VALUES, 300, 410))
    write_raster(train / "zoo/zoo_12/zoo_12_101.tif", make_constant_image(BAND_VALUES, 45, 60))
    write_raster(train / "zoo/zoo_12/zoo_12_3.tif", make_constant_image(["B01"]))
    (tmp_path / "fmow/train.csv").write_text(text, encoding)
    for index, source in enumerate((tmp_path / "fmow/train.csv", tmp_path / "fmow")):
        run_cli("shard", source, "--out", tmp_path / str(index))
        manifest = read_json(tmp_path / f"{index}/manifest.json")
        assert manifest["samples"] == 2 and dict(zip(manifest["bands"], manifest["mean"], strict=True)) == BAND_VALUES


def test_invalid_input_is_rejected_without_overwriting(run_cli, tmp_path):
    output_directory = tmp_path / "out"
    assert "no file or directory" in run_cli.run_expecting_error(
        "shard", tmp_path / "absent", "--out", output_directory
    )
    assert "holds no images" in run_cli.run_expecting_error("shard", tmp_path, "--out", output_directory)
    chips = write_chips(tmp_path / "in", 2)
    assert "Did you mean --chip?" in run_cli.run_expecting_error(
        "shard", chips, "--chips", 8, "--out", output_directory
    )
    assert "not empty" in run_cli.run_expecting_error("shard", chips, "--out", chips)
    assert not output_directory.exists()
    run_cli("shard", chips, "--out", output_directory)
    expected_snapshot = snapshot_directory(output_directory)
    assert "already holds" in run_cli("shard", chips, "--out", output_directory)
    assert "other --chip" in run_cli.run_expecting_error("shard", chips, "--chip", 16, "--out", output_directory)
    write_chips(chips, 3)
    assert "other source files" in run_cli.run_expecting_error("shard", chips, "--out", output_directory)
    assert snapshot_directory(output_directory) == expected_snapshot


def truncate_between_members(path):
    with tarfile.open(path) as tar:
        end = tar.getmembers()[4].offset
    path.write_bytes(path.read_bytes()[:end])


@pytest.mark.parametrize(
    "corrupt_file", [truncate_between_members, lambda path: flip_byte(path, 5000), lambda path: path.unlink()]
)
def test_corrupt_shard_is_named_and_skipped_only_on_request(
    run_cli, shard_directory, pretrain_arguments, tmp_path, corrupt_file
):
    copied_directory = shutil.copytree(shard_directory, tmp_path / "copy")
    assert "all 8 shards are intact" in run_cli("verify", copied_directory)
    shard = sorted(copied_directory.glob("*.tar"))[3]
    corrupt_file(shard)
    message = run_cli.run_expecting_error("verify", copied_directory)
    assert shard.name in message and message.count(".tar") == 1
    arguments = [*omit_data(pretrain_arguments), "--data", copied_directory, "--steps", 8, "--out", tmp_path / "run"]
    assert shard.name in run_cli.run_expecting_error(*arguments)
    run_cli(*arguments, "--stream.skip-damaged")
    assert read_json(tmp_path / "run/metrics.json")["skipped_samples"] == 8


def test_shard_rebuilds_corrupt_shards_only(run_cli, shard_arguments, tmp_path):
    run_cli(*shard_arguments, "--out", tmp_path / "out")
    expected, paths = snapshot_directory(tmp_path / "out"), sorted((tmp_path / "out").glob("*.tar"))
    intact_inode = paths[1].stat().st_ino
    flip_byte(paths[0], 5000)
    paths[-1].unlink()
    assert "bimim shard" in run_cli.run_expecting_error("verify", tmp_path / "out")
    assert paths[0].name in run_cli(*shard_arguments, "--out", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out") == expected and paths[1].stat().st_ino == intact_inode


def test_shard_keeps_work_directory_of_another_program(run_cli, tmp_path):
    (tmp_path / "out/.building").mkdir(parents=True)
    (tmp_path / "out/.building/notes.txt").write_text("text")
    assert "not empty" in run_cli.run_expecting_error(
        "shard", write_chips(tmp_path / "in", 1), "--out", tmp_path / "out"
    )
    assert (tmp_path / "out/.building/notes.txt").read_text() == "text"


def test_forked_workers_write_identical_shards(run_cli, tmp_path):
    chips = write_chips(tmp_path / "in", 6)
    run_cli("shard", chips, "--shard-mb", 0.05, "--out", tmp_path / "expected")
    arguments = ["shard", str(chips), "--shard-mb", "0.05", "--workers", "2", "--out", "actual"]
    subprocess.run([sys.executable, "-c", f"from bimim.cli import main; main({arguments})"], cwd=tmp_path, check=True)
    assert snapshot_directory(tmp_path / "actual") == snapshot_directory(tmp_path / "expected")


def test_workers_start_from_a_threaded_script_without_main_guard(tmp_path):
    arguments = ["shard", str(write_chips(tmp_path / "in", 2)), "--workers", "2", "--out", "out"]
    (tmp_path / "script.py").write_text(
        "import threading\nfrom bimim.cli import main\nprint('started')\n"
        f"thread = threading.Thread(target=main, args=({arguments},))\nthread.start()\nthread.join()\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("started") == 1 and read_json(tmp_path / "out/manifest.json")["samples"] == 2
