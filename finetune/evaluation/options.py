"""The options and the output directory that `probe`, `evaluate` and `explain` share."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml
from accelerate import Accelerator

from bimim.errors import require
from bimim.runtime.distributed import run_on_main
from bimim.runtime.options import InferenceOptions
from bimim.utils.files import check_output_path, list_directory, write_text
from bimim.utils.http import redact_url
from finetune.data.records import DataOptions

_OPERATIONAL_OPTIONS = ("out", "batch_size", "cache", "allow_overlap")  # these change no result
_LATER_OPTIONS = (
    "time_series",
    "dates",
    "after",
    "aoi",
    "collection",
    "max_cloud",
    "mosaic",
    "after_dates",
    "class_table",
)


@dataclass(kw_only=True)
class EvaluationOptions(DataOptions, InferenceOptions):
    ref: str = ""
    """The model: a run or model directory, a Hub id or a URL."""
    out: str | None = None
    """The output directory."""
    seed: int = 0
    """The seed of drawn splits, baselines and intervals."""

    def __post_init__(self) -> None:
        DataOptions.__post_init__(self)
        InferenceOptions.__post_init__(self)
        require(self.out, "Pass an output directory with --out.")
        require(self.seed >= 0, f"--seed must not be negative, but is {self.seed}.")

    def format_reference(self) -> list[str] | str:
        """Return `ref` as it is stored, without credentials."""
        return redact_url(self.ref)

    def format_yaml(self) -> str:
        settings = json.loads(json.dumps(asdict(self))) | {"ref": self.format_reference()}
        settings["data"] = self.redact_data()
        settings = {name: value for name, value in settings.items() if name not in _OPERATIONAL_OPTIONS}
        # Unset, these are omitted, so that results of a release without them can be replaced.
        settings = {
            name: value
            for name, value in settings.items()
            if name not in _LATER_OPTIONS or value != getattr(DataOptions, name)
        }
        return yaml.safe_dump(settings, sort_keys=False)

    def check_output_directory(self, accelerator: Accelerator) -> Path:
        """Return --out, which must be empty or hold the results of the same options."""
        directory = check_output_path(str(self.out), self.input_paths)

        def is_replaceable() -> bool:
            path = directory / "config.yaml"
            return path.read_text("utf-8") == self.format_yaml() if path.is_file() else not list_directory(directory)

        require(run_on_main(accelerator, is_replaceable), f"{self.out} holds other results. Choose another --out.")
        return directory

    def save_settings(self, directory: Path) -> None:
        write_text(directory / "config.yaml", self.format_yaml())
