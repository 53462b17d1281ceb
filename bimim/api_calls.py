"""Runs a command for `bimim.api`: converts keyword arguments to its options, and imagery and models to its inputs."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from bimim.errors import UserError, require
from bimim.packages import prefer_own_packages
from bimim.results import RunResult
from bimim.utils.imports import pause_garbage_collection

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch.nn import Module

PathLike: TypeAlias = str | os.PathLike[str]
Bands: TypeAlias = str | Sequence[str]
Model: TypeAlias = Union[PathLike, RunResult, "Module"]
Imagery: TypeAlias = Union[PathLike, Sequence[PathLike], "ArrayLike"]

# Imported by name, since these packages depend on `bimim` and most of them import torch.
_COMMAND_MODULES = {
    **{command: f"shards.commands.{command}" for command in ("inspect", "shard", "index")},
    **{command: f"{command}.main" for command in ("pretrain", "finetune")},
    **{
        command: f"finetune.commands.{command}"
        for command in ("probe", "evaluate", "predict", "area", "suggest", "search", "embed", "export")
    },
}


@dataclass
class Call:
    """One API call: the module that implements the command, and the resources to release when the call ends."""

    command: str
    module: Any
    resources: ExitStack

    def format_flags(self, class_name: str, options: dict[str, Any], **named_options: Any) -> list[str]:
        """Return the flags for the options class `class_name`. None is `null` in `options`, and omitted otherwise."""
        from bimim.options import list_option_types

        option_names = [*list_option_types(getattr(self.module, class_name))]
        keywords = _flatten_groups(options)
        for name in keywords:
            _check_keyword(name, [*option_names, *named_options])
        keywords |= {name: value for name, value in named_options.items() if value is not None}
        return [f"--{name}={_format_value(name, value)}" for name, value in keywords.items()]

    def parse_options(self, class_name: str, options: dict[str, Any], **named_options: Any) -> Any:
        """Build the options of a command that has no recipes."""
        from bimim.options import parse

        flags = self.format_flags(class_name, options, **named_options)
        return parse(getattr(self.module, class_name), flags, self.command)

    def convert_to_reference(self, model: Model | None, out: PathLike | None) -> str | None:
        """Return a reference to `model`. A loaded model is saved to the model cache until the call ends.

        A run stores this reference and compares it when it resumes, so it depends only on the model and on `out`.
        """
        if model is None:
            return None
        reference, loaded_model = resolve_model(model)
        if loaded_model is None:
            return reference
        from filelock import FileLock
        from huggingface_hub import constants

        digest = hashlib.sha256(repr((out and os.path.abspath(out), loaded_model.get_settings())).encode())
        for tensor in loaded_model.state_dict().values():
            digest.update(tensor.cpu().float().numpy().tobytes())
        directory = Path(constants.HF_HOME, "bimim", f"loaded-{digest.hexdigest()[:16]}")
        directory.mkdir(parents=True, exist_ok=True)
        self.resources.callback(shutil.rmtree, directory, ignore_errors=True)
        with FileLock(directory / ".lock"):  # every rank makes this call
            if not (directory / "config.json").exists():
                loaded_model.save_pretrained(directory)
        return str(directory)


@contextmanager
def start_call(command: str) -> Iterator[Call]:
    """Import the module of `command`, show its log while the block runs, and raise an `OSError` as a `UserError`."""
    logger, module_name = logging.getLogger("bimim"), _COMMAND_MODULES[command]
    initial_level = logger.level
    with prefer_own_packages(module_name), ExitStack() as resources:
        if not logger.hasHandlers():
            logger.addHandler(handler := logging.StreamHandler())
            resources.callback(logger.removeHandler, handler)
        logger.setLevel(initial_level or logging.INFO)
        try:
            with pause_garbage_collection(module_name, freeze=False):
                module = import_module(module_name)
            yield Call(command, module, resources)
        except OSError as error:
            raise UserError(str(error)) from error
        except UserError as error:
            if flag := re.search(r"(?<![\w-])--(?!help)([a-z][\w.-]*\w)", str(error)):
                error.add_note(f"In Python, {flag[0]} is {_format_keyword(flag[1].replace('-', '_'))}.")
            raise
        finally:
            # Ranks above 0 change the level to ERROR. An initial INFO may be that of a call on another thread.
            if not initial_level or logger.level == logging.ERROR:
                logger.setLevel(initial_level)


def _flatten_groups(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn `{"optimizer": {"lr": 0.1}}` into `{"optimizer.lr": 0.1}`."""
    keywords: dict[str, Any] = {}
    for key, value in options.items():
        name = prefix + str(key).replace("-", "_")
        keywords |= _flatten_groups(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return keywords


def _check_keyword(name: str, option_names: list[str]) -> None:
    from bimim.options import find_similar_option

    if name in option_names:
        return
    for member in (option for option in option_names if option.startswith(f"{name}.")):
        raise UserError(f"`{name}` is a group of options. Pass a dict, such as {_format_keyword(member)}.")
    similar_name = find_similar_option(name, option_names)
    suggestion = f" Did you mean {_format_keyword(similar_name)}?" if similar_name else ""
    raise UserError(f"Unknown keyword argument {_format_keyword(name)}.{suggestion}")


def _format_keyword(name: str) -> str:
    """Spell the option `optimizer.lr` as `optimizer={"lr": ...}`."""
    keyword, *keys = name.split(".")
    return f"`{keyword}=" + "".join(f'{{"{key}": ' for key in keys) + "..." + "}" * len(keys) + "`"


def _format_value(name: str, value: Any) -> str:
    """Return `value` as it would be typed after its flag."""

    def convert_item(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "tolist") and getattr(item, "ndim", 0) <= 1:  # NumPy scalars and vectors
            return item.tolist()
        if isinstance(item, Iterator | range):
            return [*item]
        raise UserError(f"{_format_keyword(name)} takes paths, strings or numbers, not {type(item).__name__}.")

    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(value, default=convert_item, ensure_ascii=False)


def convert_imagery(source: Any, bands: Bands | None, allows_dates: bool = False) -> tuple[list[Any], Bands | None]:
    """Return the inputs for the reader, and the value of `--bands`, which is None if `bands` named array layers."""
    in_memory, inputs = import_module("shards.reading.in_memory"), []
    dated_stacks = import_module("shards.reading.dated_stacks")
    is_single = in_memory.is_array(source) or isinstance(source, str) or not isinstance(source, Iterable)
    selected_bands = bands
    for item in [source] if is_single else source:
        if isinstance(item, str | os.PathLike):
            inputs.append(os.fspath(item))
        elif not in_memory.is_array(item):
            raise UserError(f"`source` takes paths and NumPy or xarray arrays, not {type(item).__name__}.")
        elif allows_dates and dated_stacks.find_time_dimension(item):
            inputs.append(series := dated_stacks.split_dated_array(item, bands))
            selected_bands = None if series.preset else selected_bands
        elif (array_source := in_memory.build_array_source(item, bands)).raster.has_band_names:
            inputs.append(replace(array_source, preset=None))
        else:
            inputs.append(array_source)
            selected_bands = None
    require(inputs, "`source` is empty. Pass at least one path or array.")
    return inputs, selected_bands


def get_model_source(model: Model) -> Any:
    """Return a reference or a loaded model."""
    return model.model_source if isinstance(model, RunResult) else model


def resolve_model(model: Model) -> tuple[str, Any]:
    """Return a reference and None, or a name for messages and a loaded model."""
    source = get_model_source(model)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), None
    require(
        hasattr(source, "kind") and hasattr(source, "save_pretrained"),
        f"A model must be a reference, a RunResult or a loaded BIMIM model, not {type(source).__name__}.",
    )
    return "The model", source


def make_absolute(path: str) -> Path:
    """A result stays valid if the working directory changes."""
    return Path(path).expanduser().resolve()


def build_training_result(metrics: dict[str, Any] | None, out: str, model_subdirectory: str = "") -> RunResult:
    if metrics is None:  # returning would start the program's next run, although it was asked to stop
        raise KeyboardInterrupt(f"The run in {out} was stopped. Repeat the call to resume it.")
    return RunResult(metrics, make_absolute(out), make_absolute(out) / model_subdirectory)
