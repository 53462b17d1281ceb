"""Atomic checkpoints: checkpoints/step-<n>/ holds safetensors files, and state.json with their checksums."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from bimim.errors import UserError, require
from bimim.models.serialization import load_tensors, save_tensors
from bimim.utils.files import parse_versioned_json, remove_atomically, remove_stale_temporaries, write_atomically

log = logging.getLogger(__name__)
FORMAT_VERSION, STATE_NAME = 1, "state.json"
TensorFiles = dict[str, dict[str, Tensor]]  # by file stem, then by tensor name


def save_checkpoint(directory: Path, step: int, state: dict[str, Any], files: TensorFiles, keep_count: int) -> None:
    """Write the checkpoint of `step`, then delete all but the latest `keep_count` up to that step."""
    try:
        with write_atomically(directory / f"step-{step}") as temporary_path:
            temporary_path.mkdir()
            for name, tensors in files.items():
                save_tensors(tensors, temporary_path / f"{name}.safetensors")
            checksums = {path.name: _compute_file_checksum(path) for path in sorted(temporary_path.iterdir())}
            content = {"state": state, "state_checksum": _compute_state_checksum(state), "checksums": checksums}
            (temporary_path / STATE_NAME).write_text(json.dumps({"format_version": FORMAT_VERSION} | content, indent=1))
    except OSError as error:
        message = f"Could not save step {step} in {directory}, but earlier checkpoints are intact. {error}"
        raise UserError(message) from None
    # Later steps can only be corrupt checkpoints that were skipped, and must not count towards `keep_count`.
    for path in [path for path_step, path in list_checkpoints(directory) if path_step <= step][keep_count:]:
        remove_atomically(path)


def list_checkpoints(directory: Path) -> list[tuple[int, Path]]:
    """Return (step, path) for each checkpoint, the latest first."""
    paths = (path for path in directory.glob("*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(((int(path.name.removeprefix("step-")), path) for path in paths), reverse=True)


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the latest checkpoint whose checksums match, or None if `directory` has no checkpoint."""
    remove_stale_temporaries(directory)
    candidates = list_checkpoints(directory)
    for _, path in candidates:
        if _is_intact(path):
            return path
        log.warning(f"The checkpoint {path} is corrupt, and is skipped.")
    require(not candidates, f"Every checkpoint in {directory} is corrupt. Delete that directory to start from step 0.")
    return None


def load_checkpoint(path: Path) -> tuple[dict[str, Any], TensorFiles]:
    content = parse_versioned_json((path / STATE_NAME).read_bytes(), path / STATE_NAME, FORMAT_VERSION)
    return content["state"], {Path(name).stem: load_tensors(path / name) for name in content["checksums"]}


def _is_intact(path: Path) -> bool:
    """A later format counts as intact, so that `load_checkpoint` tells the user to upgrade."""
    try:
        content = json.loads((path / STATE_NAME).read_bytes())
        return content["format_version"] > FORMAT_VERSION or (
            content["state_checksum"] == _compute_state_checksum(content["state"])
            and all(_compute_file_checksum(path / name) == checksum for name, checksum in content["checksums"].items())
        )
    except (FileNotFoundError, ValueError, KeyError):
        return False


def _compute_state_checksum(state: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(state).encode())


def _compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
