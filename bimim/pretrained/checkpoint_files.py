"""Downloads the file of a public checkpoint, and reads other programs' state dicts without executing code."""

import json
import re
from argparse import Namespace
from http.client import HTTPException
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from urllib.request import urlopen
from zipfile import is_zipfile

import torch
from huggingface_hub import constants, hf_hub_download
from torch import Tensor

from bimim.errors import UserError, require
from bimim.models.serialization import HUB_ERRORS, load_tensors
from bimim.pretrained.catalog import ZENODO, Checkpoint, CheckpointReference
from bimim.utils.http import TIMEOUT_SECONDS, call_with_retries, download_file

ZENODO_URL = "https://zenodo.org"
# The entries of a training checkpoint that may hold the weights, in order of preference.
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "teacher")
_WRAPPER_PREFIX = re.compile(r"^(?:module\.|_orig_mod\.)+")


def fetch_checkpoint(reference: CheckpointReference, **hub_options: Any) -> Path:
    """Return the local file of `reference`, and download it first unless it is cached."""
    if reference.path:
        require(reference.path.is_file(), f"There is no file {reference.path} with the weights of {reference.name}.")
        return reference.path
    checkpoint = reference.checkpoint
    try:
        if checkpoint.repository == ZENODO:
            cache_directory = Path(hub_options.get("cache_dir") or Path(constants.HF_HOME, "bimim"))
            is_offline = hub_options.get("local_files_only") or constants.HF_HUB_OFFLINE
            return _download_from_zenodo(checkpoint, cache_directory, bool(is_offline))
        options: dict[str, Any] = {"revision": checkpoint.revision} | hub_options
        return Path(hf_hub_download(checkpoint.repository, checkpoint.file_name, **options))
    except (*HUB_ERRORS, HTTPException, json.JSONDecodeError, KeyError) as error:
        raise UserError(
            f"Cannot download {reference.name} ({type(error).__name__}). Check the connection, or fetch "
            f"{format_checkpoint_url(checkpoint)} elsewhere and give the path of that file in place of the name."
        ) from None


def format_checkpoint_url(checkpoint: Checkpoint) -> str:
    if checkpoint.repository == ZENODO:
        return f"{ZENODO_URL}/records/{checkpoint.revision}/files/{checkpoint.file_name}"
    return f"{constants.ENDPOINT}/{checkpoint.repository}/resolve/{checkpoint.revision}/{checkpoint.file_name}"


def _download_from_zenodo(checkpoint: Checkpoint, cache_directory: Path, is_offline: bool) -> Path:
    """The file is verified against the checksum that its record lists."""
    path = cache_directory / f"{ZENODO}-{checkpoint.revision}" / checkpoint.file_name
    if path.is_file():
        return path
    if is_offline:
        raise FileNotFoundError(path)
    record_url = f"{ZENODO_URL}/api/records/{checkpoint.revision}"

    def read_record() -> Any:
        with urlopen(record_url, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    checksums = {file["key"]: file["checksum"] for file in call_with_retries(read_record, record_url)["files"]}
    algorithm, _, checksum = checksums[checkpoint.file_name].partition(":")
    return download_file(format_checkpoint_url(checkpoint), path, algorithm, checksum)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the weights in a safetensors file, a PyTorch state dict or a training checkpoint."""
    require(path.is_file(), f"There is no file {path}.")
    content: Any = load_tensors(path) if path.suffix == ".safetensors" else _unpickle_tensors(path)
    content = content if isinstance(content, dict) else {}
    content = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
    state = {_WRAPPER_PREFIX.sub("", str(key)): value for key, value in content.items() if isinstance(value, Tensor)}
    require(state, f"{path} holds no state dict. Give the file with the model's weights.")
    return state


def _unpickle_tensors(path: Path) -> Any:
    try:
        # Training scripts store their arguments as a Namespace, which only holds attributes.
        with torch.serialization.safe_globals([Namespace]):
            return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # a corrupt pickle raises errors of many types
        if isinstance(error, UnpicklingError) and (name := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise UserError(
                f"Loading {path} would execute code ({name[1]}), so it is rejected. Get the published weights, or "
                "have the file's author save only the state dict."
            ) from None
        raise UserError(
            f"{path} is truncated, or is not a PyTorch file ({type(error).__name__}). Download or save it again."
        ) from None
