import os

# One CPU thread in float32 on every machine, since runs are compared with each other bit for bit.
os.environ.update(OMP_NUM_THREADS="1", ATEN_CPU_CAPABILITY="avx2")
os.environ["ACCELERATE_USE_CPU"] = str(os.environ.get("BIMIM_TEST_DEVICE") != "cuda").lower()

import logging
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from bimim.cli import dispatch_command, main
from helpers.imagery import write_chips, write_class_directories, write_segmentation_dataset
from helpers.runs import omit_data
from helpers.training_jobs import JOBS, write_job_data

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


class CommandRunner:
    """Runs `bimim` in this process. A call returns its standard output followed by its standard error."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        self.capsys.readouterr()
        main([*map(str, arguments)])
        self.out, self.err = self.capsys.readouterr()
        return self.out + self.err

    def run_expecting_error(self, *arguments):
        """Assert exit status 2 and exactly one error message, and return that message."""
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments)])
        assert exit_info.value.code == 2
        errors = self.capsys.readouterr().err
        assert errors.count("error: ") == 1
        return errors.partition("error: ")[2]


@pytest.fixture(autouse=True)
def seed_torch():
    """Make each test's random numbers independent of the tests before it."""
    torch.manual_seed(0)


@pytest.fixture
def run_cli(capsys):
    yield CommandRunner(capsys)
    logging.getLogger("bimim").handlers.clear()  # the command's handler writes to the stream of this test


@pytest.fixture(scope="session")
def sample_directory():
    if "BIMIM_SAMPLE_DATA" not in os.environ:
        pytest.skip("BIMIM_SAMPLE_DATA is not set to a directory of real imagery")
    return Path(os.environ["BIMIM_SAMPLE_DATA"])


@pytest.fixture(scope="session")
def shard_directory(tmp_path_factory):
    """64 chips of 32 px in 8 shards. Tests that corrupt them must use a copy."""
    directory = tmp_path_factory.mktemp("set")
    write_chips(directory / "chips", 64)
    dispatch_command(["shard", f"{directory}/chips", "--shard-mb", "0.17", "--out", f"{directory}/shards"])
    return directory / "shards"


@pytest.fixture(scope="session")
def device():
    return torch.device(os.environ.get("BIMIM_TEST_DEVICE", "cpu"))


@pytest.fixture(scope="session")
def job_data_directory(tmp_path_factory):
    return write_job_data(tmp_path_factory.mktemp("jobs"))


@pytest.fixture
def build_job_arguments(shard_directory, job_data_directory, tmp_path):
    """Return the arguments of one of `JOBS`, for eight steps. Later options override earlier ones."""

    def build_arguments(job, *options):
        arguments = [argument.format(shards=shard_directory, data=job_data_directory) for argument in JOBS[job].split()]
        arguments = omit_data(arguments) if "--data" in options else arguments
        return [*arguments, "--steps", 8, "--batch-size", 4, "--out", tmp_path / "run", *options]

    return build_arguments


@pytest.fixture(scope="session")
def pretrain_arguments(shard_directory):
    """A short run's arguments, without --out."""
    return ["pretrain", "--data", shard_directory, "--image-size", 32, "--batch-size", 8, "--steps", 6]


@pytest.fixture(scope="session")
def pretrained_run(pretrain_arguments, tmp_path_factory):
    run = tmp_path_factory.mktemp("pretrained")
    dispatch_command([*map(str, pretrain_arguments), "--out", str(run)])
    return run


@pytest.fixture(scope="session")
def finetune_arguments(pretrained_run):
    """The arguments of a fine-tuning run that is too short to learn, without --data and --out."""
    return ["finetune", "--init", pretrained_run, "--image-size", 32, "--batch-size", 4, "--steps", 2]


@pytest.fixture(scope="session")
def classifier_directory(finetune_arguments, tmp_path_factory):
    """A directory with data/ and run/. Two class names need escaping, in HTML and in a spreadsheet."""
    directory = tmp_path_factory.mktemp("classifier")
    write_class_directories(directory / "data", ("<script>", "=1+1", "Forest $x$"))
    options = [f"--data={directory}/data", "--steps=60", "--batch-size=8", f"--out={directory}/run"]
    dispatch_command([*map(str, finetune_arguments), *options])
    return directory


@pytest.fixture(scope="session")
def segmenter_directory(finetune_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("segmenter")
    write_segmentation_dataset(directory / "data")
    (directory / "data/classes.csv").write_text("Legend\nCode;Name\n3;water\n11;<script>\n40;=1+1\n")
    dispatch_command(
        [*map(str, finetune_arguments), f"--data={directory}/data", "--steps=60", f"--out={directory}/run"]
    )
    return directory
