"""`--help`, `--help-all` and the parsing of flags."""

import re

import pytest

from bimim.cli import describe_command, dispatch_command, list_commands
from bimim.options import list_option_types, parse
from finetune.commands.predict import PredictOptions
from finetune.options import FinetuneOptions


@pytest.fixture
def read_help(capsys):
    def read(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            dispatch_command([*map(str, arguments)])
        assert exit_info.value.code == 0
        return capsys.readouterr().out

    return read


def get_default(text, flag):
    return re.search(rf"^  {flag} +(\S+)", text, re.MULTILINE)[1]


@pytest.mark.parametrize("command", list_commands())
def test_help_fits_one_screen(read_help, command):
    lines = read_help(command, "--help").splitlines()
    assert lines[0].startswith(f"usage: bimim {command} ") and "--help-all" in lines[-1]
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert all(
        f"  {option.flag}" in read_help(command, "--help-all") for option in describe_command(command).options[-1:]
    )


@pytest.mark.parametrize(
    ("arguments", "recipe"),
    [
        ([], "classify"),
        (["--config", "segment"], "segment"),
        (["--task=segment"], "segment"),
        (["--config=pixel"], "pixel"),
    ],
)
def test_help_shows_the_defaults_of_the_selected_recipe(read_help, arguments, recipe):
    text, expected = read_help("finetune", *arguments, "--help"), parse(FinetuneOptions, [], "finetune", recipe=recipe)
    assert get_default(text, "--config") == recipe and get_default(text, "--task") == expected.task
    assert float(get_default(text, "--optimizer.lr")) == expected.optimizer.lr != FinetuneOptions().optimizer.lr
    assert int(get_default(text, "--batch-size")) == expected.batch_size


def test_labels_select_the_recipe_of_the_help(read_help, segmenter_directory):
    assert get_default(read_help("finetune", "--data", segmenter_directory / "data", "-h"), "--config") == "segment"


def test_full_help_lists_every_option_with_its_type_and_inherited_description(read_help):
    text = " ".join(read_help("finetune", "--help-all").split())
    assert all(f" --{name.replace('_', '-')} " in text for name in list_option_types(FinetuneOptions))
    options = {option.flag: option for option in describe_command("finetune").options}
    assert options["--precision"].type == "auto | bf16 | fp32" and options["--precision"].default == "auto"
    assert options["--optimizer.lr"].description and options["--file-bands"].description in text


def test_switches_and_band_lists_leave_positional_arguments(tmp_path):
    arguments = [
        "--out=a",
        "--overwrite",
        "run",
        "--quick-look",
        "false",
        "--file-bands",
        "B02",
        "B03",
        str(tmp_path),
        "b.tif",
    ]
    options = parse(PredictOptions, arguments, "predict", positional=["model", "inputs..."])
    assert (options.model, options.inputs) == ("run", [str(tmp_path), "b.tif"])
    assert (options.overwrite, options.quick_look, options.file_bands) == (True, False, ["B02", "B03"])
