"""The output-path check, atomic writes and text decoding."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bimim.errors import UserError
from bimim.utils.files import (
    check_output_path,
    create_temporary_directory,
    list_directory,
    lock_directory,
    read_text,
    remove_stale_temporaries,
    write_atomically,
)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scenes").mkdir()
    Path("scenes/a.tif").write_text("pixels")
    Path("link").symlink_to("scenes")
    Path("soft.tif").symlink_to("scenes/a.tif")
    os.link("scenes/a.tif", "hard.tif")
    Path("notes").write_text("text")


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [
        ("scenes/../scenes/a.tif", "one of the inputs"),
        ("missing/../scenes/a.tif", "one of the inputs"),
        ("link", "one of the inputs"),
        ("soft.tif", "one of the inputs"),
        ("hard.tif", "one of the inputs"),
        ("link/maps/new.tif", "inside the input scenes"),
        ("map.GPKG", "Give a .tif file or a directory"),
        ("notes", "is a file"),
        ("notes/map.tif", "notes is a file"),
    ],
)
def test_check_output_path_rejects_inputs_and_wrong_types(workspace, output, expected_message):
    with pytest.raises(UserError, match=expected_message):
        check_output_path(output, ["scenes", "scenes/a.tif", None, "missing"], suffixes=[".tif"])


@pytest.mark.parametrize("output", ["runs/lr0.1", "scenes2", "scenes/../map.tif", "."])
def test_check_output_path_accepts_unrelated_paths(workspace, output):
    assert check_output_path(output, ["scenes"], suffixes=[".tif"]).resolve() == Path(output).resolve()


def test_failed_verification_keeps_previous_file_and_creates_nothing(tmp_path):
    def reject_file(path):
        raise OSError(path.read_text())

    (tmp_path / "map.tif").write_text("previous")
    for target in (tmp_path / "map.tif", tmp_path / "new/map.tif"):
        with pytest.raises(OSError, match="truncated"), write_atomically(target, verify=reject_file) as temporary_path:
            temporary_path.write_text("truncated")
    assert os.listdir(tmp_path) == ["map.tif"] and (tmp_path / "map.tif").read_text() == "previous"


def test_cleanup_deletes_only_temporary_directories_of_dead_processes(tmp_path):
    script = (
        "import os, pathlib, sys; from bimim.utils.files import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])) as path: path.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "map.tif"], check=True)
    assert len(os.listdir(tmp_path)) == 1 and not list_directory(tmp_path)
    user_names = [".notes.partial", ".scratch", "uv.lock"]
    for name in user_names:
        (tmp_path / name).mkdir()
    with write_atomically(tmp_path / "map.tif") as first_path, create_temporary_directory(tmp_path):
        first_path.write_text("first")
        with write_atomically(tmp_path / "map.tif") as second_path:
            second_path.write_text("second")
            remove_stale_temporaries(tmp_path)
    assert (tmp_path / "map.tif").read_text() == "first"
    assert sorted(os.listdir(tmp_path)) == sorted(path.name for path in list_directory(tmp_path))
    assert {*os.listdir(tmp_path)} == {*user_names, "map.tif"}


def test_lock_file_of_another_program_is_not_truncated(tmp_path):
    (tmp_path / ".lock").write_text("4711")
    with pytest.raises(UserError, match="another program"), lock_directory(tmp_path):
        pass
    assert (tmp_path / ".lock").read_text() == "4711"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["code,name\r\n0,Вода\r\n1,Urban\r\n", "水", "Forêt"])
def test_read_text_decodes_utf8(tmp_path, text, encoding):
    (tmp_path / "classes.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "classes.csv") == text


@pytest.mark.parametrize(("encoding", "line_number"), [("cp1252", 2), ("utf-16", 1)])
def test_read_text_rejects_other_encodings(tmp_path, encoding, line_number):
    (tmp_path / "classes.csv").write_bytes("name\nForêt".encode(encoding))
    with pytest.raises(UserError, match=rf"classes.csv is not UTF-8 text \(line {line_number}\)"):
        read_text(tmp_path / "classes.csv")
