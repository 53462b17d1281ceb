"""The saved-model format: a directory with config.json, model.safetensors and a model card."""

import json
import os
import re
import shutil
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from jinja2 import Environment, PackageLoader
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bimim.bands import describe_band
from bimim.errors import UserError, format_truncated_list, require
from bimim.packages import prefer_own_packages
from bimim.utils.files import encode_json, encode_text, escape_markdown, parse_versioned_json, write_atomically

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
HUB_ERRORS = (HfHubHTTPError, EntryNotFoundError, HFValidationError, OSError)
_MODEL_GROUP = "bimim.models"  # the entry points that rebuild each kind of model from its settings


def save_pretrained(model: Any, folder: str | Path, provenance: dict[str, Any] | None = None) -> None:
    """Save an encoder or a fine-tuned model.

    Args:
        model: A model from `create_model` or `from_pretrained`.
        folder: The output directory, created if needed. An existing model in it is replaced; other files are kept.
        provenance: Sections of the model card, such as the data, the recipe and the metrics.
    """
    directory = Path(folder)
    message = f"{directory} has a {CONFIG_FILE} or {CARD_FILE} of another program. Save to another directory."
    require(_is_replaceable(directory), message)
    config = {"kind": model.kind, "settings": model.get_settings(), "provenance": provenance or {}}
    # All three files are written before any is renamed, so a full disk leaves the previous model intact.
    with write_atomically(directory / CONFIG_FILE) as config_path, write_atomically(directory / CARD_FILE) as card_path:
        config_path.write_bytes(encode_json({"format_version": FORMAT_VERSION, **config}))
        card_path.write_bytes(encode_text(render_model_card(config, model)))
        with write_atomically(directory / WEIGHTS_FILE, verify=_verify_tensors) as weights_path:
            save_tensors(model.state_dict(), weights_path)
            # Without a config, a save that is killed between the renames cannot pair new weights with old bands.
            (directory / CONFIG_FILE).unlink(missing_ok=True)


def _is_replaceable(directory: Path) -> bool:
    """Return whether `directory` has no model files, or those of a BIMIM model, which may be incomplete."""
    try:
        return "format_version" in json.loads((directory / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        has_other_files = (directory / CONFIG_FILE).exists() or (directory / CARD_FILE).exists()
        return (directory / WEIGHTS_FILE).exists() or not has_other_files


def _verify_tensors(path: Path) -> None:
    """Raise `OSError` unless the header of the safetensors file `path` is valid and matches the file's size."""
    try:
        safe_open(path, "pt")
    except SafetensorError as error:
        raise OSError(f"{path.name} is incomplete: {error}") from None


def is_model_complete(directory: Path) -> bool:
    try:
        read_config(directory)
        _verify_tensors(directory / WEIGHTS_FILE)
    except (UserError, OSError):
        return False
    return True


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG_FILE
    require(path.is_file(), f"{directory} has no {CONFIG_FILE}. Give a model directory or a finished run.")
    return parse_versioned_json(path.read_bytes(), path, FORMAT_VERSION)


def load_model(directory: Path) -> Any:
    """Rebuild the model in `directory` through the entry point of its kind, and return it in evaluation mode."""
    config = read_config(directory)
    try:
        entry_point = entry_points(group=_MODEL_GROUP)[config["kind"]]
        with prefer_own_packages(entry_point.module):
            model = entry_point.load()(**config["settings"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{directory / CONFIG_FILE} does not describe a model that BIMIM supports: {error}") from None
    load_state_strictly(model, load_tensors(directory / WEIGHTS_FILE), directory / WEIGHTS_FILE)
    return model.eval()


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors creates files with mode 0600, so the mode that the umask gives is copied from an empty file.
    template = path.with_suffix(".mode.partial")
    template.touch()
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
        shutil.copymode(template, path)
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise OSError(f"Cannot write {path}: {error}") from None
    finally:
        template.unlink()


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Download or save it again.") from None


def load_state_strictly(model: nn.Module, tensors: dict[str, Tensor], source_name: object) -> None:
    """Load `tensors` into `model`, or raise `UserError` listing the keys that are missing, unexpected or misshapen."""
    state = model.state_dict()
    errors = {
        "missing": state.keys() - tensors.keys(),
        "unexpected": tensors.keys() - state.keys(),
        "shape mismatch": {key for key in state.keys() & tensors.keys() if state[key].shape != tensors[key].shape},
    }
    if details := "; ".join(f"{kind}: {format_truncated_list(sorted(keys))}" for kind, keys in errors.items() if keys):
        raise UserError(f"The tensors in {source_name} do not fit the model ({details}). Download or save it again.")
    model.load_state_dict(tensors)


def render_model_card(config: dict[str, Any], model: nn.Module) -> str:
    """Return the Markdown model card for the content `config` of config.json. It quotes `model.input_note`, if any."""
    environment = Environment(loader=PackageLoader("bimim"), autoescape=False, trim_blocks=True)
    environment.filters["cell"] = escape_markdown
    variables = config | {"model": model, "parameter_count": sum(weight.numel() for weight in model.parameters())}
    return environment.get_template("model_card.md.jinja").render(variables, describe_band=describe_band)
