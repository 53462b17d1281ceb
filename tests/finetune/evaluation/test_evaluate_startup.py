"""`evaluate` reads its chips before it loads the model."""

import shutil
import subprocess
import sys

import pytest


def test_evaluate_starts_without_timm_and_matplotlib():
    script = "import sys, finetune.commands.evaluate; print({'timm', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [("model.safetensors", "", "missing or damaged"), ("config.json", '{"format_version": 1}', "does not describe")],
)
def test_corrupt_model_is_rejected_before_the_data_is_read(
    run_cli, classifier_directory, tmp_path, file_name, content, expected_message
):
    model_directory = shutil.copytree(classifier_directory / "run/model", tmp_path / "model")
    (model_directory / file_name).write_text(content)
    assert expected_message in run_cli.run_expecting_error(
        "evaluate", model_directory, "--data", "missing", "--out", tmp_path / "out"
    )
