"""Builds a command's options dataclass from flags and YAML recipes."""

import json
import math
import re
from argparse import ArgumentError
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

import yaml
from jsonargparse import ArgumentParser

from bimim.errors import UserError, format_flag, require
from bimim.help import HELP_FLAGS, build_command_help, exit_with_help
from bimim.packages import PACKAGE_ROOT
from bimim.utils.files import read_text

Options = TypeVar("Options")
_TEXT_LIST = list[str] | str | None
_FLAG, _NUMBER = re.compile(r"^--([\w.-]+)"), re.compile(r"[+-]?[\d.]+,?")


def parse(
    options_class: type[Options],
    arguments: Sequence[str],
    command: str,
    *,
    positional: Sequence[str] = (),
    recipe: str | None = None,
    over_recipe: Sequence[str] = (),
) -> Options:
    """Build a command's options. Flags override the recipe, in any order. A help flag prints the help and exits.

    Args:
        options_class: A dataclass whose fields are the options.
        arguments: The command-line arguments after the command's name.
        command: The command's name, which is also the directory of its recipes.
        positional: Fields that are given without a flag. A name that ends in `...` takes one or more values.
        recipe: The recipe that applies without `--config`, or None if the command has no recipes.
        over_recipe: YAML documents that override built-in recipes, but not the user's own files and flags.

    Raises:
        UserError: An option is unknown or has an invalid value.
    """
    parser = ArgumentParser(prog=f"bimim {command}", exit_on_error=False, add_help=False)
    positional_names, types = [name.rstrip(".") for name in positional], list_option_types(options_class)
    flags = [_FLAG.sub(lambda match: f"--{match[1].replace('-', '_')}", argument) for argument in arguments]
    if types.get("data") == _TEXT_LIST:  # unlike other flags, a repeated --data adds to the earlier ones
        paths, flags = extract_data_paths(flags, bool(positional))
        flags[:0] = [f"--data={json.dumps(paths) if paths[1:] else paths[0]}"] if paths else []
    flags, recipe_names, recipe_flags = _attach_values(flags, types), [], []
    if recipe is not None:
        parser.add_argument("--config", action="config")
        recipe_names = [flag.partition("=")[2] for flag in flags if flag.startswith("--config=")] or [recipe]
        documents = [*over_recipe]
        for name in recipe_names:
            documents += [read_recipe(name, command), *([] if Path(name).is_file() else over_recipe)]
        recipe_flags = [f"--config={document}" for document in documents]
        if any(flag.partition("=")[0] == "--epochs" for flag in flags):  # it overrides the recipe's step counts
            recipe_flags += getattr(options_class, "LENGTH_RESETS", ())
        flags = [flag for flag in flags if not flag.startswith("--config=")]
    parser.add_class_arguments(options_class, skip={*positional_names})
    try:
        if HELP_FLAGS & {*arguments}:
            defaults, recipes = parser.parse_args(recipe_flags), list_recipes(command) if recipe_names else {}
            command_help = build_command_help(options_class, command, positional, defaults, recipe_names, recipes)
            exit_with_help(command_help, is_full="--help-all" in arguments)
        for name in positional:
            parser.add_argument(name.rstrip("."), nargs="+" if name.endswith("...") else None)
        parsed = parser.parse_args([*recipe_flags, *flags])
    except ArgumentError as error:
        raise UserError(_format_parser_error(error, [*types, *["config"] * bool(recipe)], command)) from None
    for name, option_type in types.items():
        if (value := parsed.get(name)) is None and NoneType not in get_args(option_type):
            raise UserError(f"{format_flag(name)} is empty. Give it a value, or omit it.")
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{format_flag(name)} must be a finite number, not {value}.")
    parsed = parser.instantiate(parsed)
    parsed.pop("config", None)
    return options_class(**vars(parsed))


def list_option_types(options_class: Any, prefix: str = "") -> dict[str, Any]:
    """Return the type of each option by its dotted name, such as `optimizer.lr`."""
    types: dict[str, Any] = {}
    for option in fields(options_class):
        name = prefix + option.name
        types |= list_option_types(option.type, f"{name}.") if is_dataclass(option.type) else {name: option.type}
    return types


def find_similar_option(name: str, option_names: Collection[str]) -> str | None:
    """Return the option that the unknown `name` probably means: `steps` for `setps`, `optimizer.lr` for `lr`."""
    group_members = sorted((option for option in option_names if option.endswith(f".{name}")), key=len, reverse=True)
    return next(iter(group_members or get_close_matches(name, option_names)), None)


def list_recipes(command: str) -> dict[str, Path]:
    """Return the built-in recipes by name. `configs` is not imported, since a user's project may have its own."""
    return {path.stem: path for path in sorted((PACKAGE_ROOT / "configs" / command).glob("*.yaml"))}


def read_recipe(name: str, command: str, argument_name: str = "--config") -> str:
    """Return the YAML file or built-in recipe `name`, with its keys spelled as field names."""
    recipes = list_recipes(command)
    path = Path(name) if Path(name).is_file() else recipes.get(name.lower().replace("-", "_"))
    if path is None:
        raise UserError(f"{argument_name} {name} is neither a file nor one of: {', '.join(recipes)}.")
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    require(isinstance(settings, dict), f"{path} must hold a mapping of options, such as `steps: 1000`.")
    return yaml.safe_dump(_normalize_keys(settings))


def _normalize_keys(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {re.sub(r"[ -]", "_", str(key).lower()): _normalize_keys(value) for key, value in settings.items()}
    return [*map(_normalize_keys, settings)] if isinstance(settings, list) else settings


def extract_data_paths(arguments: Sequence[str], has_positional: bool = False) -> tuple[list[str], list[str]]:
    """Return the values of every --data, and the other arguments. With `has_positional`, a --data has one value."""
    others, paths, remaining = [], list[str](), [*arguments]
    while remaining:
        argument = remaining.pop(0)
        values = [*takewhile(lambda value: not value.startswith("--"), remaining)][: 1 if has_positional else None]
        if argument == "--data" and values:
            paths, remaining = paths + values, remaining[len(values) :]
        elif argument.startswith("--data="):
            paths.append(argument.removeprefix("--data="))
        else:
            others.append(argument)
    return paths, others


def _attach_values(arguments: list[str], types: dict[str, Any]) -> list[str]:
    """Rewrite `--json` as `--json=true`, `--bands a b` as `--bands=["a", "b"]`, and `--config a` as `--config=a`."""
    rewritten, remaining = [], [*arguments]
    while remaining:
        flag = remaining.pop(0)
        option_type = types.get(flag[2:]) if flag.startswith("--") else None
        values = [*takewhile(lambda argument: not argument.startswith("--"), remaining)]
        if "bands" in flag:  # a path after a band list is a positional argument
            values = [*takewhile(lambda value: "/" not in value and not Path(value).exists(), values)]
        if flag == "--config":
            flag += f"={remaining.pop(0) if remaining else ''}"
        elif option_type in (bool, bool | None) and "".join(remaining[:1]).lower() not in ("true", "false"):
            flag += "=true"
        elif option_type == list[float] | str | None and values:  # argparse would take -63.2,-9.9 for a flag
            count = 4 if len(values) > 3 and all(map(_NUMBER.fullmatch, values[:4])) else 1
            flag, remaining = f"{flag}={' '.join(values[:count])}", remaining[count:]
        elif option_type == _TEXT_LIST and len(values) > 1:
            flag, remaining = f"{flag}={json.dumps(values)}", remaining[len(values) :]
        rewritten.append(flag)
    return rewritten


def _format_parser_error(error: ArgumentError, option_names: list[str], command: str) -> str:
    message = " ".join(str(error).replace("config string", "the --config file").split()).rstrip(".") + "."
    if unknown := re.search(r"unrecognized arguments: .*?--([\w.]+)|Option '([\w.]+)' is not", message):
        name = unknown[1] or unknown[2]
        message = f"Unknown option {format_flag(name)}{' in the --config file' * bool(unknown[2])}."
        if similar_name := find_similar_option(name, option_names):
            message += f" Did you mean {format_flag(similar_name)}?"
    return f"{message} See `bimim {command} --help-all`."
