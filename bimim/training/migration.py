"""All code for earlier run formats. Such a run resumes with its original settings, although the defaults have changed.

Format 1 lacks the texture, two-view and distillation terms. Format 2 lacks the context options of segmentation.
Format 3 lacks timm teachers, the spectral blend and the neighbourhood, and stores no class names in run.json.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from bimim.errors import UserError, format_truncated_list
from bimim.models.serialization import CONFIG_FILE, read_config
from bimim.options import parse
from bimim.training.options import TrainingOptions
from bimim.utils.files import parse_versioned_json, read_text

Options = TypeVar("Options", bound=TrainingOptions)
FORMAT_VERSION, _LAST_LEGACY_FORMAT = 4, 3
# (command, the last format that lacks the options, the values that were in effect in such runs)
IMPLICIT_SETTINGS: tuple[tuple[str, int, dict[str, Any]], ...] = (
    ("pretrain", 1, {"model": {"statistics": "model"}, "mask": {"kind": "independent", "vary": False}}),
    ("pretrain", 1, {"texture": 0.0, "views": {"weight": 0.0}, "public": {"distil": 0.0, "lr": None}}),
    ("pretrain", 3, {"public": {"teacher": "start"}}),
    ("finetune", 1, {"model": {"statistics": "model"}}),
    ("finetune", 2, {"augment": {"drop_context": 0.0}, "loss": {"pixels": 1.0, "context": 0.0}}),
    ("finetune", 3, {"neighbours": {"blend": False}, "head": {"neighbourhood": False}}),
)
UNUSED_SETTINGS = {1: ("views.side",)}  # by format; these have no effect in such runs, so they may differ
_CHANGED_DEFAULTS = {"pretrain": ("init", "steps", "epochs", "batch_size", "optimizer", "mask", "public")}


def read_format_version(run_directory: Path) -> int:
    """Return the format that the run was started with, which it keeps. A new run has `FORMAT_VERSION`."""
    if not (path := run_directory / "run.json").is_file():
        return FORMAT_VERSION
    parse_versioned_json(text := path.read_bytes(), path, FORMAT_VERSION)
    return json.loads(text)["format_version"]


def parse_for_run(options_class: type[Options], arguments: Sequence[str], command: str, recipe: str) -> Options:
    """As `parse`. If --out holds a run of an earlier format, its settings override the built-in ones."""
    options = parse(options_class, arguments, command, recipe=recipe)
    for directory in _list_run_directories(options.out, options.seed) if options.out else []:
        if (version := read_format_version(directory)) < FORMAT_VERSION:
            overrides = [values for name, last, values in IMPLICIT_SETTINGS if name == command and version <= last]
            stored = yaml.safe_load(read_text(path)) if (path := directory / "config.yaml").is_file() else {}
            overrides.append({name: stored[name] for name in _CHANGED_DEFAULTS.get(command, ()) if name in stored})
            over_recipe = [*map(yaml.safe_dump, overrides)]
            return parse(options_class, arguments, command, recipe=recipe, over_recipe=over_recipe)
    return options


def is_legacy_run(output_directory: str | Path, seed: int) -> bool:
    """Return whether fine-tuning must read its labels by the rules of format 3 and earlier."""
    return min(map(read_format_version, _list_run_directories(output_directory, seed))) <= _LAST_LEGACY_FORMAT


def check_saved_class_names(run_directory: Path, names: list[str]) -> None:
    """Compare `names` with the saved model's, in a run whose format does not store them among its settings."""
    if read_format_version(run_directory) <= _LAST_LEGACY_FORMAT and (run_directory / "model" / CONFIG_FILE).is_file():
        saved_names = read_config(run_directory / "model")["settings"]["head"]["classes"]
        if saved_names != names:
            raise UserError(
                f"{run_directory} has the classes {format_truncated_list(saved_names)}, but the labels have "
                f"{format_truncated_list(names)}. Choose another --out."
            )


def _list_run_directories(output_directory: str | Path, seed: int) -> list[Path]:
    """With --repeats, each run is in a subdirectory."""
    return [Path(output_directory, name).expanduser() for name in ("", f"seed-{seed}")]
